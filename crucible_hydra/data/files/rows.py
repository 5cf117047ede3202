"""What every reader yields, and the limits on one row."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from crucible_hydra.errors import BrokenRowError, DataError

MAX_ROW_CHARS = 4_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 2_000
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters; split or remove it"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels; flatten or remove it"
IN_MARKDOWN = "``` is a Markdown fence; remove the fence lines"
_NAME_NOISE = str.maketrans("-", " ", "\ufeff\u200b")

Warn = Callable[[str], None]
Recognises = Callable[[Sequence[str]], bool]
"""Says whether these are the columns that the caller wants, which tells a header from a title or from data."""


class Record(NamedTuple):
    position: int
    """The line on which the row starts or, where lines say nothing, minus the number of the row."""
    value: Any
    """A BrokenRowError if the row could not be parsed."""


def quietly(_: str) -> None:
    """The `Warn` of a reading whose warnings another one gives."""


def numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(-number, row) for number, row in enumerate(rows, 1))


def plain_name(name: object) -> str:
    """A column, key or role name without the differences of case and spacing that people type."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).translate(_NAME_NOISE).casefold().split())


def check_unique_columns(place: str, names: Iterable[object]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{place}: two columns are called {repeated[0]!r}. Rename one.")


def check_limits(row: Any) -> None:
    size = 0
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, (list, tuple)):
                below += value
            elif isinstance(value, (dict, Mapping)):
                below += value.values()
            if size + len(below) > MAX_ROW_CHARS:
                raise BrokenRowError(TOO_LARGE)
        if not below:
            return
        size += len(below)
        level = below
    raise BrokenRowError(TOO_DEEP)
