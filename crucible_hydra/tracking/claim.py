"""A run's owner, as the store knows it.

MLflow never lets a parameter change, so of all who log `crucible.claim.N` exactly one succeeds. The highest N owns
the run; whoever created it has claim 0.
"""

import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from uuid import uuid4

from crucible_hydra.errors import CrucibleError, TrackingError
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.runs import CLAIM_PARAM, Run, Runs, Tag

POLL_S = 2.0
HEARTBEAT_S = 30.0
PRESUMED_DEAD_AFTER_S = 120.0
TRUSTED_S = 80.0
"""A pause shorter than this, after the oldest possible heartbeat, cannot have made the owner look dead."""


class StillRunningError(CrucibleError):
    pass


class ClaimLostError(CrucibleError):
    """Another process has taken the run over."""


class Claim:
    """While watching, it keeps the heartbeat, and learns of a takeover or a request to stop."""

    def __init__(self, connection: Connection, run: Run) -> None:
        self.run = run
        """As it stood when it was claimed."""
        self.stop_requested = False
        self._runs, self._impatient = Runs(connection), Runs(connection.impatient())
        self._successor: str | None = None
        self._awake_at = self._beat_at = time.time()  # Not the monotonic clock, which stands still in a sleep.
        self._reachable = True
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="claim", daemon=True)

    @classmethod
    def take(cls, connection: Connection, run: Run, owner: Mapping[str, str], *, new: bool) -> "Claim":
        """For a run that was just read and found to have no live owner. `owner` holds the ownership tags."""
        from mlflow.entities import RunTag

        runs, number = Runs(connection), 0 if new else run.claim + 1
        if not new:
            try:
                with connection.client() as client:
                    client.log_param(run.id, f"{CLAIM_PARAM}{number}", json.dumps({**owner, "id": uuid4().hex}), True)
            except TrackingError:
                if (now := runs.get(run.id)).claim < number:
                    raise
                raise StillRunningError(still_running(now)) from None
        with connection.client() as client:
            tags = {**owner, Tag.CLAIM: f"held {number}"}
            client.log_batch(run.id, tags=[RunTag(name, value) for name, value in tags.items()], synchronous=True)
        taken = runs.get(run.id)
        if taken.claim != number:
            raise StillRunningError(still_running(taken))
        return cls(connection, taken)

    def confirm(self) -> None:
        """Call before each paid call. It asks the store only after this process was suspended, never in an outage."""
        if self._successor is None and self._was_suspended():
            self._look(self._runs)
        if self._successor is not None:
            raise ClaimLostError(
                f"Run {self.run.id} was taken over by a process on {self._successor}, so this one has stopped."
            )

    def watch(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop_watching(self) -> None:
        self._ended.set()

    def release(self) -> None:
        """Lets another host resume at once. If this fails, it can once the heartbeat is old."""
        self.stop_watching()
        with suppress(CrucibleError):
            if self._reachable and self._successor is None:
                self._impatient.tag(self.run.id, Tag.CLAIM, f"released {self.run.claim}")

    def _was_suspended(self) -> bool:
        return time.time() - self._awake_at > TRUSTED_S

    def _watch(self) -> None:
        while self._successor is None and not self._ended.wait(POLL_S):
            if not self._was_suspended():  # Otherwise only an answer from the store restores trust.
                self._awake_at = time.time()
            self._reachable = False
            with suppress(CrucibleError):
                self._look(self._impatient)
                self._reachable = True

    def _look(self, runs: Runs) -> None:
        began, now = time.time(), runs.get(self.run.id)
        if now.claim > self.run.claim:
            self._successor = now.tags.get(Tag.HOST, "another host")
            return
        self.stop_requested = now.tags.get(Tag.STOP) != self.run.tags.get(Tag.STOP)
        if began - self._beat_at > HEARTBEAT_S and not now.deleted:
            runs.tag(now.id, Tag.HEARTBEAT, str(time.time()))
            self._beat_at = began
        self._awake_at = began


def still_running(run: Run) -> str:
    return (
        f"Run {run.id} is still running on {run.tags.get(Tag.HOST)}. Wait for it, or end it with `stop`. If its host "
        f"has died, it is free {PRESUMED_DEAD_AFTER_S:.0f} seconds later."
    )
