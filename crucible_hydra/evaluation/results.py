"""An evaluation's figures, the per-example results behind them, and those results as an MLflow table."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.chat.reply import without_reasoning
from crucible_hydra.errors import TrackingError
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.tinker.images import ImageChunk

COLUMNS = ("row", "prompt", "reference", "answer", "loss", "tokens", "cut_off")
"""Any other column after `row` is a scorer's. `step`, `set` and `confidence` stand before it."""
VERSION = 1
LOSSES = ("loss", "perplexity")
PER_TOKEN = (*LOSSES, "kl")
PASS_AT = "pass_at_"
LARGEST_EXPONENT = 700

Floats = NDArray[np.float64]
Statistic = Callable[[Floats], Floats]
"""A metric's value in each resample, given how often each row counts: a (resamples, rows) matrix."""


@dataclass(frozen=True)
class ExampleResult:
    row: int
    loss: float | None = None
    tokens: float | None = None
    """The row's weight in the figures that are means per token. Without it, all rows count alike."""
    prompt: str | None = None
    reference: str | None = None
    answer: str | None = None
    cut_off: bool | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    """A scorer that does not apply to the row has no entry."""
    set: str | None = None
    """The name of its held-out set."""
    confidence: float | None = None
    """The probability that the model gave its answer, where that is scored as a label."""

    def value(self, metric: str) -> float | None:
        return self.loss if metric in LOSSES else self.scores.get(metric)


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float]
    """By bare name, such as `loss` or `exact_match`."""
    examples: Sequence[ExampleResult]
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    pictures: Mapping[int, ImageChunk] = field(default_factory=dict)
    """By row, the last picture in the prompt of each answer that fell short."""

    def named(self, prefix: str) -> dict[str, float]:
        """Each metric as `prefix/metric`, and each named set's own figure as `prefix/set/metric`."""
        figures = dict(self.metrics)
        for name in sets_in(self.examples):
            rows = [example for example in self.examples if example.set == name]
            for metric in self.metrics:
                if metric == "cut_off" and any(row.cut_off is not None for row in rows):
                    figures[f"{name}/{metric}"] = float(sum(bool(row.cut_off) for row in rows))
                elif any(row.value(metric) is not None for row in rows):
                    figures[f"{name}/{metric}"] = metric_value(rows, metric)
        return {f"{prefix}/{name}": value for name, value in figures.items()}

    def joined(self, other: "Evaluation") -> "Evaluation":
        """With the figures that another measurement of the same rows gave."""
        examples = []
        for own, more in zip(self.examples, other.examples, strict=True):
            given: dict[str, Any] = {name: value for name, value in vars(more).items() if value is not None}
            examples.append(replace(replace(own, **given), scores={**own.scores, **more.scores}))
        metrics, tables = {**self.metrics, **other.metrics}, {**self.tables, **other.tables}
        return Evaluation(metrics, examples, tables, {**self.pictures, **other.pictures})


def pass_names(name: str, samples: int) -> dict[int, str]:
    """A figure's pass@k metrics, by k: for the number of samples, and each power of two below it."""
    sizes = [2**power for power in range(1, (samples - 1).bit_length())] + [samples] * (samples > 1)
    return {size: f"{name}/{PASS_AT}{size}" for size in sizes}


def row_scores(name: str, values: Sequence[float | None], samples: int) -> dict[str, float]:
    """The mean and each pass@k of one row's samples. Those without a score are left out.

    pass@k is the best score among k samples, averaged over every choice of k. On scores of 0 and 1 that is the
    usual unbiased estimate, 1 - C(n - passed, k) / C(n, k).
    """
    ranked = sorted(value for value in values if value is not None)
    scores = {name: fmean(ranked)} if ranked else {}
    for size, metric in pass_names(name, samples).items():
        if choices := math.comb(len(ranked), size):
            scores[metric] = float(sum(Fraction(x) * math.comb(at, size - 1) for at, x in enumerate(ranked)) / choices)
    return scores


def score_means(results: Sequence[ExampleResult]) -> dict[str, float]:
    """Each score's mean over the rows that have it."""
    return {name: fmean(r.scores[name] for r in results if name in r.scores) for name in scorer_names(results)}


def scorer_names(results: Sequence[ExampleResult]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.scores))


def sets_in(results: Sequence[ExampleResult]) -> list[str]:
    return list(dict.fromkeys(result.set for result in results if result.set))


def label_of(text: str | None) -> str:
    return without_reasoning(text or "")


def statistic(results: Sequence[ExampleResult], metric: str) -> Statistic:
    """How the metric follows from these results, each of which has a value for it."""
    if metric == "macro_f1":
        labels = Labels([label_of(r.answer) for r in results], [label_of(r.reference) for r in results])
        return lambda counts: np.array([labels.macro_f1(resample) for resample in counts])
    weights = np.array([(metric in PER_TOKEN and result.tokens) or 1.0 for result in results], dtype=float)
    totals = np.array([result.value(metric) for result in results], dtype=float) * weights

    def mean(counts: Floats) -> Floats:
        return np.asarray((counts @ totals) / (counts @ weights))

    if metric == "perplexity":
        return lambda counts: np.exp(np.minimum(mean(counts), LARGEST_EXPONENT))
    return mean


def metric_value(results: Sequence[ExampleResult], metric: str) -> float:
    """Over the results that have it."""
    measured = [result for result in results if result.value(metric) is not None]
    return float(statistic(measured, metric)(np.ones((1, len(measured))))[0])


def to_table(results: Sequence[ExampleResult], step: int | None = None) -> dict[str, Any]:
    """Strict JSON: a number that is not finite becomes null. Scores stand next to the answers that earned them."""
    columns: list[tuple[str, Sequence[Any]]] = [("step", [step] * len(results))]
    columns += [(name, [getattr(result, name) for result in results]) for name in ("set", "confidence", *COLUMNS[:4])]
    columns += [(name, [result.scores.get(name) for result in results]) for name in scorer_names(results)]
    columns += [(name, [getattr(result, name) for result in results]) for name in COLUMNS[4:]]
    plain = ((name, [*map(_cell, values)]) for name, values in columns)
    filled = [(name, cells) for name, cells in plain if any(cell is not None for cell in cells)]
    rows = zip(*(cells for _, cells in filled), strict=True)
    return {"columns": [name for name, _ in filled], "data": [list(row) for row in rows]}


def from_table(table: Mapping[str, Any]) -> list[ExampleResult]:
    # A table without a version is version 1, which keeps it in exactly the shape that MLflow writes.
    if table.get("version", VERSION) > VERSION:
        raise TrackingError("These per-example results were stored by a newer crucible_hydra. Upgrade to read them.")
    try:
        return [_result(table["columns"], row) for row in table["data"]]
    except (KeyError, TypeError, ValueError) as error:
        raise TrackingError(
            f"The stored per-example results are damaged ({error!r}). Evaluate the checkpoint again."
        ) from error


def _result(columns: Sequence[str], row: Sequence[Any]) -> ExampleResult:
    pairs, start = list(zip(columns, row, strict=True)), columns.index("row")
    leading, cells = dict(pairs[:start]), dict(pairs[start:])
    filled = {name: value for name, value in cells.items() if value is not None}
    fields = {name: filled.pop(name) for name in COLUMNS if name in filled}
    fields |= {name: leading.get(name) for name in ("set", "confidence")}
    return ExampleResult(**{"loss": math.nan if "loss" in cells else None, **fields}, scores=filled)


def _cell(value: Any) -> Any:
    if hasattr(value, "item"):  # A numpy scalar, which `json` refuses.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
