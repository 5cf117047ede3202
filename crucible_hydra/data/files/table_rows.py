"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from crucible_hydra.data.files.rows import (
    IN_MARKDOWN,
    MAX_ROW_CHARS,
    TOO_LARGE,
    Recognises,
    Record,
    Warn,
    check_unique_columns,
    plain_name,
)
from crucible_hydra.data.files.text_files import bounded_lines
from crucible_hydra.errors import BrokenRowError, DataError

_DELIMITERS = ",;\t|"
# These characters are hard to type in a shell or an override.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_SEARCHED_LINES = 30
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_QUOTING = "put the cell in double quotes, and write each quote inside it twice"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def padded(self) -> bool:
        """`a, b` in the header means that a space after a delimiter belongs to the delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def delimiter_problems(setting: str | None) -> list[str]:
    if setting is None or re.fullmatch(r'[^\w"\r\n]', _DELIMITER_NAMES.get(setting.lower(), setting)):
        return []
    return [
        f"data.delimiter: {setting!r} cannot separate cells. Give tab, comma, semicolon, pipe, space, or one "
        "character that is no letter, digit or quote."
    ]


def delimiters_to_try(file: TextIO, setting: str | None, likeliest: str) -> str:
    """The one that data.delimiter or Excel's `sep=` line names, or else all the usual ones."""
    if setting is not None:
        return _DELIMITER_NAMES.get(setting.lower(), setting)
    hint = _SEPARATOR_HINT.fullmatch(file.readline(100).lstrip("\ufeff"))
    file.seek(0)
    return hint[1] if hint else likeliest + _DELIMITERS.replace(likeliest, "")


def read_table(file: TextIO, name: str, delimiters: str, recognises: Recognises | None, warn: Warn) -> Iterator[Record]:
    """`delimiters` are tried in order. Without `recognises`, the first line with text is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(file, name)
    top = list(islice(lines, _SEARCHED_LINES))
    header = _find_header(top, delimiters, recognises)
    if header is None:
        return
    check_unique_columns(f"{name}, line {header.line}", (plain_name(cell) for cell in header.names if cell))
    if any(map(_has_text, top[: header.line - 1])):
        warn(f"has its header on line {header.line}; the text above it was not read.")
    file.seek(0)
    yield from _records(islice(_lines(file, name), header.line, None), header)


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(file), 1):
        if line is None:
            raise DataError(f"{name}, line {number}: {TOO_LARGE}.")
        # Joined files carry a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _has_text(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + ' "\n')) and not _SEPARATOR_HINT.fullmatch(line)


def _find_header(top: list[str], delimiters: str, recognises: Recognises | None) -> _Header | None:
    candidates = [
        _Header(number, delimiter, _header_cells(line, delimiter))
        for number, line in enumerate(top, 1)
        if _has_text(line)
        for delimiter in delimiters
    ]
    if recognises is None:
        return max(candidates[: len(delimiters)], key=lambda header: header.width, default=None)
    # A line of one cell is a header only at the top of the file: further down it is likely a word of data.
    known = [
        header
        for header in candidates
        if (header.width > 1 or header.line == candidates[0].line) and recognises(header.names)
    ]
    if known:
        return next((header for header in known if header.width > 1), known[0])
    # The shape is unknown; this choice only decides which columns the error lists.
    return next((header for header in candidates if header.width > 1), candidates[0] if candidates else None)


def _header_cells(line: str, delimiter: str) -> list[str]:
    return [re.sub(r'^( +)"(.*)" *$', r"\1\2", cell) for cell in next(csv.reader([line], delimiter=delimiter))]


def _records(lines: Iterable[str], header: _Header) -> Iterator[Record]:
    records = _cells(lines, header)
    first = list(islice(records, _SEARCHED_LINES))
    # Some tools end every row with a delimiter. In one row alone, it may as well be a cell that was pushed along.
    widths = Counter(len(cells) for _, cells in first if isinstance(cells, list))
    widest = max([len(header.cells), *(width for width, _ in widths.most_common(1))])
    names = header.names
    for line, cells in chain(first, records):
        yield Record(line, _row(names, cells, widest) if isinstance(cells, list) else cells)


def _cells(lines: Iterable[str], header: _Header) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=header.padded)
    names = header.names
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(line, BrokenRowError(_explain(error, line, header.line + reader.line_num)))
            continue
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != names:  # Joined files repeat their header.
            yield Record(line, cells)


def _row(names: list[str], cells: list[str], widest: int) -> dict[str, str] | BrokenRowError:
    named = max(number for number, name in enumerate(names, 1) if name)
    if len(cells) > widest or any(cell.strip() for cell in cells[named:]):
        fix = _QUOTING + ", or name another with data.delimiter" * (len(names) == 1)
        return BrokenRowError(
            f"the row has {len(cells)} cells but the header names {named}; if a cell holds the delimiter, {fix}"
        )
    if len(cells) < named:
        problem = f"the row has {len(cells)} of the header's {named} cells; if a cell holds a line break, {_QUOTING}"
        return BrokenRowError(IN_MARKDOWN if cells[0].startswith("```") else problem)
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _explain(error: csv.Error, first: int, last: int) -> str:
    if "field limit" in str(error):
        return f"{TOO_LARGE}, or close its quote"
    extent = f" (read up to line {last})" if last > first else ""
    return f"a quote is not closed, or text follows a closing quote{extent}; {_QUOTING}"
