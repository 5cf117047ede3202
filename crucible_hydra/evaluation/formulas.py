"""Whether an answer is mathematically equal to its reference, by Math-Verify, in a process that can be ended."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

from crucible_hydra.evaluation.numbers import final_number, marked_answer
from crucible_hydra.plugins.host import Host, PluginTimeoutError

TIMEOUT_S = 60.0
"""Math-Verify gives up after 5 seconds by itself, but cannot while Python is multiplying huge numbers."""
_PROSE = re.compile(r"(?<![\\\w])(?!and\b|sqrt|sin|cos|tan|log)[a-zA-Z]{3,}\b|\bis\b|(?<!\\)\$|\\[(\[]")
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}")
_PERCENT = re.compile(r"%\D*\Z")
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
