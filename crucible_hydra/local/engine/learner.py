"""An adapter in training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.losses import make_loss
from crucible_hydra.local.engine.optimizer import AdamW
from crucible_hydra.local.engine.passes import KeptPasses, run_passes
from crucible_hydra.tinker.codec import LossRequest
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, AdamParams, LossOutput


class Learner:
    def __init__(self, adapter: Adapter, user_metadata: Mapping[str, Any]) -> None:
        self.adapter = adapter
        self.optimizer = AdamW(adapter)
        self._trained_logprobs_only = user_metadata.get(TRAINED_LOGPROBS_ONLY) == "1"
        self._gradient_statistics = user_metadata.get(GRADIENT_STATISTICS) == "1"
        self._gradients_are_partial = False
        self._kept = KeptPasses()

    def forward_backward(self, request: LossRequest) -> LossOutput:
        model = self.adapter.model
        loss = make_loss(request.loss_fn, request.loss_fn_config)
        try:
            with model.adapted(self.adapter.factors), torch.set_grad_enabled(not request.forward_only):
                logprobs, total = run_passes(
                    model, request.data, loss, trained_only=self._trained_logprobs_only, kept=self._kept
                )
        except Exception:
            self._gradients_are_partial |= not request.forward_only
            raise
        return LossOutput([{"logprobs": values} for values in logprobs], {"loss:sum": total})

    def optim_step(self, params: AdamParams) -> dict[str, float]:
        self._kept.clear()
        if self._gradients_are_partial:
            self.optimizer.gradients.zero_()
            self._gradients_are_partial = False
            raise RefusedError("A backward pass failed part way, so this step's gradients were dropped. Send it again.")
        statistics = self.optimizer.gradient_statistics() if self._gradient_statistics else {}
        return statistics | {"unclipped_grad_l2:mean": self.optimizer.step(params)}

    def save(self, folder: Path, *, with_optimizer: bool) -> None:
        self.adapter.save(folder)
        if with_optimizer:
            self.optimizer.save(folder)
