"""What the service remembers about its clients, and for how long. Used from the event loop only."""

import asyncio
import math
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server.worker import Work, Worker
from crucible_hydra.local.values import LoraShape, SamplerWeights
from crucible_hydra.tinker.threads import when_done

GRACE_S = 300
"""How long a delivered result, a finished session and an unused old snapshot are kept."""
ABANDONED_S = 3600
"""A session that is silent for this long is finished."""
NEWEST_SNAPSHOTS = 4
"""How many unnamed samplers a session keeps however long they go unused."""
MOST_SNAPSHOTS = 32
"""Beyond this many, the one that was used longest ago is freed at once. The official SDK never gives one back."""


class Model:
    """A model in training. Its requests reach the worker once each, in the order of their `seq_id`."""

    def __init__(self, model_id: str, base_model: str, shape: LoraShape, worker: Worker) -> None:
        self.id, self.base_model, self.shape = model_id, base_model, shape
        self.next_seq_id = 1
        self._worker = worker
        self._held: dict[int, tuple[Work, Future[Any]] | None] = {}

    def has_seen(self, seq_id: int) -> bool:
        return seq_id < self.next_seq_id or seq_id in self._held

    def queue(self, seq_id: int, job: tuple[Work, Future[Any]] | None) -> None:
        """None uses up the number of a refused request, so that later ones do not wait for it."""
        self._held[seq_id] = job
        while self.next_seq_id in self._held:
            if ready := self._held.pop(self.next_seq_id):
                self._worker.submit(*ready)
            self.next_seq_id += 1


@dataclass
class OpenSampler:
    weights: SamplerWeights
    path: str | None
    used_at: float
    is_snapshot: bool = False


@dataclass
class Promise:
    """A request's result, which the client polls for."""

    future: Future[Any] = field(default_factory=Future)
    model: Model | None = None
    seq_id: int = 0
    sampler: OpenSampler | None = None
    refusal: RefusedError | None = None
    """Why the request was never queued."""
    delivered_at: float | None = None
    feed: tuple[str, int] | None = None
    """A sample's sampler id and clone number, by which `retrieve_futures` asks for it."""
    cursor: int = 0
    """A sample's place among those of its session that have ended, from 1."""

    def __post_init__(self) -> None:
        self.ended = asyncio.wrap_future(when_done(self.future, lambda _: None))
        """For the event loop. It succeeds however `future` ends."""


@dataclass
class ClientSession:
    id: str
    seen_at: float
    finished: bool = False
    models: dict[str, Model] = field(default_factory=dict)
    samplers: dict[str, OpenSampler] = field(default_factory=dict)
    results: dict[str, Promise] = field(default_factory=dict)
    samples_ended: int = 0
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    def announce(self, sample: Promise) -> None:
        self.samples_ended = sample.cursor = self.samples_ended + 1
        self._news.set()
        self._news = asyncio.Event()

    async def ended_after(self, cursor: int, feed: tuple[str, int], timeout_s: float) -> dict[str, Promise]:
        """The feed's samples that ended after `cursor`, by request id. Waits for one if there is none."""

        def ended() -> dict[str, Promise]:
            return {name: each for name, each in self.results.items() if each.cursor > cursor and each.feed == feed}

        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not ended():
                    await self._news.wait()
        return ended()


class Sessions:
    """Every id that the service hands out starts with its session's id and a colon."""

    def __init__(self, worker: Worker, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._worker = worker
        self._sessions: dict[str, ClientSession] = {}

    def create(self) -> ClientSession:
        session = ClientSession(uuid.uuid4().hex, self.clock())
        self._sessions[session.id] = session
        return session

    def find(self, any_id: str) -> ClientSession | None:
        session = self._sessions.get(any_id.partition(":")[0])
        if session and not session.finished:
            session.seen_at = self.clock()
        return session

    def live(self, any_id: str) -> ClientSession:
        session = self.find(any_id)
        if session is None:
            raise RefusedError(f"{any_id!r} belongs to no session of this service. Start a new session.", 404)
        if session.finished:
            raise RefusedError(f"Session {session.id} has finished and takes no more work. Start a new one.")
        return session

    def model(self, model_id: str) -> Model:
        model = self.live(model_id).models.get(model_id)
        if model is None:
            raise RefusedError(f"There is no model {model_id!r}. Create or load it first.", 404)
        return model

    def sampler(self, sampler_id: str) -> OpenSampler:
        sampler = self.live(sampler_id).samplers.get(sampler_id)
        if sampler is None:
            raise RefusedError(
                f"There is no sampler {sampler_id!r}. Old unnamed samplers are freed after {GRACE_S} s without use, "
                f"or beyond {MOST_SNAPSHOTS} of them. Save the weights under a name to keep them.",
                404,
            )
        sampler.used_at = self.clock()
        return sampler

    def finish(self, session: ClientSession) -> None:
        if session.finished:
            return
        session.finished = True
        for result in session.results.values():
            result.future.cancel()
        for sampler_id in list(session.samplers):
            self._free_sampler(session, sampler_id)
        if model_ids := list(session.models):
            self._worker.submit(lambda engine: engine.free(model_ids), Future())
        session.models.clear()

    def release(self, sampler_id: str) -> None:
        """A sampler that still has requests to answer is left to `free_unused`."""
        session = self.find(sampler_id)
        if session and sampler_id in _idle_samplers(session):
            self._free_sampler(session, sampler_id)

    def make_room_for_snapshot(self, session: ClientSession) -> None:
        excess = sum(sampler.is_snapshot for sampler in session.samplers.values()) + 1 - MOST_SNAPSHOTS
        if excess > 0:
            idle = [(sampler.used_at, name) for name, sampler in _idle_samplers(session).items() if sampler.is_snapshot]
            for _, sampler_id in sorted(idle)[:excess]:
                self._free_sampler(session, sampler_id)

    def free_unused(self) -> None:
        now = self.clock()
        for session in list(self._sessions.values()):
            if now - session.seen_at > ABANDONED_S:
                self.finish(session)
            if session.finished and now - session.seen_at > GRACE_S:
                del self._sessions[session.id]
            for request_id, result in list(session.results.items()):
                if result.delivered_at is not None and now - result.delivered_at > GRACE_S:
                    del session.results[request_id]
                elif result.sampler and not result.future.done():
                    result.sampler.used_at = now
            snapshots = [name for name, sampler in session.samplers.items() if sampler.is_snapshot]
            for sampler_id in snapshots[:-NEWEST_SNAPSHOTS]:
                if now - session.samplers[sampler_id].used_at > GRACE_S:
                    self._free_sampler(session, sampler_id)

    def _free_sampler(self, session: ClientSession, sampler_id: str) -> None:
        sampler = session.samplers.pop(sampler_id)
        if sampler.is_snapshot and (folder := sampler.weights.adapter_dir):
            # Through the worker, which may be writing this folder right now.
            self._worker.submit(lambda _: shutil.rmtree(folder, ignore_errors=True), Future())


def _idle_samplers(session: ClientSession) -> dict[str, OpenSampler]:
    """Those whose weights are written, and that have no request to answer."""
    busy = {id(result.sampler) for result in session.results.values() if not result.future.done()}
    return {name: each for name, each in session.samplers.items() if id(each) not in busy and each.used_at < math.inf}
