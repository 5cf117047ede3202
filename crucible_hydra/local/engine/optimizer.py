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
        self._wide = torch.float32 if adapter.values.is_mps else torch.float64  # For long sums. MPS has no float64.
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
        norm = float(torch.linalg.vector_norm(self.gradients, dtype=self._wide))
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
        sizes, names = self._adapter.sizes, ("norm", "mean", "std", "min", "max", "sparsity")
        figures = torch.stack([_statistics(each.to(self._wide)) for each in self.gradients.split(list(sizes.values()))])
        return {
            f"layer/{path}/{name}": value
            for path, own in zip(sizes, figures.tolist(), strict=True)
            for name, value in zip(names, own, strict=True)
        }

    def save(self, folder: Path) -> None:
        moments = self._adapter.named(self._mean, "mean.") | self._adapter.named(self._square, "square.")
        save_file(moments | {"steps": self._steps.long()}, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        saved = read_tensors(folder / OPTIMIZER_FILE)
        self._steps.copy_(saved["steps"])
        self._adapter.fill(self._mean, saved, "mean.")
        self._adapter.fill(self._square, saved, "square.")


def _statistics(gradient: Tensor) -> Tensor:
    spread, zeros = gradient.std(correction=0), (gradient == 0).mean(dtype=gradient.dtype)
    return torch.stack([torch.linalg.vector_norm(gradient), gradient.mean(), spread, *gradient.aminmax(), zeros])
