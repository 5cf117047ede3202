"""Generates many sequences at once. On the packed path they join and leave the batch at any step."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import GenerationConfig

from crucible_hydra.local.engine.attention import PackLayout
from crucible_hydra.local.engine.continuation import Continuation, extend
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.packing import Pack, pack_sequences

CACHE_BYTES = 2**30
MAX_ROWS = 128
PREFILL_TOKENS = 1024
PLAIN_ROWS = 16
_CACHE_GROWTH = 32


class KeyValueCache:
    """Per layer, keys and values as [rows, heads, positions, head size]. The live rows come first."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[int, str], Tensor] = {}
        self._rows = self._positions = 0

    def reserve(self, rows: int, positions: int) -> None:
        """Layers are resized one by one as they are written, so the cache never exists twice."""
        if rows > self._rows or positions > self._positions:
            self._rows, self._positions = rows, positions + _CACHE_GROWTH

    def write(self, name: tuple[int, str], rows: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        old = self._tensors.get(name)
        shape = (self._rows, states.shape[1], self._positions, states.shape[2])
        if old is None or old.shape != shape:
            self._tensors[name] = new = states.new_zeros(shape)
            if old is not None:
                new[: old.shape[0], :, : old.shape[2]] = old[: shape[0], :, : shape[2]]
        self._tensors[name][rows, :, positions] = states
        return self._tensors[name]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self._tensors.values():
            tensor[targets] = tensor[sources]


class _PrefillLayout(PackLayout):
    def __init__(self, pack: Pack, model: BaseModel, cache: KeyValueCache, first_row: int) -> None:
        super().__init__(pack, model.device)
        self._cache = cache
        self._rows = model.tensor(np.repeat(first_row + np.arange(len(pack.paths)), self._lengths))
        self._positions = model.tensor(pack.positions[np.concatenate(pack.paths)])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self._cache.write((layer, "key"), self._rows, self._positions, self.unshared(key))
        self._cache.write((layer, "value"), self._rows, self._positions, self.unshared(value))
        return super().attend(layer, query, key, value, scale)


class _DecodeLayout:
    """One new token for each row of the cache."""

    def __init__(self, positions: Tensor, cache: KeyValueCache) -> None:
        self._cache, self._positions = cache, positions
        self._rows = torch.arange(len(positions), device=positions.device)
        unwritten = torch.arange(int(positions.max()) + 1, device=positions.device) > positions[:, None]
        self._mask = torch.where(unwritten, -torch.inf, 0.0)[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows, length = len(query), self._mask.shape[-1]
        keys = self._cache.write((layer, "key"), self._rows, self._positions, key)[:rows, :, :length]
        values = self._cache.write((layer, "value"), self._rows, self._positions, value)[:rows, :, :length]
        # Heads that share their keys pose as several queries of one head, so the cache is read once.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[2])
        output = scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale)
        return output.reshape(rows, query.shape[1], -1)


class PackedDecoder:
    def __init__(self, model: BaseModel) -> None:
        self.waiting: deque[Continuation] = deque()
        self.rows: list[Continuation] = []
        self._model = model
        self._cache = KeyValueCache()
        config = model.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._cache_tokens = CACHE_BYTES // (2 * 4 * config.num_hidden_layers * heads * head_size)

    def step(self) -> None:
        """Reads one pack of waiting prompts if there is room for them, else adds a token to every row."""
        if joining := self._take_joiners():
            self._prefill(joining)
        elif self.rows:
            self._decode()
        self._drop_ended()

    def _take_joiners(self) -> list[Continuation]:
        joining: list[Continuation] = []
        longest = max((row.longest for row in self.rows), default=0)
        while self.waiting and (count := len(self.rows) + len(joining)) < MAX_ROWS:
            longest = max(longest, self.waiting[0].longest)
            if count and (count + 1) * longest > self._cache_tokens:
                break
            if not (row := self.waiting.popleft()).ended:
                joining.append(row)
        return joining

    def _prefill(self, joining: list[Continuation]) -> None:
        pack = next(pack_sequences([row.prompt for row in joining], PREFILL_TOKENS))
        self._reserve(self.rows + joining)
        layout = _PrefillLayout(pack, self._model, self._cache, len(self.rows))
        admitted = [joining[member] for member in pack.members]
        self.rows += admitted
        self.waiting.extendleft(row for row in reversed(joining) if row not in admitted)
        last = np.array([path[-1] for path in pack.paths])
        extend(admitted, self._model.logits(self._model.hidden_states(pack.tokens, pack.positions, layout, last)))

    def _decode(self) -> None:
        tokens = np.array([row.tokens[-1] for row in self.rows], np.int32)
        positions = np.array([len(row.prompt) + len(row.tokens) - 1 for row in self.rows])
        self._reserve(self.rows)
        layout = _DecodeLayout(self._model.tensor(positions), self._cache)
        states = self._model.hidden_states(tokens, positions, layout, np.arange(len(tokens)))
        extend(self.rows, self._model.logits(states))

    def _reserve(self, rows: list[Continuation]) -> None:
        self._cache.reserve(len(rows), max(len(row.prompt) + len(row.tokens) for row in rows))

    def _drop_ended(self) -> None:
        """Fills the gaps with the last rows, which copies less than closing ranks would."""
        live = [index for index, row in enumerate(self.rows) if not row.ended]
        gaps = sorted(set(range(len(live))) - set(live))
        if gaps:
            self._cache.move(self._model.tensor(live[-len(gaps) :]), self._model.tensor(gaps))
            for gap, source in zip(gaps, live[-len(gaps) :], strict=True):
                self.rows[gap] = self.rows[source]
        del self.rows[len(live) :]


class PlainDecoder:
    """For any architecture: each step is a whole `generate` call, in which we choose the tokens."""

    def __init__(self, model: BaseModel) -> None:
        self.waiting: deque[Continuation] = deque()
        self.rows: list[Continuation] = []
        self._model = model

    def step(self) -> None:
        rows = self._take_batch()
        if not rows:
            return
        width = max(len(row.prompt) for row in rows)
        tokens = np.stack([np.pad(row.prompt, (width - len(row.prompt), 0)) for row in rows])
        mask = np.stack([np.arange(width) >= width - len(row.prompt) for row in rows])

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            extend(rows, logits)
            chosen = self._model.tensor([row.tokens[-1:] or [0] for row in rows])
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        def ended(*_: Any, **__: Any) -> Tensor:
            return self._model.tensor([row.ended for row in rows])

        self._model.network.generate(
            input_ids=self._model.tensor(tokens).long(),
            attention_mask=self._model.tensor(mask).long(),
            generation_config=GenerationConfig(max_new_tokens=max(row.params.max_tokens for row in rows)),
            logits_processor=[choose],
            stopping_criteria=[ended],
        )

    def _take_batch(self) -> list[Continuation]:
        rows: list[Continuation] = []
        while self.waiting and len(rows) < PLAIN_ROWS:
            batch = [*rows, self.waiting[0]]
            # Every row is as long as the longest prompt plus the longest answer.
            width = max(len(row.prompt) for row in batch) + max(row.params.max_tokens for row in batch)
            if rows and width > self._model.limits.context:
                break
            if not (row := self.waiting.popleft()).ended:
                rows.append(row)
        return rows
