"""Turns a row of a known shape into a conversation, and keeps account of the fields that it did not read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.data import spellings
from crucible_hydra.data.chat.messages import (
    Message,
    as_list,
    as_text,
    is_messages,
    normalize_messages,
    normalize_tools,
    plain_keys,
)
from crucible_hydra.data.files.rows import BrokenRowError
from crucible_hydra.data.shapes import Shape

_TRANSCRIPT_ROLE = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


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


def read_row(shape: Shape, row: Mapping[str, Any]) -> Conversation:
    """`row` is keyed by plain names."""
    if missing := [column for column in shape.columns if column not in row]:
        raise BrokenRowError(f"{missing[0]!r} is missing or null; the row has {', '.join(row) or 'no values'}")
    return _RowReader(shape, row).read()


class _RowReader:
    """Takes each column out as it uses it, so that a column has one use and what is left was not read."""

    def __init__(self, shape: Shape, row: Mapping[str, Any]) -> None:
        self._shape = shape
        self._left = dict(row)
        self._chat = Conversation()

    def read(self) -> Conversation:
        shape, chat = self._shape, self._chat
        if shape.form == "document":
            chat.text = as_text(self._left.pop("text"), "'text'")
            return chat
        if shape.rejected:
            self._read_pair()
        else:
            answer = self._left.get(shape.answer or "")
            chat.messages = self._prompt()
            if answer is not None:
                self._add_answer(answer)
        self._add_context()
        return chat

    def _prompt(self) -> list[Message]:
        shape = self._shape
        values = {}
        if shape.template:
            values = {name: as_text(self._left.get(name), repr(name)) for name in shape.template.fields}
        for name in (*values, shape.answer or ""):
            self._left.pop(name, None)
        if shape.template:
            self._chat.subject = "\n".join(values[name] for name in sorted(values))
            return [{"role": "user", "content": shape.template.fill(values)}]
        assert shape.prompt
        value = self._left.pop(shape.prompt)
        if shape.form == "chat":
            self._chat.conversational = True
            return normalize_messages(value)
        if isinstance(value, Mapping) and is_messages((request := plain_keys(value, "the prompt")).get("messages")):
            value = request.pop("messages")
            self._left = request | self._left
        question = self._messages(value, "user")
        self._chat.conversational = question is not None
        question = question or [{"role": "user", "content": as_text(value, repr(shape.prompt))}]
        if shape.form == "instruction":
            extras = [self._take_text(name) for name in spellings.INSTRUCTION_EXTRAS]
            question[-1]["content"] = "\n\n".join(text for text in (question[-1]["content"], *extras) if text.strip())
        return [*self._history(), *_as_context(question)]

    def _add_answer(self, value: Any) -> None:
        messages, column = self._chat.messages, self._shape.answer
        assert column
        if self._shape.form == "chat" and messages and messages[-1]["role"] == "assistant":
            if self._shape.needs_answer:
                raise BrokenRowError(f"the chat ends with an answer, so {column!r} cannot be its answer too")
            return
        messages += self._answer(column, value)

    def _read_pair(self) -> None:
        shape, chat = self._shape, self._chat
        assert shape.answer and shape.rejected
        values = {name: self._left.pop(name) for name in (shape.answer, shape.rejected)}
        chosen, rejected = (self._answer(name, value) for name, value in values.items())
        if shape.form == "shared start" and all(len(answer) == 1 for answer in (chosen, rejected)):
            chosen, rejected = _split_texts(chosen[0]["content"], rejected[0]["content"])
        else:
            chat.conversational = True
        if shape.form == "shared start" or all(_has_question(answer) for answer in (chosen, rejected)):
            shared = _shared_length(chosen[:-1], rejected[:-1])
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._prompt()
            if prompt[-1:] == chosen:
                prompt.pop()
        chat.messages = [*_as_context(prompt), *chosen]
        chat.rejected, chat.chosen_length = rejected, len(chosen)

    def _answer(self, column: str, value: Any) -> list[Message]:
        return self._messages(value, "assistant") or [{"role": "assistant", "content": as_text(value, repr(column))}]

    def _messages(self, value: Any, role: str) -> list[Message] | None:
        """A prompt or an answer is text (None here), a message, or a list of messages."""
        if isinstance(value, Mapping):
            is_message = value.get("role") == role and ("content" in value or "tool_calls" in value)
            return normalize_messages([value]) if is_message or {"from", "value"} <= value.keys() else None
        return normalize_messages(value) if is_messages(value) else None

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
        system = next((self._take_text(column) for column in spellings.SYSTEMS if column in self._left), "")
        if system.strip():
            chat.messages = with_system(chat.messages, system)
        chat.tools = normalize_tools(self._left.get("tools") or self._left.get("functions"))

    def _take_text(self, column: str) -> str:
        return as_text(self._left.pop(column, ""), repr(column))


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _has_question(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "user") and len(messages) > 1


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _split_texts(*texts: str) -> list[list[Message]]:
    """Two texts that start with their prompt, as chats. The prompt ends between words."""
    if all(_TRANSCRIPT_ROLE.match(text) for text in texts):
        turns = [_TRANSCRIPT_ROLE.split(text)[1:] for text in texts]
        return [
            normalize_messages([{"role": role, "content": text} for role, text in zip(t[::2], t[1::2], strict=True)])
            for t in turns
        ]
    start = texts[0][: _shared_length(*texts)]
    end = max(start.rfind(" "), start.rfind("\n"))
    end = len(start) if end < 0 and not start.isascii() else max(end, 0)  # Some scripts have no spaces.
    return [[{"role": "user", "content": start[:end]}, {"role": "assistant", "content": text[end:]}] for text in texts]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A row's own system message wins."""
    if not system or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]
