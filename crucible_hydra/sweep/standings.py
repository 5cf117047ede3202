"""How a sweep's trials did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from crucible_hydra.config.fields import Mode
from crucible_hydra.run.labels import short_value as short_value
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

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "point"}


@dataclass(frozen=True)
class Setting:
    """Finished trials that differ only in their seed, best first."""

    trials: Sequence[TrialRow]
    complete: bool
    """False when one of its seeds was pruned or failed, which flatters the mean of the rest."""

    @property
    def mean(self) -> float:
        return fmean(self._values)

    @property
    def _values(self) -> list[float]:
        return [trial.value for trial in self.trials if trial.value is not None]

    def to_json(self) -> dict[str, Any]:
        spread = stdev(self._values) if len(self.trials) > 1 else None
        return {"settings": _without_seed(self.trials[0]), "mean": self.mean, "std": spread, "seeds": len(self.trials)}


def leaderboard(rows: Sequence[TrialRow], mode: Mode) -> list[TrialRow]:
    sign = 1 if mode == "min" else -1
    return sorted(
        rows, key=lambda row: (row.state != "finished", row.value is None, sign * (row.value or 0), row.number)
    )


def ranked_settings(rows: Sequence[TrialRow], mode: Mode) -> list[Setting]:
    groups: dict[tuple[str, ...], list[TrialRow]] = {}
    for row in leaderboard(rows, mode):
        groups.setdefault(tuple(_without_seed(row).values()), []).append(row)
    settings = [
        Setting(finished, all(row.state not in ("pruned", "failed") for row in group))
        for group in groups.values()
        if (finished := [row for row in group if row.state == "finished" and row.value is not None])
    ]
    sign = 1 if mode == "min" else -1
    return sorted(settings, key=lambda setting: (not setting.complete, sign * setting.mean))


def _without_seed(row: TrialRow) -> dict[str, str]:
    return {key: value for key, value in row.settings.items() if key != "seed"}
