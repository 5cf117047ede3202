"""Finds the rows in a JSON file that is one object, such as each of pandas' layouts."""

from itertools import chain, zip_longest
from typing import Any

from crucible_hydra.data.files.rows import Recognises, plain_name
from crucible_hydra.errors import BrokenRowError

_WRAPPER_KEYS = {"data", "rows", "records", "examples", "instances", "items", "results", "train"}


def rows_inside(value: Any, recognises: Recognises | None) -> list[Any] | None:
    """The rows that a lone object holds, or None if it is itself a row."""
    if not isinstance(value, dict) or not value:
        return None
    return _wrapped(value) or _split(value) or _keyed(value, recognises) or _lists_as_columns(value)


def is_wrapper_key(key: str) -> bool:
    return plain_name(key) in _WRAPPER_KEYS


def _wrapped(value: dict[str, Any]) -> list[Any] | None:
    """`{"version": 1, "data": [ROW, ...]}`, which covers pandas' `table`."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    if len(lists) != 1:
        return None
    [(key, rows)] = lists.items()
    return rows if is_wrapper_key(key) and isinstance(rows[0], dict) else None


def _split(value: dict[str, Any]) -> list[Any] | None:
    """pandas' `split`: `{"columns": [NAME, ...], "data": [[CELL, ...], ...]}`."""
    columns, rows = value.get("columns"), value.get("data")
    if not isinstance(columns, list) or not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        return None
    names = [str(column) for column in columns]
    misfit = BrokenRowError("the row does not have one value for each name in 'columns', or a name is given twice")
    return [dict(zip(names, row, strict=True)) if len(row) == len(names) == len(set(names)) else misfit for row in rows]


def _keyed(value: dict[str, Any], recognises: Recognises | None) -> list[Any] | None:
    """pandas' `columns`, `{NAME: {LABEL: CELL}}`, and its `index`, `{LABEL: ROW}`."""
    if not all(isinstance(item, dict) for item in value.values()):
        return None
    inner = list(dict.fromkeys(chain.from_iterable(value.values())))
    if not all(map(str.isdecimal, inner)):
        if all(map(str.isdecimal, value)) or (recognises and recognises(inner) and not recognises(list(value))):
            return list(value.values())
        # One row whose cells are objects is told from columns with text labels by its cells' differing keys.
        is_chat = "role" in inner or "messages" in inner
        if len(inner) < 2 or len(value) < 2 or is_chat or any(list(item) != inner for item in value.values()):
            return None
    return [{name: column.get(label) for name, column in value.items()} for label in inner]


def _lists_as_columns(value: dict[str, Any]) -> list[Any] | None:
    """`{NAME: [CELL, ...]}`. A list of objects is more likely the messages of a single row."""
    if not all(isinstance(column, list) and column and not isinstance(column[0], dict) for column in value.values()):
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip_longest(*value.values())]
