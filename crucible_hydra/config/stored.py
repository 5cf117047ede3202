"""A config as it is stored with a run, a sweep or a pipeline, and what one stored by an earlier release means today."""

from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import BaseModel

from crucible_hydra.config.fields import Earlier
from crucible_hydra.config.keys import IN_A_FILE, by_key, public
from crucible_hydra.config.schema import Config
from crucible_hydra.files import check_format

FORMAT = 2
"""The first two releases wrote no number."""


def stored_form(config: Config) -> dict[str, Any]:
    """Plain values with no secret. The tracking URI is left out: whoever reads the run has it already."""
    values = config.with_values({"tracking.uri": None}).model_dump(mode="json")
    return {"format": FORMAT, **public(values), "overridden": sorted(config.overridden)}


def from_stored_form(stored: Mapping[str, Any], what: str) -> Config:
    values = dict(stored)
    public(values)  # Earlier releases stored secrets, which are masked from here on.
    check_format(values.pop("format", 1), FORMAT, what)
    config, held = Config.model_validate(values), by_key(Config, values)
    return config.with_values({key: value for key, value in earlier_values(config).items() if key not in held})


def dump_config(config: Config) -> str:
    return yaml.safe_dump(stored_form(config), sort_keys=False, allow_unicode=True)


def read_config(text: str, what: str) -> Config:
    return from_stored_form(yaml.safe_load(text), what)


def earlier_values(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    """What stored settings mean by lacking a key, where that is not today's default."""
    found: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        found.update((prefix + name, mark.value) for mark in field.metadata if isinstance(mark, Earlier))
        if isinstance(value := getattr(section, name), BaseModel):
            found |= earlier_values(value, f"{prefix}{name}.")
    return found


def kept_defaults(config: Config, started: Mapping[str, Any]) -> dict[str, Any]:
    """The values that work was `started` with, by dotted key, where `config` has only a newer default."""
    now, then = config.flatten(), {key: started.get(key, value) for key, value in earlier_values(config).items()}
    return {key: value for key, value in then.items() if value != now[key] and not is_stated(config, key)}


def with_kept_defaults(config: Config, stored: Config) -> Config:
    """For a command that is repeated to continue stored work, which a changed default must not change."""
    kept = kept_defaults(config, stored.flatten())
    return config.with_values({key: value for key, value in kept.items() if not is_stated(stored, key)})


def is_stated(config: Config, key: str) -> bool:
    """Whether an override or a file of the user's sets this key, whose field is marked `Earlier`."""
    return key in config.overridden or IN_A_FILE + key in config.overridden
