"""JSON and JSONL. The content decides which it is, and neither is ever held in memory whole."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Self, TextIO

from crucible_hydra.data.files.json_layouts import rows_inside
from crucible_hydra.data.files.rows import (
    IN_MARKDOWN,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    BrokenRowError,
    Recognises,
    Record,
    numbered,
)
from crucible_hydra.data.files.text_files import bounded_lines
from crucible_hydra.errors import DataError

_PADDING = " \t\n\ufeff\x1a\x1e"
_SPACE = re.compile(f"[{_PADDING}]*")
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|from|content|value)"\s*:')


class WrittenNumber(float):
    """A JSON number that remembers its spelling, so that the answer `1.10` is not trained as `1.1`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def written_json(value: Any) -> str:
    """A value as JSON in which each number is spelt as it was in its file."""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(written_json, value))}]"
    if isinstance(value, dict):
        keys = (key if isinstance(key, str) else written_json(key) for key in value)
        pairs = zip(map(written_json, keys), map(written_json, value.values()), strict=True)
        return f"{{{', '.join(map(': '.join, pairs))}}}"
    try:
        return _ENCODER.encode(value)
    except TypeError as error:
        raise BrokenRowError(f"the row holds a value that is not JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                # Raising here would lose our place in a JSON array; the row is refused when it is used.
                return _Contradiction(result, key)
    return result


class _Contradiction(dict[str, Any]):
    def __init__(self, values: dict[str, Any], key: str) -> None:
        super().__init__(values)
        self.key = key


def check_unique_keys(value: object) -> None:
    if isinstance(value, _Contradiction):
        raise BrokenRowError(f"the key {value.key!r} appears twice with different values; keep one")


_ENCODER = json.JSONEncoder(ensure_ascii=False)
# NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(
    parse_float=WrittenNumber, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def parse_json(text: str, what: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise BrokenRowError(TOO_DEEP) from None
    except ValueError as error:
        raise BrokenRowError(f"{what} is not valid JSON ({_explain(error)})") from None


def _explain(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 20]
    if after.startswith("```"):
        return IN_MARKDOWN
    if after.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if after.startswith(("'", "\u201c", "\u201d")):
        return "JSON needs straight double quotes"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"JSON allows no comma before {after[0]}"
    if not after.strip():
        return "it ends too early: a closing bracket is missing, or it was cut off"
    return f"{error.msg.removesuffix(' at')} at {after!r}"


def read_json(file: TextIO, name: str, recognises: Recognises | None = None) -> Iterator[Record]:
    one_per_line = _has_one_row_per_line(file)
    file.seek(0)
    records = _lines(file) if one_per_line else _Document(file, name).records()
    first = list(islice(records, 2))
    if len(first) == 1 and (rows := rows_inside(first[0].value, recognises)):
        return numbered(rows)
    return chain(first, records)


def _has_one_row_per_line(file: TextIO) -> bool:
    """Looks past the first line, which may be the broken one."""
    for index, line in enumerate(islice((line for line in bounded_lines(file) if line != "\n"), 5)):
        if line is None:
            file.seek(0)
            return not file.read(100).lstrip(_PADDING).startswith("[")
        text = line.strip(_PADDING)
        if index == 0 and _LIST_OF_MESSAGES.match(text) and text.endswith("]"):
            return bool(file.read(100).strip(_PADDING))  # Alone, it is a file of one chat's messages.
        if index == 0 and (text.startswith("[") or text.endswith(("{", "["))):
            return False
        if line.lstrip("\ufeff").startswith("{") and text.rstrip(",").endswith("}"):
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


class _Document:
    """Reads arrays of rows, or rows that follow each other, through a sliding window."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while next_character := self._peek():
            if next_character == "[":
                yield from self._array()
            else:
                yield self._record()

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._record()
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                raise self._syntax_error(json.JSONDecodeError("Expecting ',' or ']'", self._text, self._at))
        self._advance(self._at + 1)

    def _record(self) -> Record:
        line = self._line
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except RecursionError:
            raise self._error(line, TOO_DEEP) from None
        except ValueError as error:
            raise self._syntax_error(error) from None
        self._advance(end)
        return Record(line, value)

    def _peek(self) -> str:
        """Skips spaces, and keeps at least one row of the largest size in the window."""
        while True:
            if len(self._text) - self._at <= MAX_ROW_CHARS and (more := self._file.read(2 * MAX_ROW_CHARS)):
                self._text, self._at = self._text[self._at :] + more, 0
            space = _SPACE.match(self._text, self._at)
            if not space or space.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._advance(space.end())

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _syntax_error(self, error: ValueError) -> DataError:
        position = getattr(error, "pos", self._at)
        ran_out = position - self._at > MAX_ROW_CHARS - 10 or str(error).startswith("Unterminated")
        if ran_out and len(self._text) - self._at > MAX_ROW_CHARS:
            return self._error(self._line, f"{TOO_LARGE} (the rows must be a top-level array, or one to a line)")
        line = self._line + self._text.count("\n", self._at, position)
        return self._error(line, f"this is not valid JSON ({_explain(error)})")

    def _error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self._name}, line {line}: {problem}. Nothing after it can be read until that is fixed.")
