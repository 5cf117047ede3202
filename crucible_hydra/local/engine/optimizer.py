"""AdamW on an adapter's flat tensor, with settings that arrive with every step."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.optim.adamw import adamw

from crucible_hydra.local.engine.adapter import Adapter, read_tensors
from crucible_hydra.tinker.values import AdamParams

OPTIMIZER_FILE = "optimizer.safetensors"


class AdamW:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._steps = adapter.values.new_zeros(())
        self._mean = torch.zeros_like(adapter.values)
        self._square = torch.zeros_like(adapter.values)
        self.gradients = torch.zeros_like(adapter.values)
        for path, a_gradient, b_gradient in adapter.split(self.gradients):
            factors = adapter.factors[path]
            factors.a.requires_grad_().grad = a_gradient
            factors.b.requires_grad_().grad = b_gradient

    @torch.no_grad()
    def step(self, params: AdamParams) -> float:
        """Applies and clears the gradients. Returns their norm before clipping."""
        # MPS has no float64, and float32 would lose digits over millions of squares.
        norm = float(torch.linalg.vector_norm(self.gradients, dtype=None if self.gradients.is_mps else torch.float64))
        if 0 < params.grad_clip_norm < norm:
            self.gradients.mul_(params.grad_clip_norm / (norm + 1e-6))
        tensors = [self._adapter.values], [self.gradients], [self._mean], [self._square]
        settings = {name: getattr(params, name) for name in ("beta1", "beta2", "eps", "weight_decay")}
        adamw(
            *tensors, [], [self._steps], fused=True, amsgrad=False, maximize=False, lr=params.learning_rate, **settings
        )
        self.gradients.zero_()
        return norm

    def gradient_statistics(self) -> dict[str, float]:
        sizes = self._adapter.sizes
        per_layer = zip(sizes, self.gradients.cpu().split(list(sizes.values())), strict=True)
        return {
            f"layer/{path}/{name}": float(value)
            for path, gradient in per_layer
            for name, value in _statistics(gradient.double()).items()
        }

    def save(self, folder: Path) -> None:
        moments = self._adapter.named(self._mean, "mean.") | self._adapter.named(self._square, "square.")
        save_file(moments | {"steps": self._steps.long()}, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        saved = read_tensors(folder / OPTIMIZER_FILE)
        self._steps.copy_(saved["steps"])
        self._adapter.fill(self._mean, saved, "mean.")
        self._adapter.fill(self._square, saved, "square.")


def _statistics(gradient: Tensor) -> dict[str, Tensor | float]:
    return {
        "norm": torch.linalg.vector_norm(gradient),
        "mean": gradient.mean(),
        "std": gradient.std(correction=0),
        "min": gradient.min(),
        "max": gradient.max(),
        "sparsity": 1 - int(gradient.count_nonzero()) / len(gradient),
    }
