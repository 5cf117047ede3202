"""Products with the frozen weights, which take most of a training step."""

import os

import torch
from torch import Tensor
from torch.nn.functional import linear

_WIDE = 128
_ONEDNN_HELPS = hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fastest_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD's CPUs with AVX-512, oneDNN is twice as fast as torch's default, once a layer is wide. No autograd."""
    if _ONEDNN_HELPS and weight.is_cpu and weight.dtype == torch.float32 and min(weight.shape) >= _WIDE:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
        return output
    return linear(states, weight, bias)


def limit_onednn_caches() -> None:
    """oneDNN keeps code for each shape that it has seen, by default over 500 MB of it. It reads these at first use."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
