"""The weights that a run starts from or leans on, and the settings that `trainer.init_from` brings with it."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from crucible_hydra.checkpoints.manager import CheckpointManager
from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.keys import Trait, is_under
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, TrackingError, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint
from crucible_hydra.tracking.store import Selection, Store


class Start(NamedTuple):
    config: Config
    weights: Weights
    notes: tuple[str, ...] = ()
    """What was inherited, to tell the user."""


def pinned(config: Config) -> Config:
    """With the date and the address written in, so that the stored config means the same on any later day."""
    values: dict[str, Any] = {"model.template_date": config.model.template_date or date.today()}
    if config.service.kind == "tinker":
        values["service.base_url"] = address_of(config.service)
    return config.with_values(values)


def resolve_start(config: Config, services: Services | None) -> Start:
    """The starting weights, and the config with what they bring and with `best` or `latest` replaced by a name.

    With no services, a path that MLflow does not know is taken on trust.
    """
    for key in {INIT_FROM, *method_of(config).weight_keys(config)}:
        if checkpoint := _recorded(config, key, services):
            config = config.with_values({key: checkpoint.name})
    if (source := config.trainer.init_from) is None:
        return Start(config, Weights(config.model.name))
    weights = _weights(config, INIT_FROM, services)
    if weights.checkpoint:
        parent = _settings(_store(config, services).config_as_trained(weights.checkpoint.run_id).as_one_source())
    else:
        parse_path(source, "weights")
        parent = _from_service(config, services, source) if services else {}
    config, notes = _inherit(config, parent)
    return Start(config, weights, notes)


def other_weights(config: Config, services: Services | None) -> dict[str, Weights]:
    return {key: _weights(config, key, services) for key in method_of(config).weight_keys(config)}


def measuring_weights(config: Config) -> dict[str, Weights]:
    """Those of `other_weights` that the held-out figures need."""
    method = method_of(config)
    keys = [key for key in method.weight_keys(config) if key in method.measuring_keys(config)]
    return {key: _weights(config, key, None) for key in keys}


def models_of(config: Config, weights: Mapping[str, Weights]) -> list[str]:
    """The base models that the service must hold for this run."""
    models = [config.model.name, *(found.base_model for found in weights.values()), config.eval.judge.model]
    return list(dict.fromkeys(filter(None, models)))


def as_started(config: Config, stored: Config) -> Config:
    """The config that began a run, completed as it was then: `best` may mean another checkpoint by now."""
    return _inherit(config.with_values({INIT_FROM: stored.trainer.init_from}), _settings(stored))[0]


def _store(config: Config, services: Services | None) -> Store:
    """A run or a trial outwaits a short outage; a plan does not."""
    return Store(config.output_dir, config.tracking.uri, patient=bool(services or config.sweep.name))


def _names_a_model(key: str, source: str) -> bool:
    return key != INIT_FROM and (source == "base" or (":/" not in source and ("/" in source or Path(source).is_dir())))


def _recorded(config: Config, key: str, services: Services | None) -> Checkpoint | None:
    """The checkpoint that the key names, unless that is a model, or a path that MLflow does not know."""
    source = config.flatten()[key]
    if source is None or _names_a_model(key, source):
        return None
    path = parse_path(source, "weights" if key == INIT_FROM else None) if source.startswith("tinker://") else None
    try:
        with Services(config.weights_dir) as idle:
            checkpoint = CheckpointManager(_store(config, services), idle, Selection()).get(source)
            _require_reachable(key, checkpoint, config, idle)
            return checkpoint
    except (CheckpointNotFoundError, TrackingError):
        if path is None:
            raise
        return None


def _weights(config: Config, key: str, services: Services | None) -> Weights:
    source = config.flatten()[key]
    if checkpoint := _recorded(config, key, services):
        return Weights(checkpoint.base_model, checkpoint.state_path, checkpoint.sampler_path, checkpoint)
    if _names_a_model(key, source):
        return Weights(config.model.name if source == "base" else source)
    model = config.model.name
    if services and key != INIT_FROM:
        with services.connect(config) as client:
            model = client.weights_info(source).base_model
    return Weights(model, source) if parse_path(source).kind == "weights" else Weights(model, None, source)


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


def _from_service(config: Config, services: Services, path: str) -> dict[str, Any]:
    with services.connect(config) as client:
        info = client.weights_info(path)
    found = {"model.name": info.base_model, "lora.rank": info.lora_rank}
    found |= {f"lora.{name}": getattr(info, name) for name in ("train_attn", "train_mlp", "train_unembed")}
    return {key: value for key, value in found.items() if value is not None}


def _inherit(config: Config, parent: dict[str, Any]) -> tuple[Config, tuple[str, ...]]:
    """The weights fix the model and the LoRA shape. Prompt settings are inherited where the config leaves them open."""
    own, defaults = _settings(config), _settings(Config())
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
