"""A session's unfinished work: gives training results in order, carries a failure forward and notices a stall."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crucible_hydra.errors import CrucibleError, ServiceError
from crucible_hydra.events import Status
from crucible_hydra.tinker.retries import Waits
from crucible_hydra.tinker.threads import resolved

T = TypeVar("T")
Report = Callable[[T | None, BaseException | None], object]
"""Hears the result or the error just before the caller does."""


@dataclass(eq=False)
class _Entry:
    status: Status
    report: Report[Any] | None
    future: Future[Any] = field(default_factory=Future)
    outcome: tuple[Any, BaseException | None] | None = None


class Backlog:
    """One thread settles every future, so callbacks never run on a thread that sends or polls.

    Progress is any piece of work ending. Receipts, pending polls and heartbeats are not: a stuck service gives those.
    """

    def __init__(self, waits: Waits, on_change: Callable[[], None], on_stall: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self._waits = waits
        self._on_change = on_change
        self._on_stall = on_stall
        self._ordered: deque[_Entry] = deque()
        self._loose: set[_Entry] = set()
        self._finished_loose: list[_Entry] = []
        self._latest: Future[Any] = resolved(None)
        self._ended: BaseException | None = None
        self._progress_at = time.monotonic()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="tinker-results", daemon=True)
        self._thread.start()

    @property
    def status(self) -> Status:
        """What the service is working on now, unless ordered work has failed."""
        with self._changed:
            entry = self._ordered[0] if self._ordered else next(iter(self._loose), None)
            return "failed" if self.failure else entry.status if entry else "ready"

    def add(
        self, start: Callable[[], Future[T]], status: Status, report: Report[T] | None = None, *, ordered: bool = True
    ) -> Future[T]:
        """Ordered work succeeds only after all earlier ordered work has."""
        entry = _Entry(status, report)
        entry.future.set_running_or_notify_cancel()  # Work that may have been sent cannot be cancelled.
        with self._changed:
            ended = self._ended
            if ended is None:
                self._begin(start, entry, ordered)
        if ended is not None:
            self._settle(entry, None, ended)
        return entry.future

    def drain(self) -> None:
        wait([self._latest])

    def close(self) -> None:
        with self._changed:
            self._ended = self._ended or ServiceError("The session ended before this request finished.")
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _begin(self, start: Callable[[], Future[Any]], entry: _Entry, ordered: bool) -> None:
        skipped = ordered and self.failure is not None
        remote: Future[Any] = resolved(None) if skipped else start()
        if not self._ordered and not self._loose:
            self._progress_at = time.monotonic()
            self._changed.notify()
        if ordered:
            self._ordered.append(entry)
            self._latest = entry.future
        else:
            self._loose.add(entry)
        remote.add_done_callback(lambda done: self._note_end(entry, done))

    def _note_end(self, entry: _Entry, remote: Future[Any]) -> None:
        error = remote.exception()
        with self._changed:
            entry.outcome = (remote.result() if error is None else None, error)
            if entry in self._loose:
                self._finished_loose.append(entry)
            self._progress_at = time.monotonic()
            self._changed.notify()

    def _run(self) -> None:
        while self._settle_next():
            pass
        with self._changed:
            abandoned = [*self._ordered, *self._loose]
            self._ordered.clear()
            self._loose.clear()
        if self._ended is self.failure:
            self._on_stall()
        for entry in abandoned:
            self._settle(entry, None, self._ended)

    def _settle_next(self) -> bool:
        with self._changed:
            while (ready := self._take_ready()) is None:
                if self._ended is not None:
                    return False
                self._wait_for_progress()
        self._settle(*ready)
        return True

    def _take_ready(self) -> tuple[_Entry, Any, BaseException | None] | None:
        if self._ordered and (outcome := self._ordered[0].outcome):
            entry = self._ordered.popleft()
            # Even so it waited for its own end: a caller may now delete what it saved, and find it there.
            if self.failure is not None:
                return entry, None, _consequence(self.failure)
            self.failure = outcome[1]
            return entry, *outcome
        if self._finished_loose:
            entry = self._finished_loose.pop(0)
            self._loose.remove(entry)
            assert entry.outcome is not None
            return entry, *entry.outcome
        return None

    def _wait_for_progress(self) -> None:
        if not self._ordered and not self._loose:
            self._changed.wait()
        elif (left := self._progress_at + self._waits.stall_timeout_s - time.monotonic()) > 0:
            self._changed.wait(min(left, threading.TIMEOUT_MAX))
        else:
            self._ended = self.failure = self._waits.stalled()

    def _settle(self, entry: _Entry, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self._on_change()
        if entry.report:
            entry.report(result, error)
        self._on_change()
        if error is None:
            entry.future.set_result(result)
        else:
            entry.future.set_exception(error)


def _consequence(failure: BaseException) -> BaseException:
    kind = type(failure) if isinstance(failure, CrucibleError) else ServiceError
    error = kind(f"An earlier request failed, so this one does not count. {failure}")
    error.__cause__ = failure
    return error
