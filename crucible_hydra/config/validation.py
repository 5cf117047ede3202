"""Plain values to a `Config`, with a message for each value that the schema refuses."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from crucible_hydra.config.conf_files import PACKAGED_CONF
from crucible_hydra.config.keys import section_at
from crucible_hydra.config.overrides import unknown_key
from crucible_hydra.config.schema import Config


def validated(tree: dict[str, Any]) -> tuple[Config, list[str]]:
    """Defaults stand in for the refused values, so that further checks can still run."""
    try:
        return Config.model_validate(tree), []
    except ValidationError as error:
        problems: dict[str, str] = {}
        # Of a union's errors, the one that points deepest is about the form that the user meant.
        for detail in sorted(error.errors(), key=lambda detail: -len(_written(tree, detail["loc"]))):
            key = ".".join(map(str, _field(detail["loc"])))
            problems.setdefault(key, _invalid_value(".".join(_written(tree, detail["loc"])), detail))
        for location in {_field(detail["loc"]) for detail in error.errors()}:
            _remove(tree, location)
    config, later = validated(tree)
    return config, [*problems.values(), *later]


def _field(location: Sequence[str | int]) -> tuple[str | int, ...]:
    """The start of an error's location, up to the schema's field."""
    section: type[BaseModel] | None = Config
    for depth, name in enumerate(location, 1):
        if (section := section and section_at(section, name)) is None:
            return tuple(location[:depth])
    return tuple(location)


def _written(value: Any, location: Sequence[str | int]) -> list[str]:
    """The parts of a location that are in the input; pydantic adds the names of a union's members."""
    parts = []
    for part in location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            parts.append(str(part))
            value = value[part]  # type: ignore[index]
    return parts


def _remove(tree: dict[Any, Any], location: Sequence[str | int]) -> None:
    for name in location[:-1]:
        tree = tree.get(name, {})
    tree.pop(location[-1], None)


def _invalid_value(key: str, detail: Mapping[str, Any]) -> str:
    kind, value, name = detail["type"], detail["input"], str(detail["loc"][-1])
    if kind == "extra_forbidden" and "." in name:
        section, _, rest = name.partition(".")
        return f"{key}: in a file, a key has no dots. Indent `{rest}:` below `{section}:`."
    if kind == "extra_forbidden":
        return unknown_key(key)
    if kind == "model_type" and value is None:
        return f"The section {key} is empty. Remove it, or indent its keys below it."
    if kind == "model_type" and (PACKAGED_CONF / key).is_dir():
        return f"{key} is a section. To choose a preset in a file, list `- override /{key}: {value}` under `defaults:`."
    if kind == "string_type" and value is not None:
        return f"{key}={value}: it must be text. Put it in quotes."
    if kind == "list_type" and isinstance(value, str):
        return f"{key}={value}: it must be a list. Write {key}=[{value}]."
    default = "2026-12-31" if kind.startswith("date") else Config().flatten().get(key)
    example = "" if default is None else f" For example: {key}={default}"
    rule = detail["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    return f"{key}={value}: {rule}.{example}"
