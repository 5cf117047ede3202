"""Whether two checkpoints really differ: a paired bootstrap over their per-example results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.errors import DataError, MetricNotFoundError
from crucible_hydra.evaluation.answers import without_reasoning
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.results import ExampleResult, scorer_names

RESAMPLES = 2000
PER_TOKEN = ("loss", "perplexity", "kl")
# Five rows that all move the same way do so by chance one time in 16, which is more than the 5% that we allow.
FEWEST_TELLING_CHANGES = 6
_DRAWS_AT_ONCE = 15_000

Floats = NDArray[np.float64]
Statistic = Callable[[Floats], Floats]
"""A metric's value in each resample, given how often each row counts: a (resamples, rows) matrix."""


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
    return [*(("loss", "perplexity") if results and results[0].loss is not None else ()), *scorer_names(results)]


def compare_results(a: Sequence[ExampleResult], b: Sequence[ExampleResult], metric: str, seed: int = 0) -> Difference:
    a, b = _paired(a, b, metric)
    (values_a, statistic_a), (values_b, statistic_b) = _measure(a, metric), _measure(b, metric)
    change = np.abs(values_b - values_a)
    if metric == "macro_f1":  # One wrong label in place of another moves precision, so it counts too.
        change += 0.5 * np.array([_label(x.answer) != _label(y.answer) for x, y in zip(a, b, strict=True)])
    changed = [a[index].row for index in np.argsort(-change, kind="stable")[: np.count_nonzero(change)]]

    differences = np.concatenate([statistic_b(counts) - statistic_a(counts) for counts in _resamples(len(a), seed)])
    tail = _tail_probability(len(a))
    low, high = np.quantile(differences, [tail, 1 - tail]).tolist()
    if len(changed) < FEWEST_TELLING_CHANGES:
        low, high = min(low, 0.0), max(high, 0.0)
    each_once = np.ones((1, len(a)))
    value_a, value_b = statistic_a(each_once).item(), statistic_b(each_once).item()
    return Difference(metric, value_a, value_b, value_b - value_a, low, high, len(a), changed)


def _paired(
    a: Sequence[ExampleResult], b: Sequence[ExampleResult], metric: str
) -> tuple[list[ExampleResult], list[ExampleResult]]:
    shared = [name for name in metrics_of(a) if name in metrics_of(b)]
    if metric not in shared:
        raise MetricNotFoundError(
            f"Not both sides have results for {metric}. They share: {', '.join(shared) or 'none'}."
        )
    first, second = (
        sorted((r for r in side if metric in ("loss", "perplexity", *r.scores)), key=lambda r: r.row) for side in (a, b)
    )
    if len(first) != len(second) or not all(map(_same_example, first, second)):
        raise DataError("The two sides were scored on different rows. Score both on one file with --data FILE.")
    return first, second


def _same_example(a: ExampleResult, b: ExampleResult) -> bool:
    texts = ((a.prompt, b.prompt), (a.reference, b.reference))
    return a.row == b.row and all(x is None or y is None or x == y for x, y in texts)


def _measure(results: Sequence[ExampleResult], metric: str) -> tuple[Floats, Statistic]:
    """Each row's own value, and the statistic over rows."""
    is_loss = metric in ("loss", "perplexity")
    values = np.array([result.loss if is_loss else result.scores[metric] for result in results], dtype=float)
    if not np.isfinite(values).all():
        row = results[int(np.argmin(np.isfinite(values)))].row
        raise DataError(
            f"The {metric} of row {row} is not finite, so it cannot be compared. Choose another checkpoint."
        )
    if metric == "macro_f1":
        labels = Labels([_label(r.answer) for r in results], [_label(r.reference) for r in results])
        return values, lambda counts: np.array([labels.macro_f1(resample) for resample in counts])
    weights = np.array([(metric in PER_TOKEN and result.tokens) or 1.0 for result in results], dtype=float)
    totals = values * weights

    def mean(counts: Floats) -> Floats:
        return np.asarray((counts @ totals) / (counts @ weights))

    if metric == "perplexity":
        return values, lambda counts: np.exp(np.minimum(mean(counts), 700))  # Beyond that, a float overflows.
    return values, mean


def _label(text: str | None) -> str:
    return without_reasoning(text or "")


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
