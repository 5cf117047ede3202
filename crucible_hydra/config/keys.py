"""Dotted config keys, and the traits that a field of the schema carries."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

from pydantic import BaseModel

from crucible_hydra.redaction import comparable, without_secrets

IN_A_FILE = "file:"
"""Before a key in `Config.overridden`: a file of the user's states it, and no override."""
FREE_FORM = ("vars", "method", "trainer", "eval", "tracking", "pipeline")
"""The sections that can hold a plugin's arguments or other values of the user's own, and so a secret."""


class Trait(Enum):
    """A section's trait holds for every key under it."""

    TEXT = auto()
    """An override's value stays text, even if it looks like a number or a list."""
    PATH = auto()
    """Made absolute when the config is composed."""
    OPEN = auto()
    """A mapping whose keys the user chooses."""
    COMPANION = auto()
    """Describes one data set or one model, so a packaged value gives way to `data.train` or `model.name`."""
    RUN_MAY_CHANGE = auto()
    """May change when a run is resumed: it does not alter what a finished step computed."""
    SWEEP_MAY_CHANGE = auto()
    """May change when a sweep is continued."""
    SHARED_BY_TRIALS = auto()
    BOUND_TO_WEIGHTS = auto()
    """Fixed by the checkpoint that `trainer.init_from` names."""
    INHERITED = auto()
    """Taken from the run of `trainer.init_from`, where the config leaves it at its default."""


@cache
def marked_keys(schema: type[BaseModel], trait: Trait) -> tuple[str, ...]:
    def walk(section: type[BaseModel], prefix: str) -> Iterator[str]:
        for name, field in section.model_fields.items():
            if trait in field.metadata:
                yield prefix + name
            elif isinstance(field.default, BaseModel):
                yield from walk(type(field.default), f"{prefix}{name}.")

    return tuple(walk(schema, ""))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def by_key(schema: type[BaseModel], tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """As `flatten`, but only through the schema's sections: a value that is a mapping stays whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        section = section_at(schema, name) if isinstance(value, Mapping) else None
        flat |= by_key(section, value, f"{prefix}{name}.") if section else {f"{prefix}{name}": value}
    return flat


def section_at(schema: type[BaseModel], name: object) -> type[BaseModel] | None:
    field = schema.model_fields.get(str(name))
    return type(field.default) if field and isinstance(field.default, BaseModel) else None


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def is_under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def public(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config's plain values, nested or by dotted key, without their secrets."""
    free = {key: value for key, value in values.items() if is_under(key, *FREE_FORM)}
    without_secrets(free)  # A secret that its name gives away in one place is then known in the others.
    return {**values, **without_secrets(free)}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """For each key of two flattened configs that differs, a line that shows both values."""
    before, after = public(before), public(after)
    return {
        key: f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
        if not is_under(key, *FREE_FORM) or comparable(before.get(key), key) != comparable(after.get(key), key)
    }
