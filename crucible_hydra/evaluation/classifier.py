"""Where a classifier goes wrong: its worst classes, its commonest confusions, and the mistakes themselves."""

from collections.abc import Sequence
from typing import Any

from crucible_hydra.data.classes import are_classes, as_label
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.results import ExampleResult, label_of, scorer_names

# Held-out data has fewer rows a class than training data, for which `are_classes` is made.
_ROWS_COUNT_AS = 2


def classifier_tables(examples: Sequence[ExampleResult]) -> dict[str, list[dict[str, Any]]]:
    """By name, for each set whose references are class labels. The table of classes is named after `macro_f1`."""
    scorer = "macro_f1" if "macro_f1" in scorer_names(examples) else "exact_match"
    tables = {}
    for name in dict.fromkeys(example.set for example in examples):
        rows = [example for example in examples if example.set == name and scorer in example.scores]
        references = [label_of(row.reference) for row in rows]
        if not (rows and (_are_labels(references) or (scorer == "macro_f1" and name is None))):
            continue
        labels, prefix = Labels([label_of(row.answer) for row in rows], references), f"{name}/" if name else ""
        tables[prefix + ("macro_f1" if scorer == "macro_f1" else "classes")] = labels.table()
        tables[prefix + "confusions"] = labels.confusions()
        tables[prefix + "mistakes"] = [
            {"row": row.row, "prompt": row.prompt, "reference": row.reference, "answer": row.answer}
            for row, is_correct in zip(rows, labels.correct, strict=True)
            if not is_correct
        ]
    return {name: rows for name, rows in tables.items() if rows}


def _are_labels(references: Sequence[str]) -> bool:
    return all(map(as_label, references)) and are_classes(set(references), len(references) * _ROWS_COUNT_AS)
