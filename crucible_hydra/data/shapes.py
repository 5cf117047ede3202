"""Recognises what a file's columns mean, and turns each row into a conversation."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crucible_hydra.config.schema import DataConfig
from crucible_hydra.data.chat.messages import (
    Message,
    as_list,
    as_text,
    is_messages,
    normalize_messages,
    normalize_tools,
)
from crucible_hydra.data.files.rows import BrokenRowError, plain_name
from crucible_hydra.errors import ConfigError, DataError

Row = Mapping[str, Any]
"""Keyed by plain column names."""

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("question", "answer"),
    ("question", "response"),
)
_SYSTEM_COLUMNS = ("system", "system_prompt")
_SHARED_COLUMNS = {*_SYSTEM_COLUMNS, "tools", "functions", "history"}
_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index|uuid|url|source|meta|metadata|timestamp|date|split)|unnamed.*|")
_COLUMN = r"[^\W\d][\w .-]*|\d+"
_PLACEHOLDER = re.compile(r"\{\{(?:" + _COLUMN + r")\}\}|\{(" + _COLUMN + r")\}")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    """A plain document, in place of messages."""
    subject: str | None = None
    """What a prompt template was filled with, so that rewording the template keeps the held-out split."""


@dataclass(frozen=True)
class Shape:
    columns: tuple[str, ...]
    """The columns that every row needs."""
    convert: Callable[[Row], Conversation] = field(compare=False)
    ignored: tuple[str, ...] = field(default=(), compare=False)
    """Columns that may hold content but that detection passed over."""

    def conversation(self, row: Row) -> Conversation:
        if missing := [column for column in self.columns if column not in row]:
            raise BrokenRowError(f"{missing[0]!r} is missing or null; the row has {', '.join(row) or 'no values'}")
        return self.convert(row)


class UnknownShapeError(DataError):
    """The columns do not say, or do not match the settings that say, which is the prompt and which the answer."""


class PromptTemplate:
    """`{column}` is replaced, once, and `{{word}}` gives `{word}`. Other braces, as in JSON, need no escape."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = tuple(dict.fromkeys(plain_name(name) for name in _PLACEHOLDER.findall(text) if name))
        if not self.fields:
            raise ConfigError("data.prompt_template names no column. Write one in braces, like 'Translate: {text}'.")

    def fill(self, values: Mapping[str, str]) -> str:
        return _PLACEHOLDER.sub(lambda match: values[plain_name(match[1])] if match[1] else match[0][1:-1], self._text)


def column_settings(data: DataConfig) -> list[str]:
    keys = ("prompt_field", "prompt_template", "completion_field")
    return [f"data.{key}" for key in keys if getattr(data, key) is not None]


def find_shape(written_columns: Collection[str], data: DataConfig) -> Shape:
    columns = [plain_name(column) for column in written_columns if column]
    try:
        return _configured_shape(columns, data) if column_settings(data) else _detected_shape(columns)
    except UnknownShapeError as error:
        found = ", ".join(repr(str(column)[:40]) for column in list(written_columns)[:20] if column)
        raise UnknownShapeError(f"has the columns {found}. {error}") from None


def _detected_shape(columns: list[str]) -> Shape:
    if chats := [column for column in _CHAT_COLUMNS if column in columns]:
        if len(chats) > 1:
            raise UnknownShapeError(f"Both {chats[0]} and {chats[1]} could be the chat: remove or rename one.")
        return Shape((chats[0],), partial(_chat, chats[0]))
    content = [column for column in columns if not _BOOKKEEPING.fullmatch(column) and column not in _SHARED_COLUMNS]
    pairs = [pair for pair in _PAIRS if set(pair) <= set(columns)]
    if ("instruction", "output") in pairs and ("input", "output") in pairs:
        pairs.remove(("input", "output"))
    if len(pairs) == 1:
        [(prompt, completion)] = pairs
        used = {prompt, completion, *(("input", "context") if prompt == "instruction" else ())}
        ignored = tuple(column for column in content if column not in used)
        return Shape((prompt, completion), partial(_pair, prompt, completion, True), ignored)
    if content == ["text"]:
        return Shape(("text",), lambda row: Conversation(text=as_text(row["text"], "'text'")))
    prompt, completion = pairs[0] if pairs else content[:2] if len(content) > 1 else ("COLUMN", "COLUMN")
    raise UnknownShapeError(
        f"Say which is the prompt and which the answer, for example: {_override('prompt_field', prompt)} "
        f"{_override('completion_field', completion)}\n"
        "data.prompt_template joins several columns. A table needs a header line that names its columns."
    )


def _configured_shape(columns: list[str], data: DataConfig) -> Shape:
    if data.prompt_template is not None and data.prompt_field is not None:
        raise ConfigError("data.prompt_field has no effect beside data.prompt_template. Set one of them to null.")
    if chat := next((column for column in _CHAT_COLUMNS if column in columns), None):
        advice = f"Its rows are chats in {chat!r}, on which {' and '.join(column_settings(data))} can have no effect: "
        advice += "set to null."
    else:
        advice = "Name one of them."

    def require(setting: str, name: str) -> str:
        if plain_name(name) not in columns:
            raise UnknownShapeError(f"data.{setting} names {name!r}, which is not among them. {advice}")
        return plain_name(name)

    def choose(setting: str, name: str | None, usual: set[str]) -> str:
        if name is not None:
            return require(setting, name)
        if len(candidates := usual.intersection(columns)) != 1:
            raise UnknownShapeError(advice if chat else f"Add data.{setting}=COLUMN to say which one to use.")
        return candidates.pop()

    answers = {completion for _, completion in _PAIRS}
    if data.prompt_template is not None:
        template = PromptTemplate(data.prompt_template)
        inputs = tuple(require("prompt_template", name) for name in template.fields)
        completion = choose("completion_field", data.completion_field, answers - set(inputs))
        return Shape((completion,), partial(_templated, template, completion))
    questions = {prompt for prompt, _ in _PAIRS} - ({"input"} if "instruction" in columns else set())
    prompt = choose("prompt_field", data.prompt_field, questions if questions & set(columns) else {"text"})
    completion = choose("completion_field", data.completion_field, answers - {prompt})
    if prompt == completion:
        raise UnknownShapeError(f"{prompt!r} cannot be both the prompt and the answer. Name two different columns.")
    return Shape((prompt, completion), partial(_pair, prompt, completion, data.prompt_field is None))


def _override(key: str, column: str) -> str:
    return f"data.{key}={column if column.isidentifier() else 'COLUMN'}"


def _chat(column: str, row: Row) -> Conversation:
    return _conversation(row, normalize_messages(row[column]))


def _pair(prompt: str, completion: str, alpaca: bool, row: Row) -> Conversation:
    question, rest = _turns(row, prompt, "user"), _without(row, prompt, completion)
    if alpaca and prompt == "instruction":
        extras = [as_text(rest[column], repr(column)) for column in ("input", "context") if column in rest]
        question[-1]["content"] = "\n\n".join(text for text in (question[-1]["content"], *extras) if text.strip())
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in question]
    return _conversation(rest, [*_history(rest), *context, *_turns(row, completion, "assistant")])


def _templated(template: PromptTemplate, completion: str, row: Row) -> Conversation:
    values = {name: as_text(row.get(name), repr(name)) for name in template.fields}
    messages = [{"role": "user", "content": template.fill(values)}, *_turns(row, completion, "assistant")]
    subject = "\n".join(values[name] for name in sorted(values))
    return _conversation(_without(row, completion, *values), messages, subject)


def _without(row: Row, *used: str) -> Row:
    """A column has one use, or an answer in a column called `system` would also be shown in the prompt."""
    return {column: value for column, value in row.items() if column not in used}


def _turns(row: Row, column: str, role: str) -> list[Message]:
    """A prompt or a completion is text, a message, or a list of messages."""
    value = row[column]
    if isinstance(value, Mapping) and value.get("role") == role and ("content" in value or "tool_calls" in value):
        return normalize_messages([value])
    if is_messages(value):
        return normalize_messages(value)
    return [{"role": role, "content": as_text(value, repr(column))}]


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns, as [question, answer] pairs."""
    history = row.get("history", "")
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


def _conversation(row: Row, messages: list[Message], subject: str | None = None) -> Conversation:
    system = next((as_text(row[column], repr(column)) for column in _SYSTEM_COLUMNS if column in row), "")
    if system.strip() and not has_system(messages):
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, normalize_tools(row.get("tools") or row.get("functions")), subject=subject)


def has_system(messages: list[Message]) -> bool:
    return any(message["role"] == "system" for message in messages)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A row's own system message wins."""
    return [{"role": "system", "content": system}, *messages] if system and not has_system(messages) else messages
