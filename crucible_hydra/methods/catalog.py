"""Finds the method that a config names, and the direction of the metric that ranks its checkpoints."""

import hashlib
import json

from crucible_hydra.checkpoints.ranking import Criterion, natural_mode
from crucible_hydra.config.schema import Config, Mode
from crucible_hydra.errors import ConfigError
from crucible_hydra.evaluation.scorers import SCORER_DIRECTIONS
from crucible_hydra.methods.distill import Distillation
from crucible_hydra.methods.dpo.method import Preferences
from crucible_hydra.methods.method import Method
from crucible_hydra.methods.rl.method import Reinforcement
from crucible_hydra.methods.sft import Supervised
from crucible_hydra.plugins import load_plugin

BUILT_IN: dict[str, type[Method]] = {
    "sft": Supervised,
    "dpo": Preferences,
    "rl": Reinforcement,
    "distill": Distillation,
}


def method_of(config: Config) -> type[Method]:
    name = config.method.name
    found = load_plugin(name, "method.name") if "." in name else BUILT_IN.get(name)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ConfigError(f"method.name={name} is not a training method. Choose method={' or '.join(BUILT_IN)}.")
    return found


def directions_of(config: Config) -> dict[str, Mode]:
    return {**SCORER_DIRECTIONS, **method_of(config).directions}


def scales_of(config: Config) -> dict[str, str]:
    """By metric, a digest of the settings that set its scale."""
    settings = config.flatten()
    return {
        metric: hashlib.sha256(json.dumps([settings[key] for key in keys], sort_keys=True).encode()).hexdigest()[:16]
        for metric, keys in method_of(config).scale_keys(config).items()
    }


def criterion_of(config: Config) -> Criterion:
    metric = config.checkpoint.metric
    return metric, config.checkpoint.mode or natural_mode(metric, directions_of(config)) or "min"
