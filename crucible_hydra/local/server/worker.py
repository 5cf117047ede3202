"""The one thread that runs the engine, sharing its time between training and sampling."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.values import ModelLimits, SampleJob, without_frames

if TYPE_CHECKING:
    from crucible_hydra.local.engine.engine import Engine

T = TypeVar("T")
Work = Callable[["Engine"], Any]

_BURST_GAP_S = 0.01
_BURST_LIMIT_S = 0.2


class Worker:
    """A private one belongs to a single command, which may add base models to it."""

    def __init__(
        self,
        models: Sequence[str],
        clock: Callable[[], float] = time.perf_counter,
        device: str = "auto",
        dtype: str = "auto",
        *,
        is_private: bool = False,
    ) -> None:
        self.is_private = is_private
        self._clock, self._device, self._dtype = clock, device, dtype
        self._engine: Engine | None = None
        self._loads: dict[str, Future[ModelLimits]] = {}
        self._jobs: deque[tuple[Work, Future[Any]]] = deque()
        self._samples: deque[SampleJob] = deque()
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.add_models(models)

    @property
    def models(self) -> list[str]:
        return list(self._loads)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Waits for the job in progress, since the interpreter cannot shut down around a thread that is in torch."""
        self._stopped = True
        self._wake.set()
        self._thread.join()

    def add_models(self, names: Sequence[str]) -> None:
        """Serves them from now on, and starts to load those that are new."""
        for name in names:
            if name not in self._loads:
                self._load(name)

    def require_served(self, name: str) -> None:
        if name not in self.models:
            raise RefusedError(f"{name!r} is not served here. Served: {', '.join(self.models) or 'no models'}.")

    async def loaded_limits(self, name: str) -> ModelLimits:
        """Waits for the model to load. A load that failed earlier is tried again."""
        if limits := self.known_limits(name):
            return limits
        if self._loads[name].done():
            self._load(name)
        return await asyncio.shield(asyncio.wrap_future(self._loads[name]))

    def known_limits(self, name: str) -> ModelLimits | None:
        load = self._loads[name]
        return load.result() if load.done() and not load.exception() else None

    def submit(self, work: Callable[["Engine"], T], future: Future[T]) -> Future[T]:
        """Jobs run in the order of submission. One whose future was cancelled is skipped."""
        self._jobs.append((work, future))
        self._wake.set()
        return future

    def sample(self, job: SampleJob) -> None:
        self._samples.append(job)
        self._wake.set()

    def _load(self, name: str) -> None:
        self._loads[name] = self.submit(lambda engine: engine.base_model(name).limits, Future())
        self._loads[name].add_done_callback(_report_refusal)

    def _run(self) -> None:
        training_lead_s = 0.0
        while not self._stopped:
            self._wake.clear()
            can_sample = bool(self._samples or (self._engine and self._engine.sampling.busy))
            if not (self._jobs and can_sample):
                training_lead_s = 0.0
            started = self._clock()
            if self._jobs and training_lead_s <= 0:
                self._run_job(*self._jobs.popleft())
                training_lead_s += self._clock() - started
            elif can_sample:
                self._advance_sampling()
                training_lead_s -= self._clock() - started
            elif not self._stopped:
                self._wake.wait()

    def _run_job(self, work: Work, future: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(self._started_engine()))
            except Exception as error:
                future.set_exception(without_frames(error))

    def _advance_sampling(self) -> None:
        sampling = self._started_engine().sampling
        if not sampling.busy:
            self._wait_out_burst()
        while self._samples:
            sampling.add(self._samples.popleft())
        sampling.advance()

    def _wait_out_burst(self) -> None:
        """Requests that were sent together arrive one by one, and are far cheaper as one batch."""
        deadline, seen = time.monotonic() + _BURST_LIMIT_S, 0
        while seen < len(self._samples) and not self._jobs and time.monotonic() < deadline:
            seen = len(self._samples)
            time.sleep(_BURST_GAP_S)

    def _started_engine(self) -> "Engine":
        if self._engine is None:
            from crucible_hydra.local.engine.engine import Engine

            self._engine = Engine(self._device, self._dtype)
        return self._engine


def _report_refusal(load: Future[ModelLimits]) -> None:
    """Whoever runs `serve` learns of a wrong model name before a client does."""
    if isinstance(error := load.exception(), RefusedError):
        logging.getLogger(__name__).warning("%s", error)
