"""Classification figures, shared by the `macro_f1` scorer and its bootstrap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Labels:
    """The classes are the references. Any other answer is invalid: it costs recall and forms no class of its own."""

    def __init__(self, answers: Sequence[str], references: Sequence[str]) -> None:
        self.classes = sorted(set(references))
        index = {label: number for number, label in enumerate(self.classes)}
        self._expected = np.array([index[label] for label in references])
        self._predicted = np.array([index.get(label, len(index)) for label in answers])
        self.correct: NDArray[np.bool_] = self._expected == self._predicted
        self.invalid = int(np.count_nonzero(self._predicted == len(index)))

    def macro_f1(self, counts: NDArray[np.float64]) -> float:
        """With row i counted `counts[i]` times; the mean is over the classes that then have a row."""
        hits, predicted, support = self._tally(counts)
        present = support > 0
        return float(np.mean(2 * hits[present] / (predicted + support)[present]))

    def table(self) -> list[dict[str, Any]]:
        tallies = (tally.tolist() for tally in self._tally(np.ones(len(self.correct))))
        return [
            {
                "label": label,
                "precision": hits / predicted if predicted else None,
                "recall": hits / support,
                "f1": 2 * hits / (predicted + support),
                "support": int(support),
            }
            for label, hits, predicted, support in zip(self.classes, *tallies, strict=True)
        ]

    def _tally(self, counts: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        size = len(self.classes)
        return (
            np.bincount(self._expected, counts * self.correct, size),
            np.bincount(self._predicted, counts, size)[:size],
            np.bincount(self._expected, counts, size),
        )
