"""A classifier's figures: macro F1, and the tables of its classes and confusions."""

from collections import Counter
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
        self.invalid: NDArray[np.bool_] = self._predicted == len(index)
        self._pairs = list(zip(references, answers, strict=True))

    def macro_f1(self, counts: NDArray[np.float64]) -> float:
        """With row i counted `counts[i]` times; the mean is over the classes that then have a row."""
        hits, predicted, support = self._tally(counts)
        present = support > 0
        return float(np.mean(2 * hits[present] / (predicted + support)[present]))

    def table(self) -> list[dict[str, Any]]:
        """One row for each class, the worst first. Among equals, the larger class comes first."""
        tallies = (tally.tolist() for tally in self._tally(np.ones(len(self.correct))))
        rows = [
            {
                "label": label,
                "precision": hits / predicted if predicted else None,
                "recall": hits / support,
                "f1": 2 * hits / (predicted + support),
                "support": int(support),
            }
            for label, hits, predicted, support in zip(self.classes, *tallies, strict=True)
        ]
        return sorted(rows, key=lambda row: (row["f1"], -row["support"]))

    def confusions(self) -> list[dict[str, Any]]:
        """Each wrong answer that was given for a class, the commonest first."""
        counts = Counter(pair for pair in self._pairs if pair[0] != pair[1]).most_common()
        return [{"reference": reference, "answer": answer, "count": count} for (reference, answer), count in counts]

    def _tally(self, counts: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        size = len(self.classes)
        return (
            np.bincount(self._expected, counts * self.correct, size),
            np.bincount(self._predicted, counts, size)[:size],
            np.bincount(self._expected, counts, size),
        )
