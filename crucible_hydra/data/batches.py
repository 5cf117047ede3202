"""Which rows each step trains on."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray


class Batches:
    """A pure function of the seed and the step, so a resumed run needs no saved position."""

    def __init__(self, rows: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._latest = (0, np.empty(0, np.int64))
        self.steps_per_epoch = -(-rows // batch_size)

    def epoch(self, step: int) -> int:
        if step < 1:
            raise ValueError(f"Steps count from 1, got {step}.")
        return (step - 1) // self.steps_per_epoch + 1

    def rows(self, step: int) -> NDArray[np.int64]:
        epoch, order = self._latest
        if epoch != (wanted := self.epoch(step)):
            order = self._order(wanted)
            self._latest = (wanted, order)
        start = (step - 1) % self.steps_per_epoch * self._batch_size
        return order[start : start + self._batch_size].copy()

    def _order(self, epoch: int) -> NDArray[np.int64]:
        return self._permutation(self._rows, str(epoch))

    def _permutation(self, rows: int, label: str) -> NDArray[np.int64]:
        if not self._shuffle:
            return np.arange(rows, dtype=np.int64)
        # NumPy does not promise the same permutation across versions; a standard hash does.
        keys = hashlib.shake_128(f"{self._seed}:{label}".encode()).digest(8 * rows)
        return np.argsort(np.frombuffer(keys, "<u8"), kind="stable").astype(np.int64)


class MixedBatches(Batches):
    """Draws from each source in proportion to its weight, evenly, so that the shares hold wherever a run stops.

    An epoch has as many rows as the sources together. Each source goes through all its rows before it repeats one.
    """

    def __init__(
        self, sources: Sequence[NDArray[np.intp]], weights: Sequence[float], batch_size: int, seed: int, shuffle: bool
    ) -> None:
        super().__init__(sum(map(len, sources)), batch_size, seed, shuffle)
        self._sources = sources
        self._shares = [Fraction(str(weight)) / sum(map(Fraction, map(str, weights))) for weight in weights]

    def _order(self, epoch: int) -> NDArray[np.int64]:
        before, after = self._draws((epoch - 1) * self._rows), self._draws(epoch * self._rows)
        rows, times = [], []
        for number, (source, start, end) in enumerate(zip(self._sources, before, after, strict=True)):
            size = len(source)
            passes = [self._permutation(size, f"{number}:{lap}") for lap in range(start // size, end // size + 1)]
            rows.append(source[np.concatenate(passes)[start % size :][: end - start]])
            times.append((np.arange(start, end) + 0.5) / float(self._shares[number]))
        return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")].astype(np.int64)

    def _draws(self, total: int) -> list[int]:
        """How many of the first `total` draws each source has, when its draw k falls at time (k + 1/2) / share."""
        counts = [int(max(total - len(self._shares), 0) * share) for share in self._shares]
        while sum(counts) < total:
            times = [(2 * count + 1) / share for count, share in zip(counts, self._shares, strict=True)]
            counts[times.index(min(times))] += 1
        return counts
