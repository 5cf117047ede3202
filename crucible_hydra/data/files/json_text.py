"""JSON text to values and back, with numbers spelt as they were written and faults explained."""

import json
from typing import Any, Self

from crucible_hydra.data.files.rows import IN_MARKDOWN, TOO_DEEP
from crucible_hydra.errors import BrokenRowError


class WrittenNumber(float):
    """A JSON number that remembers its spelling, so that the answer `1.10` is not trained as `1.1`."""

    __slots__ = ("text",)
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


def checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        result = _CheckedObject(result)
        result.contradicted = next((key for key, value in pairs if result[key] != value), None)
    return result


def check_unique_keys(value: object) -> None:
    if isinstance(value, _CheckedObject) and value.contradicted is not None:
        raise BrokenRowError(f"the key {value.contradicted!r} appears twice with different values; keep one")


_ENCODER = json.JSONEncoder(ensure_ascii=False)
# NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(
    parse_float=WrittenNumber, parse_constant=lambda _: None, object_pairs_hook=checked_object, strict=False
)


def parse_json(text: str, what: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise BrokenRowError(TOO_DEEP) from None
    except ValueError as error:
        raise BrokenRowError(f"{what} is not valid JSON ({explain(error)})") from None


def explain(error: ValueError) -> str:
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
