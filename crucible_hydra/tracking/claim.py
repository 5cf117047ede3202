"""A run's owner, as the store knows it.

MLflow never lets a parameter change, so of all who log `crucible.claim.N` exactly one succeeds. The highest N owns
the run; whoever created it has claim 0.
"""

import json
import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from uuid import uuid4

from crucible_hydra.errors import CrucibleError, TrackingError
from crucible_hydra.tracking.connection import Connection, UnreachableError
from crucible_hydra.tracking.reader import CLAIM_PARAM
from crucible_hydra.tracking.runs import Run, Runs, Tag

POLL_S = 2.0
HEARTBEAT_S = 30.0
PRESUMED_DEAD_AFTER_S = 120.0
LEASE_S = 100.0
"""For this long after a heartbeat, nobody else can have taken the run for dead."""
LONGEST_WAIT_S = 600.0

log = logging.getLogger(__name__)


class StillRunningError(CrucibleError):
    pass


class ClaimLostError(CrucibleError):
    """Another process has taken the run over."""


class Claim:
    """The right to write to a run. While watching, it sends heartbeats and hears of a takeover or a request to stop."""

    def __init__(self, connection: Connection, run: Run) -> None:
        self.run = run
        """As it stood when it was claimed."""
        self.stop_requested = False
        self._runs = Runs(connection.impatient())
        self._successor: str | None = None
        self._beat_at = time.time()  # Not the monotonic clock, which stands still in a sleep.
        self._waiting_since: float | None = None
        self._reachable = True
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="claim", daemon=True)

    @classmethod
    def take(cls, connection: Connection, run: Run, owner: Mapping[str, str], *, new: bool) -> "Claim":
        """For a run that was just read and found to have no live owner. `owner` holds the ownership tags."""
        from mlflow.entities import RunTag

        runs, number = Runs(connection), 0 if new else run.claim + 1
        if not new:
            entry = json.dumps({**owner, "id": uuid4().hex})
            try:
                connection.api.log_param(run.id, f"{CLAIM_PARAM}{number}", entry, synchronous=True)
            except TrackingError:
                if (now := runs.get(run.id)).claim < number:
                    raise
                raise StillRunningError(still_running(now)) from None
        tags = {**owner, Tag.CLAIM: f"held {number}"}
        connection.api.log_batch(run.id, tags=[RunTag(name, value) for name, value in tags.items()], synchronous=True)
        taken = runs.get(run.id)
        if taken.claim != number:
            raise StillRunningError(still_running(taken))
        return cls(connection, taken)

    def confirm(self, *, wait: bool = True) -> None:
        """Call before each paid call. Once the lease has run out, through a suspension or an outage, it asks the store.

        With `wait`, it pauses for a store that is away, since only the store knows whether the run was taken over.
        """
        while self._successor is None and time.time() - self._beat_at > LEASE_S:
            try:
                self._look()
                break
            except UnreachableError as error:
                if wait and self._waiting_since is None:
                    self._waiting_since = time.time()
                    log.warning("%s Run %s pauses for up to %d minutes.", error, self.run.id, LONGEST_WAIT_S / 60)
                if not wait or time.time() - (self._waiting_since or time.time()) > LONGEST_WAIT_S:
                    raise
                time.sleep(POLL_S)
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
        if self._thread.is_alive():
            self._thread.join(POLL_S)  # Only the end of a poll that is under way shows whether the store answers.
        with suppress(CrucibleError):
            if self._reachable and self._successor is None:
                self._runs.tag(self.run.id, Tag.CLAIM, f"released {self.run.claim}")

    def _watch(self) -> None:
        while self._successor is None and not self._ended.wait(POLL_S):
            self._reachable = False
            with suppress(CrucibleError):
                self._look()
                self._reachable = True

    def _look(self) -> None:
        began, now = time.time(), self._runs.get(self.run.id)
        if now.claim > self.run.claim:
            self._successor = now.tags.get(Tag.HOST, "another host")
            return
        self.stop_requested = now.tags.get(Tag.STOP) != self.run.tags.get(Tag.STOP)
        if began - self._beat_at > HEARTBEAT_S:
            if not now.deleted:
                self._runs.tag(now.id, Tag.HEARTBEAT, str(time.time()))
            self._beat_at, self._waiting_since = began, None


def still_running(run: Run) -> str:
    return (
        f"Run {run.id} is still running on {run.tags.get(Tag.HOST)}. Wait for it, or end it with `stop`. If its host "
        f"has died, it is free {PRESUMED_DEAD_AFTER_S:.0f} seconds later."
    )
