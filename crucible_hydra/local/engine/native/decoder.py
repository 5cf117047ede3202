"""Generates with the kernel. Rows join and leave at any step, and share the work and the cache of a common start."""

from collections.abc import Sequence

import numpy as np

from crucible_hydra.local.engine.continuation import Continuation, by_prompt, extend
from crucible_hydra.local.engine.decoders import protocol
from crucible_hydra.local.engine.hardware import Profile
from crucible_hydra.local.engine.native.network import NativeNetwork
from crucible_hydra.local.engine.packing import Indices, pack_sequences
from crucible_hydra.local.engine.scoring import score_prompts


class NativeDecoder:
    def __init__(self, network: NativeNetwork, profile: Profile, share: float) -> None:
        self._network, self._max_rows = network, profile.max_rows
        self._promised: dict[Continuation, int] = {}
        self._paths: dict[Continuation, Indices] = {}
        """The cache's slot for each token of a row that has been read."""
        network.reset_cache(int(share * profile.cache_bytes) // network.slot_bytes)

    def admit(self, row: Continuation) -> bool:
        if len(self._promised) >= self._max_rows:
            return False
        if sum(self._promised.values()) + row.longest > self._network.slots:
            if self._promised:
                return False
            self._network.reset_cache(row.longest)
        self._promised[row] = row.longest
        return True

    def release(self, row: Continuation) -> None:
        del self._promised[row]
        self._paths.pop(row, None)

    def prefill(self, rows: Sequence[Continuation]) -> Sequence[Continuation]:
        if late := self._join_running(rows):
            return late
        pack = next(pack_sequences([row.prompt for row in rows], protocol.PREFILL_TOKENS))
        ready = [rows[member] for member in pack.members]
        slots = self._free_slots(len(pack.tokens))
        paths = [slots[path] for path in pack.paths]
        states = self._network.read(pack, paths, [row.images for row in ready])
        self._paths.update(zip(ready, paths, strict=True))
        score_prompts(ready, pack, states, self._network.logits)
        ends, sources = np.unique([path[-1] for path in pack.paths], return_inverse=True)
        extend(ready, self._network.logits(states[ends]), sources.tolist())
        return ready

    def decode(self, rows: Sequence[Continuation]) -> None:
        """Rows that have said the same so far, as the answers of a group often have, are computed as one."""
        histories = [(self._paths[row][-1], row.last_token) for row in rows]
        _, firsts, sources = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        distinct, slots = [rows[index] for index in firsts], self._free_slots(len(firsts))
        paths = [np.append(self._paths[row], slot) for row, slot in zip(distinct, slots, strict=True)]
        tokens = np.array([row.last_token for row in distinct], np.int32)
        states = self._network.hidden_states(tokens, paths, [1] * len(paths))
        self._paths = {row: paths[source] for row, source in zip(rows, sources.ravel(), strict=True)}
        extend(rows, self._network.logits(states), sources.ravel().tolist())

    def _join_running(self, rows: Sequence[Continuation]) -> list[Continuation]:
        """A row whose prompt a running row has takes its slots, and decodes the prompt's last token again."""
        running = by_prompt(self._paths)
        late = [
            row for row in rows if row.prompt.tobytes() in running and len(row.prompt) > 1 and not row.scores_prompt
        ]
        for row in late:
            self._paths[row] = self._paths[running[row.prompt.tobytes()][0]][: len(row.prompt) - 1]
        return late

    def _free_slots(self, count: int) -> Indices:
        """The lowest that no row uses, so that the rest of the cache is never touched."""
        used = np.concatenate([np.empty(0, np.int64), *self._paths.values()])
        return np.flatnonzero(np.bincount(used, minlength=len(used) + count) == 0)[:count]
