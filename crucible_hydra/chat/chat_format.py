"""A model's way of writing a chat: its tokenizer, its template and the tokens that end a turn."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from crucible_hydra.chat.dialect import ANSWER, CALL, QUESTION, USE_ANOTHER_TEMPLATE, calling
from crucible_hydra.chat.encoder import Encoder, escape_token, pack, unpack
from crucible_hydra.chat.images import ImageLayout, image_layout
from crucible_hydra.chat.messages import Message, split_reasoning, to_json
from crucible_hydra.chat.model_files import ModelFiles, load_model_files
from crucible_hydra.chat.reply import Reply, ReplyParser
from crucible_hydra.chat.template import PICTURE, Template, read_template, refuse_unused, with_tool_list
from crucible_hydra.chat.turns import OPEN_THOUGHT, Chat, Turns
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import BrokenRowError
from crucible_hydra.tinker.images import ImageChunk

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
ANSWER_TOKENS = 256
THINKING_TOKENS = 4096
_USUAL_OPENING_TOKENS = 32


class ChatFormat:
    """Writes chats as prompts and answers for one model, and reads its answers. Safe to share between threads."""

    def __init__(
        self, files: ModelFiles, template: str | None, arguments: dict[str, Any], today: date, list_tools: bool = True
    ) -> None:
        self._recipe = (files, template, arguments, today, list_tools)
        self.encoder = Encoder(files.tokenizer, files.special_tokens.values())
        self.is_plain = template is None
        self.end_of_text = files.special_tokens.get("eos_token", "")
        bos = files.special_tokens.get("bos_token", "")
        self.start_of_text = bos if bos and files.tokenizer.encode("a").tokens[:1] == [bos] else ""
        self.template = template or ("{{ bos_token }}" if self.start_of_text else "") + PLAIN_TEMPLATE
        self.full_template = self.template
        """With the list of tools, if we add one: what another program needs to write the same prompts."""
        self._turns = Turns(Template(self.template, files.special_tokens | arguments, today))
        self.variables = self._turns.template.names
        refuse_unused(arguments, self.variables)
        self._splits_at_thought = "</think>" in self.template
        self._end_of_turn, self._end_of_call = self._turns.endings(self.encoder, files.end_tokens, self.end_of_text)
        endings = [self.encoder.control_ids[token] for token in (self._end_of_turn, self._end_of_call)]
        self.stop_tokens: Sequence[int] = tuple(dict.fromkeys([*endings, *files.end_tokens]))
        self._stop_texts = [self.decode([token]) for token in self.stop_tokens]
        self._control_texts = {index: token for token, index in self.encoder.control_ids.items()}
        self.tokenizer_fingerprint = files.fingerprint
        pinned_date = today if "strftime_now" in self.variables else None
        identity = [files.fingerprint, self.template, arguments, pinned_date, self.stop_tokens]
        if list_tools and self._turns.dialect.call_style and "tools" not in self.variables:
            call = self._turns.probe(calling("tool_name", {"parameter": "value"}))
            example = call.rpartition("</think>")[2].removesuffix(self._end_of_call).strip()
            self.full_template = with_tool_list(self.template, example, as_parts=self._turns.template.needs_parts)
            self._turns = Turns(Template(self.full_template, files.special_tokens | arguments, today))
            identity.append(example)
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, self._recipe

    @cached_property
    def thinks(self) -> bool:
        """Whether the prompt leaves the model to reason before it answers."""
        chat = self._turns.chat([QUESTION, ANSWER | {"reasoning_content": "probe thought"}])
        prompt, answer = self._turns.split(chat, 1)
        return "probe thought" in answer or bool(OPEN_THOUGHT.search(prompt))

    def max_tokens(self, configured: int | None) -> int:
        """The longest answer to sample: as configured, or else what fits this model."""
        return configured or (THINKING_TOKENS if self.thinks else ANSWER_TOKENS)

    def prompt_tokens(
        self, messages: Sequence[Message], tools: Sequence[Any] | None = None, *, continue_last: bool = True
    ) -> list[int]:
        """A last message that is the assistant's, and calls no tool, is left open for the model to continue."""
        with _writing_prompt():
            chat = self.prepare(list(messages), list(tools) if tools else None)
            for index, message in enumerate(chat.messages):
                if index and "tool_calls" in message:
                    self.turn(chat, index)  # Raises if the template drops a call.
            last = chat.messages[-1] if len(chat.messages) > 1 else QUESTION
            if continue_last and last["role"] == "assistant" and "tool_calls" not in last:
                text = self._turns.left_open(chat)
            else:
                text = self._turns.prompt(chat)
            text.encode()
        return self._with_pictures(unpack(self.encoder.encode(text)), chat)

    def reply(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        tools: Sequence[Any] | None = None,
        *,
        finished: bool | None = None,
        partial: bool = False,
    ) -> Reply:
        """Reads the tokens sampled after `prompt`, with whatever the prompt holds of the same turn.

        Calls are read only if `tools` is a list, which may be empty. `finished` defaults to whether the tokens end
        the turn. With `partial`, more tokens are to come, and the reply has only what those cannot change.
        """
        stop = tokens[-1] if len(tokens) and tokens[-1] in self.stop_tokens else None
        tokens = tokens if stop is None else tokens[:-1]
        turn = text = self.decode(tokens)
        if self.is_plain:  # That space belongs to "Assistant: ".
            turn = text = text.removeprefix(" ")
        if begun := self._begun_turn(prompt):
            # SentencePiece drops the space at the start of a text, so the tokens are decoded after another.
            turn = begun + self.decode([*prompt[-1:], *tokens]).removeprefix(self.decode(prompt[-1:]))
        return self._parser.parse(
            turn,
            text,
            tools,
            begun=begun,
            finished=stop is not None if finished is None else finished,
            partial=partial,
            awaits_result=self._end_of_call != self._end_of_turn
            and stop == self.encoder.control_ids[self._end_of_call],
            control_tokens=[self._control_texts[token] for token in self._control_texts.keys() & set(tokens)],
        )

    def extend(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
    ) -> list[int]:
        """The next prompt: this one, the sampled tokens as they are, and then tools' results or a user's turn.

        The messages are rendered after a stand-in for the sampled turn, so a template cannot rewrite the history.
        """
        with _writing_prompt():
            new, calls = [dict(message) for message in messages], self.reply(prompt, tokens, tools or []).calls
            for number, result in enumerate(message for message in new if message["role"] == "tool"):
                call = calls[number] if number < len(calls) else None
                result.setdefault("name", call.name if call else "unknown")
                result["tool_call_id"] = (call and call.id) or result.get("tool_call_id", f"call{number:05d}")
            has_results = bool(new) and new[0]["role"] == "tool"
            stand_in = calling(new[0]["name"], call_id=new[0]["tool_call_id"]) if has_results else ANSWER
            chat = self.prepare([QUESTION, stand_in, *new], list(tools) if tools else None)
            mark = "probe value" if has_results else ANSWER["content"]
            opening, own = self.turn(chat, 1)
            own_end = own.rpartition(mark)[2]
            expected = next(filter(own_end.endswith, self._stop_texts))
            rest = self._turns.prompt(chat).split(mark, opening.count(mark) + 1)[-1]
            rest = rest.removeprefix(own_end.removesuffix(expected))
            texts = [text.strip() for message in chat.messages[2:] for text in message["content"].split(PICTURE)]
            if any(text not in rest and to_json(text)[1:-1] not in rest for text in texts):
                raise BrokenRowError(f"the chat template leaves out a tool's result; {USE_ANOTHER_TEMPLATE}")
            rest.encode()
        # The model has written the end of its turn, though a template may spell it otherwise in a history.
        if (closing := self.encoder.control_pattern.match(rest)) and self.decode(tokens[-1:]) in (expected, closing[0]):
            rest = rest[closing.end() :]
        return [*prompt, *tokens, *self._with_pictures(unpack(self.encoder.encode_continuation(rest)), chat)]

    def begin_call(self, prompt: Sequence[int], name: str | None = None) -> list[int]:
        """The prompt, followed by the start of a call to the tool `name` or to any tool."""
        pair = (calling(name), calling(name, {})) if name else (calling("first"), calling("second"))
        with _writing_prompt():
            turns = [self.turn(self.prepare([QUESTION, call], None), 1)[1] for call in pair]
        pairs = zip(*(unpack(self.encoder.encode_continuation(turn)) for turn in turns), strict=False)
        return [*prompt, *(token for token, _ in takewhile(lambda both: both[0] == both[1], pairs))]

    def answer_tokens(self, text: str) -> list[int]:
        """What follows the prompt when the model gives just this answer, as training would write it."""
        with _writing_prompt():
            turn = self.turn(self.prepare([QUESTION, ANSWER | {"content": text}], None), 1)[1]
        return unpack(self.encoder.encode_continuation(turn))

    def image_chunk(self, picture: Any) -> ImageChunk:
        return ImageChunk(picture.digest, self._layout.length(picture.size), picture.read)

    def with_images(self, tokens: bytes, chat: Chat) -> bytes:
        """Packed tokens of this chat, or of its start, with each picture's ids in place of the template's token."""
        return pack(self._with_pictures(unpack(tokens), chat)) if chat.pictures else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.encoder.decode(tokens)

    def prepare(self, messages: list[Message], tools: list[Any] | None) -> Chat:
        found: list[str] = []
        escape, needs_escape = self.encoder.escape, self.encoder.needs_escape
        # Most messages are only a role and harmless text.
        messages = [escape(m, found) if len(m) > 2 or needs_escape(m["content"]) else m for m in messages]
        if self._splits_at_thought:
            messages = [_hide_mention(message) for message in messages]
        tools = escape(tools, found)
        chat = self._turns.chat(messages, tools, found)
        if pictures := chat.pictures:
            token = self._layout.token
            if self._turns.template.render(chat.adapted, tools, prompt=False).count(token) != len(pictures):
                raise BrokenRowError("the chat template leaves out a picture; put it in a user's message")
        return chat

    def turn(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt that sampling would use before an assistant message, and what the model should write then."""
        prompt, answer = self._turns.split(chat, index)
        calls = [call["function"]["name"] for call in chat.messages[index].get("tool_calls", ())]
        if dropped := [name for name in calls if answer.count(name) < calls.count(name)]:
            raise BrokenRowError(
                f"the chat template drops a call to {dropped[0]}; put each call in a message of its own with no "
                f"text, {USE_ANOTHER_TEMPLATE}"
            )
        ends = [at + len(stop) for stop in self._stop_texts if (at := answer.find(stop)) >= 0]
        if ends:
            return prompt, answer[: min(ends)]
        return prompt, answer + (self._end_of_call if calls else self._end_of_turn)

    @cached_property
    def _layout(self) -> ImageLayout:
        return image_layout(self._recipe[0])

    def _with_pictures(self, tokens: list[int], chat: Chat) -> list[int]:
        if not chat.pictures:
            return tokens
        mark, chunks = self.encoder.control_ids[self._layout.token], map(self.image_chunk, chat.pictures)
        return [found for token in tokens for found in (next(chunks).ids() if token == mark else [token])]

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.template, self._turns.probe(CALL))

    @cached_property
    def _turn_openers(self) -> set[str]:
        return self._turns.openers()

    def _begun_turn(self, prompt: Sequence[int]) -> str:
        """What the prompt holds of the assistant's turn: an opened thought, a forced call or a begun answer."""
        for size in (_USUAL_OPENING_TOKENS, len(prompt)):
            text = self.decode(prompt[-size:])
            if starts := [text.rindex(opener) + len(opener) for opener in self._turn_openers if opener in text]:
                if not any(stop in text[max(starts) :] for stop in self._stop_texts):
                    return text[max(starts) :].lstrip()
                break
        return opened[0] if (opened := OPEN_THOUGHT.search(text)) else ""


def load_chat_format(model: ModelConfig) -> ChatFormat:
    files = load_model_files(model.tokenizer, "model.tokenizer") if model.tokenizer else load_model_files(model.name)
    template = files.template if model.chat_template is None else read_template(Path(model.chat_template))
    arguments = {name: value for name, value in model.template_args.items() if value is not None}
    return ChatFormat(files, template, arguments, model.template_date or date.today(), model.list_tools)


@contextmanager
def _writing_prompt() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise BrokenRowError("The prompt is not valid Unicode text. Save or type it as UTF-8.") from None
    except BrokenRowError as error:
        raise BrokenRowError(f"Cannot write the prompt: {error}.") from None


def _hide_mention(message: Message) -> Message:
    """Keeps as text a `</think>` that ends no reasoning, at which the template would cut the answer."""
    content = message["content"]
    if message["role"] != "assistant" or "</think>" not in content or split_reasoning(message)[1] != content:
        return message
    return message | {"content": content.replace("</think>", escape_token("</think>"))}
