"""Whether two checkpoints really differ: a paired bootstrap over their per-example results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from crucible_hydra.errors import DataError, MetricNotFoundError
from crucible_hydra.evaluation.results import (
    LOSSES,
    PASS_AT,
    ExampleResult,
    Floats,
    label_of,
    metric_value,
    scorer_names,
    sets_in,
    statistic,
)

RESAMPLES = 2000
# Five rows that all move the same way do so by chance one time in 16, which is more than the 5% that we allow.
FEWEST_TELLING_CHANGES = 6
_DRAWS_AT_ONCE = 15_000

ResultPairs = Sequence[tuple[ExampleResult, ExampleResult]]


@dataclass(frozen=True)
class Difference:
    metric: str
    a: float
    b: float
    difference: float
    """b - a, between `low` and `high` with 95% confidence."""
    low: float
    high: float
    examples: int
    changed: list[int]
    """The rows whose value differs, largest change first."""

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


def metrics_of(results: Sequence[ExampleResult]) -> list[str]:
    return [*(LOSSES if results and results[0].loss is not None else ()), *scorer_names(results)]


def shared_metrics(a: Sequence[ExampleResult], b: Sequence[ExampleResult]) -> list[str]:
    """Those that some row has on both sides: the pooled ones, and then each set's as `set/metric`."""
    pairs = _paired(a, b)
    names = [*metrics_of(a), *(f"{name}/{metric}" for name in sets_in(b) for metric in metrics_of(a))]
    return [name for name in names if _measured(pairs, name)[1]]


def compare_results(a: Sequence[ExampleResult], b: Sequence[ExampleResult], metric: str, seed: int = 0) -> Difference:
    """Over the rows that have a value on both sides. `metric` may be a set's, such as `math/loss`."""
    bare, pairs = _measured(_paired(a, b), metric)
    if not pairs:
        shared = ", ".join(shared_metrics(a, b)) or "none"
        raise MetricNotFoundError(f"Not both sides have results for {metric}. They share: {shared}.")
    a, b = zip(*pairs, strict=True)
    change = np.abs(_values(b, bare) - _values(a, bare))
    statistic_a, statistic_b = statistic(a, bare), statistic(b, bare)
    if bare == "macro_f1":  # One wrong label in place of another moves precision, so it counts too.
        change += 0.5 * np.array([label_of(x.answer) != label_of(y.answer) for x, y in pairs])
    changed = [a[index].row for index in np.argsort(-change, kind="stable")[: np.count_nonzero(change)]]

    differences = np.concatenate([statistic_b(counts) - statistic_a(counts) for counts in _resamples(len(a), seed)])
    tail = _tail_probability(len(a))
    low, high = np.quantile(differences, [tail, 1 - tail]).tolist()
    if len(changed) < FEWEST_TELLING_CHANGES:
        low, high = min(low, 0.0), max(high, 0.0)
    value_a, value_b = metric_value(a, bare), metric_value(b, bare)
    return Difference(metric, value_a, value_b, value_b - value_a, low, high, len(a), changed)


def _paired(a: Sequence[ExampleResult], b: Sequence[ExampleResult]) -> ResultPairs:
    first, second = (sorted(side, key=lambda result: result.row) for side in (a, b))
    if len(first) != len(second) or not all(map(_same_example, first, second)):
        raise DataError("The two sides were scored on different rows. Score both on one file with --data FILE.")
    return list(zip(first, second, strict=True))


def _measured(pairs: ResultPairs, metric: str) -> tuple[str, ResultPairs]:
    """The metric's name without its set, and the pairs that have it. The second side says which set a row is in."""
    name, _, bare = metric.partition("/")
    if bare and not bare.startswith(PASS_AT) and (in_set := [pair for pair in pairs if pair[1].set == name]):
        metric, pairs = bare, in_set
    return metric, [(a, b) for a, b in pairs if a.value(metric) is not None and b.value(metric) is not None]


def _same_example(a: ExampleResult, b: ExampleResult) -> bool:
    texts = ((a.prompt, b.prompt), (a.reference, b.reference))
    return a.row == b.row and all(x is None or y is None or x == y for x, y in texts)


def _values(results: Sequence[ExampleResult], metric: str) -> Floats:
    values = np.array([result.value(metric) for result in results], dtype=float)
    if not np.isfinite(values).all():
        row = results[int(np.argmin(np.isfinite(values)))].row
        raise DataError(
            f"The {metric} of row {row} is not finite, so it cannot be compared. Choose another checkpoint."
        )
    return values


def _resamples(rows: int, seed: int) -> Iterator[Floats]:
    """How often each row is drawn, in each resample. They come a few at a time, which bounds memory."""
    generator = np.random.default_rng(seed)
    at_once = max(1, _DRAWS_AT_ONCE // rows)
    for start in range(0, RESAMPLES, at_once):
        draws = generator.integers(rows, size=(min(at_once, RESAMPLES - start), rows))
        draws += np.arange(len(draws))[:, None] * rows  # Each resample gets bins of its own.
        yield np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)


def _tail_probability(rows: int) -> float:
    """Plain 2.5% tails are too narrow on few rows. These widen the interval as Student's t widens a normal one."""
    if rows < 2:
        return 0.0
    z, freedom = NormalDist().inv_cdf(0.975), rows - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Its series in 1/freedom.
    return NormalDist().cdf(-t * math.sqrt(rows / freedom))
