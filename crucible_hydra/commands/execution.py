"""One run, from its prepared data to its last record. It builds the parts of the loop and cleans up after them."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.ranking import rank
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.saving import Saver
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.commands.preparation import Prepared
from crucible_hydra.commands.resumption import Position
from crucible_hydra.commands.scoring import TestScores
from crucible_hydra.commands.workspace import command_for
from crucible_hydra.errors import CrucibleError, ServiceError, StalledError
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.events import Evaluated, Event, EventStream
from crucible_hydra.prices import Usage, price_of
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import mlflow_key
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.budget import Budget, Ledger
from crucible_hydra.training.inspections import Inspections
from crucible_hydra.training.loop import TrainingLoop
from crucible_hydra.training.steering import Outcome, Steering
from crucible_hydra.training.updates import Updates

UNFINISHED: tuple[Outcome, ...] = ("budget", "interrupted")
HURRIED_DELIVERY_S = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    run_id: str
    outcome: Outcome
    steps: int
    epochs: int
    """Those begun, the last of which may be partial."""
    mean_loss: float | None
    final_loss: float | None
    checkpoints: list[Checkpoint]
    """Those that retention kept, highest step first."""
    best: Checkpoint | None
    baseline: Mapping[str, float]
    """The `eval/...` metrics of step 0."""
    test: Mapping[str, Mapping[str, float]]
    """The `test/...` metrics of `base` and `best`."""
    train_tokens: int
    cost_usd: float | None

    def to_json(self) -> dict[str, Any]:
        checkpoints = [checkpoint.to_json() for checkpoint in self.checkpoints]
        return vars(self) | {"checkpoints": checkpoints, "best": self.best and self.best.to_json()}


@dataclass(kw_only=True)
class Execution:
    prepared: Prepared
    store: Store
    services: Services
    run: Run
    recorder: Recorder
    events: EventStream
    steering: Steering
    position: Position
    init_path: str | None
    sweep_folder: Path | None
    """A trial shares its sweep's ledger, and leaves `data.test` to the sweep."""
    _offered: dict[str, Checkpoint] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._config = config = self.prepared.config
        self._retention = Retention(self.store.records, self.services, self.events)
        self._offered = {checkpoint.name: checkpoint for checkpoint in self.position.checkpoints}
        self._test = TestScores.stored(self.store.runs, self.run)
        self._tester = None if self.sweep_folder else self.prepared.tester
        self._budget = Budget(
            Ledger(self.sweep_folder or self.store.run_folder(self.run.id)),
            self.run.id,
            price_of(config),
            limit=config.trainer.budget_usd,
            shared_limit=config.sweep.budget_usd if self.sweep_folder else None,
            recorded_spending=self.run.metrics.get("cost/usd", 0.0),
        )

    def execute(self) -> TrainResult:
        self.events.subscribe(self._note_baseline)
        self.recorder.on_checkpoints_delivered = self._retain
        self.recorder.start()
        try:
            with self.services.connect(self._config, self.events) as client:
                for leftover in self.position.leftovers:
                    self._retention.remove(leftover, "pruned")
                outcome = self._score_test_data(client, self._train(client))
        except Exception as error:
            self._end("FAILED", {Tag.OUTCOME: "failed", Tag.ERROR: f"{type(error).__name__}: {error}"})
            raise
        except BaseException:
            self._end("KILLED", {Tag.OUTCOME: "interrupted"}, HURRIED_DELIVERY_S)
            raise
        delivered = self._end("KILLED" if outcome in UNFINISHED else "FINISHED", {Tag.OUTCOME: outcome})
        kept = self._retain(finished=outcome not in UNFINISHED) if delivered else None
        return self._result(outcome, list(self._offered.values()) if kept is None else kept)

    def _train(self, client: Client) -> Outcome:
        config, latest = self._config, self.position.latest
        metadata = {TRAINED_LOGPROBS_ONLY: "1"} | ({GRADIENT_STATISTICS: "1"} if self.prepared.plugins.hooks else {})
        with Session(
            client,
            config.model.name,
            config.lora,
            seed=config.seed,
            state_path=latest.state_path if latest else self.init_path,
            with_optimizer=latest is not None,
            user_metadata=metadata,
            events=self.events,
        ) as session:
            updates, inspections = self._parts(session)
            afterwards = self.prepared.test_usage if self._tester else Usage()
            try:
                with self.steering.requests.being_served():
                    self._score_again(inspections)
                    return TrainingLoop(updates, inspections, afterwards).run()
            except Exception as error:
                if not isinstance(error, StalledError):
                    self._discard_later_work(session, inspections)
                raise

    def _parts(self, session: Session) -> tuple[Updates, Inspections]:
        updates = Updates(
            session=session,
            objective=self.prepared.objective,
            batches=self.prepared.batches,
            schedule=self.prepared.schedule,
            budget=self._budget,
            hooks=self.prepared.plugins.hooks,
            steering=self.steering,
            events=self.events,
            totals=self.position.totals,
        )
        inspections = Inspections(
            session=session,
            evaluator=self.prepared.evaluator,
            saver=Saver(session, self.recorder, self._config, self.run.id),
            recorder=self.recorder,
            budget=self._budget,
            steering=self.steering,
            events=self.events,
            totals=self.position.totals,
            offered=self._offered,
        )
        return updates, inspections

    def _score_again(self, inspections: Inspections) -> None:
        unscored = {checkpoint.step: checkpoint for checkpoint in self._offered.values() if checkpoint.awaits_scores}
        for step, checkpoint in sorted(unscored.items()):
            examples = stored_examples(self.store.runs, self.run.id, step)
            if examples and self._budget.reserve(inspections.usage):
                inspections.score_again(checkpoint, examples)
        inspections.collect_scores(wait_through_step=math.inf)

    def _discard_later_work(self, session: Session, inspections: Inspections) -> None:
        """Saves queued behind a failure hold weights that nobody may use. Earlier ones still get their scores."""
        session.drain()
        with suppress(CrucibleError):
            inspections.collect_scores(wait_through_step=math.inf)
        with suppress(ServiceError):  # The records stay pending then, and the next prune or resume clears them.
            for save in inspections.unfinished_saves.values():
                self._retention.delete_weights(save.checkpoint)
                if save.paths.exception() is None:  # Otherwise the service may yet write it.
                    self.recorder.forget(save.checkpoint.name)

    def _score_test_data(self, client: Client, outcome: Outcome) -> Outcome:
        best = self._best(list(self._offered.values()))
        if outcome in UNFINISHED or not (self._tester and best):
            return outcome
        covered = self._test.complete(client, self._config, self._tester, best, self.recorder, self._budget)
        return outcome if covered else "budget"

    def _end(self, status: str, tags: Mapping[str, str], timeout: float | None = None) -> bool:
        self._budget.release()
        if self._budget.spent is not None:
            self.recorder.metrics(self.position.totals.step, {"cost/usd": self._budget.spent})
        if timeout is None:
            for name, content in self.prepared.plugins.hooks.artifacts().items():
                self.recorder.artifact(name, content)
            self.recorder.flush()  # Retention catches up while a crash would still leave the run resumable.
        self.recorder.describe(tags)
        self.recorder.status(status)
        delivered = self.recorder.close(timeout)
        if not delivered:
            log.warning("Some records wait on disk. Deliver them with: %s", command_for(self._config, "sync"))
        return delivered

    def _retain(self, finished: bool = False) -> list[Checkpoint] | None:
        """Returns the checkpoints that are left. A failure only postpones the clean-up."""
        try:
            offered = self.store.offered(self.run)
            kept = self._retention.apply(offered, self._config.checkpoint, self.prepared.ranking, finished=finished)
            return self._retention.with_sizes(kept)
        except CrucibleError as error:
            log.warning("Old checkpoints could not be cleaned up this time. %s", error)
            return None

    def _note_baseline(self, event: Event) -> None:
        if isinstance(event, Evaluated) and event.step == 0:
            self.position.baseline = {mlflow_key(name): value for name, value in event.metrics.items()}

    def _best(self, checkpoints: list[Checkpoint]) -> Checkpoint | None:
        return next(iter(rank(checkpoints, self.prepared.ranking)), None)

    def _result(self, outcome: Outcome, checkpoints: list[Checkpoint]) -> TrainResult:
        totals = self.position.totals
        tested = self._test.winner and outcome not in UNFINISHED
        return TrainResult(
            run_id=self.run.id,
            outcome=outcome,
            steps=totals.step,
            epochs=math.ceil(totals.step / totals.steps_per_epoch),
            mean_loss=totals.loss_sum / totals.step if totals.step else None,
            final_loss=totals.loss,
            checkpoints=sorted(checkpoints, key=lambda checkpoint: -checkpoint.step),
            best=self._best(checkpoints),
            baseline=self.position.baseline,
            test={"base": self._test.base, "best": self._test.winner} if tested else {},
            train_tokens=totals.tokens,
            cost_usd=self._budget.spent,
        )
