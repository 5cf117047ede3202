"""A pipeline from top to bottom: check every stage, then reuse, resume or train each in turn under one parent run."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointError, ConfigError, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.events import Subscriber
from crucible_hydra.pipeline.definition import Pipeline, Stage, compose_pipeline, noting_problems
from crucible_hydra.pipeline.labelling import write_labels
from crucible_hydra.pipeline.parent import ParentRun, parent_run
from crucible_hydra.pipeline.results import PipelineResult, StageResult, stored_result
from crucible_hydra.pipeline.survey import CODE_TAG, Standing, Survey, stage_fingerprints, survey_of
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
    """`within` and `anew` are as for `survey_of`."""
    survey = survey_of(pipeline, will_train=True, within=within, anew=anew)
    if survey.parent and is_alive(survey.parent):  # What was found would not last.
        raise StillRunningError(still_running(survey.parent))
    with Services(pipeline.first.weights_dir, pipeline.first.service) as services:
        _last_checks(survey, services)
        for note in pipeline.notes:
            log.info("%s", note)
        with parent_run(survey, services) as parent:
            done: list[StageResult] = []
            for stage in pipeline.stages:
                if stage in survey.waiting:
                    _label(stage, done, parent)
                    parent.adopt(survey := survey_of(pipeline, will_train=True, within=parent.run))
                    _last_checks(survey, services)
                standing, labels = survey.standings[stage.number - 1], survey.labels.get(stage.number)
                log.info("%s", _announcement(standing))
                if standing.action == "reuse":
                    result = stored_result(parent.store, standing)
                else:
                    spent = _spent(done) + ((labels and labels.cost_usd) or 0.0)
                    with watcher(standing.config) as subscriber:
                        result = _train(standing, done, spent, parent, subscriber)
                if result.best is None:
                    raise CheckpointError(f"{stage} left no checkpoint that can be ranked. Check checkpoint.metric.")
                done.append(
                    StageResult(stage.number, stage.experiment, standing.action, standing.reasons, result, labels)
                )
                parent.stage_finished(stage, result.best, cost := total_cost(one.cost_usd for one in done))
            return PipelineResult(run_id=parent.run.id, stages=done, best=result.best, cost_usd=cost)


def _spent(done: Sequence[StageResult]) -> float:
    return sum(one.cost_usd or 0.0 for one in done)


def _label(stage: Stage, done: Sequence[StageResult], parent: ParentRun) -> None:
    limit, spent, where = parent.pipeline.budget_usd, _spent(done), f"while writing the rows of stage {stage.number}"
    best, stopping = done[-1].result.best if done else None, threading.Event()

    def stop() -> bool:
        stopping.set()
        return False

    parent.owner.on_stop = stop
    parent.owner.claim.confirm()
    if not parent.owner.stop_asked and (limit is None or spent < limit):
        left = None if limit is None else limit - spent
        so_far = write_labels(stage, best.name if best else None, parent.run, parent.services, left, stopping)
        if so_far is None:
            return
        spent += so_far
    raise (
        parent.owner.interruption(f"Interrupted {where}.")
        if parent.owner.stop_asked
        else parent.over_budget(where, spent)
    )


def _last_checks(survey: Survey, services: Services) -> None:
    """Also gives every stage's warnings, while there is still time to act on them."""
    first, budget = next(iter(survey.standings), None), survey.pipeline.budget_usd
    if first and first.run is None and not _affordable(first, budget):
        raise ConfigError(f"pipeline.budget_usd={budget} does not cover the first step. Raise it.")
    problems: list[str] = []
    for standing in survey.standings:
        if standing.action == "train":
            with noting_problems(standing.stage, problems):
                require_fit(standing.plan.method, services)
    raise_problems(problems)
    for standing in survey.standings:
        for warning in standing.plan.warnings if standing.action != "reuse" else ():
            log.warning("%s: %s", standing.stage, warning)


def _train(
    standing: Standing, earlier: Sequence[StageResult], spent: float, parent: ParentRun, subscriber: Subscriber
) -> TrainResult:
    stage, limit = standing.stage, parent.pipeline.budget_usd
    left, own = None if limit is None else limit - spent, standing.config.trainer.budget_usd
    parent.owner.on_stop = (requests := Requests()).interrupt
    if parent.owner.stop_asked:
        raise parent.owner.interruption(f"Interrupted before stage {stage.number}.")
    if not _affordable(standing, left):
        raise parent.over_budget(f"before stage {stage.number}", spent + standing.spent_usd)
    capped = left is not None and (own is None or left < own)
    config = _config(standing, earlier, parent).with_values({"trainer.budget_usd": left if capped else own})
    tags = {Tag.PARENT_RUN: parent.run.id, Tag.STAGE: str(stage.number), **stage_fingerprints(standing.plan.method)}
    name, subscribers = f"{stage.number} {stage.experiment}", [subscriber, parent.follower(stage)]
    job = Job(config, standing.run.id if standing.run else None, subscribers=subscribers, name=name, tags=tags)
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


def _config(standing: Standing, earlier: Sequence[StageResult], parent: ParentRun) -> Config:
    values = {INIT_FROM: earlier[-1].result.best.name} if earlier and earlier[-1].result.best else {}
    # A resume would refuse changed `vars`, though what the stage made of them is the same.
    kept = {"vars": parent.store.runs.config(standing.run).vars} if standing.run else {}
    return standing.config.with_values(values | kept)


def _affordable(standing: Standing, budget_usd: float | None) -> bool:
    return budget_usd is None or (budget_usd > 0 and budget_usd >= (least_cost(standing.plan.method) or 0.0))


def _announcement(standing: Standing) -> str:
    if standing.run:
        return f"{standing.stage}: {'reusing' if standing.run.finished else 'resuming'} run {standing.run.id}."
    again = f" again, because {'; '.join(standing.reasons)}" if standing.reasons else ""
    return f"{standing.stage}: training{again}."
