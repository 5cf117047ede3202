"""A pipeline's parent run in MLflow: its owner, its stages, the checkpoints that it holds, and how it ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.errors import BudgetError
from crucible_hydra.events import Event, EventStream, SessionStarted, Subscriber
from crucible_hydra.pipeline.definition import DEFINITION_FILE, FORMAT, Pipeline, Stage
from crucible_hydra.pipeline.results import StageResult
from crucible_hydra.pipeline.status import SUPERSEDED_TAG, PipelineStatus
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.labels import git_tags, program_name
from crucible_hydra.run.ownership import Owner, owned
from crucible_hydra.run.record import store_for
from crucible_hydra.tracking.run_folder import ownership_tags
from crucible_hydra.tracking.runs import Tag


class ParentRun:
    def __init__(self, pipeline: Pipeline, owner: Owner, services: Services) -> None:
        self.pipeline, self.owner, self.services = pipeline, owner, services
        self.store, self.run, self.recorder = owner.store, owner.run, owner.recorder
        self.retention = Retention(self.store.records, services, EventStream())
        self._finished: list[list[object]] = []

    def begin(self, overall: PipelineStatus) -> None:
        self.recorder.artifact(DEFINITION_FILE, self.pipeline.dump())
        self.owner.begin({"crucible.stages": ", ".join(one.experiment for one in self.pipeline.stages)})
        self.recorder.origin(program_name(), command_for(self.pipeline.first, "rerun", self.run.id))
        self.adopt(overall)

    def adopt(self, overall: PipelineStatus) -> None:
        """Says which children are the stages now, and lets go of the checkpoints that those do not start from."""
        last = None if overall.waiting else overall.stages[-1].run
        if last or Tag.LAST_STAGE_RUN in self.run.tags:
            self.recorder.describe({Tag.LAST_STAGE_RUN: last.id if last else ""})
        if self.run.named_best:
            self.recorder.name_best("")
        self.recorder.flush()
        current = {status.run.id for status in overall.stages if status.run}
        for child in self.store.runs.children(self.run):
            if Tag.STAGE in child.tags and (child.id in current) == (child.tags.get(SUPERSEDED_TAG) == "true"):
                self.store.runs.tag(child.id, SUPERSEDED_TAG, "false" if child.id in current else "true")
        needed = {status.best.name for status in overall.stages[: len(self.pipeline.stages) - 1] if status.best}
        for checkpoint in list(self.store.records_in(self.store.run_scope(self.run))):
            if self.run.id in checkpoint.holds and checkpoint.name not in needed:
                self.retention.release(checkpoint, self.run.id)

    def follower(self, stage: Stage) -> Subscriber:
        """Points `best` at the last stage as soon as that has a run."""

        def follow(event: Event) -> None:
            if isinstance(event, SessionStarted) and event.run_id and stage.number == len(self.pipeline.stages):
                self.recorder.describe({Tag.LAST_STAGE_RUN: event.run_id})

        return follow

    def stage_finished(self, stage: Stage, done: StageResult, cost_usd: float | None) -> None:
        best = done.result.best
        assert best
        if stage.number < len(self.pipeline.stages):
            self.retention.hold(best, self.run.id, lasting=True)
        else:
            self.recorder.describe({Tag.LAST_STAGE_RUN: best.run_id})
            self.recorder.name_best(best.name)
        self._finished.append([stage.name, *done.figures(stage.config)])
        self.recorder.note_table("Stages:", ["stage", "steps", "metric", "before", "best"], self._finished)
        if cost_usd is not None:  # Not as `cost/usd`, or a sum over runs would count the stages twice.
            self.recorder.metrics(0, {"pipeline/cost_usd": cost_usd})

    def over_budget(self, where: str, spent_usd: float, stage: tuple[str, float] | None = None) -> BudgetError:
        """`stage` is a stage's run and its own budget, if that is what ran out."""
        resume = partial(command_for, self.pipeline.first, "resume")
        if stage:  # Given to the parent, its budget would cap the other stages too.
            advice = f"{resume(stage[0], f'trainer.budget_usd={2 * stage[1]:g}')}\nThen: {resume(self.run.id)}"
        else:
            advice = resume(self.run.id, f"pipeline.budget_usd={2 * max(self.pipeline.budget_usd or 0.0, spent_usd):g}")
        return BudgetError(
            f"Stopped by the budget {where}, after an estimated ${spent_usd:.4f}. Continue with a higher one, "
            f"such as: {advice}"
        )


@contextmanager
def parent_run(overall: PipelineStatus, services: Services) -> Iterator[ParentRun]:
    config = overall.pipeline.first
    store = store_for(config)
    tags = {Tag.PIPELINE: f"format {FORMAT}", **git_tags(), **ownership_tags(store.output_dir)}
    run = overall.parent or store.runs.create(config.name, f"pipeline {config.name}", tags)
    with owned(store, run, config) as owner:
        parent = ParentRun(overall.pipeline, owner, services)
        parent.begin(overall)
        yield parent
        owner.end("completed")
