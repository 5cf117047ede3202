"""JSON that a model wrote: reading it strictly, comparing it, and typing a call's arguments by their schema."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Unquoted(str):
    """An argument between tags, where 7 looks the same as "7"."""


def parse_json(text: str) -> Any:
    """Strict JSON, bare or in one code fence. Anything else raises ValueError."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=_refuse_constant)
    except RecursionError as error:  # A generation can repeat "[" until it is cut off.
        raise ValueError("JSON nested too deeply") from error


def parse_literal(text: str) -> Any:
    """Templates print a value as JSON, or as Python does."""
    with suppress(ValueError):
        return parse_json(text)
    try:
        return parse_json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError("not a literal") from error


def same_json(a: Any, b: Any) -> bool:
    """Like `==`, except that true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def typed_arguments(written: Mapping[str, Any], parameters: Any) -> dict[str, Any]:
    """Each value in a type that its schema allows, where it spells one. What does not fit is left for the tool."""
    properties, required = _member(parameters, "properties", dict), _member(parameters, "required", list)
    arguments = {}
    for key, value in written.items():
        types = _allowed_types(properties.get(key))
        typed = _typed(value, types)
        # A blank for an optional parameter that cannot be null asks for its default.
        if not (typed is None and isinstance(value, str) and types and "null" not in types and key not in required):
            arguments[key] = typed
    return arguments


def _typed(value: Any, types: set[str]) -> Any:
    if not isinstance(value, str) or (not isinstance(value, Unquoted) and (not types or "string" in types)):
        return value
    may_be_text = not types or "string" in types
    if not may_be_text and not value.strip():
        return None
    with suppress(ValueError):
        found = parse_literal(value)
        kind = _TYPE_NAMES.get(type(found))
        if kind and (not types or not may_be_text or kind in types or (kind == "integer" and "number" in types)):
            return found
    return str(value)


def _allowed_types(schema: Any) -> set[str]:
    """Empty if the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    if options := [_allowed_types(option) for key in ("anyOf", "oneOf") for option in _member(schema, key, list)]:
        types = set().union(*options) if all(options) else set()
    else:
        named = _member(schema, "type", list) or [schema.get("type")]
        types = {"string" if name == "str" else name for name in named if isinstance(name, str) and name != "any"}
        types = types or {_TYPE_NAMES.get(type(value), "string") for value in _member(schema, "enum", list)}
    return types | {"null"} if types and schema.get("nullable") else types


def _member(schema: Any, key: str, kind: type) -> Any:
    """Schemas come from users' files, where any part may have another shape."""
    return schema[key] if isinstance(schema, dict) and isinstance(schema.get(key), kind) else kind()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
