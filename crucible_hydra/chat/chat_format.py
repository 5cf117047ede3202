"""A model's way of writing a chat: its tokenizer, its template and the tokens that end a turn."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from crucible_hydra.chat.dialect import ANSWER, CALL, QUESTION, RESULT, USE_ANOTHER_TEMPLATE, Dialect
from crucible_hydra.chat.encoder import Encoder, escape_token, pack, unpack
from crucible_hydra.chat.images import ImageLayout, image_layout
from crucible_hydra.chat.messages import Message, split_reasoning, to_json
from crucible_hydra.chat.model_files import ModelFiles, load_model_files
from crucible_hydra.chat.reply import THOUGHT_MARK, Reply, ReplyParser
from crucible_hydra.chat.template import PICTURE, Template, read_template, refuse_unused
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import BrokenRowError, ConfigError
from crucible_hydra.tinker.images import ImageChunk

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
ANSWER_TOKENS = 256
THINKING_TOKENS = 4096
_OPEN_THOUGHT = re.compile(r"<think>(\n?)\Z")
_USUAL_OPENING_TOKENS = 32


@dataclass(frozen=True)
class Chat:
    """A conversation made safe for the template, in our form and in the template's."""

    messages: list[Message]
    adapted: list[Message]
    tools: list[Any] | None
    control_tokens: list[str] = field(default_factory=list)
    """The control tokens that its text spells, which are trained as text."""

    @property
    def pictures(self) -> list[Any]:
        return [picture for message in self.messages for picture in message.get("images", ())]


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
        self._template = Template(self.template, files.special_tokens | arguments, today)
        self.variables = self._template.names
        refuse_unused(arguments, self.variables)
        self._splits_at_thought = "</think>" in self.template
        self._dialect = Dialect.of(self._template)
        self._end_of_turn, self._end_of_call = self._find_endings(files.end_tokens)
        endings = [self.encoder.control_ids[token] for token in (self._end_of_turn, self._end_of_call)]
        self.stop_tokens: Sequence[int] = tuple(dict.fromkeys([*endings, *files.end_tokens]))
        self._stop_texts = [self.decode([token]) for token in self.stop_tokens]
        self._control_texts = {index: token for token, index in self.encoder.control_ids.items()}
        self.tokenizer_fingerprint = files.fingerprint
        pinned_date = today if "strftime_now" in self.variables else None
        identity = [files.fingerprint, self.template, arguments, pinned_date, self.stop_tokens]
        if list_tools and self._dialect.call_style and "tools" not in self.variables:
            call = self._probe(_calling("tool_name", {"parameter": "value"}))
            self._template.example_call = call.rpartition("</think>")[2].removesuffix(self._end_of_call).strip()
            identity.append(self._template.example_call)
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, self._recipe

    @cached_property
    def thinks(self) -> bool:
        """Whether the prompt leaves the model to reason before it answers."""
        prompt, answer = self._open_turn(
            self.prepare([QUESTION, ANSWER | {"reasoning_content": "probe thought"}], None), 1
        )
        return "probe thought" in answer or bool(_OPEN_THOUGHT.search(prompt))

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
                text = self._left_open(chat)
            else:
                text = self._template.render(chat.adapted, chat.tools, prompt=True)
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
            calling = bool(new) and new[0]["role"] == "tool"
            stand_in = _calling(new[0]["name"], call_id=new[0]["tool_call_id"]) if calling else ANSWER
            chat = self.prepare([QUESTION, stand_in, *new], list(tools) if tools else None)
            mark = "probe value" if calling else ANSWER["content"]
            opening, own = self.turn(chat, 1)
            own_end = own.rpartition(mark)[2]
            expected = next(filter(own_end.endswith, self._stop_texts))
            rest = self._template.render(chat.adapted, chat.tools, prompt=True).split(mark, opening.count(mark) + 1)[-1]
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
        pair = (_calling(name), _calling(name, {})) if name else (_calling("first"), _calling("second"))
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
        chat = Chat(messages, self._dialect.adapt_all(messages), tools, found)
        if pictures := chat.pictures:
            token = self._layout.token
            if self._template.render(chat.adapted, tools, prompt=False).count(token) != len(pictures):
                raise BrokenRowError("the chat template leaves out a picture; put it in a user's message")
        return chat

    def turn(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt that sampling would use before an assistant message, and what the model should write then."""
        prompt, answer = self._open_turn(chat, index)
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
        return ReplyParser(self.template, self._probe(CALL))

    @cached_property
    def _turn_openers(self) -> set[str]:
        """The text that comes before an assistant's turn, after a question and after a tool's result."""
        openers = set()
        for messages in ([QUESTION], [QUESTION, CALL, RESULT]):
            with suppress(BrokenRowError):
                chat = self.prepare(messages, None).adapted
                closed, opened = (self._template.render(chat, None, prompt=prompt) for prompt in (False, True))
                closed, opened = (text.rpartition(messages[-1]["content"])[2] for text in (closed, opened))
                opener = THOUGHT_MARK.split(opened.removeprefix(closed))[0].strip()
                openers.add(opener or THOUGHT_MARK.split(opened)[0].strip())
        return openers - {""}

    def _begun_turn(self, prompt: Sequence[int]) -> str:
        """What the prompt holds of the assistant's turn: an opened thought, a forced call or a begun answer."""
        for size in (_USUAL_OPENING_TOKENS, len(prompt)):
            text = self.decode(prompt[-size:])
            if starts := [text.rindex(opener) + len(opener) for opener in self._turn_openers if opener in text]:
                if not any(stop in text[max(starts) :] for stop in self._stop_texts):
                    return text[max(starts) :].lstrip()
                break
        return opened[0] if (opened := _OPEN_THOUGHT.search(text)) else ""

    def _left_open(self, chat: Chat) -> str:
        last, index = chat.messages[-1], len(chat.messages) - 1
        prompt = self._template.render(chat.adapted[:index], chat.tools, prompt=True)
        key = "content" if last["content"] or not last.get("reasoning_content") else "reasoning_content"
        if not last[key] or (last[key].startswith("<think>") and "</think>" not in last[key]):
            return prompt + str(
                last[key].removeprefix("<think>").lstrip() if _OPEN_THOUGHT.search(prompt) else last[key]
            )
        # The mark shows where the text ends, and keeps the template from trimming it.
        marked = [*chat.messages[:index], last | {key: last[key] + "probe end"}]
        answer = self._open_turn(Chat(marked, self._dialect.adapt_all(marked), chat.tools), index)[1]
        if "probe end" not in answer:
            raise BrokenRowError("the chat template has no place for the begun reasoning; give it as the content")
        return prompt + answer.rpartition("probe end")[0]

    def _open_turn(self, chat: Chat, index: int) -> tuple[str, str]:
        history = chat.adapted[:index]

        def render(last: Message) -> str:
            return self._template.render([*history, last], chat.tools, prompt=False)

        prompt = self._template.render(history, chat.tools, prompt=True)
        opened = _OPEN_THOUGHT.search(prompt)

        def follows_prompt(whole: str) -> bool:
            # Nemotron Nano v2 opens a thought, then pastes the message, which has no thought or opens its own.
            rest = whole[len(prompt) :]
            unclosed = opened and ("</think>" not in rest or rest.lstrip().startswith("<think>"))
            return whole.startswith(prompt) and not unclosed

        if follows_prompt(whole := render(chat.adapted[index])):
            return prompt, whole[len(prompt) :]
        # With thinking off, the prompt has already closed the reasoning.
        reasoning, content = split_reasoning(chat.messages[index])
        bare = {key: value for key, value in chat.messages[index].items() if key != "reasoning_content"}
        if reasoning and follows_prompt(
            whole := render(self._dialect.adapt_all([*chat.messages[:index], bare | {"content": content}])[-1])
        ):
            return prompt, whole[len(prompt) :]
        # The template writes the context differently once it is answered: take only the answer from that version.
        context = render(ANSWER).rpartition(ANSWER["content"])[0]
        if not context or not whole.startswith(context):
            raise BrokenRowError(
                "the chat template's prompt does not lead to its answer, so the tokens to train cannot be found; "
                "give another template with model.chat_template=FILE"
            )
        answer = whole[len(context) :]
        if opened:
            answer = f"{reasoning}{opened[1]}</think>{opened[1] * 2}{answer}"
        return prompt, answer

    def _find_endings(self, declared: Sequence[int]) -> tuple[str, str]:
        """The control tokens that end an answer and a tool call. `declared` are the model's own end tokens."""
        controls = self.encoder.control_pattern.findall
        closing = controls(self._after_probe_answer())
        closing = [token for token in closing if self.encoder.control_ids[token] in declared] or closing
        # Some templates close a turn only by opening the next.
        end = next(iter(closing or self._openers(ANSWER, QUESTION)), self.end_of_text)
        if end not in self.encoder.control_ids:
            raise ConfigError(
                "Neither the chat template nor the tokenizer has a token that ends an answer, so the model could not "
                "learn to stop. Set eos_token in the model's tokenizer_config.json."
            )
        call = self._probe(CALL).rstrip()
        if not call or end in call:
            return end, end
        if not closing:
            return end, next(iter(self._openers(CALL, RESULT)), end)
        # A token that closes each of several calls does not close the turn.
        twice = self._probe(CALL | {"tool_calls": CALL["tool_calls"] * 2})
        return end, next((token for token in controls(call) if call.endswith(token) and twice.count(token) < 2), end)

    def _after_probe_answer(self) -> str:
        try:
            _, found, tail = self._open_turn(self.prepare([QUESTION, ANSWER], None), 1)[1].partition(ANSWER["content"])
            if not found:
                raise BrokenRowError("it does not write the answer")
        except BrokenRowError as error:
            raise ConfigError(
                f"The chat template fails on one question and answer: {error}. "
                "Check model.template_args, or give a working one with model.chat_template=FILE."
            ) from None
        return tail

    def _probe(self, answer: Message) -> str:
        with suppress(BrokenRowError):
            return self._open_turn(self.prepare([QUESTION, answer], None), 1)[1]
        return ""

    def _openers(self, answer: Message, following: Message) -> list[str]:
        """The control tokens that appear between two messages once the second is added."""
        with suppress(BrokenRowError):
            chat = self.prepare([QUESTION, answer, following], None).adapted
            before, after = (self._template.render(part, None, prompt=False) for part in (chat[:2], chat))
            closed, opened = (
                text.rpartition("probe")[2] for text in (before, after.rpartition(following["content"])[0])
            )
            return [token for token in self.encoder.control_pattern.findall(opened) if token not in closed]
        return []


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


def _calling(name: str, arguments: dict[str, Any] | None = None, call_id: str = "probe0001") -> Message:
    function = {"name": name, "arguments": {"key": "probe value"} if arguments is None else arguments}
    return CALL | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def _hide_mention(message: Message) -> Message:
    """Keeps as text a `</think>` that ends no reasoning, at which the template would cut the answer."""
    content = message["content"]
    if message["role"] != "assistant" or "</think>" not in content or split_reasoning(message)[1] != content:
        return message
    return message | {"content": content.replace("</think>", escape_token("</think>"))}
