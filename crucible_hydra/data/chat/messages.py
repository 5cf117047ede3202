"""Brings every dialect of chat message to one form: OpenAI's, with text content and parsed tool arguments."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from crucible_hydra.data.files.json_rows import WrittenNumber, check_unique_keys, parse_json
from crucible_hydra.data.files.rows import MAX_MESSAGES, BrokenRowError, check_limits, plain_name

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_KEY_ALIASES = {
    "from": "role",
    "value": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    **dict.fromkeys(("train", "training", "trainable", "loss"), "weight"),
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_cached_plain_name = lru_cache(maxsize=1024)(plain_name)


def as_text(value: Any, what: str) -> str:
    """A value as it was written. Objects and lists become JSON, the usual form of a structured answer."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenNumber):
        return value.text
    if is_null(value):
        raise BrokenRowError(f"{what} is missing or null")
    if isinstance(value, bool | dict | list):
        return to_json(value)
    if isinstance(value, Real | Decimal | date | time):
        return str(value)
    raise BrokenRowError(f"{what} holds {type(value).__name__}, not text")


def is_null(value: Any) -> bool:
    """NaN is pandas' missing value."""
    return value is None or (isinstance(value, float) and value != value)


def to_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except TypeError as error:
        raise BrokenRowError(f"the row holds a value that is not JSON: {error}") from None


def plain_keys(value: Any, what: str, aliases: Mapping[str, str] | None = None) -> dict[str, Any]:
    """An object with plain key names, and without nulls, which mean the same as absent fields."""
    if not isinstance(value, (dict, Mapping)):
        raise BrokenRowError(f"{what} must be an object with named fields, but is {repr(value)[:40]}")
    check_unique_keys(value)
    result: dict[str, Any] = {}
    for key, item in value.items():
        if not is_null(item):
            name = _cached_plain_name(key)
            name = aliases.get(name, name) if aliases else name
            if result.setdefault(name, item) is not item and result[name] != item:
                raise BrokenRowError(f"{what} gives {name!r} twice under different spellings; keep one")
    return result


def is_messages(value: Any) -> bool:
    """Tells a list of messages from a structured answer, such as a list of people and their roles."""
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    fields = {_cached_plain_name(key): item for key, item in value[0].items()}
    return {"role", "content"} <= fields.keys() or plain_name(fields.get("role", fields.get("from"))) in _ROLES


def normalize_messages(value: Any) -> list[Message]:
    items = as_list(value, "the list of messages")
    if len(items) > MAX_MESSAGES:
        raise BrokenRowError(f"the chat has {len(items):,} messages, over the limit of {MAX_MESSAGES:,}; split it")
    return [_message(item, f"message {number}") for number, item in enumerate(items, 1)]


def normalize_tools(value: Any) -> list[Any] | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = []
    for tool in as_list(value, "the list of tools"):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BrokenRowError("each tool must be an object with a function name")
        definition = {key: item for key, item in function.items() if key != "type"}
        tools.append({"type": "function", "function": definition})
    return tools or None


def split_reasoning(message: Message) -> tuple[str, str]:
    """An assistant's reasoning and answer. As in the models' own templates, `</think>` ends inline reasoning."""
    if "reasoning_content" in message or "</think>" not in message["content"]:
        return message.get("reasoning_content", ""), message["content"]
    reasoning, _, answer = message["content"].partition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), answer.lstrip()


def _message(item: Any, what: str) -> Message:
    fields = plain_keys(item, what, _KEY_ALIASES)
    if "role" not in fields:
        raise BrokenRowError(f"{what} has no role; its fields are {', '.join(fields) or 'all empty'}")
    written_role = _cached_plain_name(str(fields["role"]))
    if written_role not in _ROLES:
        raise BrokenRowError(f"{what} has the role {fields['role']!r}; use system, user, assistant or tool")
    if written_role == "function_call":
        fields["tool_calls"] = fields.pop("content", None)
    message: Message = {"role": _ROLES[written_role]}
    if message["role"] == "assistant":
        return message | _assistant_fields(fields, what)
    content = fields.get("content")
    structured_result = message["role"] == "tool" and not _is_parts(content)
    message["content"] = as_text(content, f"{what}'s content") if structured_result else _content(content, what)
    if message["role"] == "tool":
        message |= {key: as_text(fields[key], key) for key in ("name", "tool_call_id") if key in fields}
    return message


def _assistant_fields(fields: dict[str, Any], what: str) -> Message:
    content, reasoning = fields.get("content"), fields.get("reasoning_content", "")
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, Mapping) and part.get("type") == "thinking"]
        reasoning = reasoning or "".join(as_text(part.get("thinking"), f"{what}'s thinking") for part in parts)
        content = [part for part in content if part not in parts]
    calls = fields.get("tool_calls") or fields.get("function_call")
    message: Message = {"content": "" if content is None and calls else _content(content, what)}
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, f"{what}'s reasoning")
    if calls:
        calls = _parsed(calls, f"{what}'s tool call")
        message["tool_calls"] = [_tool_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise BrokenRowError(f"{what} has the weight {weight!r}; use 1 to train on it or 0 not to")
    if not int(weight):
        message["weight"] = 0
    return message


def _is_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content)
    )


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"{what}'s content")
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else plain_keys(part, f"a part of {what}")
        if fields.get("type", "text") not in _TEXT_PARTS:
            raise BrokenRowError(f"{what} has a part of type {fields['type']!r}; only text can be trained")
        texts.append(as_text(fields.get("text"), f"the text of a part of {what}"))
    return "".join(texts)


def _tool_call(value: Any, what: str) -> dict[str, Any]:
    what = f"{what}'s tool call"
    call = plain_keys(value, what)
    function = plain_keys(call["function"], what) if "function" in call else call
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BrokenRowError(f"{what} has no function name")
    arguments = _parsed(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}), f"the argument text of {what}")
    if not isinstance(arguments, Mapping):
        raise BrokenRowError(f"the arguments of {what} must be a JSON object")
    identity = {"id": as_text(call["id"], "id")} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}


def _parsed(value: Any, what: str) -> Any:
    """CSV cells, and many datasets, hold structures as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, what)
        check_limits(value)
    return value


def as_list(value: Any, what: str) -> Sequence[Any]:
    value = _parsed(value, what)
    if not isinstance(value, list | tuple):
        raise BrokenRowError(f"{what} must be a list, but is {repr(value)[:40]}")
    return value
