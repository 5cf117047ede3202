"""Which point to try next."""

import warnings
from collections.abc import Sequence
from typing import Literal

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from crucible_hydra.config.fields import Mode
from crucible_hydra.sweep.space import Point, Space

RANDOM_TRIALS = 6
"""TPE has nothing to learn from until this many have ended."""
PROPOSALS = 16


def next_point(space: Space, method: str, mode: Mode, seed: int, earlier: Sequence[FrozenTrial]) -> Point:
    """A point that no earlier trial has. It depends only on the arguments, so a resumed sweep goes the same way."""
    tried = [trial.params for trial in earlier]
    if method != "grid":
        seed = (seed * 1_000_003 + len(earlier)) % 2**32
        with warnings.catch_warnings(action="ignore"):  # Optuna calls some of these settings experimental.
            tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
        for sampler in (tpe, optuna.samplers.RandomSampler(seed)):
            study = optuna.create_study(sampler=sampler, direction=direction(mode))
            study.add_trials(earlier)
            for _ in range(PROPOSALS):
                if (point := study.ask(space.distributions).params) not in tried:
                    return point
    return next(point for point in space.grid() if point not in tried)


def running_trial(space: Space, point: Point) -> FrozenTrial:
    return create_trial(state=TrialState.RUNNING, params=dict(point), distributions=space.distributions)


def direction(mode: Mode) -> Literal["minimize", "maximize"]:
    return "minimize" if mode == "min" else "maximize"
