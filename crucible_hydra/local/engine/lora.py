"""LoRA on the linear layers of a frozen model, with any number of adapters taking turns."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from crucible_hydra.local.engine.products import fastest_linear

_ATTENTION = re.compile(r"att(n|ention)|mixer")
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


@dataclass(frozen=True)
class LoraFactors:
    """The layer's weight becomes `weight + scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


class _AdaptedLinear(torch.autograd.Function):
    """Adds the low-rank terms in place. Autograd would allocate, fill and sum a full-width tensor for each."""

    @staticmethod
    def forward(context: Any, states: Tensor, a: Tensor, b: Tensor, scale: float, layer: "LoraLayer") -> Tensor:
        flat, weight = states.reshape(-1, states.shape[-1]), layer.weight
        a, b = a.to(weight.dtype), b.to(weight.dtype)  # Autograd takes their gradients back to float32.
        low_rank = linear(flat, a) if scale == 1 else linear(flat, a).mul_(scale)
        context.save_for_backward(flat, low_rank, a, b, weight)
        context.scale = scale
        output = fastest_linear(states, weight, layer.bias).contiguous()
        output.view(-1, len(weight)).addmm_(low_rank, b.T)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        flat, low_rank, a, b, weight = context.saved_tensors
        (whole,) = gradients
        gradient = whole.reshape(-1, len(weight))
        low_rank_gradient = (gradient @ b).mul_(context.scale)
        states_gradient = None
        if context.needs_input_grad[0]:
            states_gradient = fastest_linear(gradient, weight.T, None).addmm_(low_rank_gradient, a)
            states_gradient = states_gradient.view(*whole.shape[:-1], -1)
        return states_gradient, low_rank_gradient.T @ flat, gradient.T @ low_rank, None, None


_adapted_linear: Callable[..., Tensor] = _AdaptedLinear.apply


class LoraLayer:
    """Takes over a module's `forward`. The module stays in place, since models also read its attributes."""

    def __init__(self, module: nn.Linear | Conv1D, group: str) -> None:
        self.group = group
        self.factors: LoraFactors | None = None
        self.transposed = isinstance(module, Conv1D)
        self.weight, self.bias = module.weight.T if self.transposed else module.weight, module.bias
        self.outputs, self.inputs = self.weight.shape
        module.forward = self.forward  # type: ignore[method-assign]

    def forward(self, states: Tensor) -> Tensor:
        if (factors := self.factors) is None:
            # The faster product has no gradient, and the blocks must round alike with and without one.
            is_fast = self.group == "unembed" and not states.requires_grad
            return (fastest_linear if is_fast else linear)(states, self.weight, self.bias)
        return _adapted_linear(states, factors.a, factors.b, factors.scale, self)


def attach_lora(network: Any, language_model: Any) -> dict[str, LoraLayer]:
    """The layers that can be adapted, by module path, each in the group `attn`, `mlp` or `unembed`."""
    layers = {}
    own = set(language_model.modules())
    for path, module in network.named_modules():
        # Other subclasses of Linear compute something else, which taking over `forward` would lose.
        if type(module).__name__ not in ("Linear", "Conv1D", "FalconLinear"):
            continue
        if module is network.get_output_embeddings():
            layers[path] = LoraLayer(module, "unembed")
        elif module in own and _IN_A_BLOCK.search(path) and not _ROUTER.search(path):
            layers[path] = LoraLayer(module, "attn" if _ATTENTION.search(path) else "mlp")
    return layers
