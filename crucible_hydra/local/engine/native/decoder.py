"""Generates with the kernel. Rows join and leave at any step, and share the work and the cache of a common start."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine import decoding
from crucible_hydra.local.engine.continuation import Continuation, extend
from crucible_hydra.local.engine.native.network import NativeNetwork
from crucible_hydra.local.engine.packing import Indices, Pack, pack_sequences

_SCORED_ROWS = 96


class NativeDecoder:
    def __init__(self, network: NativeNetwork) -> None:
        self.waiting: deque[Continuation] = deque()
        self.rows: dict[Continuation, Indices] = {}
        """Each row's path: the cache's slot for each token that has been read."""
        self._network = network
        network.reset_cache(decoding.CACHE_BYTES // network.slot_bytes)

    def step(self) -> None:
        """Reads one pack of waiting prompts if there is room for them, else adds a token to every row."""
        if joining := self._take_joiners():
            self._prefill(joining)
        elif self.rows:
            self._decode()
        self.rows = {row: path for row, path in self.rows.items() if not row.ended}

    def _take_joiners(self) -> list[Continuation]:
        joining: list[Continuation] = []
        promised = sum(row.longest for row in self.rows)
        while self.waiting and (count := len(self.rows) + len(joining)) < decoding.MAX_ROWS:
            if promised + self.waiting[0].longest > self._network.slots:
                if count:
                    break
                self._network.reset_cache(self.waiting[0].longest)
            if not (row := self.waiting.popleft()).ended:
                joining.append(row)
                promised += row.longest
        return joining

    def _prefill(self, joining: list[Continuation]) -> None:
        pack = next(pack_sequences([row.prompt for row in joining], decoding.PREFILL_TOKENS))
        admitted = [joining[member] for member in pack.members]
        self.waiting.extendleft(row for row in reversed(joining) if row not in admitted)
        slots = self._free_slots(len(pack.tokens))
        paths = [slots[path] for path in pack.paths]
        states = self._network.hidden_states(pack.tokens, paths, pack.own_lengths)
        self.rows.update(zip(admitted, paths, strict=True))
        self._score_prompts(admitted, pack, states)
        ends, sources = np.unique([path[-1] for path in pack.paths], return_inverse=True)
        extend(admitted, self._network.logits(states[ends]), sources.tolist())

    def _score_prompts(self, rows: list[Continuation], pack: Pack, states: Tensor) -> None:
        scored = {row: path for row, path in zip(rows, pack.paths, strict=True) if row.scores_prompt}
        # In a prefix tree each token has one parent, whose state predicts it.
        parents = np.full(len(pack.tokens), -1)
        for path in scored.values():
            parents[path[1:]] = path[:-1]
        logprobs = np.full(len(pack.tokens), np.nan, np.float32)
        targets = np.flatnonzero(parents >= 0)
        for start in range(0, len(targets), _SCORED_ROWS):
            chunk = targets[start : start + _SCORED_ROWS]
            predicted = self._network.logits(states[torch.from_numpy(parents[chunk])]).log_softmax(-1).numpy()
            logprobs[chunk] = predicted[np.arange(len(chunk)), pack.tokens[chunk]]
        for row, path in scored.items():
            row.prompt_logprobs = logprobs[path]

    def _decode(self) -> None:
        """Rows that have said the same so far, as the answers of a group often have, are computed as one."""
        rows = list(self.rows)
        histories = [(self.rows[row][-1], row.tokens[-1]) for row in rows]
        _, firsts, sources = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        distinct = [rows[index] for index in firsts]
        paths = [
            np.append(self.rows[row], slot) for row, slot in zip(distinct, self._free_slots(len(distinct)), strict=True)
        ]
        tokens = np.array([row.tokens[-1] for row in distinct], np.int32)
        states = self._network.hidden_states(tokens, paths, [1] * len(paths))
        self.rows = {row: paths[source] for row, source in zip(rows, sources.ravel(), strict=True)}
        extend(rows, self._network.logits(states), sources.ravel().tolist())

    def _free_slots(self, count: int) -> Indices:
        """The lowest that no row uses, so that the rest of the cache is never touched."""
        used = np.concatenate([np.empty(0, np.int64), *self.rows.values()])
        return np.flatnonzero(np.bincount(used, minlength=len(used) + count) == 0)[:count]
