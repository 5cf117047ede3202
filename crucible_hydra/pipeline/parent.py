"""A pipeline's parent run in MLflow: its owner, its stages, the checkpoints that it holds, and how it ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.errors import BudgetError, DivergedError
from crucible_hydra.events import Event, EventStream, SessionStarted, Subscriber
from crucible_hydra.pipeline.definition import DEFINITION_FILE, FORMAT, Pipeline, Stage
from crucible_hydra.pipeline.survey import SUPERSEDED_TAG, Survey
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.labels import git_tags
from crucible_hydra.run.record import HURRIED_DELIVERY_S, store_for
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.claim import Claim, ClaimLostError
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import ownership_tags
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

CONTINUE = "Continue with"


@dataclass(frozen=True)
class ParentRun:
    pipeline: Pipeline
    store: Store
    claim: Claim
    recorder: Recorder
    retention: Retention

    @property
    def run(self) -> Run:
        return self.claim.run

    def begin(self, survey: Survey) -> None:
        """Says which children are the stages now, and lets go of the checkpoints that those do not start from."""
        stages, last = self.pipeline.stages, survey.standings[-1].run
        tags = {Tag.OUTCOME: "running", Tag.ERROR: "", "crucible.stages": ", ".join(one.experiment for one in stages)}
        if last or Tag.LAST_STAGE_RUN in self.run.tags:
            tags |= {Tag.LAST_STAGE_RUN: last.id if last else "", Tag.BEST: ""}
        self.recorder.artifact(DEFINITION_FILE, self.pipeline.dump())
        self.recorder.describe(tags)
        self.recorder.status("RUNNING")
        self.recorder.flush()
        current = {standing.run.id for standing in survey.standings if standing.run}
        for child in self.store.runs.children(self.run):
            if (child.id in current) == (child.tags.get(SUPERSEDED_TAG) == "true"):
                self.store.runs.tag(child.id, SUPERSEDED_TAG, "false" if child.id in current else "true")
        needed = {standing.best.name for standing in survey.standings[:-1] if standing.best}
        for checkpoint in list(self.store.records_in(self.store.run_scope(self.run))):
            if self.run.id in checkpoint.holds and checkpoint.name not in needed:
                self.retention.release(checkpoint, self.run.id)

    def follower(self, stage: Stage) -> Subscriber:
        """Points `best` at the last stage as soon as that has a run."""

        def follow(event: Event) -> None:
            if isinstance(event, SessionStarted) and event.run_id and stage.number == len(self.pipeline.stages):
                self.recorder.describe({Tag.LAST_STAGE_RUN: event.run_id})

        return follow

    def stage_finished(self, stage: Stage, best: Checkpoint, cost_usd: float | None) -> None:
        if stage.number < len(self.pipeline.stages):
            self.retention.hold(best, self.run.id, lasting=True)
        else:
            self.recorder.describe({Tag.LAST_STAGE_RUN: best.run_id, Tag.BEST: best.name})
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

    def end(self, error: BaseException | None) -> None:
        status, tags = "FINISHED", {Tag.OUTCOME: "completed"}
        if isinstance(error, BudgetError):
            status, tags = "KILLED", {Tag.OUTCOME: "budget"}
        elif isinstance(error, Exception):
            status, tags = "FAILED", {Tag.OUTCOME: "failed", Tag.ERROR: f"{type(error).__name__}: {error}"}
        elif error:
            status, tags = "KILLED", {Tag.OUTCOME: "interrupted"}
        self.recorder.describe(tags)
        self.recorder.status(status)
        self.recorder.close(HURRIED_DELIVERY_S if tags[Tag.OUTCOME] == "interrupted" else None)
        if error and not isinstance(error, BudgetError | DivergedError | ClaimLostError):
            # A stage's own advice would finish that stage and none after it.
            error.__notes__ = [note for note in getattr(error, "__notes__", []) if not note.startswith(CONTINUE)]
            error.add_note(f"{CONTINUE}: {command_for(self.pipeline.first, 'resume', self.run.id)}")


@contextmanager
def parent_run(survey: Survey, services: Services, on_stop: Callable[[], object]) -> Iterator[ParentRun]:
    """Creates or claims it, and records how the block ends."""
    config = survey.pipeline.first
    store = store_for(config)
    tags = {Tag.PIPELINE: f"format {FORMAT}", **git_tags(), **ownership_tags(store.output_dir)}
    run = survey.parent or store.runs.create(config.name, f"pipeline {config.name}", tags)
    with store.claim(run) as claim:
        recorder = Recorder(store.connection, claim.run, store.run_folder(run.id), claim)
        recorder.on_stop_requested = on_stop
        parent = ParentRun(survey.pipeline, store, claim, recorder, Retention(store.records, services, EventStream()))
        recorder.start()
        try:
            parent.begin(survey)
            yield parent
        except BaseException as error:
            parent.end(error)
            raise
        parent.end(None)
