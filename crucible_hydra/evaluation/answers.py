"""Reading a generation: the text after its reasoning, its final number, its JSON."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

_FINAL_CHANNEL = "<|channel|>final<|message|>"
_ANALYSIS_CHANNEL = "<|channel|>analysis<|message|>"
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d,]+)\}\{(\d+)\}")
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!|\\,")
_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212][$€£]?)?       # The dash in 3-4 is not a sign.
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    (?:(?P<exponent>[eE][-+]?\d{1,3})(?!\d)|/(?P<denominator>[1-9][0-9]*))?
    """,
    re.VERBOSE,
)


def without_reasoning(text: str) -> str:
    """The stripped text after a leading think block or gpt-oss analysis. Reasoning that never ends leaves nothing."""
    text = text.strip()
    if _FINAL_CHANNEL in text:
        return text.partition(_FINAL_CHANNEL)[2].removesuffix("<|return|>").removesuffix("<|end|>").strip()
    if text.startswith(_ANALYSIS_CHANNEL):
        return text.partition("<|end|>")[2].strip()
    reasoning, closed, rest = text.partition("</think>")
    # Some templates open the block in the prompt, so that a generation holds only its end.
    if text.startswith("<think>") or (closed and "<think>" not in reasoning):
        return rest.strip()
    return text


def final_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", _LATEX_SEPARATOR.sub(",", text))))
    if not matches:
        return None
    last = matches[-1]
    number = Decimal(("-" if last["minus"] else "") + last["digits"].replace(",", "") + (last["exponent"] or ""))
    return number / Decimal(last["denominator"]) if last["denominator"] else number


def parse_json(text: str) -> Any:
    """Strict JSON, bare or in one code fence. Anything else raises ValueError."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=_refuse_constant)
    except RecursionError as error:  # A generation can repeat "[" until it is cut off.
        raise ValueError("JSON nested too deeply") from error


def same_json(a: Any, b: Any) -> bool:
    """Like `==`, except that true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
