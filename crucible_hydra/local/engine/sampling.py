"""Gathers the requests for each sampler into one batch, and advances it a short step at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.continuation import Continuation
from crucible_hydra.local.engine.decoding import PackedDecoder, PlainDecoder
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.native.decoder import NativeDecoder
from crucible_hydra.local.engine.native.network import NativeNetwork, runs_natively
from crucible_hydra.local.engine.packing import TokenIds
from crucible_hydra.local.engine.passes import run_passes
from crucible_hydra.local.values import SampleJob, SamplerWeights, without_frames
from crucible_hydra.tinker.codec import SampleOutput, encode_sample_output
from crucible_hydra.tinker.values import Datum, SampledSequence


class _Batch:
    """The requests that are being answered with one set of weights."""

    def __init__(self, model: BaseModel, weights: SamplerWeights, *, native: bool) -> None:
        self.weights = weights
        self._model = model
        self._factors = Adapter.load(model, weights.adapter_dir).factors if weights.adapter_dir else {}
        self._native = native
        self._decoder = self._new_decoder()
        self._queued: deque[SampleJob] = deque()
        self._has_lone_job = False

    @torch.no_grad()
    def step(self, joining: list[SampleJob]) -> bool:
        """Returns whether there is more to do."""
        self._queued.extend(joining)
        with self._model.adapted(self._factors):
            self._admit_queued()
            self._decoder.step()
        return self._is_decoding() or bool(self._queued)

    def _new_decoder(self) -> NativeDecoder | PackedDecoder | PlainDecoder:
        if self._native:
            return NativeDecoder(NativeNetwork(self._model, self._factors))
        return PackedDecoder(self._model) if self._model.packs else PlainDecoder(self._model)

    def _is_decoding(self) -> bool:
        return bool(self._decoder.rows or self._decoder.waiting)

    def _admit_queued(self) -> None:
        while self._queued:
            alone = self._needs_own_batch(self._queued[0])
            if alone or self._has_lone_job:
                if self._is_decoding():
                    return
                self._decoder, self._has_lone_job = self._new_decoder(), alone
            job = self._queued.popleft()
            try:
                self._admit(job)
            except RefusedError as error:
                _fail([job], error)

    def _needs_own_batch(self, job: SampleJob) -> bool:
        """torch rounds by the batch's shape, and a seed asks for the same answer each time. Only a CPU promises it."""
        return not self._native and job.params.seed is not None and self._model.device.type == "cpu"

    def _admit(self, job: SampleJob) -> None:
        def answer_if_complete() -> None:
            sequences = [SampledSequence(row.tokens, row.logprobs, row.stop_reason) for row in rows if row.stop_reason]
            if len(sequences) == len(rows):
                with suppress(InvalidStateError):  # Its session has finished.
                    job.future.set_result(encode_sample_output(SampleOutput(sequences, rows[0].prompt_logprobs)))

        rows = [Continuation(self._model, job, index, answer_if_complete) for index in range(job.num_samples)]
        if job.prompt_logprobs and not self._native:
            rows[0].prompt_logprobs = self._score(job.prompt)
        self._decoder.waiting.extend(rows)

    def _score(self, prompt: TokenIds) -> NDArray[np.float32]:
        (logprobs,), _ = run_passes(self._model, [Datum(prompt[:-1], {"target_tokens": prompt[1:]})], None)
        return np.insert(logprobs, 0, np.nan)  # Nothing predicts the first token.


class SamplingQueue:
    """Samplers take turns in order of arrival. New requests join the running batch unless another sampler waits."""

    def __init__(self, base_model: Callable[[str], BaseModel]) -> None:
        self._base_model = base_model
        self._runs_natively = cache(runs_natively)
        self._waiting: dict[SamplerWeights, list[SampleJob]] = {}
        self._batch: _Batch | None = None
        self._running: list[SampleJob] = []

    @property
    def busy(self) -> bool:
        return bool(self._batch or self._waiting)

    def add(self, job: SampleJob) -> None:
        self._waiting.setdefault(job.weights, []).append(job)

    def advance(self) -> None:
        weights = self._batch.weights if self._batch else next(iter(self._waiting))
        joining = self._waiting.pop(weights) if weights == next(iter(self._waiting), None) else []
        joining = [job for job in joining if not job.future.done()]
        self._running = [job for job in self._running if not job.future.done()] + joining
        try:
            model = self._base_model(weights.base_model)
            self._batch = self._batch or _Batch(model, weights, native=self._runs_natively(model))
            if not self._batch.step(joining):
                self._batch = None
        except Exception as error:
            self._batch = None
            _fail(self._running, error)


def _fail(jobs: list[SampleJob], error: Exception) -> None:
    failure = without_frames(error)
    for job in jobs:
        with suppress(InvalidStateError):  # It is already answered or cancelled.
            job.future.set_exception(failure)
