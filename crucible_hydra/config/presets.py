"""Which settings of a packaged preset give way to an override. Those of the user's own files never do."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from omegaconf import OmegaConf

from crucible_hydra.config.conf_files import PACKAGED_CONF, Layer, read_config_file
from crucible_hydra.config.keys import Trait, by_key, is_under
from crucible_hydra.config.overrides import literal
from crucible_hydra.config.rates import supervised_rate
from crucible_hydra.config.references import map_text
from crucible_hydra.config.schema import RATE, Config, ModelConfig, has_trait

LEADERS = {"data": "data.train", "model": "model.name", "method": "method.name"}
"""For a group, the key that says what its preset is about."""

_RATE_FOLLOWS = {"model", "model.name", "method", "method.name"}
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_PACKAGED_FILE = re.compile(r"\$\{packaged:(.*)\}")


def giving_way(layers: Sequence[Layer], overridden: Collection[str]) -> dict[str, str]:
    """Each packaged setting that describes a data set or model which is no longer in use, with its leader."""
    writers = {key: layer for layer in layers for key in layer.values}
    found: dict[str, str] = {}
    for group, leader in LEADERS.items():
        if _replaces(leader, overridden) or (leader in writers and not writers[leader].packaged):
            found |= {
                key: leader
                for key, layer in writers.items()
                if layer.packaged and layer.values[key] is not None and _is_companion(key, group, layer)
                if not any(is_under(named, key) for named in overridden)
            }
    return found


def value_without_presets(key: str, layers: Sequence[Layer]) -> Any:
    own = [layer.values[key] for layer in layers if not layer.packaged and key in layer.values]
    return own[-1] if own else _settings(Config())[key]


def model_settings(name: str) -> ModelConfig:
    """Those of the packaged preset for this model or of this name, if there is one."""
    presets = (
        preset
        for preset in _presets("model")
        if name in (preset.values["model.name"], preset.path.removeprefix("model/"))
    )
    values = next((preset.values for preset in presets), {"model.name": name})
    return Config().with_values({key: value for key, value in values.items() if is_under(key, "model")}).model


def restart(
    stored: Config, chosen: Sequence[Layer], overridden: Collection[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """A stored config's keys under newly chosen files, as unresolved values; and what gave way, as in `giving_way`.

    A stored value counts as a preset's when the run used that preset, and has its value without an override.
    """
    before, defaults = _settings(stored), _settings(Config()) | {RATE: None}
    values = map_text(before, literal)
    usual = (stored.default_rate, supervised_rate(stored.model.name))  # Once, every method had the second.
    if before[RATE] in usual and not stored.states_rate and _RATE_FOLLOWS.intersection(overridden):
        values[RATE] = None
    groups = [layer.group for layer in chosen]
    emptied = {key for key in defaults if is_under(key, *groups)}
    values = {key: value for key, value in values.items() if not is_under(key, *groups)}
    values |= {key: defaults[key] for key in emptied}
    presets = [preset for group in LEADERS if (preset := _preset_of(before, group))]
    in_force = []
    for preset in presets:
        replaced = preset not in chosen and LEADERS[preset.group] in emptied
        followed = {key for key, raw in preset.values.items() if _gives(raw, key, before)} - stored.overridden
        own = {key: raw for key, raw in preset.values.items() if key in followed | emptied}
        values |= {key: defaults[key] if replaced else own[key] for key in own if not is_under(key, preset.group)}
        in_force += [] if replaced else [Layer(preset.path, True, own)]
    for layer in chosen:
        # What a preset sets outside its section, such as a method's metric, yields to the user's value.
        taken = {key for key in defaults if values[key] != defaults[key] or key in stored.overridden}
        kept = {key for key in defaults if not is_under(key, layer.group) and (key in taken or layer in presets)}
        own = {key: raw for key, raw in layer.values.items() if not (layer.packaged and key in kept)}
        values |= {key: _merged(key, values.get(key), raw) for key, raw in own.items()}
        in_force.append(Layer(layer.path, layer.packaged, own))
    dropped = giving_way(in_force, overridden)
    return values | {key: defaults[key] for key in dropped}, dropped


def _merged(key: str, old: Any, new: Any) -> Any:
    return old | new if has_trait(key, Trait.OPEN) and isinstance(new, dict) else new


def _replaces(leader: str, overridden: Collection[str]) -> bool:
    return leader in overridden or f"{leader}.path" in overridden


def _is_companion(key: str, group: str, layer: Layer) -> bool:
    return has_trait(key, Trait.COMPANION) if is_under(key, group) else layer.group == group


def _settings(config: Config) -> dict[str, Any]:
    return by_key(Config, config.model_dump(mode="json"))


def _preset_of(settings: Mapping[str, Any], group: str) -> Layer | None:
    leader = LEADERS[group]
    return next((preset for preset in _presets(group) if _gives(preset.values[leader], leader, settings)), None)


def _presets(group: str) -> Iterator[Layer]:
    for file in sorted((PACKAGED_CONF / group).glob("*.yaml")):
        content, package = read_config_file(file)
        tree = cast(dict[str, Any], OmegaConf.to_container(content))
        tree.pop("defaults", None)
        values = by_key(Config, tree if package == "_global_" else {group: tree})
        if LEADERS[group] in values:
            yield Layer(f"{group}/{file.stem}", True, values)


def _gives(raw: Any, key: str, settings: Mapping[str, Any]) -> bool:
    """Whether a preset's unresolved value is the stored one. The package may have lain elsewhere then."""
    if file := _PACKAGED_FILE.fullmatch(str(raw)):
        return str(settings[key]).endswith(f"/conf/{file[1]}")
    reference = _REFERENCE.fullmatch(str(raw))
    return bool(settings[key] == (settings[reference[1]] if reference else raw))
