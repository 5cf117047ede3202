"""Recognises classification data, and counts its classes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from crucible_hydra.data.split import Split

MAX_CLASSES = 1000
_LONGEST_LABEL = 64
_FEWEST_ROWS_A_CLASS = 3
_MOST_NUMBERED_CLASSES = 20
_NAMED_CLASSES = 5


class ClassCount(NamedTuple):
    train: int
    eval: int


def as_label(answer: str) -> str | None:
    """None for an answer that is too long, or too much like a sentence, to name a class."""
    label = answer.strip()
    if not 0 < len(label) <= _LONGEST_LABEL or "\n" in label:
        return None
    return None if label.count(" ") > (1 if label[-1] in ".!?" else 5) else label


def are_classes(labels: Collection[str], rows: int) -> bool:
    """Whether so many rows with these different labels are a classification task. Many numbers are more likely sums."""
    numbers = all(label.lstrip("-").replace(".", "").isdecimal() for label in labels)
    return 2 <= len(labels) <= min(rows / _FEWEST_ROWS_A_CLASS, _MOST_NUMBERED_CLASSES if numbers else MAX_CLASSES)


def count_classes(train: Split, held_out: Split | None) -> dict[str, ClassCount]:
    """The largest first. Empty unless the training answers are class labels."""
    if not train.class_hashes.all() or not are_classes(trained := _count(train), len(train)):
        return {}
    held = _count(held_out) if held_out else {}
    counts = {label: ClassCount(trained.get(label, 0), held.get(label, 0)) for label in trained | held}
    return dict(sorted(counts.items(), key=lambda item: (-sum(item[1]), item[0])))


def class_warnings(classes: Mapping[str, ClassCount]) -> list[str]:
    if not any(count.eval for count in classes.values()):
        return []
    warnings = []
    if missed := [label for label, count in classes.items() if not count.eval]:
        warnings.append(
            f"The held-out rows miss {len(missed):,} of the {len(classes):,} classes ({_some(missed)}), so their "
            "scores say nothing of those. Hold out more rows, or give a data.eval that has them."
        )
    if untrained := [label for label, count in classes.items() if not count.train]:
        warnings.append(f"Some held-out classes are in no training row: {_some(untrained)}.")
    return warnings


def _count(split: Split) -> dict[str, int]:
    hashes, rows, counts = np.unique(split.class_hashes, return_index=True, return_counts=True)
    if len(hashes) > MAX_CLASSES:
        return {}
    cases = (split.case(row) if label else None for label, row in zip(hashes, rows, strict=True))
    return {case.reference.strip(): int(count) for case, count in zip(cases, counts, strict=True) if case}


def _some(labels: list[str]) -> str:
    return ", ".join(labels[:_NAMED_CLASSES]) + (", ..." if len(labels) > _NAMED_CLASSES else "")
