"""Stand-ins for what only a CUDA card has, so that the code around them runs on a CPU."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from crucible_hydra.local.engine import hardware, model

aten = torch.ops.aten


def flash_attention(
    query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, causal, debug, *, scale, seqused_k
):
    """The operator's contract, in float64 so that no batch changes its rounding."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert all(each is None or each.dtype == torch.int32 for each in (query_starts, key_starts, seqused_k))
    assert query_starts.shape == key_starts.shape
    places = torch.arange(len(query), dtype=torch.int32)
    owner = torch.searchsorted(query_starts, places, right=True) - 1
    seen = (key_starts.diff() if seqused_k is None else seqused_k)[owner]
    if causal:
        seen = seen - (query_starts[owner + 1] - 1 - places)
    offsets = torch.arange(most_keys)
    slots = key_starts[owner, None] + offsets.minimum(seen[:, None] - 1)
    keys, values = (each[slots].double().repeat_interleave(query.shape[1] // key.shape[1], 2) for each in (key, value))
    scores = torch.einsum("thd,tkhd->thk", query.double(), keys) * (scale or query.shape[2] ** -0.5)
    weights = scores.masked_fill((offsets >= seen[:, None])[:, None], -torch.inf).softmax(-1)
    return [torch.einsum("thk,tkhd->thd", weights, values).to(query.dtype)]


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operators on the same memory, and cannot involve the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default):
            raise RuntimeError(f"{operator} waits for the card")
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


@contextmanager
def capturing(graph, *, pool, capture_error_mode):
    with graph:
        yield


def use_cuda_profile(patch):
    """Every fast path is tried, though the CPU has none of CUDA's kernels."""
    patch.setattr(model, "choose_profile", lambda device, weights: hardware.cuda_profile(2**26))


def simulate(patch):
    use_cuda_profile(patch)
    patch.setattr(aten, "_flash_attention_forward", flash_attention)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph", capturing)
    patch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    use_swiglu(patch, lambda gate, up: torch.nn.functional.silu(gate) * up)


def use_swiglu(patch, function):
    module = SimpleNamespace(LigerSiLUMulFunction=SimpleNamespace(apply=function))
    patch.setitem(sys.modules, "liger_kernel.ops.swiglu", module)
