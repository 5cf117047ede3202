"""Rewards for `+experiment=rewards`, written as TRL's GRPOTrainer takes them."""

import re
from typing import Any

COURTESY = re.compile(r"\b(thank|thanks|sorry|happy to|glad)\b", re.IGNORECASE)


def courteous(completions: list[str], **_: Any) -> list[float]:
    return [float(bool(COURTESY.search(text))) for text in completions]


def one_sentence(completions: list[str], **_: Any) -> list[float]:
    """1 for a single whole sentence, and less the more that follows it."""
    firsts = [re.match(r"\W*(\w+\W+){3,}?\w+[.!?]", text) for text in completions]
    return [first.end() / len(text.rstrip()) if first else 0.0 for first, text in zip(firsts, completions, strict=True)]
