"""Resolving a composed config, in which a plugin's arguments and `vars` keep their `${oc.env:NAME}`."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from crucible_hydra.config.keys import by_key, is_under
from crucible_hydra.config.schema import Config
from crucible_hydra.redaction import REFERENCE, note_variables

_HOLD_ARGUMENTS = ("vars", "method", "trainer", "eval")


def resolved(tree: DictConfig) -> dict[str, Any]:
    """Plain values, without Hydra's own section."""
    hydra_config = HydraConfig.instance()
    callers_config = hydra_config.cfg
    try:
        hydra_config.set_config(tree)  # For `${hydra:...}` in users' files.
        job = OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"])
        values = cast(dict[str, Any], OmegaConf.to_container(job, resolve=True, throw_on_missing=True))
        written = OmegaConf.to_container(job)
        if "oc.env" in str(written):
            note_variables(str(written))
            _keep_references(values, OmegaConf.create(map_text(written, _with_references_escaped)))
        return values
    finally:
        hydra_config.cfg = callers_config


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _keep_references(values: dict[str, Any], escaped: DictConfig) -> None:
    """Resolves those keys once more, so that a reference also survives on its way through `${vars.key}`."""
    for key, value in by_key(Config, values).items():
        if is_under(key, *_HOLD_ARGUMENTS) and isinstance(value, dict | list):
            with suppress(OmegaConfBaseException, ValueError):  # A resolver needs the value itself.
                kept = OmegaConf.to_container(OmegaConf.select(escaped, key), resolve=True)
                _take_arguments(value, kept, is_argument=False)


def _take_arguments(value: Any, kept: Any, *, is_argument: bool) -> None:
    is_mapping = isinstance(value, dict)
    for place in value if is_mapping else range(len(value)):
        takes = place != "name" if is_mapping else is_argument
        if isinstance(value[place], dict | list):
            _take_arguments(value[place], kept[place], is_argument=takes)
        elif takes and REFERENCE.search(str(kept[place])):
            value[place] = kept[place]


def _with_references_escaped(text: str) -> str:
    def escaped(reference: re.Match[str]) -> str:
        before = text[: reference.start()]
        is_inner = before.endswith("\\") or before.count("${") > before.count("}")
        return reference[0] if is_inner else f"\\{reference[0]}"

    return REFERENCE.sub(escaped, text)
