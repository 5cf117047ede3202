"""Attention over a row that holds many sequences, plugged into transformers' attention interface."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from crucible_hydra.local.engine.mixers import Mixer, PaddedBatches
from crucible_hydra.local.engine.packing import Pack

PACKED_ATTENTION = "crucible_packed"


class AttentionLayout(Protocol):
    """Knows which tokens of the row belong together."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Every tensor is [tokens, heads, head size]."""

    def mix(self, layer: int, mixer: Mixer, states: Tensor) -> Tensor:
        """Runs a recurrent or convolutional layer on [tokens, width]."""


Limits = tuple[Tensor, Tensor, int, int]
"""Where each sequence's queries and keys start, in int32 with the end last, and the most queries and keys of one."""


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, limits: Limits, scale: float | None, key_counts: Tensor | None = None
) -> Tensor:
    """Causal, with the queries at the end of their keys. With `key_counts`, all queries see that many keys instead.

    CUDA only. torch's public `varlen_attn` wraps this operator, but long took neither shared key heads nor the counts.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, *limits, 0.0, key_counts is None, False, scale=scale, seqused_k=key_counts
    )[0]
    return output


class PackLayout:
    """Each sequence attends only to itself, so the cost does not grow with the square of the whole row."""

    def __init__(self, pack: Pack, device: torch.device, *, flash: bool = False) -> None:
        self.pack, self._device = pack, device
        self._own_lengths = pack.own_lengths
        self._lengths = [len(path) for path in pack.paths]
        shares = self._own_lengths != self._lengths
        self._paths = torch.as_tensor(np.concatenate(pack.paths), device=device) if shares else None
        self._flash = _flash_inputs(pack, device) if flash else None
        self._masks: list[Tensor | None] = []

    @cached_property
    def batches(self) -> PaddedBatches:
        return PaddedBatches(self.pack.paths, len(self.pack.tokens), self._device)

    def unshared(self, states: Tensor) -> Tensor:
        """The states of each whole sequence, one sequence after another."""
        return states if self._paths is None else states.index_select(0, self._paths)

    def mix(self, layer: int, mixer: Mixer, states: Tensor) -> Tensor:
        return self.batches.join([mixer(batch) for batch in self.batches.split(states)])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._flash:
            paths, limits = self._flash
            key, value = (each if paths is None else each.index_select(0, paths) for each in (key, value))
            return flash_attention(query, key, value, limits, scale)
        if query.is_mps:  # Older versions of torch ignore `enable_gqa` there.
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        self._masks = self._masks or [
            None if own == length else query.new_full((own, length), -torch.inf).triu(length - own + 1)
            for own, length in zip(self._own_lengths, self._lengths, strict=True)
        ]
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


def _flash_inputs(pack: Pack, device: torch.device) -> tuple[Tensor | None, Limits]:
    """Where the keys are, unless they are in order. A sequence with no token of its own is left out."""
    counts, paths = zip(
        *((own, path) for own, path in zip(pack.own_lengths, pack.paths, strict=True) if own), strict=True
    )
    lengths = tuple(len(path) for path in paths)
    queries, keys = (
        torch.tensor(np.cumsum([0, *each]), dtype=torch.int32, device=device) for each in (counts, lengths)
    )
    gathered = None if counts == lengths else torch.as_tensor(np.concatenate(paths), device=device)
    # A bound of 1 would select the kernel for decoding.
    return gathered, (queries, keys, max(2, *counts), max(2, *lengths))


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
