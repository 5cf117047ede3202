"""The service's base models and sampler checkpoints, as the gateway serves them to OpenAI clients."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway.model import Models, OnToken, ServedModel
from crucible_hydra.gateway.requests import ChatCompletion
from crucible_hydra.local.server.checks import checked_job
from crucible_hydra.local.server.sampling_routes import saved_for_sampling
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.values import ModelLimits, SampleJob, SamplerWeights
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.codec import SampleOutput, decode_sample_output
from crucible_hydra.tinker.interface import SCORING
from crucible_hydra.tinker.values import CHAT_SETTINGS, SampledSequence, SamplingParams, TopLogprobs


class LocalModels(Models):
    def __init__(self, worker: Worker, store: WeightStore) -> None:
        self._worker, self._store = worker, store

    def listing(self, key: str) -> Mapping[str, float]:
        return dict.fromkeys(self._worker.models, 0.0) | {
            str(each.address): each.created_at
            for each in self._store.checkpoints()
            if each.address.kind == "sampler_weights" and each.base_model in self._worker.models
        }

    async def find(self, name: str, key: str) -> ServedModel:
        weights = saved_for_sampling(self._store, name) if name.startswith("tinker://") else SamplerWeights(name, None)
        try:
            self._worker.require_served(weights.base_model)
        except RefusedError as error:
            raise RefusedError(str(error), 404) from None
        origin = self._store.origin(Address.parse(name).model_id) if weights.adapter_dir else None
        trained = json.loads(((origin.user_metadata if origin else None) or {}).get(CHAT_SETTINGS, "{}"))
        return _LocalModel(name, self._worker, weights, await self._worker.loaded_limits(weights.base_model), trained)


class _LocalModel(ServedModel):
    def __init__(
        self, name: str, worker: Worker, weights: SamplerWeights, limits: ModelLimits, trained: Mapping[str, Any]
    ) -> None:
        """`trained` says how the weights' run wrote its chats."""
        config = ModelConfig(
            name=weights.base_model,
            template_args=trained.get("template_args", {}),
            template_date=trained.get("template_date") or date.today(),
        )
        super().__init__(name, config, limits.context)
        self._worker, self._weights, self._limits = worker, weights, limits
        self._lacks_template = bool(trained.get("own_template"))

    def chat_format(self, body: ChatCompletion) -> ChatFormat:
        if self._lacks_template:
            raise RefusedError(
                "These weights were trained with a model.chat_template file, which this service does not have. "
                "Serve them with `serve CKPT`, or send token ids to /completions."
            )
        return super().chat_format(body)

    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, count: int, on_token: OnToken | None
    ) -> Sequence[SampledSequence]:
        job = checked_job(self._weights, prompt, params, self._limits)
        return (await self._run(replace(job, num_samples=count, on_token=on_token))).sequences

    async def score(self, tokens: Sequence[int], alternatives: int) -> TopLogprobs:
        job = checked_job(self._weights, tokens, SCORING, self._limits)
        output = await self._run(replace(job, prompt_logprobs=True, top_logprobs=alternatives))
        return output.scores(len(tokens), alternatives)

    async def _run(self, job: SampleJob) -> SampleOutput:
        self._worker.sample(job)
        return decode_sample_output(await asyncio.wrap_future(job.future))  # Cancelling this stops the engine's work.
