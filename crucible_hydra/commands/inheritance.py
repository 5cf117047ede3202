"""`trainer.init_from`: a new run that starts from a checkpoint's weights and takes over its settings."""

from dataclasses import dataclass
from typing import Any

from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.commands.workspace import open_workspace
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, TrackingError, raise_problems
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint

BOUND_TO_WEIGHTS = ("model.name", "lora")
PROMPT_SETTINGS = ("model", "data.system", "data.prompt_template")


@dataclass(frozen=True)
class Start:
    config: Config
    state_path: str | None = None
    notes: tuple[str, ...] = ()
    """What was inherited, to tell the user."""


def resolve_start(config: Config, services: Services | None) -> Start:
    """With no services, a path that MLflow does not know is taken on trust: `plan` calls nothing."""
    source = config.trainer.init_from
    if source is None:
        return Start(config)
    is_path = source.startswith("tinker://")
    try:
        with open_workspace(config.output_dir, config.tracking.uri) as workspace:
            checkpoint = workspace.checkpoints.get(parse_path(source, "weights").name if is_path else source)
            if not is_path or checkpoint.state_path == source:
                _require_reachable(checkpoint, config, workspace.services)
                parent = _settings(workspace.store.config_as_trained(checkpoint.run_id))
                named = config.with_values({"trainer.init_from": checkpoint.name})
                return _inherit(named, parent, checkpoint.state_path)
    except (CheckpointNotFoundError, TrackingError):
        if not is_path:
            raise
    return _inherit(config, _from_service(config, services, source) if services else {}, source)


def as_started(config: Config, stored: Config) -> Config:
    """The config that began a run, completed as it was then: `best` may mean another checkpoint by now."""
    return _inherit(config.with_values({"trainer.init_from": stored.trainer.init_from}), _settings(stored), None).config


def _settings(config: Config) -> dict[str, Any]:
    return config.flatten() | {"model.template_args": config.model.template_args}


def _require_reachable(checkpoint: Checkpoint, config: Config, services: Services) -> None:
    if checkpoint.expired:
        raise ConfigError(f"trainer.init_from: {checkpoint.name} has expired. Choose another checkpoint.")
    if checkpoint.service != address_of(config.service):
        fix = (
            "service=local" if checkpoint.service == LOCAL else f"service=tinker service.base_url={checkpoint.service}"
        )
        raise ConfigError(f"trainer.init_from: {checkpoint.name} is on another service. To train there, add {fix}.")
    if checkpoint.service == LOCAL and (folder := services.weights_dir_of(checkpoint)) != config.weights_dir:
        raise ConfigError(f"trainer.init_from: {checkpoint.name} is in another folder. Add output_dir={folder.parent}.")


def _from_service(config: Config, services: Services, path: str) -> dict[str, Any]:
    with services.connect(config) as client:
        info = client.weights_info(path)
    found = {"model.name": info.base_model, "lora.rank": info.lora_rank}
    found |= {f"lora.{name}": getattr(info, name) for name in ("train_attn", "train_mlp", "train_unembed")}
    return {key: value for key, value in found.items() if value is not None}


def _inherit(config: Config, parent: dict[str, Any], state_path: str | None) -> Start:
    """The weights fix the model and the LoRA shape. Prompt settings are inherited where the config leaves them open."""
    own, defaults = _settings(config), _settings(Config())
    values, problems = {}, []
    for key, value in parent.items():
        if key not in defaults or own[key] == value or key == "model.template_date":
            continue
        named = is_under(key, *config.overridden)
        if is_under(key, *BOUND_TO_WEIGHTS) and named:
            problems.append(f"{key}={own[key]} does not fit trainer.init_from, which has {value}. Remove the override.")
        elif is_under(key, *BOUND_TO_WEIGHTS) or (
            is_under(key, *PROMPT_SETTINGS) and not named and own[key] == defaults[key]
        ):
            values[key] = value
    raise_problems(problems)
    note = f"Inherited from trainer.init_from: {', '.join(f'{key}={value}' for key, value in values.items())}."
    return Start(config.with_values(values), state_path, (note,) if values else ())
