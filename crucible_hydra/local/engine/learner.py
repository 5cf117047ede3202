"""An adapter in training."""

import gc
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.hardware import deterministic_algorithms, is_out_of_memory, too_large
from crucible_hydra.local.engine.losses import make_loss
from crucible_hydra.local.engine.optimizer import AdamW
from crucible_hydra.local.engine.passes import KeptPasses, micro_batch_tokens, run_passes
from crucible_hydra.local.engine.trials import say
from crucible_hydra.local.values import images_of
from crucible_hydra.tinker.codec import LossRequest
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, AdamParams, LossOutput

_LEAST_MICRO_BATCH = 16


class Learner:
    def __init__(
        self, adapter: Adapter, user_metadata: Mapping[str, Any], free_memory: Callable[[], None] = lambda: None
    ) -> None:
        """`free_memory` drops what others keep on the device only for speed."""
        self.adapter, self._free_memory = adapter, free_memory
        self.optimizer = AdamW(adapter)
        self._trained_only = user_metadata.get(TRAINED_LOGPROBS_ONLY) == "1"
        self._gradient_statistics = user_metadata.get(GRADIENT_STATISTICS) == "1"
        self._has_gradients = self._gradients_are_partial = False
        self._kept = KeptPasses()

    def forward_backward(self, request: LossRequest) -> LossOutput:
        if not request.forward_only and any(images_of(datum.model_input) for datum in request.data):
            self.adapter.has_text_names = False
        try:
            return self._within_memory(request)
        except Exception:
            self._gradients_are_partial |= not request.forward_only
            raise
        finally:
            self._has_gradients |= not request.forward_only

    def _within_memory(self, request: LossRequest) -> LossOutput:
        """Out of memory, the request starts again from the gradients that it found, in micro-batches half as large."""
        model, gradients = self.adapter.model, self.optimizer.gradients
        found = gradients.clone() if self._has_gradients and not request.forward_only else 0.0
        halvings = model.halvings
        while (output := self._attempt(request)) is None:
            if not request.forward_only:
                gradients[:] = found
            self._kept.clear()
            self._free_memory()
            gc.collect(1)  # The failed pass may have left its tensors in cycles.
            if micro_batch_tokens(model) <= _LEAST_MICRO_BATCH:
                model.halvings = halvings
                what = f"A sequence of {max(len(datum.tokens) for datum in request.data):,} tokens"
                raise too_large(what, model.device, model.dtype, "Lower model.max_length, use a smaller model")
            model.halvings += 1
        if model.halvings > halvings:
            say(f"Memory ran out, so {model.name} goes on in micro-batches of {micro_batch_tokens(model):,} tokens.")
        return output

    def _attempt(self, request: LossRequest) -> LossOutput | None:
        model, loss = self.adapter.model, make_loss(request.loss_fn, request.loss_fn_config)
        order = deterministic_algorithms() if model.deterministic else nullcontext()
        try:
            with order, model.adapted(self.adapter.factors), torch.set_grad_enabled(not request.forward_only):
                logprobs, total = run_passes(model, request.data, loss, self._kept, trained_only=self._trained_only)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None
            raise
        return LossOutput([{"logprobs": values} for values in logprobs], {"loss:sum": total})

    def optim_step(self, params: AdamParams) -> dict[str, float]:
        self._kept.clear()
        self._has_gradients = False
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
