"""`trainer.init_from`: a new run that starts from a checkpoint's weights and takes over its settings."""

import logging
from dataclasses import dataclass
from typing import Any

from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.commands.workspace import open_workspace
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, TrackingError, raise_problems
from crucible_hydra.schema import Config, is_under
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint

BOUND_TO_WEIGHTS = ("model.name", "lora")
PROMPT_SETTINGS = ("model", "data.system", "data.prompt_template")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Config
    state_path: str | None = None


def resolve_start(config: Config, services: Services | None) -> Start:
    """With no services, a path that MLflow does not know is taken on trust: `plan` calls nothing."""
    source = config.trainer.init_from
    if source is None:
        return Start(config)
    is_path = source.startswith("tinker://")
    try:
        checkpoint, parent = _stored(config, parse_path(source, "weights").name if is_path else source)
        if not is_path or checkpoint.state_path == source:
            _require_reachable(checkpoint, config)
            inherited = _inherit(config, parent.flatten() | {"model.template_args": parent.model.template_args})
            return Start(inherited.with_values({"trainer.init_from": checkpoint.name}), checkpoint.state_path)
    except (CheckpointNotFoundError, TrackingError):
        if not is_path:
            raise
    return Start(_inherit(config, _from_service(config, services, source)) if services else config, source)


def _stored(config: Config, name: str) -> tuple[Checkpoint, Config]:
    with open_workspace(config.output_dir, config.tracking.uri) as workspace:
        checkpoint = workspace.checkpoints.get(name)
        return checkpoint, workspace.store.runs.config(workspace.store.runs.get(checkpoint.run_id))


def _require_reachable(checkpoint: Checkpoint, config: Config) -> None:
    if checkpoint.expired:
        raise ConfigError(f"trainer.init_from: {checkpoint.name} has expired. Choose another checkpoint.")
    if checkpoint.service != address_of(config.service):
        fix = (
            "service=local" if checkpoint.service == LOCAL else f"service=tinker service.base_url={checkpoint.service}"
        )
        raise ConfigError(f"trainer.init_from: {checkpoint.name} is on another service. To train there, add {fix}.")


def _from_service(config: Config, services: Services, path: str) -> dict[str, Any]:
    with services.connect(config) as client:
        info = client.weights_info(path)
    found = {"model.name": info.base_model, "lora.rank": info.lora_rank}
    found |= {f"lora.{name}": getattr(info, name) for name in ("train_attn", "train_mlp", "train_unembed")}
    return {key: value for key, value in found.items() if value is not None}


def _inherit(config: Config, parent: dict[str, Any]) -> Config:
    """The weights fix the model and the LoRA shape. Prompt settings are inherited where the config leaves them open."""
    own = config.flatten() | {"model.template_args": config.model.template_args}
    defaults: dict[str, Any] = Config().flatten() | {"model.template_args": {}}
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
    if values:
        log.info("Inherited from trainer.init_from: %s.", ", ".join(f"{key}={value}" for key, value in values.items()))
    return config.with_values(values)
