"""The lifetime of an MLflow run, be it a training run, a sweep or a pipeline: claim, signals and final status."""

import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from crucible_hydra.config.schema import Config
from crucible_hydra.errors import BudgetError, DivergedError, Interrupted
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.tracking.claim import Claim, ClaimLostError
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

UNFINISHED = ("budget", "interrupted")
HURRIED_DELIVERY_S = 1.0
CONTINUE = "Continue with"

log = logging.getLogger(__name__)


class Owner:
    """This process's hold on a run. Nothing is recorded before `begin`, so a refused resume leaves no mark."""

    def __init__(self, store: Store, claim: Claim, config: Config) -> None:
        self.store, self.claim, self.run, self._config = store, claim, claim.run, config
        self.recorder = Recorder(store.connection, claim.run, store.run_folder(claim.run.id), claim)
        self.recorder.on_stop_requested = self.ask_to_stop
        self.on_stop: Callable[[], bool] = lambda: False
        """Hears of a signal or a `stop`. Returns False when there is nothing to wind down."""
        self.stop_asked = self.is_recording = False
        self.signals: list[int] = []
        self.advice = f"{CONTINUE}: {command_for(config, 'resume', self.run.id)}"

    def begin(self, tags: Mapping[str, str], params: Mapping[str, Any] | None = None) -> None:
        again = Tag.OUTCOME in self.run.tags or bool(self.run.claim)
        self.recorder.describe({**tags, **({Tag.OUTCOME: "running", Tag.ERROR: ""} if again else {})}, params)
        self.recorder.status("RUNNING")
        self.recorder.start()
        self.is_recording = True
        if again:
            self.recorder.flush()  # Others must see at once that it runs again, or a prune could take what it holds.

    def end(self, ending: str | BaseException, *, hurried: bool = False) -> bool:
        """Takes the outcome, or the error that ended the run. Returns whether MLflow has all of its records."""
        self.is_recording, outcome = False, ending if isinstance(ending, str) else _outcome_of(ending)
        if not isinstance(ending, ClaimLostError):  # The record is the new owner's then.
            error = {Tag.ERROR: f"{type(ending).__name__}: {ending}"} if outcome == "failed" else {}
            self.recorder.describe({Tag.OUTCOME: outcome, **error})
            self.recorder.status("FAILED" if error else "KILLED" if outcome in UNFINISHED else "FINISHED")
        delivered = self.recorder.close(HURRIED_DELIVERY_S if hurried else None)
        if not delivered and not isinstance(ending, ClaimLostError):
            log.warning("Some records wait on disk. Deliver them with: %s", command_for(self._config, "sync"))
        return delivered

    def ask_to_stop(self) -> bool:
        self.stop_asked = True
        return self.on_stop()

    def interruption(self, message: str) -> Interrupted:
        """The error for an orderly stop. The `stop` command sends no signal, and counts as SIGTERM."""
        return Interrupted(self.signals[0] if self.signals else signal.SIGTERM, message)


@contextmanager
def owned(store: Store, run: Run, config: Config, *, nested: bool = False) -> Iterator[Owner]:
    """Claims the run, and records an error that leaves the block. A `nested` run leaves signals to its parent."""
    with store.claim(run) as claim:
        owner = Owner(store, claim, config)
        with nullcontext(owner.signals) if nested else handling_signals(owner.ask_to_stop) as owner.signals:
            try:
                yield owner
            except BaseException as error:
                if owner.is_recording:
                    owner.end(error, hurried=isinstance(error, ClaimLostError) or not isinstance(error, Exception))
                    if not isinstance(error, BudgetError | DivergedError | ClaimLostError):
                        # A stage's own advice would finish that stage and none after it.
                        notes = [note for note in getattr(error, "__notes__", []) if not note.startswith(CONTINUE)]
                        error.__notes__ = [*notes, owner.advice]
                raise


def _outcome_of(error: BaseException) -> str:
    return "budget" if isinstance(error, BudgetError) else "failed" if isinstance(error, Exception) else "interrupted"
