"""Turns a row of a known shape into a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.kinds import RowKind
from crucible_hydra.data.shapes import cells, spellings
from crucible_hydra.data.shapes.columns import Shape
from crucible_hydra.data.shapes.fields import (
    MEDIA,
    Fields,
    UnreadField,
    as_list,
    as_text,
    cached_plain_name,
    is_media,
)
from crucible_hydra.data.shapes.messages import (
    is_messages,
    normalize_messages,
    normalize_tools,
    written_messages,
)
from crucible_hydra.errors import BrokenRowError

_BEGUN = (
    "The chat's last message is taken for a begun answer, which the model continues\n"
    "If it is the whole answer, name the reference's column in data.ignore_fields."
)


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    """For a pair, these end with the chosen answer."""
    tools: list[Any] | None = None
    text: str | None = None
    """A plain document, in place of messages."""
    subject: str | None = None
    """What a prompt template was filled with, so that rewording the template keeps the held-out split."""
    rejected: list[Message] | None = None
    """What stands in place of the chosen answer."""
    chosen_length: int = 0
    """How many of the messages are the chosen answer."""
    conversational: bool = False
    """The file gave the prompt as messages."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Those that do not hold the prompt, as written."""
    marked_bad_by: str | None = None
    """The column that says that the answer is not to be imitated."""
    label: float | None = None
    begun: str | None = None
    """The start of the answer, which the prompt holds. It is not among the messages."""
    references: list[str] | None = None
    """The items of an answer that is a list, any of which may be right."""
    notes: dict[str, str] = field(default_factory=dict)
    unread: list[UnreadField] = field(default_factory=list)


class RowReader:
    """Takes each column out as it uses it, so that a column has one use and what is left was not read."""

    def __init__(self, shape: Shape, row: Fields, kind: RowKind) -> None:
        self._shape = shape
        self._kind = kind
        self._is_transcript = False
        self._left = row
        self._chat = Conversation()

    def read(self) -> Conversation:
        chat = self._chat
        if self._shape.form == "document":
            chat.text = self._take_text("text")
            return chat
        self._read_messages()
        if self._left:
            self._add_context()
            self._read_verdict()
        return chat

    def _read_messages(self) -> None:
        answer = self._left.get(self._shape.answer or "")
        self._chat.messages = self._prompt()
        if answer is not None:
            self._add_answer(answer)

    def _prompt(self) -> list[Message]:
        shape = self._shape
        if shape.template:
            values = {name: as_text(self._left.pop(name, None), repr(name)) for name in shape.template.fields}
            self._chat.subject = "\n".join(values[name] for name in sorted(values))
            return [{"role": "user", "content": shape.template.fill(values)}]
        assert shape.prompt
        value = self._left.pop(shape.prompt)
        if shape.form == "chat":
            self._chat.conversational = True
            return normalize_messages(value, self._chat.unread, shape.rules)
        if shape.answer in (*spellings.INSTRUCTION_EXTRAS, "history"):
            self._left.pop(shape.answer, None)
        if shape.rules > 1 and is_media(shape.prompt, value):
            raise BrokenRowError(
                f"{shape.prompt!r} {MEDIA}; to train on its text as it is, set data.prompt_field=null and "
                f"data.prompt_template=\"'{{{shape.prompt}}}'\""
            )
        question = self._request(value) or self._messages(value, "user") or self._transcript(value)
        self._chat.conversational = question is not None
        question = question or [{"role": "user", "content": as_text(value, repr(shape.prompt))}]
        extras = [self._take_text(name) for name in shape.extras]
        if shape.rules > 1 and len(question) > 1 and question[-1]["role"] == "assistant" and len(question[-1]) == 2:
            self._chat.begun = question.pop()["content"] or None
        if any(extras):
            question[-1]["content"] = "\n\n".join(text for text in (question[-1]["content"], *extras) if text.strip())
        return [*self._history(), *as_context(question)]

    def _transcript(self, value: Any) -> list[Message] | None:
        """A transcript that ends in an answer is a text to ask about, except in a pair, where it is cut anywhere."""
        turns = cells.transcript(value) if self._shape.rules > 1 else None
        if not turns or turns[-1]["role"] != "assistant" or (turns[-1]["content"] and not self._shape.rejected):
            return None
        self._is_transcript = True
        return turns

    def _request(self, value: Any) -> list[Message] | None:
        """A prompt written as a request, with `messages` and perhaps `tools`."""
        value = written_messages(value) or value
        if not isinstance(value, Mapping) or not any(cached_plain_name(key) == "messages" for key in value):
            return None
        request = Fields(value, "the prompt")
        if not is_messages(request.get("messages")):
            return None
        messages = normalize_messages(request.pop("messages"), self._chat.unread, self._shape.rules)
        for name in spellings.CONTEXT.intersection(request):
            if self._left.setdefault(name, request[name]) == request[name]:
                del request[name]
        request.close(self._chat.unread, "the prompt")
        return messages

    def _add_answer(self, value: Any) -> None:
        shape, chat = self._shape, self._chat
        assert shape.answer
        is_reference = shape.rules > 1 and not self._kind.answers
        if is_reference and (truth := cells.nested(self._left, f"{shape.answer}.ground_truth")) is not None:
            value = truth
        references = cells.alternatives(value) if shape.rules > 1 else None
        if is_reference and references == []:
            value = ""
        if shape.form == "chat" and chat.messages and (last := chat.messages[-1])["role"] == "assistant":
            if is_reference and value != "" and cells.is_begun(last, references or [as_text(value, "the answer")]):
                chat.begun, chat.notes[_BEGUN] = chat.messages.pop()["content"], ""
            elif shape.needs_answer and last["content"] != value:
                raise BrokenRowError(f"the chat ends with an answer, so {shape.answer!r} cannot be its answer too")
            else:
                return
        if shape.needs_answer or value != "":
            self._left.pop(shape.answer, None)
            chat.references = references
            chat.messages += self._after_prompt(self._answer(shape.answer, value))

    def _after_prompt(self, answer: list[Message]) -> list[Message]:
        """The space after a transcript's `Assistant:` is no part of the answer."""
        if self._is_transcript and not self._chat.begun:
            answer[0]["content"] = answer[0]["content"].removeprefix(" ")
        return answer

    def _read_verdict(self) -> None:
        """In a label, 0 and 1 may as well number classes. Beside picked columns, a `weight` may be a parcel's."""
        meanings: dict[str, tuple[str, ...]] = dict.fromkeys(spellings.VERDICTS, ("false", "true"))
        if self._chat.conversational or not self._shape.picked:
            meanings |= dict.fromkeys(spellings.SWITCHES, ("false", "true", "0", "1", "0.0", "1.0"))
        for column, words in meanings.items() if not self._chat.rejected else ():
            if (word := str(self._left.get(column)).strip().lower()) in words:
                del self._left[column]
                self._chat.marked_bad_by = column if word in words[::2] else self._chat.marked_bad_by

    def _answer(self, column: str, value: Any) -> list[Message]:
        return self._messages(value, "assistant") or [{"role": "assistant", "content": as_text(value, repr(column))}]

    def _messages(self, value: Any, role: str) -> list[Message] | None:
        """A prompt or an answer is text (None here), a message, or a list of messages."""
        written = written_messages(value)
        if isinstance(found := written or value, Mapping):
            sharegpt = spellings.ROLES.get(cached_plain_name(str(found.get("from")))) == role and "value" in found
            openai = found.get("role") == role and ("content" in found or "tool_calls" in found)
            found = [found] if sharegpt or openai else None
        if not is_messages(found):
            return None
        unread: list[UnreadField] = []
        messages = normalize_messages(found, unread, self._shape.rules)
        # Text that holds a finished chat is a transcript, to be asked about or to be written.
        misplaced = messages[-1]["role"] == "assistant" if role == "user" else messages[0]["role"] != "assistant"
        if written and misplaced and not self._shape.rejected:
            return None
        self._chat.unread += unread
        return messages

    def _history(self) -> list[Message]:
        """Alpaca's earlier turns, as [question, answer] pairs."""
        history = self._left.pop("history", "")
        if isinstance(history, str) and history.lstrip().startswith("["):
            history = as_list(history, "'history'")
        if isinstance(history, str) and not history.strip():
            return []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BrokenRowError(
                "'history' must be a list of [question, answer] pairs; if it is something else, say what the prompt "
                "holds with data.prompt_template"
            )
        roles = ("user", "assistant")
        return normalize_messages(
            [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
        )

    def _add_context(self) -> None:
        chat = self._chat
        column = next((column for column in spellings.SYSTEMS if column in self._left), None)
        if column and not any(message["role"] == "system" for message in chat.messages):
            chat.messages = with_system(chat.messages, self._system(column))
        if column := next((column for column in spellings.TOOLS if self._left.get(column)), None):
            chat.tools = normalize_tools(self._left.pop(column), chat.unread, self._shape.rules)

    def _system(self, column: str) -> str | None:
        value = self._left.pop(column)
        if isinstance(value, list) and value and all(isinstance(part, Mapping) and "text" in part for part in value):
            value = {"parts": value}
        if isinstance(value, Mapping) and "parts" in value:
            value = normalize_messages([{**value, "role": "system"}], self._chat.unread)[0]["content"]
        return text if (text := as_text(value, repr(column))).strip() else None

    def _take_text(self, column: str) -> str:
        return as_text(self._left.pop(column, ""), repr(column))


def as_context(messages: list[Message]) -> list[Message]:
    """With no answer among them trained."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def with_shots(messages: list[Message], data: DataConfig) -> list[Message]:
    """With the examples of `data.shots` after the system message. `with_chosen_shots` must have chosen them."""
    if not data.shots:
        return messages
    assert isinstance(data.shots, list)
    start = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    shown: list[Message] = []
    for shot in data.shots:
        shown += [{"role": "user", "content": shot.prompt}, {"role": "assistant", "content": shot.answer, "weight": 0}]
    return [*messages[:start], *shown, *messages[start:]]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A row's own system message wins."""
    if not system or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]
