"""The handshake, the life of a session, and the polling of its futures."""

from fastapi import APIRouter, Request, Response

from crucible_hydra.local.server import messages
from crucible_hydra.local.server.bodies import read, reply
from crucible_hydra.local.server.sessions import GRACE_S, Result, Sessions
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.values import RefusedError

LONG_POLL_S = 10.0


class SessionRoutes:
    def __init__(self, sessions: Sessions, worker: Worker) -> None:
        self._sessions, self._worker = sessions, worker

    def add_to(self, router: APIRouter) -> None:
        router.get("/healthz")(self.health)
        router.get("/get_server_capabilities")(self.capabilities)
        router.post("/client/config")(self.client_config)
        router.post("/client/dynamic_config")(self.default_flags)
        router.post("/telemetry")(self.discard_telemetry)
        router.post("/create_session")(self.create)
        router.post("/session_heartbeat")(self.heartbeat)
        router.post("/sessions/{session_id}/finish")(self.finish)
        router.post("/retrieve_future")(self.retrieve)

    async def health(self) -> Response:
        return reply({"status": "ok"})

    async def capabilities(self) -> Response:
        limits = {name: self._worker.known_limits(name) for name in self._worker.models}
        models = [
            {"model_name": name, "max_context_length": known and known.context, "trainable": True, "sampleable": True}
            for name, known in limits.items()
        ]
        return reply({"supported_models": models})

    async def client_config(self) -> Response:
        return reply({"crucible_frees_samplers": True})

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
            raise RefusedError(f"{request_id!r} is unknown, or was delivered over {GRACE_S} s ago and freed.", 410)
        if not await result.wait(LONG_POLL_S):
            return reply({"type": "try_again", "request_id": request_id, **_queue_state(result)}, 408)
        result.delivered_at = self._sessions.clock()
        return reply(_outcome(result))


def _queue_state(result: Result) -> dict[str, str]:
    if result.model and result.seq_id >= result.model.next_seq_id:
        reason = f"The request with seq_id {result.model.next_seq_id} has not arrived."
        return {"queue_state": "paused_capacity", "queue_state_reason": reason}
    return {"queue_state": "active"}


def _outcome(result: Result) -> object:
    if result.future.cancelled():
        return {"error": "The session finished before this request ran.", "category": "user"}
    error = result.future.exception()
    if isinstance(error, RefusedError):
        return {"error": str(error), "category": "user"}
    if error:
        return {"error": f"{type(error).__name__}: {error}", "category": "server"}
    return result.future.result()
