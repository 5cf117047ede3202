"""Where a classifier goes wrong: its classes, confusions and mistakes, and its accuracy by confidence."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.reply import Reply
from crucible_hydra.data.classes import are_classes, as_label
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.results import ExampleResult, label_of, scorer_names
from crucible_hydra.tinker.values import SampledSequence

# Held-out data has fewer rows a class than training data, for which `are_classes` is made.
_ROWS_COUNT_AS = 2
_CONFIDENCES = (0.99, 0.95, 0.9, 0.8, 0.7, 0.5, 0.0)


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
        tables[prefix + "automation"] = _automation([row.confidence for row in rows], labels.correct.tolist())
        tables[prefix + "mistakes"] = [
            {"row": row.row, "prompt": row.prompt, "reference": row.reference, "answer": row.answer}
            for row, is_correct in zip(rows, labels.correct, strict=True)
            if not is_correct
        ]
    return {name: rows for name, rows in tables.items() if rows}


def confidence(chat: ChatFormat, prompt: Sequence[int], sequence: SampledSequence, reply: Reply) -> float | None:
    """The probability of the answer's own tokens and the one that ends it. A thought is taken as given."""
    if sequence.logprobs is None or not reply.finished:
        return None
    start = answer_start(chat, prompt, sequence.tokens) if reply.reasoning else 0
    return round(math.exp(math.fsum(sequence.logprobs[start:])), 4)


def answer_start(chat: ChatFormat, prompt: Sequence[int], tokens: Sequence[int]) -> int:
    """The index of the first token after the reasoning, or of the last token if no answer follows."""
    return bisect_left(range(1, len(tokens)), True, key=lambda end: bool(chat.reply(prompt, tokens[:end]).content))


def _automation(confidences: Sequence[float | None], correct: Sequence[bool]) -> list[dict[str, Any]]:
    """If only answers of some confidence are accepted: the share of the rows that they cover, and their accuracy."""
    if not any(confidences):
        return []
    table: dict[int, dict[str, Any]] = {}
    for least in _CONFIDENCES:
        if kept := [right for found, right in zip(confidences, correct, strict=True) if (found or 0.0) >= least]:
            row = {"min_confidence": least, "share": len(kept) / len(correct), "accuracy": fmean(kept)}
            table.setdefault(len(kept), row | {"rows": len(kept)})
    return list(table.values())


def _are_labels(references: Sequence[str]) -> bool:
    are_words = all(as_label(reference) and not reference.startswith("[") for reference in references)
    return are_words and are_classes(set(references), len(references) * _ROWS_COUNT_AS)
