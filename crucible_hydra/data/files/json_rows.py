"""Reads JSON and JSONL. The content decides which it is, and a row past the size limit is never parsed whole."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any, TextIO

from crucible_hydra.data.files.json_layouts import is_wrapper_key, rows_inside
from crucible_hydra.data.files.json_text import DECODER, checked_object, explain, parse_json
from crucible_hydra.data.files.rows import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Recognises, Record, numbered
from crucible_hydra.data.files.text_files import bounded_lines
from crucible_hydra.errors import BrokenRowError, DataError

# Rows that are saved by column or by label must be held all at once.
MAX_OBJECT_CHARS = 100_000_000
MAX_COLUMN_CELLS = 1_000_000
_PADDING = " \t\n\ufeff\x1a\x1e"
_GAP = re.compile(f"[{_PADDING},]+")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|from|content|value)"\s*:')


def read_json(file: TextIO, name: str, recognises: Recognises | None = None) -> Iterator[Record]:
    one_per_line = _has_one_row_per_line(file)
    file.seek(0)
    records = _lines(file) if one_per_line else _document(file, name)
    first = list(islice(records, 2))
    if len(first) == 1 and (rows := rows_inside(first[0].value, recognises)):
        return numbered(rows)
    return chain(first, records)


def _has_one_row_per_line(file: TextIO) -> bool:
    """Whether the file is JSONL. It looks past the first line, which may be a broken one."""
    start = file.read(1000).lstrip(_PADDING)
    file.seek(0)
    if start.startswith("[") and not _LIST_OF_MESSAGES.match(start):
        return False
    for index, line in enumerate(islice((line for line in bounded_lines(file) if line != "\n"), 5)):
        text = (line or "").strip(_PADDING)
        if index == 0 and _LIST_OF_MESSAGES.match(text) and text.endswith("]"):
            return bool(file.read(100).strip(_PADDING))  # Alone, it is a file of one chat's messages.
        if index == 0 and (text.startswith("[") or text.endswith(("{", "["))):
            return False
        if line and line.lstrip("\ufeff").startswith("{") and text.rstrip(",").endswith("}"):
            return True
    return False


def _lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file), 1):
        if line is None:
            yield Record(number, BrokenRowError(TOO_LARGE))
        elif text := line.strip(_PADDING).removesuffix(","):
            try:
                yield Record(number, parse_json(text, "the line"))
            except BrokenRowError as error:
                yield Record(number, error)


class _TooLargeError(DataError):
    pass


class _Parser:
    """Reads JSON through a sliding window that is a little larger than a row may be."""

    def __init__(self, file: TextIO, name: str) -> None:
        file.seek(0)
        self._file, self._name = file, name
        self._text, self._start, self._ended = "", 0, False
        self.line, self.offset = 1, 0

    def peek(self) -> str:
        """The next character after any spaces and commas. Empty at the file's end."""
        while True:
            if not self._ended and len(self._text) - self._start <= MAX_ROW_CHARS:
                more = self._file.read(MAX_ROW_CHARS // 4)
                self._text, self._start, self._ended = self._text[self._start :] + more, 0, not more
            elif gap := _GAP.match(self._text, self._start):
                self._move_to(gap.end())
            else:
                return self._text[self._start : self._start + 1]

    def is_at_list_of_objects(self) -> bool:
        return self.peek() == "[" and bool(_LIST_OF_OBJECTS.match(self._text, self._start))

    def value(self) -> Any:
        self.peek()
        try:
            value, end = DECODER.raw_decode(self._text, self._start)
        except RecursionError:
            raise DataError(self._describe(TOO_DEEP)) from None
        except ValueError as error:
            if not self._ended and _is_cut_off(error):
                raise _TooLargeError(self._describe(TOO_LARGE)) from None
            self._move_to(getattr(error, "pos", self._start))
            raise DataError(self._describe(f"this is not valid JSON ({explain(error)})")) from None
        self._move_to(end)
        return value

    def items(self) -> Iterator[Record]:
        """Those of the array that starts here."""
        self._skip("[")
        while self.peek() != "]":
            yield Record(self.line, self.value())
        self._skip("]")

    def names(self) -> Iterator[str]:
        """The keys of the object that starts here. The caller reads the value after each."""
        self._skip("{")
        while self.peek() != "}":
            key = str(self.value())
            self._skip(":")
            yield key
        self._skip("}")

    def _skip(self, mark: str) -> None:
        if self.peek() != mark:
            raise DataError(self._describe(f"this is not valid JSON ({mark!r} is missing)"))
        self._move_to(self._start + 1)

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._start, end)
        self.offset += end - self._start
        self._start = end

    def _describe(self, problem: str) -> str:
        return f"{self._name}, line {self.line}: {problem}. Nothing after it can be read until that is fixed."


def _document(file: TextIO, name: str) -> Iterator[Record]:
    """The items of a file's top-level arrays, and its other top-level values."""
    parser = _Parser(file, name)
    try:
        if parser.peek() == "{":
            yield Record(parser.line, parser.value())
    except _TooLargeError:
        yield from _large_object(file, name)
        return
    while mark := parser.peek():
        yield from parser.items() if mark == "[" else [Record(parser.line, parser.value())]


def _large_object(file: TextIO, name: str) -> Iterator[Record]:
    """An object that is too large for a row may hold the rows. It is refused as soon as it shows that it does not."""
    refusal = DataError(
        f"{name} holds a JSON object that is larger than the limit of {MAX_ROW_CHARS:,} characters for a row. If it is "
        "one row, split or remove it. If it holds the rows, save them as JSONL or as an array: by column or by label, "
        f"only {MAX_OBJECT_CHARS:,} characters and {MAX_COLUMN_CELLS:,} rows are read."
    )
    file.seek(0)
    may_hold = all(size <= MAX_OBJECT_CHARS for size in accumulate(map(len, iter(partial(file.read, 1 << 14), ""))))
    parser, members, marks = _Parser(file, name), dict[str, Any](), set[str]()
    for key in (keys := parser.names()):
        marks.add(mark := parser.peek())
        is_objects = parser.is_at_list_of_objects()
        if is_objects and is_wrapper_key(key) and not any(map(_is_filled_list, members.values())):
            yield from numbered(row for _, row in parser.items())
            if any(_is_filled_list(parser.value()) for _ in keys) or parser.peek():
                raise refusal
            return
        if may_hold and mark in ("[", "{") and not is_objects and (len(marks) == 1 or "columns" in members):
            members[key] = _column(parser, refusal)
            continue
        try:
            members[key] = parser.value()
        except _TooLargeError:
            raise refusal from None
        if parser.offset > MAX_ROW_CHARS and not (may_hold and "columns" in members):
            raise refusal
    if parser.peek():
        raise refusal
    yield Record(1, members)


def _column(parser: _Parser, refusal: DataError) -> list[Any] | dict[str, Any]:
    is_list = parser.peek() == "["
    cells = (cell for _, cell in parser.items()) if is_list else ((key, parser.value()) for key in parser.names())
    column = list(islice(cells, MAX_COLUMN_CELLS + 1))
    if len(column) > MAX_COLUMN_CELLS:
        raise refusal
    return column if is_list else checked_object(column)


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _is_cut_off(error: Exception) -> bool:
    """Whether the parser failed because the window ends, perhaps within a word like `false` or an escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 12
    )
