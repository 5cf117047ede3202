"""Tool calls in a generation, in each way that the model families' chat templates write them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from crucible_hydra.chat.json_values import Unquoted, parse_json, parse_literal

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_NAME = re.compile(r"([\w.:-]+)\s*(<arg_key>.*)?", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_INVOKE = re.compile(r'name="([^"]+)">(.*)', re.DOTALL)
_INVOKE_PARAMETER = re.compile(r'<([^<>]*parameter) name="([^"]+)"([^<>]*)>(.*?)</\1>', re.DOTALL)
_KIMI_CALL = re.compile(r"((?:functions\.)?([^\s<]+?)(?::\d+)?)\s*<\|tool_call_argument_begin\|>(.*)", re.DOTALL)
_LLAMA_CALL = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"')
_GEMMA_CALL = re.compile(r"call:([^{]+)(\{.*)", re.DOTALL)
_GEMMA_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_PYTHON_NAME = re.compile(r"[\s,]*([\w.:-]+)\(")
_PYTHON_KEY = re.compile(r"[\s,]*([\w.-]+)\s*=")
_PYTHON_VALUE_END = re.compile(r",\s*(?:[\w.-]+\s*=|\))|\)")
_PYTHON_CLOSE = re.compile(r"[\s,]*\)")
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
_DSML = "\uff5cDSML\uff5c"
_LLAMA_TAG = "<|python_tag|>"
_SECTION_MARKS = (
    *(_DEEPSEEK(f"calls\u2581{edge}") for edge in ("begin", "end")),
    *(f"<|tool_calls_section_{edge}|>" for edge in ("begin", "end")),
    *(f"<{slash}{name}>" for name in (f"{_DSML} calls", "atem:function_calls") for slash in ("", "/")),
)
# After a tag that a sentence only mentions comes punctuation or a word.
_PROSE = re.compile(r"""[`'".,;)]| [a-z]+[ .,]""")
_MOST_END_TAGS_IN_ARGUMENTS = 8


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None
    """Only if the model wrote one."""
    written: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The arguments before the tool's schema typed them."""


@dataclass(frozen=True)
class Malformed:
    text: str
    cause: str


Piece = str | ToolCall | Malformed


class CallSyntax:
    def __init__(self, example: str = "") -> None:
        """`example` is a call as the template writes it. If it is in no known syntax, every one is read."""
        self._formats = {begin: rest for begin, rest in _FORMATS.items() if begin in example}
        self._reads_llama = not self._formats
        if self._reads_llama and not _LLAMA_CALL.match(example.strip()):
            self._formats = _FORMATS
        self.marks = (*self._formats, *_SECTION_MARKS, _LLAMA_TAG)
        self._begin = re.compile("|".join(map(re.escape, self._formats)) or "(?!)")

    def split(self, text: str, *, partial: bool) -> Iterator[Piece]:
        """The text's calls and what stands between them. With `partial`, only what more text cannot change."""
        if self._reads_llama and text.lstrip().startswith(("{", _LLAMA_TAG)):
            if partial:
                return
            if calls := attempt(_parse_llama, text.strip(), text):
                yield from calls
                return
        at = 0
        while begin := self._begin.search(text, at):
            yield _without_section_marks(text[at : begin.start()])
            pieces, at = self._block(text, begin, partial=partial)
            if partial and not isinstance(pieces[0], ToolCall):
                return
            yield from pieces
        yield _without_section_marks(text[at:])

    def _block(self, text: str, begin: re.Match[str], *, partial: bool) -> tuple[list[Piece], int]:
        """What a begin tag opens, and where that ends."""
        end, parse = self._formats[begin[0]]
        tag = re.escape(begin[0])
        ends = re.compile(re.escape(end) if end else f"(?={tag})" if partial else rf"(?={tag})|\Z")
        failed: tuple[list[Piece], int] | None = None
        for close in islice(ends.finditer(text, begin.end()), _MOST_END_TAGS_IN_ARGUMENTS):
            pieces = attempt(parse, text[begin.end() : close.start()].strip(), text[begin.start() : close.end()])
            if pieces and isinstance(pieces[0], ToolCall):
                return pieces, close.end()
            failed = failed or (pieces or [Malformed(text[begin.start() : close.end()], "it is empty")], close.end())
            if end and text[close.end() :].lstrip().startswith(begin[0]):
                break
        if _PROSE.match(text, begin.end()):
            return [begin[0]], begin.end()
        following = self._begin.search(text, begin.end())
        stop = following.start() if following else len(text)
        if failed and failed[1] <= stop:
            return failed
        return [Malformed(text[begin.start() : stop], f"it is not closed with {end}")], stop


def attempt(parse: Callable[[str], list[ToolCall]], body: str, text: str) -> list[Piece]:
    """The calls in `body`, or else `text` and why it is none."""
    try:
        return [*parse(body)]
    except ValueError as error:
        return [Malformed(text, str(error))]


def named_call(name: Any, arguments: Any, call_id: str | None = None) -> ToolCall:
    """`arguments` may be JSON text."""
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"its arguments are not JSON ({error})") from None
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("it needs a name and an object of arguments")
    return ToolCall(name, arguments, call_id)


def _without_section_marks(text: str) -> str:
    for mark in _SECTION_MARKS:
        text = text.replace(mark, "")
    return text


def _parse_tagged(body: str) -> list[ToolCall]:
    """Qwen3.5's and GLM's kinds of XML, or Qwen3's JSON."""
    if function := _FUNCTION.fullmatch(body):
        return [_xml_call(function[1], function[2], _PARAMETER)]
    if function := _BARE_NAME.fullmatch(body):
        return [_xml_call(function[1], function[2] or "", _KEY_AND_VALUE)]
    return [_json_call(parse_json(body))]


def _parse_invoke(body: str) -> list[ToolCall]:
    function = _matched(_INVOKE.fullmatch(body))
    found = _parameters(function[2], _INVOKE_PARAMETER)
    return [ToolCall(function[1], {key: text if "true" in kind else Unquoted(text) for _, key, kind, text in found})]


def _parse_deepseek(body: str) -> list[ToolCall]:
    name, _, arguments = body.partition(_DEEPSEEK("sep"))
    if name == "function" and not arguments.startswith("{"):  # Before V3.1, the name followed the separator.
        name, _, arguments = arguments.partition("\n")
    return [named_call(name, arguments)]


def _parse_kimi(body: str) -> list[ToolCall]:
    call = _matched(_KIMI_CALL.fullmatch(body))
    return [named_call(call[2], call[3], call[1])]


def _parse_mistral(body: str) -> list[ToolCall]:
    if body.startswith("["):
        return [_json_call(call) for call in parse_json(body)]
    head, _, arguments = body.partition("[ARGS]")
    name, _, call_id = head.partition("[CALL_ID]")
    return [named_call(name, arguments, call_id or None)]


def _parse_gemma(body: str) -> list[ToolCall]:
    """Like JSON, but with bare keys and a token for the quotation mark."""
    call = _matched(_GEMMA_CALL.fullmatch(body))
    parts = call[2].split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [_GEMMA_KEY.sub(r'"\1":', re.sub(r"\bNone(?=[,\]}])", "null", part)) for part in parts[::2]]
    return [named_call(call[1], "".join(parts))]


def _parse_llama(text: str) -> list[ToolCall]:
    """Llama 3 marks no call: the whole answer is one. Only its built-in tools have a tag."""
    body = text.removeprefix(_LLAMA_TAG).strip()
    if _LLAMA_CALL.match(body):
        return [_json_call(parse_json(body), "parameters")]
    return _parse_python(body.replace(".call(", "(", 1)) if body != text else []


def _parse_python(body: str) -> list[ToolCall]:
    """Calls such as `f(a=1)`. Python's parser will not do: templates leave quotes and newlines unescaped."""
    body, calls, at = body.removeprefix("[").removesuffix("]").strip(), [], 0
    while at < len(body):
        name = _matched(_PYTHON_NAME.match(body, at))
        arguments, at = {}, name.end()
        while not (close := _PYTHON_CLOSE.match(body, at)):
            key = _matched(_PYTHON_KEY.match(body, at))
            arguments[key[1]], at = _python_value(body, key.end())
        calls.append(ToolCall(name[1], arguments))
        at = close.end()
    return calls


def _python_value(body: str, start: int) -> tuple[Any, int]:
    """The shortest text from `start` that is a whole value, and where it ends."""
    for end in _PYTHON_VALUE_END.finditer(body, start):
        text = body[start : end.start()].strip()
        with suppress(ValueError):
            return parse_literal(text), end.start()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return text[1:-1], end.start()
    raise ValueError("an argument has no value")


_FORMATS: dict[str, tuple[str | None, Callable[[str], list[ToolCall]]]] = {
    # By begin tag. Without an end tag, a call runs to the next one.
    "<tool_call>": ("</tool_call>", _parse_tagged),
    _DEEPSEEK("call\u2581begin"): (_DEEPSEEK("call\u2581end"), _parse_deepseek),
    f"<{_DSML} invoke": (f"</{_DSML} invoke>", _parse_invoke),  # DeepSeek V4
    "<atem:invoke": ("</atem:invoke>", _parse_invoke),  # Muse
    "<|tool_call_begin|>": ("<|tool_call_end|>", _parse_kimi),
    "[TOOL_CALLS]": (None, _parse_mistral),
    "<|tool_call>": ("<tool_call|>", _parse_gemma),
    "<|tool_call_start|>": ("<|tool_call_end|>", _parse_python),  # LFM2
    "<function_calls>": ("</function_calls>", _parse_python),  # OLMo 3
    "<|content_invoke_tool_json|>": (None, lambda body: [_json_call(parse_json(body), "args")]),  # Inkling
}


def _xml_call(name: str, body: str, parameter: re.Pattern[str]) -> ToolCall:
    return ToolCall(name, {key: Unquoted(text) for key, text in _parameters(body, parameter)})


def _parameters(body: str, parameter: re.Pattern[str]) -> list[Any]:
    if parameter.sub("", body).strip():
        raise ValueError("there is text outside its parameters")
    return parameter.findall(body)


def _json_call(call: Any, key: str = "arguments") -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("it is not an object")
    return named_call(call.get("name"), call.get(key, {}))


def _matched(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise ValueError("it does not follow the syntax of a call")
    return match
