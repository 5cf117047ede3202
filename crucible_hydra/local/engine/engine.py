"""The loaded base models, the adapters that train on them, and the sampling queue."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.cuda import accelerate
from crucible_hydra.local.engine.decoders.choice import Decoders
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.products import limit_onednn_caches
from crucible_hydra.local.engine.sampling import SamplingQueue
from crucible_hydra.local.values import LoraShape


class Engine:
    def __init__(self, device: str = "auto", dtype: str = "auto") -> None:
        limit_onednn_caches()
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats its results only with this.
        self._device, self._dtype = device, dtype
        self._base_models: dict[str, BaseModel] = {}
        self._decoders: dict[str, Decoders] = {}
        self._learners: dict[str, Learner] = {}
        self.sampling = SamplingQueue(self.decoders)

    def base_model(self, name: str) -> BaseModel:
        """On a card, every fast path has its trial now. A CPU puts off the sampler's, which many runs never use."""
        if name not in self._base_models:
            self._free_memory()  # On a card, the other models' samplers keep large caches.
            model = BaseModel(name, self._device, self._dtype)
            if model.profile.cuda:
                accelerate(model)
                self._decoders[name] = Decoders(model)
            self._base_models[name] = model
        return self._base_models[name]

    def decoders(self, name: str) -> Decoders:
        model = self.base_model(name)
        if name not in self._decoders:
            self._decoders[name] = Decoders(model)
        return self._decoders[name]

    def _free_memory(self) -> None:
        for decoders in self._decoders.values():
            decoders.free_memory()

    def create(
        self, model_id: str, base_model: str, shape: LoraShape, seed: int | None, user_metadata: Mapping[str, Any]
    ) -> None:
        adapter = Adapter.create(self.base_model(base_model), shape, seed)
        self._learners[model_id] = Learner(adapter, user_metadata, self._free_memory)

    def load(
        self, model_id: str, base_model: str, folder: Path, with_optimizer: bool, user_metadata: Mapping[str, Any]
    ) -> None:
        learner = Learner(Adapter.load(self.base_model(base_model), folder), user_metadata, self._free_memory)
        if with_optimizer:
            learner.optimizer.load(folder)
        self._learners[model_id] = learner

    def learner(self, model_id: str) -> Learner:
        if model_id not in self._learners:
            raise RefusedError(f"Creating or loading the model {model_id} failed. That request's result says why.")
        return self._learners[model_id]

    def free(self, model_ids: Iterable[str]) -> None:
        for model_id in model_ids:
            self._learners.pop(model_id, None)
