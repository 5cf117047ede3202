"""The sampler's memory, allocated once, and the layouts that write and read it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from crucible_hydra.local.engine.attention import PackLayout, flash_attention
from crucible_hydra.local.engine.mixers import Mixer, MixerState
from crucible_hydra.local.engine.packing import Pack

Name = tuple[int, str]
"""A layer, and `key`, `value` or the name of a mixer's state."""
_PER_TOKEN = ("key", "value")


class FixedCache:
    """A row has a run of slots for its keys and values, and a seat for its mixers' states.

    No tensor ever moves, so a CUDA graph can hold their addresses. One more slot and seat take what padding writes.
    """

    def __init__(self, slots: int, seats: int, like: Mapping[Name, Tensor]) -> None:
        """A tensor that `like` does not name is allocated at its first write, which is how a model's are found."""
        self.slots, self.seats = slots, seats
        self.tensors: dict[Name, Tensor] = {}
        for name, states in like.items():
            self._allocate(name, states)

    @property
    def slot_bytes(self) -> int:
        return sum(tensor[0].nbytes for (_, kind), tensor in self.tensors.items() if kind in _PER_TOKEN)

    @property
    def seat_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self.tensors.values()) - self.slot_bytes

    def write(self, name: Name, places: Tensor, states: Tensor) -> Tensor:
        if name not in self.tensors:
            self._allocate(name, states)
        return self.tensors[name].index_copy_(0, places, states)

    def copy(self, slots: Tensor, seats: Tensor) -> None:
        """Each is [2, count]: the sources, then the targets."""
        for (_, kind), tensor in self.tensors.items():
            sources, targets = slots if kind in _PER_TOKEN else seats
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _allocate(self, name: Name, like: Tensor) -> None:
        size = self.slots if name[1] in _PER_TOKEN else self.seats
        self.tensors[name] = like.new_empty((size + 1, *like.shape[1:]))  # On a CPU, only written pages take memory.
        self.tensors[name][size] = 0

    def clear(self, seat: int) -> None:
        for (_, kind), tensor in self.tensors.items():
            if kind not in _PER_TOKEN:
                tensor[seat] = 0


class PrefillLayout(PackLayout):
    """Leaves each of the pack's sequences in the cache. The row may go on past the pack, with padding."""

    def __init__(
        self, pack: Pack, device: torch.device, cache: FixedCache, places: Sequence[tuple[int, int]], *, flash: bool
    ) -> None:
        """`places` has each sequence's first slot and its seat."""
        super().__init__(pack, device, flash=flash)
        self._cache, self._seats = cache, torch.tensor([seat for _, seat in places], device=device)
        runs = [start + np.arange(len(path)) for (start, _), path in zip(places, pack.paths, strict=True)]
        self._slots = torch.as_tensor(np.concatenate(runs), device=device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        size = len(self.pack.tokens)
        self._cache.write((layer, "key"), self._slots, self.unshared(key[:size]))
        self._cache.write((layer, "value"), self._slots, self.unshared(value[:size]))
        output = super().attend(layer, query[:size], key[:size], value[:size], scale)
        return output if size == len(query) else pad(output, (0, 0, 0, 0, 0, len(query) - size))

    def mix(self, layer: int, mixer: Mixer, states: Tensor) -> Tensor:
        outputs = []
        for members, batch in zip(self.batches.members, self.batches.split(states), strict=True):
            outputs.append(mixer(batch, cache=(state := MixerState({}))))
            for kind, tensor in state.tensors.items():
                self._cache.write((layer, kind), self._seats[members], tensor)
        return self.batches.join(outputs)


class StepLayout:
    """One new token for each row, which attends to a copy of its slots. No value is read on the host."""

    def __init__(self, cache: FixedCache, positions: Tensor, starts: Tensor, seats: Tensor, width: int) -> None:
        """No row is longer than `width`."""
        self._cache, self._seats, self._width = cache, seats, width
        self._positions, self._starts, self._newest = positions, starts, starts + positions

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys = self._cache.write((layer, "key"), self._newest, key)
        values = self._cache.write((layer, "value"), self._newest, value)
        # Heads that share their keys pose as several queries of one head, so the cache is read once.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[2])
        return self._read(grouped, keys, values, scale).reshape(*query.shape[:2], -1)

    def mix(self, layer: int, mixer: Mixer, states: Tensor) -> Tensor:
        stored = {kind: tensor for (own, kind), tensor in self._cache.tensors.items() if own == layer}
        state = MixerState({kind: tensor.index_select(0, self._seats) for kind, tensor in stored.items()})
        output = mixer(states[:, None], cache=state)
        for kind, tensor in state.tensors.items():
            self._cache.write((layer, kind), self._seats, tensor)
        return output.squeeze(1)

    def _read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """The queries and the result are [rows, key heads, queries for each, head size]."""
        slots = self._starts[:, None] + torch.arange(self._width, device=keys.device)
        written = (slots <= self._newest[:, None])[:, None, None]
        slots = slots.minimum(self._newest[:, None])  # An unwritten slot may hold NaN, which no mask removes.
        keys, values = keys[slots].transpose(1, 2), values[slots].transpose(1, 2)
        return scaled_dot_product_attention(queries, keys, values, written, scale=scale)


class RowByRowStepLayout(StepLayout):
    """For a CPU, where a call is cheap and a copy is not. No row's rounding depends on another's length."""

    def _read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        runs = (
            slice(start, last + 1) for start, last in zip(self._starts.tolist(), self._newest.tolist(), strict=True)
        )
        outputs = [
            scaled_dot_product_attention(query, keys[:, :, run], values[:, :, run], scale=scale)
            for query, run in zip(queries.split(1), runs, strict=True)
        ]
        return torch.cat(outputs)


class FlashStepLayout(StepLayout):
    """Reads each row's slots in place, in one call."""

    _limits: tuple[Tensor, Tensor, Tensor] | None = None

    def _read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        rows, _, group, _ = queries.shape
        if self._limits is None:
            firsts = torch.arange(0, (rows + 1) * group, group, dtype=torch.int32, device=keys.device)
            self._limits = firsts, pad(self._starts, (0, 1), value=len(keys)).int(), (self._positions + 1).int()
        firsts, starts, lengths = self._limits
        flat = queries.transpose(1, 2).flatten(0, 1)
        output = flash_attention(flat, keys, values, (firsts, starts, group, self._width), scale, lengths)
        return output.reshape(rows, group, *output.shape[1:]).transpose(1, 2)
