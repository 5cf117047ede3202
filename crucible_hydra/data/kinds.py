"""What a method needs of each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from crucible_hydra.errors import BrokenRowError

_GOOD = ("true", "1", "+1", "yes", "good", "desirable", "correct", "chosen", "positive", "up", "thumbs up")
_BAD = ("false", "0", "-1", "no", "bad", "undesirable", "incorrect", "rejected", "negative", "down", "thumbs down")
_VERDICTS = dict.fromkeys(_GOOD, 1.0) | dict.fromkeys(_BAD, 0.0)


@dataclass(frozen=True)
class RowKind:
    answers: Literal[0, 1, 2]
    """How many are trained: none for a prompt to sample from, two for a chosen and a rejected one."""
    label: Callable[[Any], float] | None = None
    """Reads the column `data.label_field` for `Split.labels`, or raises BrokenRowError.

    The label is about the row's last answer, so only that is trained. It is a reference only if the label is over 0.
    """


PROMPTS, ANSWERS, PAIRS = RowKind(answers=0), RowKind(answers=1), RowKind(answers=2)


def verdict(value: Any) -> float | None:
    """1 for a value that says good, 0 for one that says bad, and None for any other."""
    return _VERDICTS.get(str(value).strip().casefold().replace("_", " ").removesuffix(".0"))


def good_or_bad(value: Any) -> float:
    if (found := verdict(value)) is None:
        raise BrokenRowError(f"the label {repr(value)[:40]} is neither good nor bad; write true or false, or 1 or 0")
    return found
