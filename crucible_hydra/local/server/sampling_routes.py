"""Creates samplers and queues their requests."""

from dataclasses import replace

import numpy as np
from fastapi import APIRouter, Request, Response

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server import messages
from crucible_hydra.local.server.bodies import read, reply
from crucible_hydra.local.server.checks import checked_job
from crucible_hydra.local.server.sessions import OpenSampler, Promise, Sessions
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.values import SamplerWeights
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.tinker.values import ModelInput, SamplingParams, TextChunk

SEQ_IDS_PER_CLONE = 10**9
"""Each copy of the official SDK's sampler, such as one in another process, numbers its requests in its own block."""


class SamplingRoutes:
    def __init__(self, sessions: Sessions, worker: Worker, store: WeightStore) -> None:
        self._sessions, self._worker, self._store = sessions, worker, store

    def add_to(self, router: APIRouter) -> None:
        router.post("/create_sampling_session")(self.create_sampler)
        router.get("/samplers/{sampler_id}")(self.describe_sampler)
        router.delete("/samplers/{sampler_id}")(self.free_sampler)
        router.post("/asample")(self.sample)

    async def create_sampler(self, request: Request) -> Response:
        body = await read(request, messages.CreateSampler)
        session = self._sessions.live(body.session_id)
        sampler_id = f"{session.id}:sample:{body.sampling_session_seq_id}"
        if sampler_id not in session.samplers:
            weights = self._weights(body)
            self._worker.require_served(weights.base_model)
            session.samplers[sampler_id] = OpenSampler(weights, body.model_path, self._sessions.clock())
        return reply({"type": "create_sampling_session", "sampling_session_id": sampler_id})

    async def describe_sampler(self, sampler_id: str) -> Response:
        sampler = self._sessions.sampler(sampler_id)
        return reply({"sampler_id": sampler_id, "base_model": sampler.weights.base_model, "model_path": sampler.path})

    async def free_sampler(self, sampler_id: str) -> Response:
        self._sessions.release(sampler_id)
        return reply({})

    async def sample(self, request: Request) -> Response:
        body = await read(request, messages.Sample)
        sampler = self._sessions.sampler(body.sampling_session_id)
        limits = await self._worker.loaded_limits(sampler.weights.base_model)
        prompt = ModelInput([_chunk(chunk) for chunk in body.prompt.chunks])
        job = replace(
            checked_job(sampler.weights, prompt, _params(body.sampling_params, limits.context), limits),
            num_samples=body.num_samples,
            prompt_logprobs=bool(body.prompt_logprobs),
            top_logprobs=body.topk_prompt_logprobs,
        )
        session = self._sessions.live(body.sampling_session_id)
        request_id = f"{body.sampling_session_id}:{body.seq_id}"
        if request_id not in session.results:
            feed = body.sampling_session_id, body.seq_id // SEQ_IDS_PER_CLONE
            session.results[request_id] = result = Promise(job.future, sampler=sampler, feed=feed)
            result.ended.add_done_callback(lambda _: session.announce(result))
            self._worker.sample(job)
        sequence_ids = [f"{request_id}:{index}" for index in range(body.num_samples)]
        return reply({"request_id": request_id, "sample_sequence_ids": sequence_ids})

    def _weights(self, body: messages.CreateSampler) -> SamplerWeights:
        if body.model_path is None:
            if body.base_model is None:
                raise RefusedError("A sampler needs a model_path or a base_model.")
            return SamplerWeights(body.base_model, None)
        weights = saved_for_sampling(self._store, body.model_path)
        if body.base_model not in (None, weights.base_model):
            raise RefusedError(f"{body.model_path} was trained on {weights.base_model}, not on {body.base_model}.")
        return weights


def _chunk(given: messages.TextChunk | messages.ImageChunk) -> TextChunk | ImageChunk:
    if isinstance(given, messages.TextChunk):
        return TextChunk(np.array(given.tokens, np.int32))
    return ImageChunk.of(given.data, given.expected_tokens)


def _params(given: messages.SamplingSettings, context: int) -> SamplingParams:
    stop = [given.stop] if isinstance(given.stop, str) else given.stop
    return SamplingParams(given.max_tokens or context, given.temperature, given.top_p, given.top_k, given.seed, stop)


def saved_for_sampling(store: WeightStore, path: str) -> SamplerWeights:
    address = Address.parse(path)
    if address.kind != "sampler_weights":
        raise RefusedError(f"{address} cannot be sampled. Give a .../sampler_weights/... path.")
    return SamplerWeights(store.get(address).base_model, store.folder(address))
