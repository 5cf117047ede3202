"""The per-example record of an evaluation, and its form as an MLflow table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.errors import TrackingError

COLUMNS = ("row", "prompt", "reference", "answer", "loss", "tokens", "cut_off")
"""Any other column of a table is a scorer's."""
VERSION = 1


@dataclass(frozen=True)
class ExampleResult:
    row: int
    loss: float
    """The mean per trained token."""
    tokens: float
    """The row's total weight."""
    prompt: str | None = None
    reference: str | None = None
    answer: str | None = None
    cut_off: bool | None = None
    scores: Mapping[str, float] = field(default_factory=dict)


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
    return ExampleResult(**{"loss": math.nan, **fields}, scores=filled)


def _cell(value: Any) -> Any:
    if hasattr(value, "item"):  # A numpy scalar, which `json` refuses.
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
