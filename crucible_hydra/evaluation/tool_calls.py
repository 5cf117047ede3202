"""Tool calls in a generation, as Qwen3 (JSON), Qwen3.5 (XML), gpt-oss (a channel) and DeepSeek write them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crucible_hydra.evaluation.answers import parse_json, same_json

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_CHANNEL_CALL = re.compile(r"to=functions\.([^\s<]+).*?<\|message\|>(.*?)(?:<\|call\|>|\Z)", re.DOTALL)
_DEEPSEEK_BEGIN, _DEEPSEEK_SEPARATOR, _DEEPSEEK_END = (
    f"<\uff5ctool\u2581{mark}\uff5c>" for mark in ("call\u2581begin", "sep", "call\u2581end")
)
# Qwen3.5's template prints these as Python does.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    typed: bool = True
    """False for XML, where every value is text and 7 looks the same as "7"."""

    def matches(self, expected: Mapping[str, Any]) -> bool:
        wanted = expected.get("arguments") or {}
        same = same_json if self.typed else _spells
        return (
            self.name == expected["name"]
            and self.arguments.keys() == wanted.keys()
            and all(same(self.arguments[key], wanted[key]) for key in wanted)
        )


def parse_tool_calls(text: str) -> list[ToolCall]:
    """Raises ValueError if a call is begun but malformed or unfinished."""
    calls = [_checked(name, parse_json(arguments)) for name, arguments in _CHANNEL_CALL.findall(text)]
    calls += map(_parse_block, _blocks(text, "<tool_call>", "</tool_call>"))
    return [*calls, *map(_parse_deepseek, _blocks(text, _DEEPSEEK_BEGIN, _DEEPSEEK_END))]


def same_calls(calls: Sequence[ToolCall], expected: Sequence[Mapping[str, Any]]) -> bool:
    """The calls of one turn run side by side, so their order does not count."""
    unmatched = list(calls)
    for wanted in expected:
        index = next((index for index, call in enumerate(unmatched) if call.matches(wanted)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


def _blocks(text: str, begin: str, end: str) -> Iterator[str]:
    for block in text.split(begin)[1:]:
        body, closed, _ = block.partition(end)
        if not closed:
            raise ValueError("the tool call is not closed")
        yield body.strip()


def _parse_deepseek(body: str) -> ToolCall:
    name, _, arguments = body.partition(_DEEPSEEK_SEPARATOR)
    if name == "function" and not arguments.startswith("{"):  # Before V3.1, the name followed the separator.
        name, _, arguments = arguments.partition("\n")
    return _checked(name, parse_json(arguments))


def _parse_block(body: str) -> ToolCall:
    if function := _FUNCTION.fullmatch(body):
        if _PARAMETER.sub("", function[2]).strip():
            raise ValueError("there is text outside the parameters")
        return ToolCall(function[1], dict(_PARAMETER.findall(function[2])), typed=False)
    call = parse_json(body)
    if not isinstance(call, dict):
        raise ValueError("the tool call is not an object")
    arguments = call.get("arguments", {})
    return _checked(call.get("name"), parse_json(arguments) if isinstance(arguments, str) else arguments)


def _checked(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a name and an object of arguments")
    return ToolCall(name, arguments)


def _spells(text: str, value: Any) -> bool:
    if isinstance(value, str):
        return text == value
    try:
        return same_json(parse_json(_PYTHON_CONSTANTS.get(text.strip(), text)), value)
    except ValueError:
        return False
