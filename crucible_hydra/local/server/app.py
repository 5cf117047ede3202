"""Puts the routes together behind the key check, and runs them."""

import asyncio
import gc
import hmac
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server.bodies import reply
from crucible_hydra.local.server.checkpoint_routes import DOWNLOADS, CheckpointRoutes
from crucible_hydra.local.server.openai.formats import LoadFormat
from crucible_hydra.local.server.openai.routes import OPENAI_PREFIX, OpenAiRoutes, error_body
from crucible_hydra.local.server.sampling_routes import SamplingRoutes
from crucible_hydra.local.server.session_routes import SessionRoutes
from crucible_hydra.local.server.sessions import Sessions
from crucible_hydra.local.server.training_routes import TrainingRoutes
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.weights import WeightStore

PREFIX = "/api/v1"
CLEANING_INTERVAL_S = 60


class Guard:
    """Lets a request in if it has the key. Where there is no key, it keeps out web pages open in the user's browser."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        if self._api_key is None:
            # A cross-site post carries an Origin, and a rebound DNS name shows in the Host.
            if "origin" in request.headers or not _is_loopback(request.headers.get("host", "")):
                return _refuse(request, "Without TINKER_API_KEY, only programs on this machine are served.", 403)
        elif not request.scope["path"].startswith((f"{PREFIX}{DOWNLOADS}/", f"{PREFIX}/healthz")):
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            given = request.headers.get("x-api-key", token.strip() if scheme.lower() == "bearer" else "")
            if not hmac.compare_digest(given.encode(), self._api_key.encode()):
                return _refuse(request, "The API key is wrong or missing. Use the one this service started with.", 401)
        return None


def _is_loopback(host_header: str) -> bool:
    host = host_header[1:].partition("]")[0] if host_header.startswith("[") else host_header.partition(":")[0]
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def create_app(
    sessions: Sessions, worker: Worker, store: WeightStore, api_key: str | None, chat_format: LoadFormat | None = None
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        cleaning = asyncio.create_task(_clean_forever(sessions, store))
        yield
        cleaning.cancel()

    router = APIRouter(prefix=PREFIX)
    SessionRoutes(sessions, worker).add_to(router)
    TrainingRoutes(sessions, worker, store).add_to(router)
    SamplingRoutes(sessions, worker, store).add_to(router)
    CheckpointRoutes(store).add_to(router)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(router)
    if chat_format is not None:
        for_openai = APIRouter(prefix=OPENAI_PREFIX)
        OpenAiRoutes(worker, store, chat_format).add_to(for_openai)
        app.include_router(for_openai)
    app.add_middleware(Guard, api_key=api_key)
    app.add_exception_handler(RefusedError, _explain)
    app.add_exception_handler(ClientDisconnect, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    return _refuse(request, str(error), error.status if isinstance(error, RefusedError) else 400)


def _refuse(request: Request, message: str, status: int) -> Response:
    for_openai = request.scope["path"].startswith(OPENAI_PREFIX)
    return reply(error_body(message, status) if for_openai else {"detail": message}, status)


async def _clean_forever(sessions: Sessions, store: WeightStore) -> None:
    while True:
        sessions.free_unused()
        try:
            await asyncio.to_thread(store.sweep)
        except OSError as error:
            logging.getLogger(__name__).warning("Could not remove expired checkpoints: %s", error)
        await asyncio.sleep(CLEANING_INTERVAL_S)


def run_server(
    listener: socket.socket,
    worker: Worker,
    store: WeightStore,
    api_key: str | None,
    chat_format: LoadFormat | None = None,
) -> None:
    """Serves until a signal handler of the calling thread raises."""
    # Connections inherit this. Without it, each reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    gc.set_threshold(100_000)  # At the default, collections take a sixth of the time to import transformers.
    app = create_app(Sessions(worker), worker, store, api_key, chat_format)
    # Clients must be the ones to close idle connections, or a request can race with the closing.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=600)
    config.load()
    server = uvicorn.Server(config)
    worker.start()
    # Off the main thread, uvicorn leaves the signals to our caller.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(server.run, [listener]).result()
        finally:
            logging.getLogger("uvicorn.error").disabled = True  # It would report each open poll as a failure.
            server.should_exit = server.force_exit = True
            worker.stop()
