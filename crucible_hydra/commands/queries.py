"""Questions that MLflow answers alone: `best`, `runs` and `summary`."""

import logging
import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from crucible_hydra.checkpoints.ranking import Ranking, Verdict
from crucible_hydra.config.schema import Mode
from crucible_hydra.errors import CrucibleError
from crucible_hydra.evaluation.comparison import compare_results
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.collector import MetricsCollector
from crucible_hydra.tracking.inference import stored_inference_calls
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Selection, Store

log = logging.getLogger(__name__)


def best(store: Store, selection: Selection, metric: str | None, mode: Mode | None) -> Checkpoint:
    verdict = Ranking(store, store.scope(selection)).verdict(metric, mode)
    if verdict.objective is None:
        log.warning("These runs have no held-out data, so the latest checkpoint counts as best.")
    elif verdict.runner_up and _within_noise(store, verdict):
        log.warning("The runner-up, %s, is within noise of it on %s.", verdict.runner_up.name, verdict.objective[0])
    return verdict.best


def list_runs(store: Store, selection: Selection) -> list[dict[str, Any]]:
    scope = store.scope(selection)
    return [_describe(run, scope.experiment) for run in store.runs_in(scope)]


def summary(store: Store, run_id: str) -> dict[str, Any]:
    """The figures that the run's `MetricsCollector` gave, rebuilt from MLflow."""
    run = store.runs.get(run_id)
    histories = {name: store.runs.history(run, name) for name in sorted(run.metrics)}
    collector = MetricsCollector()
    steps_per_epoch = int(run.tags.get(Tag.STEPS_PER_EPOCH, 1))
    for step in histories.get("tokens/train", {}):
        collector.record_step(
            step, histories.get("train/loss", {}).get(step, math.nan), math.ceil(step / steps_per_epoch)
        )
    return {
        **_describe(run, store.run_scope(run).experiment),
        **collector.training_summary(),
        "checkpoints": run.checkpoints_created,
        "metrics": {name: _aggregate(history.values()) for name, history in histories.items()},
        "inference": _inference_stats(store, run),
    }


def _aggregate(values: Iterable[float]) -> dict[str, float]:
    collector = MetricsCollector()
    for value in values:
        collector.record("metric", value=value)
    return collector.aggregate("value")


def _inference_stats(store: Store, run: Run) -> dict[str, dict[str, float]]:
    collector = MetricsCollector()
    for call in stored_inference_calls(store.runs, run.id):
        collector.record_inference(*call)
    return collector.inference_stats()


def _describe(run: Run, experiment: str) -> dict[str, Any]:
    died = run.status == "RUNNING" and not is_alive(run)
    return {
        "run_id": run.id,
        "name": run.name,
        "experiment": experiment,
        "status": run.status,
        "outcome": "died" if died else run.tags.get(Tag.OUTCOME, "running"),
        "started_at": datetime.fromtimestamp(run.started_at, UTC).isoformat(timespec="seconds"),
        "model": run.params.get("model.name"),
        "latest": dict(sorted(run.metrics.items())),
    }


def _within_noise(store: Store, verdict: Verdict) -> bool:
    assert verdict.runner_up and verdict.objective
    best, runner_up = (
        stored_examples(store.runs, side.run_id, side.step) for side in (verdict.best, verdict.runner_up)
    )
    try:
        metric = verdict.objective[0].removeprefix("eval/")
        return bool(best and runner_up and compare_results(runner_up, best, metric).within_noise)
    except CrucibleError:  # Different rows, or a metric with no value per example.
        return False
