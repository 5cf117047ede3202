"""The values in a row, and the account of which of an object's fields were read."""

import ast
import json
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.json_text import WrittenNumber, check_unique_keys, parse_json, written_json
from crucible_hydra.data.files.rows import check_limits, plain_name
from crucible_hydra.data.shapes import spellings
from crucible_hydra.errors import BrokenRowError

cached_plain_name = lru_cache(maxsize=1024)(plain_name)
MEDIA = "holds images, audio or video, of which only images are read, from the column data.image_field or from parts"
_MASK = "chooses which text is trained in a way that cannot be followed (weight 0 on a whole message can)"


class UnreadField(NamedTuple):
    name: str
    written: str
    owner: str
    """Such as "the row" or "a message"."""
    objection: str
    """Why the row must not be trained without it, or empty."""

    def __str__(self) -> str:
        return f"the field {self.written!r} of {self.owner}"


class Fields(dict[str, Any]):
    """An object's fields by plain names, without nulls, which mean the same as absent ones.

    A reader pops what it uses and then calls `close`, which is how no field gets lost.
    """

    def __init__(self, value: Any, what: str, aliases: Mapping[str, str] | None = None) -> None:
        if not isinstance(value, (dict, Mapping)):
            raise BrokenRowError(f"{what} must be an object with named fields, but is {repr(value)[:40]}")
        check_unique_keys(value)
        self.written: Mapping[Any, Any] = value
        self._keys: dict[str, Any] = {}
        for key, item in value.items():
            if not is_null(item):
                name = cached_plain_name(key)
                name = aliases.get(name, name) if aliases else name
                if self.setdefault(name, item) is not item and self[name] != item and not _is_harmless(name):
                    raise BrokenRowError(f"{what} gives {name!r} twice under different spellings; keep one")
                self._keys[name] = key

    def spelling(self, name: str) -> str:
        return str(self._keys.get(name, name))

    def take(self, names: Iterable[str], default: Any = None) -> Any:
        """Pops the first of these spellings that is present."""
        return next((self.pop(name) for name in names if name in self), default)

    def close(
        self, unread: list[UnreadField], owner: str, masks: Collection[str] = (), *, refuses_media: bool = True
    ) -> None:
        """Adds to `unread` whatever is left and not known to be harmless."""
        for name, value in list(self.items()):
            if (name in spellings.OPTIONAL and _is_empty(value)) or spellings.DEFAULTS.get(name) == value:
                continue
            objection = MEDIA if refuses_media and name in spellings.MEDIA else _MASK if name in masks else ""
            if objection or not _is_harmless(name):
                self.report(name, unread, objection, owner)
        self.clear()

    def report(self, name: str, unread: list[UnreadField], objection: str, owner: str = "the row") -> None:
        del self[name]
        unread.append(UnreadField(cached_plain_name(key := self.spelling(name)), key[:60], owner, objection))


def is_media(column: str, value: Any) -> bool:
    """Whether a cell holds a picture, a sound or a film, or names one's file."""
    if not spellings.FILE_COLUMN.fullmatch(column):
        return False
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str):
        return bool(spellings.MEDIA_FILE.fullmatch(first.strip().lower()))
    return isinstance(first, Mapping) and not {"bytes", "path", "src"}.isdisjoint(first)


@lru_cache(maxsize=1024)
def _is_harmless(name: str) -> bool:
    return bool(spellings.BOOKKEEPING.fullmatch(name)) and not spellings.MAYBE_CONTENT.fullmatch(name)


def ignoring(data: DataConfig, names: Iterable[str]) -> str:
    """The override, as typed in a shell, that adds these names to data.ignore_fields."""
    listed = (
        name if name.isidentifier() and name.isascii() else json.dumps(name, ensure_ascii=False)
        for name in dict.fromkeys([*data.ignore_fields, *names])
    )
    return shlex.quote(f"data.ignore_fields=[{','.join(listed)}]")


def as_text(value: Any, what: str) -> str:
    """A value as it was written. Objects and lists become JSON, the usual form of a structured answer."""
    if isinstance(value, str):
        return value
    if is_null(value):
        raise BrokenRowError(f"{what} is missing or null")
    if isinstance(value, WrittenNumber | bool | dict | list):
        return written_json(value)
    if isinstance(value, Real | Decimal | date | time):
        return str(value)
    raise BrokenRowError(f"{what} holds {type(value).__name__}, not text")


def is_null(value: Any) -> bool:
    """NaN is pandas' missing value."""
    return value is None or (isinstance(value, float) and value != value)


def _is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else isinstance(value, list | dict) and not value


def parsed(value: Any, what: str) -> Any:
    """CSV cells, and many datasets, hold structures as JSON text, or as Python writes them."""
    if not isinstance(value, str):
        return value
    try:
        structure = parse_json(value, what)
    except BrokenRowError:
        structure = None
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            # NumPy puts a line break and no comma between an array's items.
            structure = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        if not isinstance(structure, list | dict):
            raise
    check_limits(structure)
    return structure


def as_list(value: Any, what: str, rules: int = 2) -> Sequence[Any]:
    """The datasets library may store a list of objects as an object of lists, or each object as JSON text."""
    value = parsed(value, what)
    if rules > 1 and isinstance(value, Mapping) and value and all(isinstance(one, list) for one in value.values()):
        return [dict(zip(value, cells, strict=True)) for cells in zip_longest(*value.values())]
    if not isinstance(value, list | tuple):
        raise BrokenRowError(f"{what} must be a list, but is {repr(value)[:40]}")
    is_text = rules > 1 and value and isinstance(value[0], str) and value[0].startswith("{")
    return [parsed(item, f"an item of {what}") for item in value] if is_text else value
