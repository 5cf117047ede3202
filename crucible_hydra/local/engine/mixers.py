"""The recurrent and convolutional layers of hybrid models, such as Qwen3.5's gated delta rule, over a packed row.

They run by the model's own code, on batches of whole sequences. A sequence is padded with zeros on its left, which
leave such a layer's state at zero.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from crucible_hydra.local.engine.packing import Indices

Mixer = Callable[..., Tensor]
"""A layer's own `forward`, from [sequences, tokens, width] to the same shape."""

MODULE_NAMES = {"linear_attention": "linear_attn", "conv": "conv"}
"""By the kind that a config gives in `layer_types`."""
_SHORTEST_SHARE = 0.7
"""A batch holds sequences down to this share of its longest, which bounds the padding."""


def attach_mixers(network: Any) -> int:
    """Hands each mixer to the layout of the call, if there is one. Returns how many there are."""
    found = [
        module
        for path, module in network.named_modules()
        if path.rpartition(".")[2] in MODULE_NAMES.values() and hasattr(module, "layer_idx")
    ]
    for module in found:
        module.forward = partial(_forward, module.forward, module.layer_idx)
    return len(found)


def _forward(mixer: Mixer, layer: int, hidden_states: Tensor, *rest: Any, layout: Any = None, **options: Any) -> Tensor:
    if layout is None:
        return mixer(hidden_states, *rest, **options)
    mixed: Tensor = layout.mix(layer, mixer, hidden_states.squeeze(0))
    return mixed[None]


class PaddedBatches:
    """Takes a pack's tokens to batches of sequences of like length, and back."""

    def __init__(self, paths: Sequence[Indices], tokens: int, device: torch.device) -> None:
        self.members = list(_by_length(paths))
        self._indices = []
        sources, offset = np.zeros(tokens + 1, np.int64), 0
        for members in self.members:
            width = len(paths[members[0]])
            rows = [np.pad(paths[each], (width - len(paths[each]), 0), constant_values=tokens) for each in members]
            indices = np.stack(rows)
            sources[indices.ravel()] = np.arange(offset, offset := offset + indices.size)
            self._indices.append(torch.as_tensor(indices, device=device))
        self._sources = torch.as_tensor(sources[:tokens], device=device)

    def split(self, states: Tensor) -> Iterator[Tensor]:
        with_zeros = pad(states, (0, 0, 0, 1))
        return (with_zeros.index_select(0, each.flatten()).unflatten(0, each.shape) for each in self._indices)

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.flatten(0, 1) for each in batches]).index_select(0, self._sources)


def _by_length(paths: Sequence[Indices]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(range(len(paths)), key=lambda each: -len(paths[each])):
        if batch and len(paths[index]) < _SHORTEST_SHARE * len(paths[batch[0]]):
            yield batch
            batch = []
        batch.append(index)
    yield batch


class MixerState:
    """One layer's state for a batch of rows, with those methods of transformers' `Cache` that a mixer calls."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tensors.get("conv")  # For a single new token, the mixer updates it in place.

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        self.tensors["conv"] = pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tensors.get("recurrent")

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> None:
        self.tensors["recurrent"] = state

    def is_recording_past(self, *_: Any) -> int:
        return 0

    get_recurrent_states_to_keep = increase_count = is_recording_past
