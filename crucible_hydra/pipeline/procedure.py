"""A pipeline from top to bottom: check every stage, then reuse, resume or train each in turn under one parent run."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointError, ConfigError, noting_problems, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.events import Subscriber
from crucible_hydra.pipeline.definition import Pipeline, Stage, compose_pipeline
from crucible_hydra.pipeline.labelling import Labels, write_labels
from crucible_hydra.pipeline.parent import ParentRun, parent_run
from crucible_hydra.pipeline.results import PipelineResult, StageResult, stored_result
from crucible_hydra.pipeline.status import CODE_TAG, PipelineStatus, StageStatus, stage_fingerprints, status_of
from crucible_hydra.run.checks import least_cost
from crucible_hydra.run.context import require_fit
from crucible_hydra.run.procedure import Job, run_experiment
from crucible_hydra.run.record import TrainResult
from crucible_hydra.spending.prices import total_cost
from crucible_hydra.tracking.claim import StillRunningError, still_running
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.training.steering import Requests

Watcher = Callable[[Config], AbstractContextManager[Subscriber]]
"""Gives the subscriber that follows one stage."""

log = logging.getLogger(__name__)


def run_pipeline(*overrides: str, config_dir: str | None = None) -> PipelineResult:
    """Run a pipeline as the command line would: `run_pipeline("+experiment=router", "seed=1")`.

    Raises `BudgetError` or `KeyboardInterrupt` after saving, if the budget or a signal stopped it.
    """
    composer = checking_composer(config_dir)
    pipeline = compose_pipeline(composer, overrides, composer.load(overrides, outside_hydra=True))
    return run_stages(pipeline, lambda _: nullcontext(lambda _: None))


def run_stages(
    pipeline: Pipeline, watcher: Watcher, *, within: Run | None = None, anew: bool = False
) -> PipelineResult:
    """`within` and `anew` are as for `status_of`."""
    overall = status_of(pipeline, will_train=True, within=within, anew=anew)
    if overall.parent and is_alive(overall.parent):  # What was found would not last.
        raise StillRunningError(still_running(overall.parent))
    with Services(pipeline.first.weights_dir, pipeline.first.service) as services:
        _last_checks(overall, services)
        for note in pipeline.notes:
            log.info("%s", note)
        with parent_run(overall, services) as parent:
            done: list[StageResult] = []
            for stage in pipeline.stages:
                if stage in overall.waiting:
                    written = overall.written | {stage.number: _label(stage, done, parent)}
                    parent.adopt(overall := status_of(pipeline, will_train=True, within=parent.run, written=written))
                    _last_checks(overall, services)
                status, labels = overall.stages[stage.number - 1], overall.labels.get(stage.number)
                log.info("%s", _announcement(status))
                if status.action == "reuse":
                    result = stored_result(parent.store, status)
                else:
                    spent = _spent(done) + ((labels and labels.cost_usd) or 0.0)
                    with watcher(status.config) as subscriber:
                        result = _train(status, done, spent, parent, subscriber)
                if result.best is None:
                    raise CheckpointError(f"{stage} left no checkpoint that can be ranked. Check checkpoint.metric.")
                done.append(StageResult(stage.number, stage.experiment, status.action, status.reasons, result, labels))
                parent.stage_finished(stage, done[-1], cost := total_cost(one.cost_usd for one in done))
            return PipelineResult(run_id=parent.run.id, stages=done, best=result.best, cost_usd=cost)


def _spent(done: Sequence[StageResult]) -> float:
    return sum(one.cost_usd or 0.0 for one in done)


def _label(stage: Stage, done: Sequence[StageResult], parent: ParentRun) -> Labels:
    limit, spent, where = parent.pipeline.budget_usd, _spent(done), f"while writing the rows of stage {stage.number}"
    best, stopping = done[-1].result.best if done else None, threading.Event()

    def stop() -> bool:
        stopping.set()
        return False

    parent.owner.on_stop = stop
    parent.owner.claim.confirm()
    if not parent.owner.stop_asked and (limit is None or spent < limit):
        left = None if limit is None else limit - spent
        labels = write_labels(stage, best.name if best else None, parent.run, parent.services, left, stopping)
        if labels.kept:
            return labels
        spent += labels.cost_usd or 0.0
    if parent.owner.stop_asked:
        raise parent.owner.interruption(f"Interrupted {where}.")
    raise parent.over_budget(where, spent)


def _last_checks(overall: PipelineStatus, services: Services) -> None:
    """Also gives every stage's warnings, while there is still time to act on them."""
    first, budget = next(iter(overall.stages), None), overall.pipeline.budget_usd
    if first and first.run is None and not _affordable(first, budget):
        raise ConfigError(f"pipeline.budget_usd={budget} does not cover the first step. Raise it.")
    problems: list[str] = []
    for status in overall.stages:
        if status.action == "train":
            with noting_problems(problems, f"{status.stage}: "):
                require_fit(status.plan.method, services)
    raise_problems(problems)
    for status in overall.stages:
        for warning in status.plan.warnings if status.action != "reuse" else ():
            log.warning("%s: %s", status.stage, warning)


def _train(
    status: StageStatus, earlier: Sequence[StageResult], spent: float, parent: ParentRun, subscriber: Subscriber
) -> TrainResult:
    stage, limit = status.stage, parent.pipeline.budget_usd
    left, own = None if limit is None else limit - spent, status.config.trainer.budget_usd
    parent.owner.on_stop = (requests := Requests()).interrupt
    if parent.owner.stop_asked:
        raise parent.owner.interruption(f"Interrupted before stage {stage.number}.")
    if not _affordable(status, left):
        raise parent.over_budget(f"before stage {stage.number}", spent + status.spent_usd)
    capped = left is not None and (own is None or left < own)
    config = _config(status, earlier, parent).with_values({"trainer.budget_usd": left if capped else own})
    tags = {Tag.PARENT_RUN: parent.run.id, Tag.STAGE: str(stage.number), **stage_fingerprints(status.plan.method)}
    resumes, subscribers = status.run.id if status.run else None, [subscriber, parent.follower(stage)]
    job = Job(config, resumes, subscribers=subscribers, name=stage.name, tags=tags)
    parent.owner.claim.confirm()
    if job.resumes:
        parent.store.runs.tag(job.resumes, CODE_TAG, tags[CODE_TAG])
    with closing(requests):
        result = run_experiment(job, parent.services, requests)
    where = f"at step {result.steps} of stage {stage.number}"
    if result.outcome == "interrupted":
        raise parent.owner.interruption(f"Interrupted {where}.")
    if result.outcome == "budget":
        raise parent.over_budget(
            where, spent + (result.cost_usd or 0.0), (result.run_id, own) if own and not capped else None
        )
    return result


def _config(status: StageStatus, earlier: Sequence[StageResult], parent: ParentRun) -> Config:
    values = {INIT_FROM: earlier[-1].result.best.name} if earlier and earlier[-1].result.best else {}
    # A resume would refuse changed `vars`, though what the stage made of them is the same.
    kept = {"vars": parent.store.runs.config(status.run).vars} if status.run else {}
    return status.config.with_values(values | kept)


def _affordable(status: StageStatus, budget_usd: float | None) -> bool:
    return budget_usd is None or (budget_usd > 0 and budget_usd >= (least_cost(status.plan.method) or 0.0))


def _announcement(status: StageStatus) -> str:
    if status.run:
        return f"{status.stage}: {'reusing' if status.run.finished else 'resuming'} run {status.run.id}."
    again = f" again, because {'; '.join(status.reasons)}" if status.reasons else ""
    return f"{status.stage}: training{again}."
