"""What a pipeline would do, and what it did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from crucible_hydra.pipeline.labelling import Labels
from crucible_hydra.pipeline.survey import Action, Standing, Survey
from crucible_hydra.run.plan import describe
from crucible_hydra.run.record import TrainResult
from crucible_hydra.run.scoring import TestScores
from crucible_hydra.spending.prices import Usage, total_cost
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.updates import Totals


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

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"result": self.result.to_json(), "labels": self.labels and vars(self.labels)}


@dataclass(frozen=True, kw_only=True)
class PipelineResult:
    run_id: str
    """Of the parent run."""
    stages: Sequence[StageResult]
    best: Checkpoint | None
    """The last stage's."""
    cost_usd: float | None
    """Of all the stages, including what they spent in earlier attempts."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "stages": [one.to_json() for one in self.stages],
            "best": self.best and self.best.to_json(),
        }


def stored_result(store: Store, standing: Standing) -> TrainResult:
    """What a finished stage returned, rebuilt from MLflow."""
    assert standing.run
    run, method = standing.run, standing.plan.method
    totals, losses = Totals(method.batches.steps_per_epoch), store.runs.history(run, "train/loss")
    for step, tokens in store.runs.history(run, "tokens/train").items():
        totals.add(losses.get(step), int(tokens) - totals.tokens)
    held_out = {name: store.runs.history(run, name) for name in run.metrics if name.startswith("eval/")}
    test, is_priced = TestScores.stored(store.runs, run), standing.plan.cost(Usage(train=1)) is not None
    return TrainResult(
        run_id=run.id,
        outcome=run.tags[Tag.OUTCOME],  # type: ignore[arg-type]
        steps=totals.step,
        epochs=math.ceil(totals.step / totals.steps_per_epoch),
        mean_loss=totals.losses.mean,
        final_loss=totals.loss,
        checkpoints=sorted(standing.checkpoints, key=lambda checkpoint: -checkpoint.step),
        best=standing.best,
        baseline={name: values[0] for name, values in held_out.items() if 0 in values},
        test={"base": test.base, "best": test.winner} if test.winner else {},
        train_tokens=totals.tokens,
        cost_usd=standing.spent_usd if is_priced or "cost/usd" in run.metrics else None,
    )


def describe_pipeline(survey: Survey) -> dict[str, Any]:
    """The work that is left: nothing for a reused stage, and the steps after its checkpoint for a resumed one."""
    stages: list[dict[str, Any]] = [
        {
            "stage": standing.stage.number,
            "experiment": standing.stage.experiment,
            "method": standing.config.method.name,
            "action": standing.action,
            "reasons": standing.reasons,
            "run_id": standing.run and standing.run.id,
            "plan": None if standing.action == "reuse" else _remainder(standing),
        }
        for standing in survey.standings
    ]
    plans = [stage["plan"] for stage in stages if stage["plan"]]
    return {
        "stages": stages,
        "steps": sum(plan["steps"] for plan in plans),
        "train_tokens": sum(plan["train_tokens"] for plan in plans),
        "cost_usd": None if survey.waiting else total_cost(plan["cost_usd"] for plan in plans),
        "labels": {number: vars(labels) for number, labels in survey.labels.items()},
        "waiting": [*map(str, survey.waiting)],
        "spent_usd": sum(standing.spent_usd for standing in survey.standings) + sum(filter(None, survey.labels_cost)),
        "budget_usd": survey.pipeline.budget_usd,
        "notes": survey.pipeline.notes,
    }


def _remainder(standing: Standing) -> dict[str, Any]:
    plan, method = standing.plan, standing.plan.method
    steps = range(standing.step + 1, plan.steps + 1)
    if standing.step:
        evaluations = sum(map(method.schedule.evaluates, steps)) if method.held_out else 0
        plan = replace(plan, training=sum(map(method.usage, steps), Usage()), evaluations=evaluations)
    return describe([plan]) | {"steps": len(steps)}
