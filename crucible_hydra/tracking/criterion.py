"""What ranks a run's checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass

from crucible_hydra.config.fields import Mode
from crucible_hydra.tracking.connection import mlflow_key

TIE_BREAK_WEIGHT = 1e-9


@dataclass(frozen=True)
class Criterion:
    metric: str
    mode: Mode
    tie_break: "Criterion | None" = None

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def value(self, metrics: Mapping[str, float]) -> float | None:
        return metrics.get(self.metric, metrics.get(mlflow_key(self.metric)))

    def key(self, metrics: Mapping[str, float]) -> tuple[float, ...]:
        """Sorts the best first, and what lacks a metric last."""
        value = self.value(metrics)
        rest = self.tie_break.key(metrics) if self.tie_break else ()
        return (float("inf") if value is None else self.sign * value, *rest)

    def scalar(self, metrics: Mapping[str, float]) -> float:
        """The same order in one number, for Optuna: the metric, moved very slightly by the one that breaks ties."""
        first, *rest = self.key(metrics)
        return self.sign * (first + sum(TIE_BREAK_WEIGHT * tie / (1 + abs(tie)) for tie in rest if tie < float("inf")))
