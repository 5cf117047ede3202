"""Reads JSON and JSONL. The content decides which it is, and lines and long arrays are never held whole."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any, Self, TextIO

from crucible_hydra.data.files.json_layouts import rows_inside
from crucible_hydra.data.files.rows import IN_MARKDOWN, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Recognises, Record, numbered
from crucible_hydra.data.files.text_files import bounded_lines
from crucible_hydra.errors import BrokenRowError, DataError

MAX_OBJECT_CHARS = 100_000_000
_PADDING = " \t\n\ufeff\x1a\x1e"
_GAP = re.compile(f"[{_PADDING},]+")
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


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        result = _CheckedObject(result)
        result.contradicted = next((key for key, value in pairs if result[key] != value), None)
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
    if error.msg.startswith("Invalid \\"):
        return f"a backslash must be written twice, at {after!r}"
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


def _document(file: TextIO, name: str) -> Iterator[Record]:
    """The items of a file's top-level arrays, and its other top-level values, read through a sliding window."""
    text, start, line, in_array, ended = "", 0, 1, False, False
    while not ended or start < len(text) or in_array:
        if not ended and len(text) - start <= MAX_ROW_CHARS:
            more = file.read(MAX_ROW_CHARS + 1)
            text, start, ended = text[start:] + more, 0, not more
            continue
        if gap := _GAP.match(text, start):
            end = gap.end()
        elif text.startswith("]" if in_array else "[", start):
            in_array, end = not in_array, start + 1
        else:
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (RecursionError, ValueError) as error:
                cut_off = not ended and _is_cut_off(error)
                if cut_off and not in_array:
                    text, ended = text + _rest_of_object(file, name), True
                    continue
                line += text.count("\n", start, start if cut_off else getattr(error, "pos", start))
                problem = f"this is not valid JSON ({_explain(error)})" if isinstance(error, ValueError) else TOO_DEEP
                raise DataError(
                    f"{name}, line {line}: {TOO_LARGE if cut_off else problem}. "
                    "Nothing after it can be read until that is fixed."
                ) from None
            yield Record(line, value)
        line, start = line + text.count("\n", start, end), end


def _is_cut_off(error: Exception) -> bool:
    """Whether the parser failed because the window ends, perhaps within a word like `false` or an escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 12
    )


def _rest_of_object(file: TextIO, name: str) -> str:
    """An object that is too large for a row may hold the rows. It is measured before it is held in memory."""
    position = file.tell()
    sizes = accumulate(map(len, iter(partial(file.read, MAX_ROW_CHARS), "")))
    if any(size > MAX_OBJECT_CHARS for size in sizes):
        raise DataError(
            f"{name} holds a JSON object that is larger than the limit of {MAX_OBJECT_CHARS:,} characters. "
            "If it holds the rows, save them as JSONL or as an array. If it is one row, split or remove it."
        )
    file.seek(position)
    return file.read()
