"""The protocol's futures: a submission is answered with an id, and the id is polled for the result."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import httpx

from crucible_hydra.tinker.failures import RequestFailedError, ResultLostError
from crucible_hydra.tinker.http.transport import JSON, PROTOBUF, Pool, Request, Transport

T = TypeVar("T")

_RESULT_FIELDS = {"metrics", "model_id", "path", "sampling_session_id"}
_PAUSES = {"paused_capacity": "queued, the service is short of capacity", "paused_rate_limit": "queued, rate limited"}


@dataclass(frozen=True)
class Receipt(Generic[T]):
    request_id: str | None
    """None when the server answered with the result itself."""
    wait: Callable[[], T]


@dataclass(frozen=True)
class _Result(Generic[T]):
    value: T


class Channel:
    """A session's requests, which are repeated until the stall timeout or until the channel is closed."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._pool = Pool(transport.connect)
        self.closed, self.close = self._pool.closed, self._pool.close

    def call(self, request: Request, read: Callable[[httpx.Response], T]) -> T:
        return self.transport.call(request, read, self.transport.waits.stall_timeout_s, self._pool)

    def submit(self, request: Request, read: Callable[[httpx.Response], T], accept: str = JSON) -> Receipt[T]:
        """Returns once the server has the job. `read` and `accept` are for its result."""
        route = request.route  # The wait must not keep the request's bytes.

        def read_receipt(response: httpx.Response) -> Receipt[T]:
            body = self._json(route, response)
            if body is not None and isinstance(request_id := body.get("request_id"), str):
                return Receipt(request_id, lambda: self._poll(route, request_id, read, accept))
            if body is not None and not _RESULT_FIELDS & body.keys():
                raise ValueError("it holds neither a request id nor a result")
            value = read(response)
            return Receipt(None, lambda: value)

        return self.call(request, read_receipt)

    def _poll(self, route: str, request_id: str, read: Callable[[httpx.Response], T], accept: str) -> T:
        def read_poll(response: httpx.Response) -> _Result[T] | dict[str, Any]:
            if response.status_code in (404, 410):
                raise ResultLostError
            if response.status_code == 408:
                return _queue_state(response)
            body = self._json(route, response)
            if body and (body.get("type") == "try_again" or body.get("status") == "complete_metadata"):
                return body
            return _Result(read(response))

        began = time.monotonic()
        query = {"request_id": request_id, "allow_metadata_only": True}
        polls = count(1)
        while True:
            asked = time.monotonic()
            request = Request.json(
                "retrieve_future", query, headers={"Accept": accept}, timeout_s=45, answers=(404, 408, 410)
            )
            outcome = self.call(request, read_poll)
            if isinstance(outcome, _Result):
                return outcome.value
            if outcome.get("status") == "complete_metadata" and query["allow_metadata_only"]:
                query["allow_metadata_only"] = False
                continue
            self._report_pause(outcome, time.monotonic() - began)
            # A server that does not hold polls open must not be asked in a tight loop.
            self.closed.wait(asked + min(0.01 * next(polls), 1) - time.monotonic())

    def _report_pause(self, pending: dict[str, Any], seconds: float) -> None:
        if pause := _PAUSES.get(str(pending.get("queue_state"))):
            detail = pending.get("queue_state_reason")
            self.transport.waits.report(f"{pause}: {self.transport.quote(detail)}" if detail else pause, seconds)

    def _json(self, route: str, response: httpx.Response) -> dict[str, Any] | None:
        """None for protobuf. Raises the failure that the body reports."""
        if PROTOBUF in response.headers.get("content-type", ""):
            return None
        body = response.json()
        if not isinstance(body, dict):
            raise ValueError("it is not a JSON object")
        if "error" in body:
            raise RequestFailedError(f"The service failed {route}: {self.transport.quote(body['error'])}")
        return body


def protobuf_of(response: httpx.Response) -> bytes:
    if PROTOBUF not in response.headers.get("content-type", ""):
        raise ValueError("the result is not protobuf, so the server is older than SDK 0.25")
    return response.content


def _queue_state(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
