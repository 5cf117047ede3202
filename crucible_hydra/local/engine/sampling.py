"""The scheduler: gathers the requests for each sampler into one batch, and advances it a short step at a time."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress

import torch

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.continuation import Continuation
from crucible_hydra.local.engine.decoders.choice import Decoders
from crucible_hydra.local.engine.hardware import is_out_of_memory, too_large
from crucible_hydra.local.values import SampleJob, SamplerWeights, without_frames
from crucible_hydra.tinker.codec import SampleOutput, encode_sample_output
from crucible_hydra.tinker.values import SampledSequence

EXPRESS_SHARE = 0.25
"""A small request asks for at most this share of a large one's tokens. Its lane has this share of a cache."""
_PICTURES_A_STEP = 4
_CROWD = 16
"""With fewer rows than this, a batch has room and its steps are short, so it is best joined."""


class _Batch:
    """The requests that are being answered with one set of weights. Their rows are admitted in order."""

    def __init__(self, decoders: Decoders, weights: SamplerWeights, share: float) -> None:
        self.weights, self.decoders, self._model = weights, decoders, decoders.model
        self._factors = Adapter.load(self._model, weights.adapter_dir).for_sampling() if weights.adapter_dir else {}
        self._decoder = decoders.open(self._factors, share)
        self._waiting: deque[Continuation] = deque()
        self._unread: list[Continuation] = []
        self._ready: list[Continuation] = []

    def add(self, job: SampleJob) -> None:
        def answer_if_complete() -> None:
            sequences = [SampledSequence(row.tokens, row.logprobs, row.stop_reason) for row in rows if row.stop_reason]
            if len(sequences) == len(rows):
                output = SampleOutput(sequences, rows[0].prompt_logprobs, rows[0].top_prompt_logprobs)
                with suppress(InvalidStateError):  # Its session has finished.
                    job.future.set_result(encode_sample_output(output))

        try:
            rows = [Continuation(self._model, job, index, answer_if_complete) for index in range(job.num_samples)]
            self._waiting.extend(rows)
        except RefusedError as error:
            _fail([job], error)

    def step(self) -> None:
        """Reads one pack of prompts if any have been admitted, else adds a token to every row."""
        self._release_ended()
        self._admit_waiting()
        try:
            with self._model.adapted(self._factors):
                if self._unread:
                    ready = dict.fromkeys(self._decoder.prefill(self._unread))
                    self._unread = [row for row in self._unread if row not in ready]
                    self._ready += ready
                elif self._ready:
                    self._decoder.decode(self._ready)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            rows, model = self._unread + self._ready, self._model
            what = f"Sampling {len(rows)} rows of up to {max(row.length for row in rows):,} tokens"
            raise too_large(what, model.device, model.dtype, "Shorten the prompts, use a smaller model") from error
        self._release_ended()

    def _admit_waiting(self) -> None:
        encoded = 0
        while self._waiting and encoded < _PICTURES_A_STEP:
            row = self._waiting[0]
            try:
                if not row.ended:
                    encoded += self._model.count_unseen(row.job.images)
                    row.images = self._model.encoded(row.job.images)
                    if not self._decoder.admit(row):
                        return
                    self._unread.append(row)
            except RefusedError as error:
                _fail([row.job], error)
            self._waiting.popleft()

    def _release_ended(self) -> None:
        for rows in (self._unread, self._ready):
            for row in [row for row in rows if row.ended]:
                self._decoder.release(row)
                rows.remove(row)


class _Lane:
    """Samplers take turns in order of arrival. New requests join the running batch unless another sampler waits."""

    def __init__(self, decoders_of: Callable[[str], Decoders], share: float) -> None:
        self._decoders_of, self._share = decoders_of, share
        self._waiting: dict[SamplerWeights, list[SampleJob]] = {}
        self._batch: _Batch | None = None
        self._running: list[SampleJob] = []
        self._largest = self._rows = 0

    @property
    def busy(self) -> bool:
        return bool(self._batch or self._waiting)

    def would_hold_up(self, job: SampleJob) -> bool:
        samplers = {*self._waiting, self._batch.weights if self._batch else job.weights}
        return _size(job) <= EXPRESS_SHARE * self._largest and (self._rows >= _CROWD or samplers != {job.weights})

    def add(self, job: SampleJob) -> None:
        self._waiting.setdefault(job.weights, []).append(job)
        self._largest, self._rows = max(self._largest, _size(job)), self._rows + job.num_samples

    def advance(self) -> None:
        weights = self._batch.weights if self._batch else next(iter(self._waiting))
        joining = self._waiting.pop(weights) if weights == next(iter(self._waiting), None) else []
        joining = [job for job in joining if not job.future.done()]
        self._running += joining
        try:
            self._batch = self._batch or _Batch(self._decoders_of(weights.base_model), weights, self._share)
            for job in joining:
                self._batch.add(job)
            self._batch.step()
        except Exception as error:
            _fail(self._running, error)
        self._running = [job for job in self._running if not job.future.done()]
        if self._batch and not self._running:
            self._batch.decoders.close(self._share)
            self._batch = None
        jobs = [*self._running, *(job for queued in self._waiting.values() for job in queued)]
        self._largest, self._rows = max(map(_size, jobs), default=0), sum(job.num_samples for job in jobs)


class SamplingQueue:
    """A small request that large ones would hold up takes an express lane. The two lanes get equal time."""

    def __init__(self, decoders_of: Callable[[str], Decoders], clock: Callable[[], float] = time.perf_counter) -> None:
        self._main, self._express = _Lane(decoders_of, 1.0), _Lane(decoders_of, EXPRESS_SHARE)
        self._clock, self._express_lead_s = clock, 0.0

    @property
    def busy(self) -> bool:
        return self._main.busy or self._express.busy

    def add(self, job: SampleJob) -> None:
        (self._express if self._main.would_hold_up(job) else self._main).add(job)

    @torch.no_grad()
    def advance(self) -> None:
        express = self._express.busy and (self._express_lead_s <= 0 or not self._main.busy)
        started = self._clock()
        (self._express if express else self._main).advance()
        self._express_lead_s += (self._clock() - started) * (1 if express else -1)
        if not (self._main.busy and self._express.busy):
            self._express_lead_s = 0.0


def _size(job: SampleJob) -> int:
    return job.num_samples * job.params.max_tokens


def _fail(jobs: list[SampleJob], error: Exception) -> None:
    failure = without_frames(error)
    for job in jobs:
        with suppress(InvalidStateError):  # It is already answered or cancelled.
            job.future.set_exception(failure)
