"""Puts the routes together behind the key check, and runs them."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway.failures import error_response
from crucible_hydra.gateway.server import Guard, serving
from crucible_hydra.local.server.bodies import reply
from crucible_hydra.local.server.checkpoint_routes import DOWNLOADS, CheckpointRoutes
from crucible_hydra.local.server.sampling_routes import SamplingRoutes
from crucible_hydra.local.server.session_routes import SessionRoutes
from crucible_hydra.local.server.sessions import Sessions
from crucible_hydra.local.server.training_routes import TrainingRoutes
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.weights import WeightStore

PREFIX = "/api/v1"
OPENAI_PREFIX = "/oai/api/v1"
"""Where hosted Tinker has its routes for OpenAI clients."""
CLEANING_INTERVAL_S = 60


def create_app(
    sessions: Sessions, worker: Worker, store: WeightStore, api_key: str | None, for_openai: bool = False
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
    if for_openai:
        from crucible_hydra.gateway.routes import openai_routes  # A run's own service starts sooner without them.
        from crucible_hydra.local.server.openai import LocalModels

        app.mount(OPENAI_PREFIX, openai_routes(LocalModels(worker, store)))
    keyless = (f"{PREFIX}{DOWNLOADS}/", f"{PREFIX}/healthz")
    app.add_middleware(Guard, api_key=api_key, refuse=_refuse, keyless_paths=keyless)
    app.add_exception_handler(RefusedError, _refuse)
    app.add_exception_handler(ClientDisconnect, _refuse)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    if request.scope["path"].startswith(OPENAI_PREFIX):
        return error_response(request, error)
    return reply({"detail": str(error)}, error.status if isinstance(error, RefusedError) else 400)


async def _clean_forever(sessions: Sessions, store: WeightStore) -> None:
    while True:
        sessions.free_unused()
        try:
            await asyncio.to_thread(store.sweep)
        except OSError as error:
            logging.getLogger(__name__).warning("Could not remove expired checkpoints: %s", error)
        await asyncio.sleep(CLEANING_INTERVAL_S)


def run_server(
    listener: socket.socket, worker: Worker, store: WeightStore, api_key: str | None, for_openai: bool = False
) -> None:
    """Serves until a signal handler of the calling thread raises."""
    gc.set_threshold(100_000)  # At the default, collections take a sixth of the time to import transformers.
    app = create_app(Sessions(worker), worker, store, api_key, for_openai)
    worker.start()
    try:
        with serving(app, listener) as running:
            running.result()
    finally:
        worker.stop()
