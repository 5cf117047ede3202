"""Generates with torch over a fixed cache. Rows join and leave at any step."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from crucible_hydra.local.engine.continuation import Continuation, Extend, by_prompt
from crucible_hydra.local.engine.decoders import protocol
from crucible_hydra.local.engine.decoders.cache import PrefillLayout
from crucible_hydra.local.engine.decoders.steps import Steps
from crucible_hydra.local.engine.lora import LoraFactors
from crucible_hydra.local.engine.packing import Pack, pack_sequences
from crucible_hydra.local.engine.scoring import score_alone


class PackedDecoder:
    """A prefill stops short of the prompt's last token, so every logit comes from a decoding step.

    A seeded row meets only tensors whose shapes do not depend on the other rows.
    """

    def __init__(
        self,
        steps_for: Callable[[int], Steps],
        factors: Mapping[str, LoraFactors],
        extend: Extend,
        seeded_rows: Callable[[], int],
    ) -> None:
        """`steps_for` gives a cache of at least that many slots."""
        self._steps_for, self._factors, self._extend, self._seeded_rows = steps_for, factors, extend, seeded_rows
        self._steps = steps_for(0)
        self._steps.use(factors)
        self._model = self._steps.model
        self._places: dict[Continuation, tuple[int, int]] = {}
        """Each row's first slot and its seat."""
        self._ready: set[Continuation] = set()

    def admit(self, row: Continuation) -> bool:
        if not self._places and row.longest > self._steps.cache.slots:
            self._steps = self._steps_for(row.longest)
            self._steps.use(self._factors)
        start = 0
        for first, length in sorted((first, other.longest) for other, (first, _) in self._places.items()):
            if first - start >= row.longest:
                break
            start = first + length
        seats = set(range(self._steps.cache.seats)) - {seat for _, seat in self._places.values()}
        if start + row.longest > self._steps.cache.slots or not seats:
            return False
        self._places[row] = start, min(seats)
        return True

    def release(self, row: Continuation) -> None:
        del self._places[row]
        self._ready.discard(row)

    def prefill(self, rows: Sequence[Continuation]) -> Sequence[Continuation]:
        """An equal prompt is read once, and copied: also from a row that is running, unless its state has moved on."""
        seeded = self._is_seeded(rows[0])
        groups = by_prompt(row for row in rows if self._is_seeded(row) == seeded)
        running = by_prompt(row for row in self._ready if self._is_seeded(row) == seeded and not self._model.mixers)
        sources = {prompt: running[prompt][0] for prompt in groups if prompt in running}
        if not sources:
            sources = {row.prompt.tobytes(): row for row in self._read([group[0] for group in groups.values()], seeded)}
        self._copy([(source, row) for prompt, source in sources.items() for row in groups[prompt] if row is not source])
        ready = [row for prompt in sources for row in groups[prompt]]
        for row in ready:
            score_alone(self._model, row)
        self._ready.update(ready)
        return ready

    def decode(self, rows: Sequence[Continuation]) -> None:
        if free := [row for row in rows if not self._is_seeded(row)]:
            self._decode(free, self._steps.size_for(len(free)))
        if seeded := [row for row in rows if self._is_seeded(row)]:
            size = self._seeded_rows()
            for start in range(0, len(seeded), size):
                self._decode(seeded[start : start + size], size)

    def _is_seeded(self, row: Continuation) -> bool:
        return row.params.seed is not None and self._seeded_rows() > 0

    def _decode(self, rows: list[Continuation], size: int) -> None:
        inputs = [(row.last_token, row.length - 1, row.last_position, *self._places[row]) for row in rows]
        self._extend(rows, self._steps.logits(inputs, size))

    def _read(self, rows: list[Continuation], seeded: bool) -> list[Continuation]:
        """Reads one pack of these distinct prompts, and returns its rows."""
        model, limit = self._model, protocol.PREFILL_TOKENS
        if single := [row for row in rows if len(row.prompt) == 1]:
            for row in single:
                self._steps.cache.clear(self._places[row][1])
            return single
        # Seeded prompts can share a pack that is padded to one size. That pays on a card, where a call costs most.
        padded = seeded and model.flash and not model.mixers and self._seeded_rows() > 1
        pack = self._first_pack(rows[:1] if seeded and not padded else rows)
        if padded and len(pack.tokens) > limit:
            rows = [rows[each] for each in pack.members[: max(1, (np.cumsum(pack.own_lengths) <= limit).sum())]]
            pack = self._first_pack(rows)
        rows = [rows[member] for member in pack.members]
        places = [self._places[row] for row in rows]
        layout = PrefillLayout(pack, model.device, self._steps.cache, places, flash=model.flash)
        padding = max(0, limit - len(pack.tokens)) if padded else 0
        model.hidden_states(pack, layout, [row.images for row in rows], padding)
        return rows

    def _first_pack(self, rows: list[Continuation]) -> Pack:
        prompts = [row.prompt[:-1] for row in rows]
        return next(pack_sequences(prompts, protocol.PREFILL_TOKENS, count_shared=bool(self._model.mixers)))

    def _copy(self, pairs: list[tuple[Continuation, Continuation]]) -> None:
        if pairs:
            places = np.array([[self._places[row] for row in pair] for pair in pairs])
            runs = [own[:, :1] + np.arange(len(row.prompt) - 1) for own, (row, _) in zip(places, pairs, strict=True)]
            self._steps.cache.copy(self._model.tensor(np.hstack(runs)), self._model.tensor(places[:, :, 1].T))
