"""An evaluation's figures, its per-example record, and that record's form as an MLflow table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from crucible_hydra.errors import TrackingError
from crucible_hydra.prices import Usage

COLUMNS = ("row", "prompt", "reference", "answer", "loss", "tokens", "cut_off")
"""Any other column of a table is a scorer's."""
VERSION = 1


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


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float]
    """By bare name, such as `loss` or `exact_match`."""
    examples: Sequence[ExampleResult]
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    """What its generations really used."""

    def named(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in self.metrics.items()}

    def joined(self, other: "Evaluation") -> "Evaluation":
        """With the figures that another measurement of the same rows gave."""
        examples = []
        for own, more in zip(self.examples, other.examples, strict=True):
            given: dict[str, Any] = {name: value for name, value in vars(more).items() if value is not None}
            examples.append(replace(replace(own, **given), scores={**own.scores, **more.scores}))
        metrics, tables = {**self.metrics, **other.metrics}, {**self.tables, **other.tables}
        return Evaluation(metrics, examples, tables, self.usage + other.usage)


def scorer_names(results: Sequence[ExampleResult]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.scores))


def to_table(results: Sequence[ExampleResult]) -> dict[str, Any]:
    """Strict JSON: a number that is not finite becomes null. Scores stand next to the answers that earned them."""
    rows = [{**vars(result), **result.scores} for result in results]
    names = [*COLUMNS[:4], *scorer_names(results), *COLUMNS[4:]]
    columns = [name for name in names if any(_cell(row.get(name)) is not None for row in rows)]
    return {"columns": columns, "data": [[_cell(row.get(name)) for name in columns] for row in rows]}


def from_table(table: Mapping[str, Any]) -> list[ExampleResult]:
    # A table without a version is version 1, which keeps it in exactly the shape that MLflow writes.
    if table.get("version", VERSION) > VERSION:
        raise TrackingError("These per-example results were stored by a newer crucible_hydra. Upgrade to read them.")
    try:
        return [_result(dict(zip(table["columns"], row, strict=True))) for row in table["data"]]
    except (KeyError, TypeError, ValueError) as error:
        raise TrackingError(
            f"The stored per-example results are damaged ({error!r}). Evaluate the checkpoint again."
        ) from error


def _result(cells: Mapping[str, Any]) -> ExampleResult:
    filled = {name: value for name, value in cells.items() if value is not None}
    fields = {name: filled.pop(name) for name in COLUMNS if name in filled}
    return ExampleResult(**{"loss": math.nan if "loss" in cells else None, **fields}, scores=filled)


def _cell(value: Any) -> Any:
    if hasattr(value, "item"):  # A numpy scalar, which `json` refuses.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
