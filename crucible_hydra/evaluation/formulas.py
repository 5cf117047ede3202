"""Whether an answer is mathematically equal to its reference, by Math-Verify, in a process that can be ended."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

from crucible_hydra.evaluation.numbers import final_number, is_marked, marked_answer
from crucible_hydra.plugins.host import Host, PluginTimeoutError

TIMEOUT_S = 60.0
"""Math-Verify gives up after 5 seconds by itself, but cannot while Python is multiplying huge numbers."""
_PROSE = re.compile(r"(?<![\\\w])(?!and\b|sqrt|sin|cos|tan|log)[a-zA-Z]{3,}\b|\bis\b|(?<!\\)\$|\\[(\[]")
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}")
_PERCENT = re.compile(r"%\D*\Z")
_DECORATION = re.compile(r"\\(?:text\w*|mbox|mathrm|[!,;: ()])|[{}$~*]")
_COLONS = re.compile(r"(?<![\d.])(?P<terms>\d{1,9}(?:(?::| : )\d{1,9})+) *(?:(?P<half>[apAP])\.? ?[mM]\b)?\.?(?!\d)")
_TIME = re.compile(r"\d\d?(:[0-5]\d){1,2}")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")


def are_equal(pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
    """For each answer and reference. None where the check ran out of time."""
    settled = {pair: _same_numbers(*pair) for pair in pairs}
    asked = {
        pair: _host().submit(_verify, *pair, what="Math-Verify", where=f"on {pair[1]!r:.60}", timeout_s=TIMEOUT_S)
        for pair, verdict in settled.items()
        if verdict is None
    }
    for pair, future in asked.items():
        settled[pair] = None if isinstance(future.exception(), PluginTimeoutError) else future.result()
    return [settled[pair] for pair in pairs]


@cache
def _host() -> Host:
    """Its own process, so that killing it costs no user's function its state."""
    return Host()


def _same_numbers(answer: str, reference: str) -> bool | None:
    """None unless both are plain numbers, or if one may be rounded. Math-Verify alone would take 1e-7 for 2e-7."""
    if not answer.strip():
        return False
    found, expected = final_number(answer), final_number(reference)
    if found is None or expected is None:
        return None
    is_percent = [bool(_PERCENT.search(marked_answer(text))) for text in (answer, reference)]
    if found == expected or Fraction(found) / 100 ** is_percent[0] == Fraction(expected) / 100 ** is_percent[1]:
        return True
    are_fractions = all(number != number.to_integral_value() for number in (found, expected))
    return None if are_fractions and math.isclose(found, expected, rel_tol=1e-5) else False


def _verify(answer: str, reference: str) -> bool | None:
    from math_verify import verify
    from math_verify.errors import TimeoutException

    if (verdict := _same_time_or_ratio(answer, reference)) is not None:
        return verdict
    answer, reference = marked_answer(answer), marked_answer(reference)
    if all(bases := [_BASE.findall(text) for text in (answer, reference)]) and bases[0][-1] != bases[1][-1]:
        return False  # Math-Verify drops the 2 of 101_2.
    try:
        found, expected = _parse(answer), _parse(reference)
        # It also takes any equation for its right side, which is right only for one like x = 3.
        if found and expected and _is_equation(found[0]) and not _is_equation(expected[0]):
            left = found[0].lhs
            if left.free_symbols and not (left.is_Symbol or left.is_Function):
                return False
        return bool(verify(expected, found, raise_on_error=True))
    except TimeoutException:
        return None
    except Exception:  # SymPy fails in many ways on what is no formula.
        return False


def _same_time_or_ratio(answer: str, reference: str) -> bool | None:
    """None where Math-Verify may decide. It divides at each colon, so that 2:15 would be 4:30, and 1:2:3 be 1:3:2."""
    if not (expected := _COLONS.fullmatch(_DECORATION.sub("", marked_answer(reference)).strip())):
        return None
    terms, is_time = _terms(expected), bool(_TIME.fullmatch(expected["terms"].replace(" ", "")))
    if len(terms) == 2 and not is_time:
        return None
    if not (stated := list(_COLONS.finditer(_DECORATION.sub("", marked_answer(answer))))):
        # 3:10 may also be a ratio, but that of 4:30 would have been written 2:15.
        return None if len(terms) == 2 and math.gcd(*terms) == 1 and not expected["half"] else False
    if len(stated) > 1 and is_marked(answer):
        return False
    found = stated[-1]
    if not is_time:
        return _in_lowest_terms(_terms(found)) == _in_lowest_terms(terms)
    # Where only one says which half of the day, the other may be on either clock.
    is_bare = not (found["half"] and expected["half"])
    return _on_24_hours(found) == _on_24_hours(expected) or (is_bare and _terms(found) == terms)


def _terms(stated: re.Match[str]) -> list[int]:
    return [*map(int, stated["terms"].split(":"))]


def _on_24_hours(time: re.Match[str]) -> list[int]:
    hour, *rest = _terms(time)
    return [hour % 12 + 12 * (time["half"] in "pP") if time["half"] else hour, *rest]


def _in_lowest_terms(terms: list[int]) -> list[int]:
    return [term // (math.gcd(*terms) or 1) for term in terms]


def _parse(text: str) -> list[Any]:
    """A bare formula or word is read whole. In prose, the last formula between dollars or brackets counts."""
    from math_verify import LatexExtractionConfig, parse

    text = text.strip().removesuffix(".")
    if re.fullmatch(r"[a-zA-Z]{4,}", text):  # As a product of letters, east would equal seat.
        text = f"\\text{{{text}}}"
    if not _PROSE.search(_TEXT.sub("", text)):
        text = f"\\boxed{{{text}}}"
    elif (number := final_number(text)) is not None:
        text = f"\\boxed{{{number:.30g}}}".replace("E", "e")
    latex = LatexExtractionConfig(boxed_match_priority=0)
    # Unless a unit is written as text, dropping units would make x + 2t equal x + 2.
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=bool(_TEXT.search(text))))
    return list(parse(text, [latex], raise_on_error=True))


def _is_equation(parsed: Any) -> bool:
    return bool(getattr(parsed, "is_Equality", False))
