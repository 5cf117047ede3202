"""Tool calls in a generation, in each way that the model families' chat templates write them."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from crucible_hydra.evaluation.answers import parse_json, same_json

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_NAME = re.compile(r"([\w.:-]+)\s*(<arg_key>.*)?", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_INVOKE = re.compile(r'name="([^"]+)">(.*)', re.DOTALL)
_INVOKE_PARAMETER = re.compile(r'<([^<>]*parameter) name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</\1>', re.DOTALL)
_CHANNEL_CALL = re.compile(r"to=functions\.([^\s<]+).*?<\|message\|>(.*?)(?:<\|call\|>|\Z)", re.DOTALL)
_LLAMA_CALL = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"')
_GEMMA_CALL = re.compile(r"call:([^{]+)(\{.*)", re.DOTALL)
_GEMMA_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_PYTHON_NAME = re.compile(r"[\s,]*([\w.:-]+)\(")
_PYTHON_KEY = re.compile(r"[\s,]*([\w.-]+)\s*=")
_PYTHON_VALUE_END = re.compile(r",\s*[\w.-]+\s*=|\)")
_DEEPSEEK_BEGIN, _DEEPSEEK_SEPARATOR, _DEEPSEEK_END = (
    f"<\uff5ctool\u2581{mark}\uff5c>" for mark in ("call\u2581begin", "sep", "call\u2581end")
)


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
    for (begin, end), parse in _FORMATS.items():
        calls += [call for body in _blocks(text, begin, end) for call in parse(body)]
    return calls or _parse_llama(text.strip())


def same_calls(calls: Sequence[ToolCall], expected: Sequence[Mapping[str, Any]]) -> bool:
    """The calls of one turn run side by side, so their order does not count."""
    unmatched = list(calls)
    for wanted in expected:
        index = next((index for index, call in enumerate(unmatched) if call.matches(wanted)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


def _blocks(text: str, begin: str, end: str | None) -> Iterator[str]:
    """Without an `end`, a block runs to the next one."""
    for block in text.split(begin)[1:]:
        if end and end not in block:
            raise ValueError("the tool call is not closed")
        yield (block.partition(end)[0] if end else block).strip()


def _parse_tagged(body: str) -> list[ToolCall]:
    """Qwen3.5's and GLM's kinds of XML, or Qwen3's JSON."""
    if function := _FUNCTION.fullmatch(body):
        return [_xml_call(function[1], function[2], _PARAMETER)]
    if function := _BARE_NAME.fullmatch(body):
        return [_xml_call(function[1], function[2] or "", _KEY_AND_VALUE)]
    return [_json_call(parse_json(body))]


def _parse_invoke(body: str) -> list[ToolCall]:
    function = _matched(_INVOKE.fullmatch(body))
    return [_xml_call(function[1], function[2], _INVOKE_PARAMETER)]


def _parse_deepseek(body: str) -> list[ToolCall]:
    name, _, arguments = body.partition(_DEEPSEEK_SEPARATOR)
    if name == "function" and not arguments.startswith("{"):  # Before V3.1, the name followed the separator.
        name, _, arguments = arguments.partition("\n")
    return [_checked(name, parse_json(arguments))]


def _parse_mistral(body: str) -> list[ToolCall]:
    if body.startswith("["):
        return [_json_call(call) for call in parse_json(body)]
    name, _, arguments = body.partition("[ARGS]")
    return [_checked(name.partition("[CALL_ID]")[0], parse_json(arguments))]


def _parse_gemma(body: str) -> list[ToolCall]:
    """Like JSON, but with bare keys and a token for the quotation mark."""
    call = _matched(_GEMMA_CALL.fullmatch(body))
    parts = call[2].split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [_GEMMA_KEY.sub(r'"\1":', re.sub(r"\bNone(?=[,\]}])", "null", part)) for part in parts[::2]]
    return [_checked(call[1], parse_json("".join(parts)))]


def _parse_llama(text: str) -> list[ToolCall]:
    """Llama 3 marks no call: the whole answer is one. Only its built-in tools have a tag."""
    body = text.removeprefix("<|python_tag|>").strip()
    if _LLAMA_CALL.match(body):
        return [_json_call(parse_json(body), "parameters")]
    return _parse_python(body.replace(".call(", "(", 1)) if body != text else []


def _parse_python(body: str) -> list[ToolCall]:
    """Calls such as `f(a=1)`. Python's parser will not do: templates leave quotes and newlines unescaped."""
    body, calls, at = body.removeprefix("[").removesuffix("]").strip(), [], 0
    while at < len(body):
        name = _matched(_PYTHON_NAME.match(body, at))
        arguments, at = {}, name.end()
        while not body.startswith(")", at):
            key = _matched(_PYTHON_KEY.match(body, at))
            arguments[key[1]], at = _python_value(body, key.end())
        calls.append(ToolCall(name[1], arguments))
        at += 1
    return calls


def _python_value(body: str, start: int) -> tuple[Any, int]:
    """The shortest text from `start` that is a whole value, and where it ends."""
    for end in _PYTHON_VALUE_END.finditer(body, start):
        text = body[start : end.start()].strip()
        with suppress(ValueError):
            return _literal(text), end.start()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return text[1:-1], end.start()
    raise ValueError("an argument has no value")


_FORMATS: dict[tuple[str, str | None], Callable[[str], list[ToolCall]]] = {
    ("<tool_call>", "</tool_call>"): _parse_tagged,
    (_DEEPSEEK_BEGIN, _DEEPSEEK_END): _parse_deepseek,
    ("<\uff5cDSML\uff5c invoke", "</\uff5cDSML\uff5c invoke>"): _parse_invoke,  # DeepSeek V4
    ("<atem:invoke", "</atem:invoke>"): _parse_invoke,  # Muse
    ("[TOOL_CALLS]", None): _parse_mistral,
    ("<|tool_call>", "<tool_call|>"): _parse_gemma,
    ("<|tool_call_start|>", "<|tool_call_end|>"): _parse_python,  # LFM2
    ("<function_calls>", "</function_calls>"): _parse_python,  # OLMo 3
    ("<|content_invoke_tool_json|>", None): lambda body: [  # Inkling
        _json_call(parse_json(body.partition("<|end_message|>")[0]), "args")
    ],
}


def _xml_call(name: str, body: str, parameter: re.Pattern[str]) -> ToolCall:
    """The last two groups of `parameter` are a key and its value."""
    if parameter.sub("", body).strip():
        raise ValueError("there is text outside the parameters")
    return ToolCall(name, {groups[-2]: groups[-1] for groups in parameter.findall(body)}, typed=False)


def _json_call(call: Any, key: str = "arguments") -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("the tool call is not an object")
    arguments = call.get(key, {})
    return _checked(call.get("name"), parse_json(arguments) if isinstance(arguments, str) else arguments)


def _checked(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a name and an object of arguments")
    return ToolCall(name, arguments)


def _matched(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise ValueError("the tool call is malformed")
    return match


def _literal(text: str) -> Any:
    """Templates print a value as JSON, or as Python does."""
    with suppress(ValueError):
        return parse_json(text)
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError("not a literal") from error


def _spells(text: str, value: Any) -> bool:
    if isinstance(value, str):
        return text == value
    try:
        return same_json(_literal(text), value)
    except ValueError:
        return False
