"""Turns a conversation into token sequences, and marks the tokens that carry loss."""

from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.encoder import TOKEN_BYTES, pack
from crucible_hydra.chat.messages import Message, split_reasoning, to_json
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.chat.turns import Chat

CONTROL_TOKENS = "Text that spells a control token of the model is trained as ordinary text"
REASONING_LEFT_OUT = (
    "Reasoning is not trained, because the chat template has no place for it or model.template_args turns it off"
)
TEXT_LEFT_OUT = "The chat template leaves out or changes the text of a message"
TOOLS_LEFT_OUT = "The chat template does not show the tools to the model (a system prompt can describe them)"


@dataclass
class TokenSequence:
    tokens: bytes = b""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Start and end of each run of trained tokens."""

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


@dataclass
class MaskedRow:
    sequences: list[TokenSequence] = field(default_factory=list)
    last_turn: int | None = None
    """The message that the last span trains."""
    overlong: bool = False
    """The sequences were cut at the length limit."""
    notes: dict[str, str] = field(default_factory=dict)
    """Each with a detail, or an empty string."""

    def add(self, context: bytes, tokens: bytes, max_length: int) -> bool:
        """Trains `tokens` after `context`, which they start with. False if no trained token fits."""
        start, end = len(context) // TOKEN_BYTES, len(tokens) // TOKEN_BYTES
        self.overlong |= end > max_length
        start, end = max(start, 1), min(end, max_length)
        if start >= end:
            return False
        # A new sequence, paid for again, only where the template has rewritten what came before.
        if not self.sequences or not context.startswith(self.sequences[-1].tokens):
            self.sequences.append(TokenSequence())
        self.sequences[-1].tokens = tokens[: end * TOKEN_BYTES]
        self.sequences[-1].spans.append((start, end))
        return True


def trained_turns(messages: list[Message]) -> list[int]:
    """Assistant messages that have a weight and something to say. A greeting before the first question is context."""
    first_question = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return [
        index
        for index, message in enumerate(messages)
        if index > first_question
        and message["role"] == "assistant"
        and message.get("weight", 1)
        and (message["content"].strip() or "tool_calls" in message)
    ]


def mask_chat(
    messages: list[Message], tools: list[Any] | None, chat_format: ChatFormat, max_length: int, begun: str = ""
) -> MaskedRow:
    """`begun` is the start of the first trained answer that belongs to its prompt."""
    row = MaskedRow()
    encoder = chat_format.encoder
    chat = chat_format.prepare(messages, tools)
    trained, start = trained_turns(chat.messages), begun.strip()
    for index, message in enumerate(chat.messages[: max(trained, default=-1) + 1]):
        if index not in trained:
            if index and "tool_calls" in message:
                chat_format.turn(chat, index)  # Raises if the template drops a call.
            continue
        prompt, answer = chat_format.turn(chat, index)
        given = answer.index(start) + len(start) if index == trained[0] and start in answer else 0
        context, tokens = encoder.encode(prompt + answer[:given]), encoder.encode(prompt + answer)
        if not tokens.startswith(context):  # A token spans the seam, but sampling would start from the prompt's own.
            tokens = context + encoder.encode_continuation(answer[given:])
        if chat.pictures:
            context, tokens = (chat_format.with_images(part, chat) for part in (context, tokens))
        if not row.add(context, tokens, max_length):
            break
        _note_omissions(row, chat, index, prompt, answer)
        row.last_turn = index
    if chat.control_tokens:
        row.notes[CONTROL_TOKENS] = chat.control_tokens[0]
    return row


def mask_prompt(
    messages: list[Message], tools: list[Any] | None, chat_format: ChatFormat, max_length: int, *, continue_last: bool
) -> MaskedRow:
    """One sequence with nothing trained. A prompt is never cut, and must leave room for a token of the answer."""
    tokens = chat_format.prompt_tokens(messages, tools, continue_last=continue_last)
    if len(tokens) >= max_length:
        return MaskedRow(overlong=True)
    row = MaskedRow([TokenSequence(pack(tokens))])
    if control_tokens := chat_format.prepare(messages, tools).control_tokens:
        row.notes[CONTROL_TOKENS] = control_tokens[0]
    if tools and not _lists_tools(chat_format.decode(tokens), tools):
        row.notes[TOOLS_LEFT_OUT] = ""
    return row


def mask_document(text: str, chat_format: ChatFormat, max_length: int) -> MaskedRow:
    row = MaskedRow()
    found: list[str] = []
    if text.strip():
        document = chat_format.start_of_text + chat_format.encoder.escape(text, found) + chat_format.end_of_text
        row.add(b"", chat_format.encoder.encode(document), max_length)
    if found:
        row.notes[CONTROL_TOKENS] = found[0]
    return row


def _note_omissions(row: MaskedRow, chat: Chat, index: int, prompt: str, answer: str) -> None:
    reasoning, content = split_reasoning(chat.messages[index])
    if reasoning.strip() not in answer:
        row.notes[REASONING_LEFT_OUT] = ""
    if content.strip() not in answer:
        row.notes[TEXT_LEFT_OUT] = f"message {index + 1}"
    for number in range(row.last_turn or 0, index):
        message = chat.messages[number]
        if message["role"] != "assistant" and not _shows(prompt, message):
            row.notes[TEXT_LEFT_OUT] = f"message {number + 1}"
    if chat.tools and not _lists_tools(prompt, chat.tools):
        row.notes[TOOLS_LEFT_OUT] = ""


def _lists_tools(prompt: str, tools: list[Any]) -> bool:
    return all(tool["function"]["name"] in prompt for tool in tools)


def _shows(prompt: str, message: Message) -> bool:
    text = message["content"].strip()
    # Some templates write a tool's result as a JSON string.
    pieces = map(str.strip, text.split(PICTURE))
    return all(piece in prompt for piece in pieces) or (message["role"] == "tool" and to_json(text)[1:-1] in prompt)
