"""The metric that ranks a run's checkpoints, its direction and its scale."""

import hashlib
import json
from collections.abc import Sequence

from crucible_hydra.checkpoints.ranking import natural_mode
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.keys import by_key, public
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.judge import JUDGE
from crucible_hydra.evaluation.scorers import BUILT_IN_SCORERS, SCORER_DIRECTIONS
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.tracking.criterion import Criterion

AUTO = "auto"


def directions_of(config: Config) -> dict[str, Mode]:
    return {**SCORER_DIRECTIONS, **method_of(config).directions}


def scales_of(config: Config) -> dict[str, str]:
    """By metric, a digest of the settings that set its scale."""
    settings = public(by_key(Config, config.model_dump(mode="json")))
    return {
        metric: hashlib.sha256(json.dumps([settings[key] for key in keys], sort_keys=True).encode()).hexdigest()[:16]
        for metric, keys in scale_keys(config).items()
    }


def scale_keys(config: Config) -> dict[str, Sequence[str]]:
    judged = {JUDGE: ["eval.judge.model", "eval.judge.rubric"]} if JUDGE in config.eval.scorers else {}
    return {**judged, **method_of(config).scale_keys(config)}


def criterion_of(config: Config) -> Criterion:
    """With `checkpoint.metric=auto`, the first built-in scorer ranks, and the method's own metric breaks ties."""
    metric, mode, directions = config.checkpoint.metric, config.checkpoint.mode, directions_of(config)
    if metric != AUTO:
        return Criterion(metric, mode or natural_mode(metric, directions) or "min")
    name, natural = next(iter(method_of(config).directions.items()))
    own = Criterion(f"eval/{name}", mode or natural)
    scorer = next((scorer for scorer in config.eval.scorers if scorer in BUILT_IN_SCORERS), None)
    # A mode with no metric has always been that of the method's own.
    return Criterion(f"eval/{scorer}", directions[scorer], own) if scorer and not mode else own
