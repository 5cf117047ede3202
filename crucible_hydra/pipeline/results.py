"""What a pipeline would do, and what it did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from crucible_hydra.config.schema import Config
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.pipeline.labelling import Labels
from crucible_hydra.pipeline.status import Action, PipelineStatus, StageStatus
from crucible_hydra.run.plan import describe
from crucible_hydra.run.record import TrainResult
from crucible_hydra.run.resumption import stored_totals
from crucible_hydra.run.scoring import TestScores, stored_metrics
from crucible_hydra.spending.prices import Usage, total_cost
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store


@dataclass(frozen=True)
class StageResult:
    stage: int
    experiment: str
    action: Action
    reasons: Sequence[str]
    """Why it was trained again, if it was."""
    result: TrainResult
    labels: Labels | None = None
    """The rows that a `predict` stage wrote for it."""

    @property
    def cost_usd(self) -> float | None:
        return total_cost([self.result.cost_usd, self.labels.cost_usd if self.labels else 0.0])

    def figures(self, config: Config) -> list[object]:
        """Its steps, the metric that ranks it, and that metric before training and at the best checkpoint."""
        result, metric = self.result, criterion_of(config).metric
        return [result.steps, metric, result.baseline.get(metric), result.best and result.best.metric(metric)]


@dataclass(frozen=True, kw_only=True)
class PipelineResult:
    run_id: str
    """Of the parent run."""
    stages: Sequence[StageResult]
    best: Checkpoint | None
    """The last stage's."""
    cost_usd: float | None
    """Of all the stages, including what they spent in earlier attempts."""


def stored_result(store: Store, status: StageStatus) -> TrainResult:
    """What a finished stage returned, rebuilt from MLflow."""
    assert status.run
    run, method = status.run, status.plan.method
    totals = stored_totals(store.runs, run, method.batches.steps_per_epoch)
    test, is_priced = TestScores.stored(store.runs, run), method.cost(Usage(train=1)) is not None
    return TrainResult(
        run_id=run.id,
        outcome=run.tags[Tag.OUTCOME],  # type: ignore[arg-type]
        steps=totals.step,
        epochs=totals.epoch,
        mean_loss=totals.mean_loss(),
        final_loss=totals.loss,
        checkpoints=sorted(status.checkpoints, key=lambda checkpoint: -checkpoint.step),
        best=status.best,
        baseline=stored_metrics(store.runs, run, "eval/", 0),
        test={"base": test.base, "best": test.winner} if test.winner else {},
        train_tokens=totals.tokens,
        cost_usd=status.spent_usd if is_priced or "cost/usd" in run.metrics else None,
    )


def describe_pipeline(overall: PipelineStatus) -> dict[str, Any]:
    """The work that is left: nothing for a reused stage, and the steps after its checkpoint for a resumed one."""
    stages: list[dict[str, Any]] = [
        {
            "stage": status.stage.number,
            "experiment": status.stage.experiment,
            "method": status.config.method.name,
            "action": status.action,
            "reasons": status.reasons,
            "run_id": status.run and status.run.id,
            "plan": None if status.action == "reuse" else _remainder(status),
        }
        for status in overall.stages
    ]
    plans = [stage["plan"] for stage in stages if stage["plan"]]
    spent = [one.spent_usd for one in overall.stages] + [one.cost_usd or 0.0 for one in overall.written.values()]
    return {
        "stages": stages,
        "steps": sum(plan["steps"] for plan in plans),
        "train_tokens": sum(plan["train_tokens"] for plan in plans),
        "cost_usd": None if overall.waiting else total_cost(plan["cost_usd"] for plan in plans),
        "labels": {number: vars(labels) for number, labels in overall.labels.items()},
        "waiting": [*map(str, overall.waiting)],
        "spent_usd": sum(spent),
        "budget_usd": overall.pipeline.budget_usd,
        "notes": overall.pipeline.notes,
    }


def _remainder(status: StageStatus) -> dict[str, Any]:
    plan, method = status.plan, status.plan.method
    steps = range(status.step + 1, plan.steps + 1)
    if status.step:
        evaluations = sum(map(method.schedule.evaluates, steps)) if method.held_out else 0
        plan = replace(plan, training=sum(map(method.usage, steps), Usage()), evaluations=evaluations)
    return describe([plan]) | {"steps": len(steps)}
