import json
import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[1] / "conf" / "data" / "quickstart"
QUEUES = ("shipping", "returns", "billing", "account", "repairs", "sales")
ROWS_PER_QUEUE = {"train": 40, "eval": 10, "test": 10}


def read(split):
    return [json.loads(line) for line in (FOLDER / f"{split}.jsonl").read_text().splitlines()]


def near_equal_pairs(prompts):
    """Pairs that share more than half of the words that either has."""
    words = [(prompt, set(re.findall(r"[a-z0-9']+", prompt.lower()))) for prompt in prompts]
    return [(first, second) for (first, a), (second, b) in combinations(words, 2) if len(a & b) > len(a | b) / 2]


@pytest.mark.parametrize(("split", "count"), ROWS_PER_QUEUE.items())
def test_each_file_is_balanced_and_short(split, count):
    rows = read(split)
    assert Counter(row["completion"] for row in rows) == dict.fromkeys(QUEUES, count)
    assert all(row.keys() == {"prompt", "completion"} and 0 < len(row["prompt"]) < 100 for row in rows)


def test_no_prompt_repeats_or_nearly_repeats_another():
    prompts = [row["prompt"] for split in ROWS_PER_QUEUE for row in read(split)]
    assert near_equal_pairs(prompts) == []
    assert near_equal_pairs([*prompts, f"Hello, {prompts[0].upper()}"]) != []
