"""LoRA on the linear layers of a frozen model, with any number of adapters taking turns."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ATTENTION = re.compile(r"att(n|ention)|mixer")
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


@dataclass(frozen=True)
class Factors:
    """The layer's weight becomes `weight + scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


class LoraLayer:
    """Takes over a module's `forward`. The module stays in place, since models also read its attributes."""

    def __init__(self, module: nn.Linear | Conv1D, group: str) -> None:
        self.group = group
        self.factors: Factors | None = None
        self.transposed = isinstance(module, Conv1D)
        self.outputs, self.inputs = (module.weight.T if self.transposed else module.weight).shape
        self._frozen = module.forward
        module.forward = self.forward  # type: ignore[method-assign]

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self._frozen(states)
        if self.factors is None:
            return output
        low_rank = states.reshape(-1, self.inputs) @ self.factors.a.T
        flat = torch.addmm(output.reshape(-1, self.outputs), low_rank, self.factors.b.T, alpha=self.factors.scale)
        return flat.view(output.shape)


def attach_lora(network: Any) -> dict[str, LoraLayer]:
    """The layers that can be adapted, by module path, each in the group `attn`, `mlp` or `unembed`."""
    layers = {}
    for path, module in network.named_modules():
        if not isinstance(module, nn.Linear | Conv1D):
            continue
        if module is network.get_output_embeddings():
            layers[path] = LoraLayer(module, "unembed")
        elif _IN_A_BLOCK.search(path) and not _ROUTER.search(path):
            layers[path] = LoraLayer(module, "attn" if _ATTENTION.search(path) else "mlp")
    return layers
