"""What a run leaves behind: its events, spending, checkpoints and MLflow record, however it ends."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from crucible_hydra.checkpoints.ranking import best_of
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.saving import QueuedSave
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.keys import is_under, public
from crucible_hydra.config.schema import Config
from crucible_hydra.config.stored import dump_config
from crucible_hydra.errors import CrucibleError, ServiceError
from crucible_hydra.events import Evaluated, Event, EventStream, Subscriber
from crucible_hydra.methods.criteria import criterion_of, directions_of, scales_of
from crucible_hydra.methods.method import Method
from crucible_hydra.run.checks import fingerprints
from crucible_hydra.run.labels import git_tags, record_origin
from crucible_hydra.run.ownership import UNFINISHED, Owner
from crucible_hydra.run.scoring import TestScores
from crucible_hydra.run.sizing import choice
from crucible_hydra.spending.budget import Budget, Ledger
from crucible_hydra.tinker.client import Client
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.claim import ClaimLostError
from crucible_hydra.tracking.connection import mlflow_key
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.inference import InferenceLog
from crucible_hydra.tracking.run_folder import EventLog, ownership_tags
from crucible_hydra.tracking.runs import CONFIG_FILE, TEMPLATE_FILE, Run, Tag, objective_tags
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.gradient_hooks import GradientHooks
from crucible_hydra.training.steering import Outcome
from crucible_hydra.training.updates import Totals

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    run_id: str
    outcome: Outcome
    steps: int
    epochs: int
    """The epochs begun, the last of which may be partial."""
    mean_loss: float | None
    final_loss: float | None
    checkpoints: list[Checkpoint]
    """The checkpoints that retention kept, highest step first."""
    best: Checkpoint | None
    baseline: Mapping[str, float]
    """The `eval/...` metrics of step 0."""
    test: Mapping[str, Mapping[str, float]]
    """The `test/...` metrics of the starting weights (`base`) and of `best`."""
    train_tokens: int
    cost_usd: float | None


def store_for(config: Config) -> Store:
    """The store that a new run goes to, created if need be."""
    tracking = config.tracking
    return Store(config.output_dir, tracking.uri, create=True, artifact_location=tracking.artifact_location)


def sweep_folder(config: Config) -> Path:
    return Path(config.output_dir, "sweeps", config.sweep.name or "")


def ranking_of(method: Method) -> Criterion | None:
    """What ranks the checkpoints. None with no held-out data, where the latest one counts as best."""
    return criterion_of(method.config) if method.held_out else None


def first_tags(method: Method, given: Config, repeats: Run | None) -> dict[str, str]:
    optional = {
        **objective_tags(ranking_of(method)),
        Tag.DIRECTIONS: json.dumps(directions_of(method.config)),
        Tag.SCALES: json.dumps(scales) if (scales := scales_of(method.config)) else None,
        Tag.PARENT_CHECKPOINT: method.config.trainer.init_from,
        Tag.INIT_FROM: given.trainer.init_from,
        Tag.RERUN_OF: repeats and repeats.id,
        Tag.STEPS_PER_EPOCH: str(method.batches.steps_per_epoch),
        Tag.CHOSEN: json.dumps(chosen) if (chosen := choice(given, method.config)) else None,
    }
    own = fingerprints(method) | git_tags() | ownership_tags(Path(given.output_dir).expanduser().absolute())
    return own | {tag: value for tag, value in optional.items() if value}


class RunRecord:
    """A claimed run's state and records. It starts at step 0; `restore` moves it to the latest checkpoint."""

    def __init__(self, owner: Owner, method: Method, services: Services, hooks: GradientHooks) -> None:
        self.owner, self.method, self._services, self.hooks = owner, method, services, hooks
        self.store, self.run, self.recorder = store, run, _ = owner.store, owner.run, owner.recorder
        self.tags = {Tag.TOTAL_STEPS: str(method.schedule.total_steps)}
        self._config = config = method.config
        self.totals = Totals(method.batches.steps_per_epoch)
        self.offered: dict[str, Checkpoint] = {}
        self.leftovers: list[Checkpoint] = []
        self.baseline: dict[str, float] = {}
        self.events = EventStream(run.id)
        self.retention = Retention(store.records, services, self.events)
        self._test = TestScores.stored(store.runs, run)
        # A trial shares its sweep's ledger, and leaves `data.test` to the sweep.
        is_trial = Tag.TRIAL in run.tags and config.sweep.name is not None
        self.scores_test_data = method.test is not None and not is_trial
        self.budget = Budget(
            method.price(config, method.setup.weights),
            Ledger(sweep_folder(config) if is_trial else store.run_folder(run.id)),
            run.id,
            limit=config.trainer.budget_usd,
            shared_limit=config.sweep.budget_usd if is_trial else None,
            recorded=run.metrics,
            confirm=owner.claim.confirm,
        )

    @property
    def latest(self) -> Checkpoint | None:
        return max(self.offered.values(), key=lambda checkpoint: checkpoint.step, default=None)

    @contextmanager
    def kept(self, subscribers: Sequence[Subscriber]) -> Iterator[None]:
        """Records what happens meanwhile, and what it cost. Unless it raises, call `finish` next."""
        folder = self.store.run_folder(self.run.id)
        own: list[Subscriber] = [EventLog(folder), self.recorder, InferenceLog(self.recorder)]
        for subscriber in (*own, self._note_baseline, *subscribers):
            self.events.subscribe(subscriber)
        self.recorder.on_checkpoints_delivered = self._retain
        self._begin()
        try:
            for checkpoint in self.method.setup.checkpoints:
                self.retention.hold(checkpoint, self.run.id)
            for leftover in self.leftovers:
                self.retention.remove(leftover, "pruned")
            yield
            self.owner.claim.confirm()
        except BaseException as error:
            if isinstance(error, ServiceError) and (failure := self._services.local_failure()):
                error.add_note(failure)
            self._close_accounts(error)
            raise
        self._close_accounts(None)

    def discard(self, saves: Iterable[QueuedSave]) -> None:
        """Deletes the saves that were queued behind a failure: nobody may use their weights."""
        with suppress(ServiceError):  # The records stay pending then, and the next prune or resume clears them.
            for save in saves:
                self.retention.delete_weights(save.checkpoint)
                if save.paths.exception() is None:  # Otherwise the service may yet write it.
                    self.recorder.forget(save.checkpoint.name)

    def score_test_data(self, client: Client) -> bool:
        """Scores `data.test`, if this run should. Returns False if the budget does not cover that."""
        best = self._best(self.offered.values())
        if not (self.scores_test_data and best):
            return True
        return self._test.complete(client, self.method, best, self.recorder, self.budget)

    def finish(self, outcome: Outcome) -> TrainResult:
        finished, totals = outcome not in UNFINISHED, self.totals
        kept = self._retain(finished) if self.owner.end(outcome) else None
        checkpoints = list(self.offered.values()) if kept is None else kept
        return TrainResult(
            run_id=self.run.id,
            outcome=outcome,
            steps=totals.step,
            epochs=totals.epoch,
            mean_loss=totals.mean_loss(),
            final_loss=totals.loss,
            checkpoints=sorted(checkpoints, key=lambda checkpoint: -checkpoint.step),
            best=self._best(checkpoints),
            baseline=self.baseline,
            test={"base": self._test.base, "best": self._test.winner} if self._test.winner and finished else {},
            train_tokens=totals.tokens,
            cost_usd=self.budget.spent,
        )

    def _begin(self) -> None:
        config, recorder, is_new = self._config, self.recorder, not self.run.params
        recorder.artifact(CONFIG_FILE, dump_config(config))
        if config.model.chat_template:
            recorder.artifact(TEMPLATE_FILE, self.method.chat.template)
        # MLflow's params cannot change, so they keep the settings that the run began with.
        settings, tags = public(config.flatten()), "tracking.tags."
        params = {key: value for key, value in settings.items() if not is_under(key, "tracking")}
        users_tags = {key.removeprefix(tags): str(value) for key, value in settings.items() if key.startswith(tags)}
        self.owner.begin(users_tags | self.tags, params if is_new else {})
        if is_new:
            record_origin(recorder, self.method, self.run.id)

    def _close_accounts(self, error: BaseException | None) -> None:
        self.budget.release()
        if isinstance(error, ClaimLostError):
            return
        self.recorder.metrics(self.totals.step, self.budget.metrics())
        if isinstance(error, Exception | None):  # A second signal leaves at once.
            for name, content in self.hooks.artifacts().items():
                self.recorder.artifact(name, content)
            self.recorder.flush()  # Retention catches up while a crash would still leave the run resumable.

    def _retain(self, finished: bool = False) -> list[Checkpoint] | None:
        """Returns the checkpoints that are left. A failure only postpones the clean-up."""
        try:
            offered = self.store.offered(self.run)
            kept = self.retention.apply(offered, self._config.checkpoint, ranking_of(self.method), finished=finished)
            return self.retention.with_sizes(kept)
        except CrucibleError as error:
            log.warning("Old checkpoints could not be cleaned up this time. %s", error)
            return None

    def _note_baseline(self, event: Event) -> None:
        if isinstance(event, Evaluated) and event.step == 0:
            self.baseline = {mlflow_key(name): value for name, value in event.metrics.items()}

    def _best(self, checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
        return best_of(checkpoints, ranking_of(self.method))
