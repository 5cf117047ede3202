"""The weights that a run starts from or leans on, and the settings that `trainer.init_from` brings with it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.checkpoints.weights import BASE, Resolver, Weights
from crucible_hydra.config.keys import Trait, is_under
from crucible_hydra.config.schema import TEMPLATE_DATE, Config, has_trait
from crucible_hydra.data.shots import with_chosen_shots
from crucible_hydra.errors import CheckpointError, ConfigError, TrackingError, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint
from crucible_hydra.tracking.store import Selection


class Start(NamedTuple):
    config: Config
    weights: Mapping[str, Weights]
    """By the config key that names them."""
    notes: tuple[str, ...] = ()
    """What was inherited, to tell the user."""


def pinned(config: Config) -> Config:
    """With the date, shots and address written in, so that the stored config means the same on any later day."""
    values: dict[str, Any] = {TEMPLATE_DATE: config.model.template_date or date.today()}
    values["data.shots"] = with_chosen_shots(config.data).model_dump()["shots"]
    if config.service.kind == "tinker":
        values["service.base_url"] = address_of(config.service)
    return config.with_values(values)


def new_start(config: Config, services: Services | None = None) -> Start:
    """The config gets what its starting weights bring, and a name in place of `best` or `latest`.

    With no services nothing is called, and a path that MLflow does not know is taken on trust.
    """
    weights, notes = named_weights(config, [INIT_FROM], services), tuple[str, ...]()
    if parent := weights.get(INIT_FROM):
        config, notes = _inherit(config, parent.config.as_one_source() if parent.run else parent.config)
    weights |= named_weights(config, set(method_of(config).weight_keys(config)) - {INIT_FROM}, services)
    names = {key: found.name for key, found in weights.items() if found.checkpoint}
    return Start(config.with_values(names), weights, notes)


def resumed_start(config: Config, services: Services) -> Start:
    """The starting weights may be gone by now, unless the method leans on them."""
    weights = named_weights(config, method_of(config).weight_keys(config), services)
    with suppress(CheckpointError, ConfigError, TrackingError):
        weights |= named_weights(config, {INIT_FROM} - weights.keys(), services)
    return Start(config, weights)


def named_weights(config: Config, keys: Iterable[str], services: Services | None = None) -> dict[str, Weights]:
    """For those of the keys that are set. Any but `trainer.init_from` may also name an untuned model."""
    settings, found = config.flatten(), {}
    with Services(config.weights_dir) as idle:
        patient = bool(services or config.sweep.name)  # A run or a trial outwaits a short outage of the store.
        resolver = Resolver(config.output_dir, config.tracking.uri, services or idle, Selection(), patient)
        for key, name in ((key, settings[key]) for key in keys if settings[key] is not None):
            if key == INIT_FROM and name.startswith("tinker://"):
                parse_path(name, "weights")
            if key != INIT_FROM and ":" not in name and ("/" in name or Path(name).is_dir()):
                found[key] = Weights(config.with_values({"model.name": name}))
            elif key == INIT_FROM and name.partition(":")[0] == BASE:
                raise ConfigError(f"{key} names trained weights. For an untuned model, remove it and set model.name.")
            else:
                found[key] = resolver.resolve(name, Weights(config), ask=services is not None)
            if checkpoint := found[key].checkpoint:
                _require_reachable(key, checkpoint, config, resolver.services)
    return found


def require_fixed_weights(config: Config, parts: str) -> None:
    """For a config that is run many times. `parts` is what those runs are called."""
    settings = config.flatten()
    for key in {INIT_FROM, *method_of(config).weight_keys(config)}:
        if settings[key] in ("best", "latest"):
            name = named_weights(config, [key])[key].name
            raise ConfigError(f"The {settings[key]} checkpoint changes as {parts} end. Name today's with {key}={name}.")


def models_of(config: Config, weights: Mapping[str, Weights]) -> list[str]:
    """The base models that the service must hold for this run."""
    models = [config.model.name, *(found.base_model for found in weights.values()), config.eval.judge.model]
    return list(dict.fromkeys(filter(None, models)))


def as_started(config: Config, stored: Config) -> Config:
    """The config that began a run, completed as it was then: `best` may mean another checkpoint by now."""
    return _inherit(config.with_values({INIT_FROM: stored.trainer.init_from}), stored)[0]


def _settings(config: Config) -> dict[str, Any]:
    return config.flatten() | {"model.template_args": config.model.template_args}


def _require_reachable(key: str, checkpoint: Checkpoint, config: Config, services: Services) -> None:
    if checkpoint.expired:
        raise ConfigError(f"{key}: {checkpoint.name} has expired. Choose another checkpoint.")
    if checkpoint.service != address_of(config.service):
        fix = (
            "service=local" if checkpoint.service == LOCAL else f"service=tinker service.base_url={checkpoint.service}"
        )
        raise ConfigError(f"{key}: {checkpoint.name} is on another service. To train there, add {fix}.")
    if checkpoint.service == LOCAL and (folder := services.weights_dir_of(checkpoint)) != config.weights_dir:
        raise ConfigError(f"{key}: {checkpoint.name} is in another folder. Add output_dir={folder.parent}.")


def _inherit(config: Config, trained: Config) -> tuple[Config, tuple[str, ...]]:
    """The weights fix the model and the LoRA shape. Prompt settings are inherited where the config leaves them open."""
    own, defaults, parent = _settings(config), _settings(Config()), _settings(trained)
    values, problems = {}, []
    # Rows over the parent's cap were trained on, so they must not be held out now.
    capped = "eval.max_rows" if config.data.eval is None and parent.get("data.eval") is None else None
    for key, value in parent.items():
        if key not in defaults or own[key] == value:
            continue
        named = is_under(key, *config.overridden)
        if has_trait(key, Trait.BOUND_TO_WEIGHTS) and named:
            problems.append(f"{key}={own[key]} does not fit trainer.init_from, which has {value}. Remove the override.")
        elif has_trait(key, Trait.BOUND_TO_WEIGHTS) or (
            (has_trait(key, Trait.INHERITED) or key == capped) and not named and own[key] == defaults[key]
        ):
            values[key] = value
    raise_problems(problems)
    note = f"Inherited from trainer.init_from: {', '.join(f'{key}={value}' for key, value in values.items())}."
    return config.with_values(values), (note,) if values else ()
