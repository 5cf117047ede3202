"""How many held-out rows a long run evaluates, and how often, where the user has left that open."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil

from crucible_hydra.config.data import DataConfig
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config, EvalConfig
from crucible_hydra.methods.method import Method
from crucible_hydra.spending.prices import Usage
from crucible_hydra.training.schedule import Schedule

EVERY, MAX_ROWS = "eval.every", "eval.max_rows"
SHARE = 0.2
"""Of training's cost. The docs promise 25%; the rest is room for the estimate's error and for work paid once."""
MOST_SMALL_STEPS, MOST_SMALL_ROWS = 500, 1000
WANTED_EVALUATIONS, FEWEST_EVALUATIONS = 11, 3
DECENT_ROWS, FEWEST_ROWS = 100, 20
SAMPLED_STEPS = 500


def is_open(config: Config, key: str) -> bool:
    """Whether the user has left the key alone."""
    section, name = key.split(".")
    default = getattr({"eval": EvalConfig, "data": DataConfig}[section](), name)
    return getattr(getattr(config, section), name) == default and not is_under(key, *config.overridden)


def with_chosen(config: Config, chosen: Mapping[str, int]) -> Config:
    """With what was chosen when a run or a sweep began, for the keys that are still open."""
    return config.with_values({key: value for key, value in chosen.items() if is_open(config, key)})


def choice(before: Config, after: Config) -> dict[str, int]:
    """What `sized` has written into a config."""
    pairs = {EVERY: (before.eval.every, after.eval.every), MAX_ROWS: (before.eval.max_rows, after.eval.max_rows)}
    return {key: new for key, (old, new) in pairs.items() if new is not None and new != old}


def choice_notes(chosen: Mapping[str, int]) -> list[str]:
    values = " ".join(f"{key}={value}" for key, value in chosen.items())
    return [f"Chosen to keep evaluation cheap beside training: {values}. You can set others."] if chosen else []


def sized(method: Method) -> Method:
    """The method with the chosen values in its config. Neither a cache nor the time affects the choice."""
    if not (method.held_out and is_open(method.config, EVERY)) or _is_small(method):
        return method
    affordable = _affordable_evaluations(method)
    if affordable >= method.schedule.evaluations:
        return method
    if (rows := _rows(method, affordable)) < len(method.held_out.split):
        method = _with(method, {MAX_ROWS: rows})
    usual, room = method.config.eval.every, max(1, int(_affordable_evaluations(method)) - 1)
    # A save is evaluated anyway, so evaluating at the same interval adds nothing.
    every = method.config.checkpoint.every or usual * ceil(method.schedule.total_steps / room / usual)
    return _with(method, {EVERY: every})


def cost_warnings(method: Method, fix: str | None = None) -> list[str]:
    """A small run that costs no money is left in peace."""
    if not method.held_out or (_is_small(method) and method.cost(method.held_out.usage) == 0):
        return []
    count = method.schedule.evaluations
    evaluation, training = _weighed(method, sum(method.held_out.once().values(), method.held_out.usage * count))
    if evaluation <= training or not training:
        return []
    fewer = "checkpoint.every and eval.every" if method.config.checkpoint.every else "eval.every"
    fix = fix or f"set a lower eval.max_rows or a higher {fewer}"
    return [
        f"Evaluation costs up to {evaluation / training:,.1f} times as much as training: {count:,} evaluations of "
        f"{len(method.held_out.split):,} rows. To spend less, {fix}."
    ]


def _is_small(method: Method) -> bool:
    return method.schedule.total_steps <= MOST_SMALL_STEPS and len(method.data.eval or ()) <= MOST_SMALL_ROWS


def _rows(method: Method, affordable: float) -> int:
    """Enough evaluations to draw a curve come first, then enough rows to trust it."""
    config, split = method.config, method.data.eval
    assert split
    if not is_open(config, MAX_ROWS) or not (config.data.eval or is_open(config, "data.eval_fraction")):
        return len(split)
    at_saves = Schedule(config.with_values({EVERY: 0}), method.batches.steps_per_epoch).evaluations
    row_passes = affordable * len(split)
    for_a_curve, for_a_few = (row_passes / max(count, at_saves) for count in (WANTED_EVALUATIONS, FEWEST_EVALUATIONS))
    rows = max(for_a_curve, min(DECENT_ROWS, for_a_few))
    if config.data.eval is None:  # The surplus is trained on, which is a better use for it.
        rows = min(rows, MOST_SMALL_ROWS)
    if rows >= len(split):
        return len(split)
    # Round numbers, so that similar runs on one file hold out the same rows and can be compared.
    round_numbers = [first * 10**power for power in range(1, 9) for first in (1, 2, 5)]
    return max(FEWEST_ROWS, len(split.sets) + 1, *(number for number in round_numbers if number <= rows))


def _with(method: Method, values: Mapping[str, int]) -> Method:
    data = method.data.with_held_out_at_most(values.get(MAX_ROWS))
    return type(method)(replace(method.setup, config=method.config.with_values(values)), data)


def _affordable_evaluations(method: Method) -> float:
    assert method.held_out
    evaluation, training = _weighed(method, method.held_out.usage)
    return SHARE * training / evaluation if evaluation else method.schedule.evaluations


def _weighed(method: Method, evaluation: Usage) -> tuple[float, float]:
    """That usage and all of training, in dollars, or in tokens where a price is unknown or training is free."""
    total = method.schedule.total_steps
    count = min(total, SAMPLED_STEPS)
    sample = sum((method.usage(1 + place * total // count) for place in range(count)), Usage())
    costs = method.cost(evaluation), method.cost(sample)
    if costs[0] is None or not costs[1]:
        return sum(vars(evaluation).values()), sum(vars(sample).values()) * total / count
    return costs[0], costs[1] * total / count
