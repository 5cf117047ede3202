"""A session's use of its samplers: which one a request goes to, repeating a lost request, and when one may be freed."""

import threading
import weakref
from concurrent.futures import Future
from typing import Any

from crucible_hydra.errors import NoSamplerError
from crucible_hydra.tinker.codec import SampleOutput
from crucible_hydra.tinker.failures import ResultLostError
from crucible_hydra.tinker.interface import Sampler, SampleRequest
from crucible_hydra.tinker.threads import flatten, gather, resolved, then, when_done

RESUBMISSIONS = 3


class SamplerUses:
    def __init__(self) -> None:
        self.latest: Future[Sampler] | None = None
        self._open: dict[Future[Any], Future[Sampler]] = {}
        self._released: weakref.WeakSet[Sampler] = weakref.WeakSet()
        self._lock = threading.Lock()

    def choose(self, given: Sampler | None) -> Future[Sampler]:
        source = self.latest if given is None else resolved(given)
        if source is None:
            raise NoSamplerError("There is no sampler yet. Call create_sampler() before sample().")
        if _ready(source) in self._released:
            raise NoSamplerError("This sampler was released. Call create_sampler() for a new one.")
        return source

    def use(self, source: Future[Sampler], asked: SampleRequest) -> Future[SampleOutput]:
        request = then(source, lambda sampler: _submit(sampler, asked, RESUBMISSIONS))
        with self._lock:
            self._open[request] = source
        request.add_done_callback(self._forget)
        return request

    def release(self, sampler: Sampler) -> None:
        with self._lock:
            if sampler in self._released:
                return
            self._released.add(sampler)
            requests = [request for request, source in self._open.items() if _ready(source) is sampler]
        gather([resolved(None), *requests]).add_done_callback(lambda _: sampler.free())

    def _forget(self, request: Future[Any]) -> None:
        with self._lock:
            del self._open[request]


def _submit(sampler: Sampler, asked: SampleRequest, resubmissions: int) -> Future[SampleOutput]:
    """Sampling changes nothing, so a request whose result was lost can safely run again."""

    def follow(done: Future[SampleOutput]) -> Future[SampleOutput]:
        if resubmissions and isinstance(done.exception(), ResultLostError):
            return _submit(sampler, asked, resubmissions - 1)
        return resolved(done.result())  # `done` itself would make a cycle, which keeps the answer in memory.

    return flatten(when_done(sampler.submit(asked), follow))


def _ready(source: Future[Sampler]) -> Sampler | None:
    return source.result() if source.done() and source.exception() is None else None
