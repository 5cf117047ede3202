"""What our HTTP servers share: where they listen, whom they let in, and how much they read."""

import hmac
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from crucible_hydra.errors import ConfigError, RefusedError
from crucible_hydra.tinker.threads import Workers

MAX_BODY_BYTES = 32 * 2**20

M = TypeVar("M", bound=BaseModel)


def required_key() -> str | None:
    return os.environ.get("TINKER_API_KEY", "").strip() or None


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Port 0 picks a free one. Without a key, the address must be a loopback one."""
    if not 0 <= port <= 65535:
        raise ConfigError(f"{port} is not a port. Choose one from 0 to 65535.")
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"Other machines can reach {host}, so serving there needs a key. "
                "Set TINKER_API_KEY to a secret that starts with 'tml-'."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port} ({error}). Choose another host or port.") from error


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def describe_access(api_key: str | None) -> str:
    return "accepts the key in TINKER_API_KEY" if api_key else "accepts any key, such as tml-local"


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[Future[None]]:
    """Serves on another thread, where uvicorn leaves the signals alone. The future is done once the server is."""
    # Connections inherit this. Without it, each reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Clients must be the ones to close idle connections, or a request can race with the closing.
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", access_log=False, ws="none", timeout_keep_alive=600
    )
    config.load()
    server = uvicorn.Server(config)
    running = Workers("http-server", 1).submit(lambda: server.run([listener]))
    try:
        yield running
    finally:
        logging.getLogger("uvicorn.error").disabled = True  # It would report each open request as a failure.
        server.should_exit = server.force_exit = True
        running.exception()


class Guard:
    """Lets a request in if it has the key. Where there is no key, it keeps out web pages open in the user's browser."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        refuse: Callable[[Request, Exception], Response],
        keyless_paths: tuple[str, ...] = (),
    ) -> None:
        self._app, self._api_key, self._refuse, self._keyless_paths = app, api_key, refuse, keyless_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (self._refuse(Request(scope), refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> RefusedError | None:
        if self._api_key is None:
            # A cross-site post carries an Origin, and a rebound DNS name shows in the Host.
            if "origin" in request.headers or not _is_loopback(request.headers.get("host", "")):
                return RefusedError("Without TINKER_API_KEY, only programs on this machine are served.", 403)
        elif not request.scope["path"].startswith(self._keyless_paths) and not hmac.compare_digest(
            key_of(request).encode(), self._api_key.encode()
        ):
            return RefusedError("The API key is wrong or missing. Use the one this service started with.", 401)
        return None


def key_of(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return request.headers.get("x-api-key", token.strip() if scheme.lower() == "bearer" else "")


async def read_limited(request: Request) -> bytes:
    """The body, cut off just past the limit so that `require_whole` can tell."""
    body = bytearray()
    async for chunk in request.stream():  # Read to the end: a client that is still sending would miss the refusal.
        body += chunk[: MAX_BODY_BYTES + 1 - len(body)]
    return bytes(body)


def require_whole(body: bytes) -> bytes:
    if len(body) > MAX_BODY_BYTES:
        raise RefusedError(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send smaller requests.", 413)
    return body


def parse(body: bytes, message: type[M]) -> M:
    try:
        return message.model_validate_json(require_whole(body))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}" for each in error.errors()[:5])
        raise RefusedError(f"Invalid request. {'; '.join(problems)}") from error


def _is_loopback(host_header: str) -> bool:
    host = host_header[1:].partition("]")[0] if host_header.startswith("[") else host_header.partition(":")[0]
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
