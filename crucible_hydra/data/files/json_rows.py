"""Reads JSON and JSONL. The content decides which it is, and lines and long arrays are never held whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any, Self, TextIO

import ijson

from crucible_hydra.data.files.json_layouts import rows_inside
from crucible_hydra.data.files.rows import IN_MARKDOWN, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Recognises, Record, numbered
from crucible_hydra.data.files.text_files import bounded_lines
from crucible_hydra.errors import BrokenRowError, DataError

_PADDING = " \t\n\ufeff\x1a\x1e"
_GAP = re.compile(f"[{_PADDING},]*")
_STREAMED_FROM_CHARS = 16_000_000
_STREAM = ijson.get_backend("python")  # The C one turns half a surrogate pair into "?".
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


class _CheckedObject(dict[str, Any]):
    """Notes a key that is given two values. Raising would lose our place in an array; the row is refused when used."""

    contradicted: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if self.get(key, value) != value:
            self.contradicted = key
        super().__setitem__(key, value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        result = _CheckedObject()
        for key, value in pairs:
            result[key] = value
    return result


def check_unique_keys(value: object) -> None:
    if isinstance(value, _CheckedObject) and value.contradicted is not None:
        raise BrokenRowError(f"the key {value.contradicted!r} appears twice with different values; keep one")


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
    records = _lines(file) if one_per_line else _document(file, name)
    first = list(islice(records, 2))
    if len(first) == 1 and (rows := rows_inside(first[0].value, recognises)):
        return numbered(rows)
    return chain(first, records)


def _has_one_row_per_line(file: TextIO) -> bool:
    """Whether the file is JSONL. It looks past the first line, which may be a broken one."""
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


def _document(file: TextIO, name: str) -> Iterator[Record]:
    """Streams a long array. Only the standard parser gives lines, takes NaN and explains faults, so it has the rest."""
    text, streamed = file.read(_STREAMED_FROM_CHARS), 0
    if len(text) == _STREAMED_FROM_CHARS and text.lstrip().startswith("["):
        file.seek(0)
        with suppress(ijson.JSONError, ValueError):
            for streamed, row in enumerate(_STREAM.items(_events(file), "item", map_type=_CheckedObject), 1):
                yield Record(-streamed, row)
            return
    file.seek(0)
    yield from islice(_values(file.read(), name), streamed, None)


def _events(file: TextIO) -> Iterator[tuple[str, str, Any]]:
    events = ijson.sendable_list()
    parser = _STREAM.parse_coro(events)
    try:
        while block := file.read(MAX_ROW_CHARS):
            # The parser frees its buffer only where a piece ends outside a string, as one does at a row's brace.
            for piece in filter(None, block.encode().rpartition(b"}")):
                parser.send(piece)
            yield from ((at, kind, WrittenNumber(str(x)) if isinstance(x, Decimal) else x) for at, kind, x in events)
            events.clear()
        parser.close()
    finally:
        with suppress(ijson.JSONError):  # Stopping early is no fault of the file.
            parser.close()


def _values(text: str, name: str) -> Iterator[Record]:
    """The items of a text's top-level arrays, and its other top-level values."""
    line, start, end, in_array = 1, 0, 0, False
    try:
        while (gap := _GAP.match(text, end)) and (gap.end() < len(text) or in_array):
            line, start = line + text.count("\n", start, gap.end()), gap.end()
            if text.startswith("]" if in_array else "[", start):
                in_array, end = not in_array, start + 1
            else:
                value, end = _DECODER.raw_decode(text, start)
                yield Record(line, value)
    except (RecursionError, ValueError) as error:
        problem = f"this is not valid JSON ({_explain(error)})" if isinstance(error, ValueError) else TOO_DEEP
        line = getattr(error, "lineno", line)
        raise DataError(f"{name}, line {line}: {problem}. Nothing after it can be read until that is fixed.") from None
