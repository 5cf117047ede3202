"""The handshake, the life of a session, and the polling of its futures."""

import asyncio

from fastapi import APIRouter, Request, Response

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server import messages
from crucible_hydra.local.server.bodies import read, reply
from crucible_hydra.local.server.sessions import GRACE_S, Promise, Sessions
from crucible_hydra.local.server.worker import Worker

LONG_POLL_S = 10.0


class SessionRoutes:
    def __init__(self, sessions: Sessions, worker: Worker) -> None:
        self._sessions, self._worker = sessions, worker

    def add_to(self, router: APIRouter) -> None:
        router.get("/healthz")(self.health)
        router.get("/get_server_capabilities")(self.capabilities)
        if self._worker.is_private:
            router.post("/base_models")(self.add_models)
        router.post("/client/config")(self.client_config)
        router.post("/client/dynamic_config")(self.default_flags)
        router.post("/telemetry")(self.discard_telemetry)
        router.post("/create_session")(self.create)
        router.post("/session_heartbeat")(self.heartbeat)
        router.post("/sessions/{session_id}/finish")(self.finish)
        router.post("/retrieve_future")(self.retrieve)
        router.post("/retrieve_futures")(self.retrieve_many)

    async def health(self) -> Response:
        return reply({"status": "ok"})

    async def capabilities(self) -> Response:
        limits = {name: self._worker.known_limits(name) for name in self._worker.models}
        models = [
            {"model_name": name, "max_context_length": known and known.context, "trainable": True, "sampleable": True}
            for name, known in limits.items()
        ]
        return reply({"supported_models": models})

    async def add_models(self, request: Request) -> Response:
        self._worker.add_models((await read(request, messages.BaseModels)).names)
        return reply({})

    async def client_config(self) -> Response:
        return reply({"sample_use_retrieve_futures": True, "crucible_frees_samplers": True})

    async def default_flags(self) -> Response:
        return reply({})

    async def discard_telemetry(self) -> Response:
        return reply({"status": "accepted"})

    async def create(self) -> Response:
        return reply({"type": "create_session", "session_id": self._sessions.create().id})

    async def heartbeat(self, request: Request) -> Response:
        session = self._sessions.find((await read(request, messages.InSession)).session_id)
        if session is None or session.finished:
            raise RefusedError("The session has ended. Start a new one.", 410)
        return reply({"type": "session_heartbeat"})

    async def finish(self, session_id: str) -> Response:
        if session := self._sessions.find(session_id):
            self._sessions.finish(session)
        return reply({})

    async def retrieve(self, request: Request) -> Response:
        request_id = (await read(request, messages.Retrieve)).request_id
        session = self._sessions.find(request_id)
        result = session.results.get(request_id) if session else None
        if result is None:
            raise RefusedError(f"{request_id!r} is unknown, acknowledged, or delivered over {GRACE_S} s ago.", 410)
        await asyncio.wait([result.ended], timeout=LONG_POLL_S)
        if not result.future.done():
            return reply({"type": "try_again", "request_id": request_id, **_queue_state(result)}, 408)
        result.delivered_at = self._sessions.clock()
        return reply(_outcome(result))

    async def retrieve_many(self, request: Request) -> Response:
        """Names a sampler's requests that have ended, and frees the results that the client says it has."""
        body = await read(request, messages.RetrieveMany)
        feed = body.target.sampling_session_id, body.target.cloned_sampler_id
        session = self._sessions.live(feed[0])
        for request_id in body.retrieved_request_ids:
            if (result := session.results.get(request_id)) and result.feed == feed and result.future.done():
                del session.results[request_id]
        timeout_s = LONG_POLL_S if body.timeout is None else min(body.timeout, LONG_POLL_S)
        ended = await session.ended_after(body.prev_cursor, feed, timeout_s)
        cursor = max((result.cursor for result in ended.values()), default=body.prev_cursor)
        return reply({"completions": [_completion(*each) for each in ended.items()], "cursor": cursor})


def _completion(request_id: str, result: Promise) -> dict[str, object]:
    if isinstance(outcome := _outcome(result), bytes):
        return {"state": "finished", "request_id": request_id, "response_payload_uncompressed_size": len(outcome)}
    return {"state": "failed", "request_id": request_id}


def _queue_state(result: Promise) -> dict[str, str]:
    if result.model and result.seq_id >= result.model.next_seq_id:
        reason = f"The request with seq_id {result.model.next_seq_id} has not arrived."
        return {"queue_state": "paused_capacity", "queue_state_reason": reason}
    return {"queue_state": "active"}


def _outcome(result: Promise) -> object:
    if result.future.cancelled():
        return {"error": "The session finished before this request ran.", "category": "user"}
    error = result.future.exception()
    if isinstance(error, RefusedError):
        return {"error": str(error), "category": "user"}
    if error:
        return {"error": f"{type(error).__name__}: {error}", "category": "server"}
    return result.future.result()
