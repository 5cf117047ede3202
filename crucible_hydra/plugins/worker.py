"""Runs calls of the user's code one after another on one thread, as a script would. `host.py` is the other end.

Coroutines run side by side on that thread's event loop, whenever no plain call has the thread.
"""

import asyncio
import fcntl
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

from crucible_hydra.errors import ConfigError

Event = Literal["running", "awaiting", "threaded", "returned", "raised"]
Report = Callable[[int, Event, Any], None]

GLANCE_S = 0.01
GLANCES = 3
"""How many times calls of a kind must be seen waiting before that kind gets threads."""

_current: ContextVar[int | None] = ContextVar("call", default=None)


@dataclass(frozen=True)
class Job:
    number: int
    call: Callable[[], Any]
    kind: str | None
    """Calls of one kind may move to threads of their own, if they turn out to wait for something."""


@dataclass(frozen=True)
class Failure:
    """An exception as text, since the user's own classes may not survive pickling."""

    summary: str
    traceback: str = ""
    is_config_error: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        ours = isinstance(error, ConfigError)
        return cls(str(error) if ours else repr(error), "".join(traceback.format_exception(error)), ours)


class Cancelled(BaseException):
    """No `Exception`, so that the user's handlers let it pass."""


class Worker:
    def __init__(self, report: Report) -> None:
        self._report, self._loop = report, asyncio.new_event_loop()
        self._jobs: deque[Job | None] = deque()
        self._running: Job | None = None
        self._open: dict[int, Callable[[], object]] = {}
        """How to end each call that runs beside the others."""
        self._cancelled: set[int] = set()
        self._seen_waiting: Counter[str | None] = Counter()
        self._uses_sqlite = False
        self._busy = threading.Event()

    def add(self, number: int, call: Callable[[], Any], kind: str | None) -> None:
        """From any thread."""
        self._put(Job(number, call, kind))

    def close(self) -> None:
        """Ends `run` after the calls that are queued."""
        self._put(None)

    def cancel(self, number: int) -> None:
        """From any thread. A call that has the worker's own thread also needs `interrupt`."""
        self._cancelled.add(number)
        self._open.get(number, lambda: None)()

    def interrupt(self, *_: object) -> None:
        """A signal handler. Python runs those even in the middle of a regular expression."""
        time.sleep(0.2)  # Lets the thread that reads messages note which call is meant.
        if _current.get() in self._cancelled:
            raise Cancelled

    def run(self) -> None:
        thread = threading.get_ident()

        def audit(event: str, _: object) -> None:
            if event == "sqlite3.connect" and threading.get_ident() == thread:
                self._uses_sqlite = True

        sys.addaudithook(audit)
        threading.Thread(target=self._watch, args=(thread,), daemon=True).start()
        asyncio.set_event_loop(asyncio.new_event_loop())  # The user's own, which they may run or close.
        while True:
            self._loop.run_forever()
            while self._jobs:
                if (job := self._jobs.popleft()) is None:
                    return
                self._start(job)

    def _put(self, job: Job | None) -> None:
        self._jobs.append(job)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _start(self, job: Job) -> None:
        if job.number in self._cancelled:
            self._report(job.number, "raised", Failure("Cancelled"))
        elif self._seen_waiting[job.kind] >= GLANCES and not self._uses_sqlite:
            self._open[job.number] = lambda: self._report(job.number, "raised", Failure("Cancelled"))
            self._report(job.number, "threaded", None)
            threading.Thread(target=self._call, args=(job, self._await_from_thread), daemon=True).start()
        else:
            self._report(job.number, "running", None)
            self._running = job
            if job.kind:
                self._busy.set()
            self._call(job, self._await)
            self._busy.clear()

    def _call(self, job: Job, wait: Callable[[int, Awaitable[Any]], None]) -> None:
        try:
            try:
                _current.set(job.number)
                result = job.call()
            finally:
                _current.set(None)
        except BaseException as error:
            self._finish(job.number, "raised", Failure.of(error))
        else:
            if inspect.isawaitable(result):
                wait(job.number, result)
            else:
                self._finish(job.number, "returned", result)

    def _await(self, number: int, awaitable: Awaitable[Any]) -> None:
        task = self._loop.create_task(self._awaited(number, awaitable))
        self._open[number] = lambda: self._loop.call_soon_threadsafe(task.cancel)
        self._loop.stop()
        self._loop.run_forever()  # Up to its first await, a coroutine has the thread like any other call.
        self._report(number, "awaiting", None)

    def _await_from_thread(self, number: int, awaitable: Awaitable[Any]) -> None:
        asyncio.run_coroutine_threadsafe(self._awaited(number, awaitable), self._loop)

    async def _awaited(self, number: int, awaitable: Awaitable[Any]) -> None:
        try:
            try:
                _current.set(number)
                result = await awaitable
            finally:
                _current.set(None)
        except BaseException as error:
            self._finish(number, "raised", Failure.of(error))
        else:
            self._finish(number, "returned", result)

    def _finish(self, number: int, event: Event, value: Any) -> None:
        self._open.pop(number, None)
        self._report(number, event, value)

    def _watch(self, thread: int) -> None:
        """Finds the kinds of call that keep others waiting while they wait themselves, as for a web request.

        An alarm, an event loop and an SQLite connection each belong to one thread, so code that uses them stays.
        """
        while self._busy.wait():
            job, used = self._running, time.process_time()
            time.sleep(GLANCE_S)
            idle = time.process_time() - used < GLANCE_S / 10
            if job and job.kind and job is self._running and self._busy.is_set() and self._jobs and idle:
                frames = traceback.walk_stack(sys._current_frames()[thread])
                in_loop = any(frame.f_code.co_name == "run_forever" for frame, _ in frames)
                self._seen_waiting[job.kind] += not (in_loop or signal.getitimer(signal.ITIMER_REAL)[0])


def _unpickled_call(payload: bytes) -> Any:
    """As part of the call, since unpickling imports the function's module."""
    return pickle.loads(payload)()


def serve(channel: int, lifeline: int) -> None:
    """The worker process. It ends when it is sent None, and is killed if its parent is."""
    # The kernel signals our process group once the lifeline's other end is closed, whatever we are stuck in.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(channel, False)
    connection, sending = Connection(channel), threading.Lock()

    def report(*message: Any) -> None:
        try:
            data = pickle.dumps(message)
        except Exception as error:
            data = pickle.dumps((message[0], "raised", Failure.of(error)))
        with sending, suppress(OSError):
            connection.send_bytes(data)

    def read() -> None:
        with suppress(EOFError, OSError):
            while message := connection.recv():
                number, payload, kind = message
                if payload is None:
                    worker.cancel(number)
                else:
                    worker.add(number, partial(_unpickled_call, payload), kind)
        worker.close()

    worker = Worker(report)
    signal.signal(signal.SIGUSR1, worker.interrupt)
    # A scheduler sends this to every process of a job, and the run still needs us to finish its last step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=read, daemon=True).start()
    worker.run()
