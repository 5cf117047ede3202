"""Questions that MLflow answers alone: `best`, `runs` and `summary`."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from crucible_hydra.checkpoints.ranking import Ranking, baseline_of, best_of, lack_of_gain
from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import CrucibleError
from crucible_hydra.evaluation.comparison import compare_results
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.collector import MetricsCollector, aggregate
from crucible_hydra.tracking.inference import stored_inference_calls
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Scope, Store

GROUPINGS = ("experiment", "month", "user", "command")

log = logging.getLogger(__name__)


def best(store: Store, scope: Scope, metric: str | None, mode: Mode | None) -> Checkpoint:
    verdict = Ranking(store, scope).verdict(metric, mode)
    run = store.runs.get(verdict.best.run_id)
    if verdict.objective is None:
        log.warning("The newest run has no held-out figures, so its latest checkpoint counts as best.")
    elif verdict.objective == run.objective and (
        lack := lack_of_gain(verdict.best, run.objective, baseline_of(store, run))
    ):
        log.warning("%s", lack)
    elif verdict.runner_up and _within_noise(store, verdict.best, verdict.runner_up, verdict.objective.metric):
        log.warning("The runner-up, %s, is within noise of it on %s.", verdict.runner_up.name, verdict.objective.metric)
    return verdict.best


def list_runs(store: Store, scope: Scope) -> list[dict[str, Any]]:
    return _described(store, store.runs_in(scope), {scope.experiment_id: scope.experiment}, scope.run_ids)


def runs_since(store: Store, scope: Scope | None, since: float) -> dict[str, Any]:
    """The runs of an experiment, or of all, that began or spent since then, and all that was spent in that time."""
    experiments = {scope.experiment_id: scope.experiment} if scope else store.runs.experiments()
    found = store.runs.listed(list(experiments if scope else store.runs.experiments(deleted=True)), everything=True)
    expenses = store.spending_since(since, found)
    paying = {expense.run_id for expense in expenses}
    shown = (run for run in found if Tag.FORMAT in run.tags and not run.deleted and run.experiment_id in experiments)
    runs = [run for run in shown if run.started_at >= since or run.id in paying]
    return {
        "runs": _described(store, runs, experiments, None),
        "expenses": [vars(expense) | {"started_at": _iso(expense.started_at)} for expense in expenses],
        "cost_usd": sum(expense.cost_usd for expense in expenses),
    }


def cost_by(store: Store, scope: Scope | None, since: float, keys: Sequence[str]) -> dict[str, Any]:
    """What `runs_since` totals, grouped by some of `GROUPINGS`."""
    experiments = [scope.experiment_id] if scope else list(store.runs.experiments(deleted=True))
    found = store.runs.listed(experiments, everything=True)
    costs: defaultdict[tuple[str, ...], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for expense in store.spending_since(since, found):
        for month, usd in expense.months.items():
            facts = vars(expense) | {"month": month}
            costs[tuple(facts[key] or "unknown" for key in keys)][expense.run_id] += usd
    groups = [
        dict(zip(keys, names, strict=True)) | {"runs": len(by_run), "cost_usd": sum(by_run.values())}
        for names, by_run in sorted(costs.items())
    ]
    unpriced = sum(bool(run.step) and run.started_at >= since and "cost/usd" not in run.metrics for run in found)
    return {"groups": groups, "cost_usd": sum(sum(one.values()) for one in costs.values()), "unpriced_runs": unpriced}


def summary(store: Store, run_id: str) -> dict[str, Any]:
    """The figures that the run's `MetricsCollector` gave, rebuilt from MLflow."""
    run = store.runs.get(run_id)
    scope = store.run_scope(run)
    histories = {name: store.runs.history(run, name) for name in sorted(run.metrics)}
    collector = MetricsCollector()
    steps_per_epoch = int(run.tags.get(Tag.STEPS_PER_EPOCH, 1))
    for step in histories.get("tokens/train", {}):
        collector.record_step(step, histories.get("train/loss", {}).get(step), math.ceil(step / steps_per_epoch))
    described = _described(store, [run, *store.runs_in(scope)], {scope.experiment_id: scope.experiment}, scope.run_ids)
    return {
        **described[0],
        **collector.training_summary(),
        "checkpoints": run.checkpoints_created,
        "metrics": {name: aggregate(history.values()) for name, history in histories.items()},
        "inference": _inference_stats(store, run),
    }


def _inference_stats(store: Store, run: Run) -> dict[str, dict[str, float]]:
    collector = MetricsCollector()
    for call in stored_inference_calls(store.runs, run.id):
        collector.record_inference(*call)
    return collector.inference_stats()


def _described(
    store: Store, runs: Sequence[Run], experiments: Mapping[str, str], run_ids: Sequence[str] | None
) -> list[dict[str, Any]]:
    """A sweep's best checkpoint is the best of its trials', and a pipeline's that of its last stage."""
    sweeps = {run.id: run.tags[Tag.PARENT_RUN] for run in runs if Tag.TRIAL in run.tags}
    live: defaultdict[str, list[Checkpoint]] = defaultdict(list)
    for found in store.records.search(experiments, run_ids):
        if found.live:
            for owner in filter(None, (found.run_id, sweeps.get(found.run_id))):
                live[owner].append(found)
    by_id = {run.id: run for run in runs}
    rankers = (by_id.get(run.tags.get(Tag.LAST_STAGE_RUN, ""), run) for run in runs)
    return [
        _describe(run, experiments[run.experiment_id]) | _standing(ranker, live[ranker.id])
        for run, ranker in zip(runs, rankers, strict=True)
    ]


def _standing(run: Run, live: Sequence[Checkpoint]) -> dict[str, Any]:
    best, metric = best_of(live, run.objective), run.objective.metric if run.objective else None
    return {
        "metric": metric,
        "best": best and best.name,
        "best_value": best.metric(metric) if best and metric else None,
    }


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _describe(run: Run, experiment: str) -> dict[str, Any]:
    died = run.status == "RUNNING" and not is_alive(run)
    return {
        "run_id": run.id,
        "name": run.name,
        "experiment": experiment,
        "status": run.status,
        "outcome": "died" if died else run.tags.get(Tag.OUTCOME, "running"),
        "started_at": _iso(run.started_at),
        "model": run.params.get("model.name"),
        "step": run.step,
        "total_steps": int(run.tags.get(Tag.TOTAL_STEPS, 0)) or None,
        "latest": dict(sorted(run.metrics.items())),
    }


def _within_noise(store: Store, best: Checkpoint, runner_up: Checkpoint, metric: str) -> bool:
    first, second = (stored_examples(store.runs, side.run_id, side.step) for side in (best, runner_up))
    try:
        return bool(first and second and compare_results(second, first, metric.removeprefix("eval/")).within_noise)
    except CrucibleError:  # Different rows, or a metric with no value per example.
        return False
