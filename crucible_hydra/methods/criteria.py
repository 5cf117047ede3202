"""The metric that ranks a run's checkpoints, its direction and its scale."""

import hashlib
import json

from crucible_hydra.checkpoints.ranking import Criterion, natural_mode
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.scorers import SCORER_DIRECTIONS
from crucible_hydra.methods.catalog import method_of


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
