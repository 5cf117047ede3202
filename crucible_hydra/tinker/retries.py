"""Which failures are worth another try, for how long, and how the user hears of the wait."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal, TypeVar

import httpx
import tenacity

from crucible_hydra.errors import ServiceError, StalledError
from crucible_hydra.events import EventStream, Waiting

T = TypeVar("T")

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 10.0
BRIEF_ATTEMPTS = 4
PATIENCE_S = 330.0
"""The least that a failing service is borne once it has answered: a little over the official SDK's five minutes."""
# A closed port on this machine means that the process is gone. Elsewhere it may be a restart behind a balancer.
REFUSED_LOCALLY_S = 5.0
REFUSED_REMOTELY_S = PATIENCE_S
LOG_EVERY_S = 15.0

FaultKind = Literal["pause", "outage", "refused", "doubtful"]

log = logging.getLogger(__name__)


class Fault(Exception):
    """A failure that may pass.

    A `pause` is the service's wish; an `outage` is a broken connection or a server error; `refused` is a closed port;
    a `doubtful` fault is more likely to last than to pass. `error`, if given, is raised when the tries run out.
    """

    def __init__(self, kind: FaultKind, reason: str, delay_s: float = 0, error: Exception | None = None) -> None:
        super().__init__(reason)
        self.kind = kind
        self.delay_s = delay_s
        self.error = error


class Waits:
    """Logs why we wait, tells subscribers, and remembers the reason in case the wait becomes a stall."""

    def __init__(self, stall_timeout_s: float, events: EventStream | None = None) -> None:
        self.stall_timeout_s = stall_timeout_s
        self._events = events
        self._reason = ""
        self._reported_at = self._logged_at = -math.inf

    def report(self, reason: str, seconds: float) -> None:
        now = time.monotonic()
        if reason == self._reason and now - self._reported_at < 1:  # Many requests may be waiting for one reason.
            return
        self._reason, self._reported_at = reason, now
        if now - self._logged_at >= LOG_EVERY_S:
            self._logged_at = now
            log.warning("Waiting for the service, %.0f s so far: %s", seconds, reason)
        if self._events is not None:
            self._events.emit(Waiting(reason=reason, seconds=seconds))

    def stalled(self, reason: str = "") -> StalledError:
        if not reason and time.monotonic() - self._reported_at < self.stall_timeout_s:
            reason = self._reason
        return StalledError(
            f"The service made no progress for {self.stall_timeout_s:g} s{f' ({reason})' if reason else ''}. "
            "Try again later, or raise service.stall_timeout_s. A stopped run can be resumed."
        )


def retry(attempt: Callable[[], T], url: httpx.URL, waits: Waits, patience_s: float, stopped: threading.Event) -> T:
    """Repeats `attempt` while it raises a `Fault`. An outage may last `patience_s`, and a pause the stall timeout."""
    refused_s = REFUSED_LOCALLY_S if is_loopback(url) else REFUSED_REMOTELY_S
    limits = {"pause": math.inf, "doubtful": math.inf, "refused": min(refused_s, patience_s), "outage": patience_s}
    began = time.monotonic()
    streak: list[tuple[FaultKind, float]] = []  # The latest faults of one kind, and when each came.

    def unless_stopped() -> T:
        if stopped.is_set():
            raise ServiceError("The connection was closed before this request finished.")
        return attempt()

    def delay_or_give_up(state: tenacity.RetryCallState) -> float:
        fault, tries, now = state.outcome and state.outcome.exception(), state.attempt_number, time.monotonic()
        assert isinstance(fault, Fault)
        if streak and streak[0][0] != fault.kind:
            streak.clear()
        streak.append((fault.kind, now))
        stall_at, give_up_at = began + waits.stall_timeout_s, streak[0][1] + limits[fault.kind]
        if now >= stall_at:
            raise waits.stalled(str(fault))
        if now >= give_up_at or (fault.kind == "doubtful" and len(streak) >= BRIEF_ATTEMPTS):
            raise fault.error or ServiceError(
                f"Gave up on {url.host} after {tries} tries: {fault}. "
                "Check that the service is running and that its address is right."
            )
        if fault.kind == "pause" or tries > 2:
            waits.report(str(fault), now - began)
        backoff_s = min(FIRST_DELAY_S * 2 ** min(tries - 1, 20), LONGEST_DELAY_S) * random.uniform(0.75, 1)
        return min(fault.delay_s or backoff_s, stall_at - now, give_up_at - now)

    def sleep(seconds: float) -> None:
        stopped.wait(seconds)

    faults = tenacity.retry_if_exception_type(Fault)
    return tenacity.Retrying(retry=faults, wait=delay_or_give_up, sleep=sleep)(unless_stopped)


def is_loopback(url: httpx.URL) -> bool:
    return url.host in ("localhost", "::1") or (url.host.startswith("127.") and url.host.replace(".", "").isdigit())


def connection_fault(error: httpx.RequestError, said: str) -> Fault:
    """`said` is the error's text, made safe to show."""
    if isinstance(error, httpx.ConnectError) and "refused" in said.lower():
        return Fault("refused", "the connection was refused")
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return Fault("outage", f"no connection could be made ({said})")
    if isinstance(error, httpx.TimeoutException):
        return Fault("outage", "the request timed out")
    return Fault("outage", f"the reply was cut off ({said or type(error).__name__})")


def requested_delay(headers: httpx.Headers) -> float:
    """The seconds that the server asked us to wait, or 0."""
    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with suppress(KeyError, ValueError, OverflowError):
            seconds = read()
            return seconds if 0 < seconds < math.inf else 0
    return 0
