"""The loaded base models, the adapters that train on them, and the sampling queue."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.products import limit_onednn_caches
from crucible_hydra.local.engine.sampling import SamplingQueue
from crucible_hydra.local.values import LoraShape


class Engine:
    def __init__(self, device: str = "auto") -> None:
        limit_onednn_caches()
        self._device = device
        self._base_models: dict[str, BaseModel] = {}
        self._learners: dict[str, Learner] = {}
        self.sampling = SamplingQueue(self.base_model)

    def base_model(self, name: str) -> BaseModel:
        if name not in self._base_models:
            self._base_models[name] = BaseModel(name, self._device)
        return self._base_models[name]

    def create(
        self, model_id: str, base_model: str, shape: LoraShape, seed: int | None, user_metadata: Mapping[str, Any]
    ) -> None:
        self._learners[model_id] = Learner(Adapter.create(self.base_model(base_model), shape, seed), user_metadata)

    def load(
        self, model_id: str, base_model: str, folder: Path, with_optimizer: bool, user_metadata: Mapping[str, Any]
    ) -> None:
        learner = Learner(Adapter.load(self.base_model(base_model), folder), user_metadata)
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
