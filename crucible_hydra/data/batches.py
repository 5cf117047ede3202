"""Which rows each step trains on."""

import hashlib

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
        if not self._shuffle:
            return np.arange(self._rows, dtype=np.int64)
        # NumPy does not promise the same permutation across versions; a standard hash does.
        keys = hashlib.shake_128(f"{self._seed}:{epoch}".encode()).digest(8 * self._rows)
        return np.argsort(np.frombuffer(keys, "<u8"), kind="stable").astype(np.int64)
