"""HTTP requests to one service: connections, credentials and retries."""

import json
import logging
import os
import ssl
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from typing import Any, Self, TypeVar

import httpx
import numpy as np

from crucible_hydra.errors import CrucibleError, ServiceError
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.credentials import FROM_COMMAND, fits_a_header, run_credential_command
from crucible_hydra.tinker.failures import describe, is_html, quote, refusal
from crucible_hydra.tinker.http.auth import AccessTokens
from crucible_hydra.tinker.retries import (
    PATIENCE_S,
    Fault,
    Waits,
    connection_fault,
    is_loopback,
    requested_delay,
    retry,
)

T = TypeVar("T")

PROTOCOL_VERSION = "0.43.0"
"""The release of the official SDK that the parity test passes on."""
USER_AGENT = "crucible-hydra/" + next((found.version for found in distributions(name="crucible-hydra")), "source")
JSON = "application/json"
PROTOBUF = "application/x-protobuf"
BILLING_DELAY_S = 5.0
FIRST_CONTACT_PATIENCE_S = 8.0
IDLE_CONNECTIONS = 16
_BLOCK_BYTES = 256 * 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    method: str
    route: str
    """Under /api/v1/, unless it starts with a slash."""
    content: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = 60.0
    answers: tuple[int, ...] = ()
    """Statuses beside 2xx that go to the caller. With 408 among them, a timeout counts as one."""
    names_a_checkpoint: bool = False
    """Then a 409 may mean that the name exists, and is not waited out."""

    @classmethod
    def json(cls, route: str, body: Mapping[str, Any], method: str = "POST", **options: Any) -> Self:
        headers = {"Content-Type": JSON, **options.pop("headers", {})}
        text = json.dumps(body, separators=(",", ":"), default=np.generic.item)  # A user's numbers may be numpy's.
        return cls(method, route, text.encode(), headers, **options)


def without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Pool:
    """Keeps a few idle connections, and opens another whenever all are busy.

    Each is a client of its own, because httpx's shared pool looks at every connection on every request.
    """

    def __init__(self, connect: Callable[[], httpx.Client]) -> None:
        self.closed = threading.Event()
        self._connect = connect
        self._idle: list[httpx.Client] = []
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[httpx.Client]:
        with self._lock:
            client = self._idle.pop() if self._idle else None
        client = client or self._connect()
        try:
            yield client
        finally:
            with self._lock:
                if client.is_closed or self.closed.is_set() or len(self._idle) >= IDLE_CONNECTIONS:
                    client.close()
                else:
                    self._idle.append(client)

    def close(self) -> None:
        """Also ends the retries of the requests that use this pool."""
        self.closed.set()
        with self._lock:
            while self._idle:
                self._idle.pop().close()


class Transport:
    """Requests use its own pool, unless they bring one that can be closed apart."""

    def __init__(self, base_url: str, api_key: str, protocol_version: str | None, waits: Waits) -> None:
        self.base_url = base_url
        self.protocol_version = protocol_version or PROTOCOL_VERSION
        self.waits = waits
        self.config = replies.ClientConfig()
        self._url = httpx.URL(base_url)
        self._api_key = api_key
        self._runs_command = api_key == FROM_COMMAND
        self._tokens: AccessTokens | None = None
        self._notes: set[str] = set()
        # Loading the root certificates takes longer than a request, so it is done once, and only when needed.
        secure = self._url.scheme == "https"
        self._tls = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.pool = Pool(self.connect)

    def greet(self) -> None:
        """Learns the server's wishes. A wrong address shows here, so an outage is not borne for long."""
        self._tokens = None
        self._refresh_key()
        request = Request.json("client/config", {"sdk_version": self.protocol_version})
        self.config = self.call(request, replies.reader(replies.ClientConfig), FIRST_CONTACT_PATIENCE_S)
        if self.config.pjwt_auth_enabled:
            self._runs_command |= (
                self.config.credential_default_source == "credential_cmd" and FROM_COMMAND in os.environ
            )
            self._tokens = AccessTokens(self._exchange_key)

    def call(
        self,
        request: Request,
        read: Callable[[httpx.Response], T],
        patience_s: float = PATIENCE_S,
        pool: Pool | None = None,
    ) -> T:
        """Repeats the same bytes until `read` accepts a reply. It raises ValueError for a malformed one."""
        headers, pool = _identify(request), pool or self.pool

        def attempt() -> T:
            return self._read(request, self._send_authorized(pool, request, headers), read)

        return retry(attempt, self._url, self.waits, patience_s, pool.closed)

    def try_once(self, request: Request) -> int | None:
        """For a request that nothing waits on. Returns the status, if a reply came."""
        try:
            return self._send_authorized(self.pool, request, _identify(request)).status_code
        except (Fault, CrucibleError) as error:
            log.debug("%s failed: %s", request.route, error)
            return None

    def quote(self, text: object) -> str:
        return quote(text, self._api_key)

    def connect(self) -> httpx.Client:
        headers = {"User-Agent": USER_AGENT, "x-sdk-version": self.protocol_version, "Accept": JSON}
        local = is_loopback(self._url)
        for part in ("Id", "Secret"):
            if fits_a_header(value := os.environ.get(f"CLOUDFLARE_ACCESS_CLIENT_{part.upper()}", "")):
                headers[f"CF-Access-Client-{part}"] = value
        # A proxy from the environment cannot reach this machine's loopback, and must not see the key for it.
        return httpx.Client(headers=headers, verify=self._tls, trust_env=not local, follow_redirects=False)

    def _refresh_key(self) -> None:
        if self._runs_command:
            self._api_key = run_credential_command()

    def _exchange_key(self) -> str:
        self._refresh_key()
        request = Request.json("auth/token", {})
        response = self._send(self.pool, request, _identify(request), self._api_key)
        jwt = self._read(request, response, replies.text_field("jwt"))
        if not fits_a_header(jwt):
            raise ServiceError(f"{self.base_url} issued a malformed token. Try service.client=sdk.")
        return jwt

    def _send_authorized(self, pool: Pool, request: Request, headers: Mapping[str, str]) -> httpx.Response:
        if self._tokens is None:
            return self._send(pool, request, headers, self._api_key)
        token = self._tokens.current()
        response = self._send(pool, request, headers, token)
        if response.status_code == 401 and 'error="invalid_token"' in response.headers.get("www-authenticate", ""):
            return self._send(pool, request, headers, self._tokens.current(rejected=token))
        return response

    def _send(self, pool: Pool, request: Request, headers: Mapping[str, str], credential: str) -> httpx.Response:
        url = self.base_url + (request.route if request.route.startswith("/") else f"/api/v1/{request.route}")
        timeout_s = min(request.timeout_s, self.waits.stall_timeout_s)
        try:
            with pool.borrow() as client:
                response = client.request(
                    request.method,
                    url,
                    content=None if request.content is None else _blocks(request.content),
                    headers={**headers, "X-API-Key": credential},
                    timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 5)),
                )
                if _rejected_by_gateway(response):
                    client.close()
                return response
        except httpx.RequestError as error:
            if isinstance(error, httpx.ReadTimeout) and 408 in request.answers:
                return httpx.Response(408, request=error.request)
            raise connection_fault(error, self.quote(error)) from None

    def _read(self, request: Request, response: httpx.Response, read: Callable[[httpx.Response], T]) -> T:
        if (note := response.headers.get("x-deprecation-note")) and note not in self._notes:
            self._notes.add(note)
            log.warning("The service warns: %s", self.quote(note))
        if not (response.is_success and not is_html(response)) and response.status_code not in request.answers:
            raise self._failure(request, response)
        try:
            return read(response)
        except ValueError as error:
            reason = f"a malformed reply to {request.route} ({self.quote(error)})"
            fix = "If the protocol has changed, service.client=sdk may help."
            raise Fault("doubtful", reason, error=ServiceError(f"{self.base_url} sent {reason}. {fix}")) from None

    def _failure(self, request: Request, response: httpx.Response) -> Exception:
        status, said = response.status_code, describe(response, self._api_key)
        delay_s = requested_delay(response.headers)
        error = refusal(response, self.base_url, self._api_key)
        advice = response.headers.get("x-should-retry")
        if status == 402:
            return Fault("pause", f"paused for billing, {said}", delay_s or BILLING_DELAY_S)
        if status == 429:
            return Fault("pause", f"rate limited, {said}", delay_s)
        if status == 409 and request.names_a_checkpoint:
            return Fault("doubtful", said, delay_s, error)
        # The SDK's outer retries outlast these whatever `x-should-retry` advises.
        if status in (408, 409, 425) or status >= 500 or advice == "true" or _rejected_by_gateway(response):
            return Fault("outage", said, delay_s)
        # Load balancers in front of the hosted service are known to answer 400 to sound polls.
        spurious = status == 400 and request.route.startswith("retrieve_future")
        return Fault("doubtful", said, delay_s, error) if spurious or status == 200 else error


def _rejected_by_gateway(response: httpx.Response) -> bool:
    """Cloudflare, in front of the hosted service, may answer so to a sound request. The SDK then reconnects."""
    return response.status_code == 400 and (not response.content or is_html(response))


def _identify(request: Request) -> dict[str, str]:
    headers = dict(request.headers)
    if request.method != "GET":
        headers["X-Idempotency-Key"] = uuid.uuid4().hex
    if request.content is not None:
        headers["Content-Length"] = str(len(request.content))
    return headers


def _blocks(content: bytes) -> Iterator[bytes]:
    """Given a large body whole, httpx copies the rest after each partial write, and keeps it in a reference cycle."""
    for start in range(0, len(content), _BLOCK_BYTES):
        yield content[start : start + _BLOCK_BYTES]
