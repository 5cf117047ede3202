"""Attention over a row that holds many sequences, plugged into transformers' attention interface."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from crucible_hydra.local.engine.packing import Pack

PACKED_ATTENTION = "crucible_packed"


class AttentionLayout(Protocol):
    """Knows which tokens of the row belong together. Every tensor is [tokens, heads, head size]."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class PackLayout:
    """Attends one sequence at a time, so the cost does not grow with the square of the whole row."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._own_lengths = pack.own_lengths
        self._lengths = [len(path) for path in pack.paths]
        shares = self._own_lengths != self._lengths
        self._paths = torch.as_tensor(np.concatenate(pack.paths), device=device) if shares else None
        self._masks = [
            None if own == length else torch.full((own, length), -torch.inf, device=device).triu(length - own + 1)
            for own, length in zip(self._own_lengths, self._lengths, strict=True)
        ]

    def unshared(self, states: Tensor) -> Tensor:
        """The states of each whole sequence, one sequence after another."""
        return states if self._paths is None else states.index_select(0, self._paths)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if query.is_mps:  # Older versions of torch ignore `enable_gqa` there.
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        queries = query.split(self._own_lengths)
        keys, values = self.unshared(key).split(self._lengths), self.unshared(value).split(self._lengths)
        outputs = []
        for mask, *states in zip(self._masks, queries, keys, values, strict=True):
            if len(states[0]):
                q, k, v = (each.transpose(0, 1)[None] for each in states)
                output = scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
                outputs.append(output.squeeze(0).transpose(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: AttentionLayout,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    extras = [attention_mask, *(options.get(name) for name in ("sliding_window", "softcap", "s_aux", "position_bias"))]
    if any(extra is not None for extra in extras):
        raise NotImplementedError("Packed attention is plain causal attention.")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(PACKED_ATTENTION, _attention)
