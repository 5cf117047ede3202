"""How a sweep's trials did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from crucible_hydra.sweep.space import Point


@dataclass(frozen=True)
class TrialRow:
    number: int
    point: Point
    settings: Mapping[str, str]
    state: str
    """`finished`, `pruned`, `failed` or `unfinished`."""
    value: float | None
    """The best checkpoint's metric; for a pruned trial, its last evaluation."""
    run_id: str | None
    train_tokens: int
    cost_usd: float | None
    sort_key: float = 0.0
    """The value with ties broken, and signed so that lower is better."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("point", "sort_key")}


@dataclass(frozen=True)
class Setting:
    """Finished trials that differ only in their seed, best first."""

    trials: Sequence[TrialRow]
    complete: bool
    """False when one of its seeds was pruned or failed, which flatters the mean of the rest."""

    def to_json(self) -> dict[str, Any]:
        values = [trial.value for trial in self.trials if trial.value is not None]
        spread = stdev(values) if len(values) > 1 else None
        return {"settings": _without_seed(self.trials[0]), "mean": fmean(values), "std": spread, "seeds": len(values)}


def leaderboard(rows: Sequence[TrialRow]) -> list[TrialRow]:
    return sorted(rows, key=lambda row: (row.state != "finished", row.value is None, row.sort_key, row.number))


def ranked_settings(rows: Sequence[TrialRow]) -> list[Setting]:
    groups: dict[tuple[str, ...], list[TrialRow]] = {}
    for row in leaderboard(rows):
        groups.setdefault(tuple(_without_seed(row).values()), []).append(row)
    settings = [
        Setting(finished, all(row.state not in ("pruned", "failed") for row in group))
        for group in groups.values()
        if (finished := [row for row in group if row.state == "finished" and row.value is not None])
    ]
    return sorted(settings, key=lambda setting: (not setting.complete, fmean(row.sort_key for row in setting.trials)))


def _without_seed(row: TrialRow) -> dict[str, str]:
    return {key: value for key, value in row.settings.items() if key != "seed"}
