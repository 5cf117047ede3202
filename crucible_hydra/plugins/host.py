"""Calls the user's code in a worker process, where it has a main thread of its own and can be ended."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.plugins import search_working_directory

if TYPE_CHECKING:
    from crucible_hydra.plugins.worker import Event, Worker

TICK_S = 0.05
GRACE_S = 3.0
"""For a call to end once it is told to. Then its process is killed."""
STOPPING_S = 5.0

stopping = threading.Event()
"""Set while this process winds down after a signal. No call may then take longer than `STOPPING_S`."""


class PluginTimeoutError(PluginError):
    pass


class PluginInterruptedError(PluginError):
    """A call was ended because the run had been asked to stop."""


class ProcessEndedError(PluginError):
    """The worker ended during the call. Any call that was under way may have been the cause."""


class RemoteError(Exception):
    """The traceback of an exception in the user's code."""


@dataclass
class _Call:
    call: Callable[[], Any]
    what: str
    where: str
    timeout_s: float | None
    overlaps: bool
    wanted: Callable[[], bool]
    result: Future[Any] = field(default_factory=Future)
    state: "Event | None" = None
    seconds: float = 0.0
    """How long it has run, or since it was told to end."""


class Host:
    """The process starts with the first call, and again after it has been killed.

    With `in_process`, a thread of this process stands in for it. A call that hangs there can only be left behind.
    """

    def __init__(self, *, in_process: bool = False, environment: Mapping[str, str] | None = None) -> None:
        self._in_process, self._environment = in_process, environment
        self._worker: Worker | _Process | None = None
        self.restarts = 0
        """How many workers have ended, and lost whatever state the user's code had in them."""
        self._calls: dict[int, _Call] = {}
        self._numbers, self._lock, self._timing = itertools.count(), threading.RLock(), False

    def submit(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        what: str,
        where: str,
        timeout_s: float | None,
        overlaps: bool = False,
        wanted: Callable[[], bool] = lambda: True,
    ) -> Future[Any]:
        """The function's result, awaited if need be. A ConfigError stays one, and all else becomes a PluginError.

        Time in the queue does not count. With `overlaps`, calls with the same `what` get threads if they prove to wait.
        The call is cancelled once it is no longer `wanted`. With no `timeout_s`, not even a signal limits it.
        """
        call = _Call(partial(function, *arguments), what, where, timeout_s, overlaps, wanted)
        with self._lock:
            self._send(call)
            if not self._timing:
                self._timing = True
                threading.Thread(target=self._keep_time, name="plugin-clock", daemon=True).start()
        return call.result

    def kill(self) -> None:
        """Ends the process and all that it started, and fails the open calls."""
        with self._lock:
            for call in self._drop_worker():
                call.result.set_exception(ProcessEndedError(f"{call.what} stopped answering {call.where}."))

    def _send(self, call: _Call) -> None:
        self._worker = self._worker or self._start_worker()
        number, call.state, call.seconds = next(self._numbers), None, 0.0
        self._worker.add(number, call.call, call.what if call.overlaps else None)
        self._calls[number] = call

    def _start_worker(self) -> "Worker | _Process":
        # Weakly, so that the worker's threads do not keep a host alive that nobody uses.
        receive, restarts = weakref.WeakMethod(self._receive), self.restarts

        def report(*message: Any) -> None:
            if method := receive():
                method(restarts, *message)

        worker = _thread_worker(report) if self._in_process else _Process(report, self._environment)
        weakref.finalize(self, worker.close)
        return worker

    def _receive(self, restarts: int, number: int | None, event: "Event", value: Any) -> None:
        with self._lock:
            if restarts != self.restarts:
                return
            if number is None:
                self._replace_worker(status=value)
            elif event not in ("returned", "raised"):
                if number in self._calls:
                    self._calls[number].state = event
            elif (call := self._calls.pop(number, None)) and not call.result.done():
                if event == "returned":
                    call.result.set_result(value)
                else:
                    raised = f"{call.what} raised {value.summary} {call.where}."
                    error = ConfigError(value.summary) if value.is_config_error else PluginError(raised)
                    error.__cause__ = RemoteError(value.traceback)
                    call.result.set_exception(error)

    def _keep_time(self) -> None:
        while self._timing:
            began = time.monotonic()
            time.sleep(TICK_S)
            with self._lock:
                self._tick(min(time.monotonic() - began, 1.0))  # After a suspend, the worker has not run either.
                if not self._calls:
                    self._timing = False
                    return

    def _tick(self, seconds: float) -> None:
        thread_is_taken = any(call.state == "running" for call in self._calls.values())
        for number, call in list(self._calls.items()):
            if call.state and not (call.state == "awaiting" and thread_is_taken):
                call.seconds += seconds
            if call.result.done():
                if call.seconds > GRACE_S:
                    return self._replace_worker()
            elif error := _reason_to_end(call):
                assert self._worker
                call.seconds = 0.0
                call.result.set_exception(error)
                self._worker.cancel(number)
                if isinstance(self._worker, _Process) and call.state in ("running", "awaiting"):
                    self._worker.interrupt()
        return None

    def _replace_worker(self, status: int | None = None) -> None:
        """`status` is that of a process which ended by itself. Calls that cannot be the cause are sent again."""
        never_began = not any(call.state for call in self._calls.values())
        for call in self._drop_worker():
            if status is not None and (call.state or never_began):
                cause = f"signal {-status}" if status < 0 else f"status {status}"
                call.result.set_exception(
                    ProcessEndedError(f"{call.what} ended its process with {cause} {call.where}.")
                )
            else:
                self._send(call)

    def _drop_worker(self) -> list[_Call]:
        """Returns the calls that have no result yet."""
        if isinstance(self._worker, _Process):
            self._worker.kill()
        elif self._worker:
            self._worker.close()
        calls, self._calls, self._worker = self._calls.values(), {}, None
        self.restarts += 1
        return [call for call in calls if not call.result.done()]


def _reason_to_end(call: _Call) -> PluginError | None:
    if call.timeout_s and call.seconds > call.timeout_s:
        advice = "Fix it, or raise trainer.plugin_timeout_s."
        return PluginTimeoutError(f"{call.what} did not return within {call.timeout_s:g} s {call.where}. {advice}")
    if call.timeout_s and stopping.is_set() and call.seconds > STOPPING_S:
        return PluginInterruptedError(f"{call.what} was still running {call.where} when the run had to stop.")
    return None if call.wanted() else PluginError(f"{call.what} was cancelled {call.where}.")


class _Process:
    """A worker in a subprocess. multiprocessing would run the user's script again and outlive a killed parent."""

    def __init__(self, report: Callable[..., None], environment: Mapping[str, str] | None) -> None:
        from multiprocessing.connection import Pipe

        search_working_directory()
        (self._connection, theirs), (lifeline, self._lifeline) = Pipe(), Pipe(duplex=False)
        paths, ends = list(map(str, sys.path)), (theirs.fileno(), lifeline.fileno())
        program = f"import sys; sys.path[:] = {paths!r}; from crucible_hydra.plugins.worker import serve; serve{ends}"
        # What the code prints goes to stderr, since stdout may be a command's JSON. Ctrl-C is for us to handle.
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", program], stdout=2, env=environment, pass_fds=ends, start_new_session=True
        )
        theirs.close()
        lifeline.close()
        self._parent, self._outgoing = os.getpid(), SimpleQueue[Any]()
        for work in (self._write, partial(self._read, report)):
            threading.Thread(target=work, name="plugin-pipe", daemon=True).start()

    def add(self, number: int, call: Callable[[], Any], kind: str | None) -> None:
        self._outgoing.put((number, pickle.dumps(call), kind))

    def cancel(self, number: int) -> None:
        self._outgoing.put((number, None, None))

    def interrupt(self) -> None:
        """Raises in a cancelled call that has the main thread."""
        self._process.send_signal(signal.SIGUSR1)

    def close(self) -> None:
        """Lets it end as a script does, with its files flushed."""
        if os.getpid() == self._parent:
            self._outgoing.put(None)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_S)
            self.kill()

    def kill(self) -> None:
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._lifeline.close()
            self._outgoing.put(None)

    def _write(self) -> None:
        """On a thread, since a process that is stuck does not read."""
        with suppress(OSError):
            while (message := self._outgoing.get()) is not None:
                self._connection.send(message)
            self._connection.send(None)

    def _read(self, report: Callable[..., None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                report(*self._connection.recv())
        report(None, "raised", self._process.wait())


def _thread_worker(report: Callable[..., None]) -> "Worker":
    from crucible_hydra.plugins.worker import Worker  # asyncio is slow to import.

    worker = Worker(report)
    threading.Thread(target=worker.run, name="plugin", daemon=True).start()
    return worker
