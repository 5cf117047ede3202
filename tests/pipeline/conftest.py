import json
from pathlib import Path

import pytest

from tests.lab import ANIMALS, rows, write_rows

GLOBAL = "# @package _global_\n"


def experiment(name, content):
    Path(f"conf/experiment/{name}.yaml").write_text(GLOBAL + json.dumps(content))


def pairs(start, count):
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": ANIMALS[ANIMALS.index(row["completion"]) - 1],
        }
        for row in rows(start, count)
    ]


@pytest.fixture
def lab(lab):
    """With the pipeline `both`: four supervised steps, then four on pairs. A token costs a dollar."""
    (lab.folder / "conf/experiment").mkdir(parents=True)
    write_rows(lab.folder / "pairs.jsonl", pairs(300, 12))
    write_rows(lab.folder / "pairs_eval.jsonl", pairs(400, 2))
    lab.shared = {
        "defaults": [{"override /service": "tinker"}],
        "model": {"name": lab.model, "price": dict.fromkeys(("train", "prefill", "sample"), 1e6)},
        "optimizer": {"learning_rate": 0.01},
        "trainer": {"batch_size": 2, "max_steps": 4},
        "eval": {"every": 2, "max_tokens": 3},
    }
    experiment("answers", {"data": {"train": "train.jsonl", "eval": "eval.jsonl"}, "lora": {"rank": 2}})
    experiment(
        "choices",
        {"defaults": [{"override /method": "dpo"}], "data": {"train": "pairs.jsonl", "eval": "pairs_eval.jsonl"}},
    )
    experiment("both", lab.shared | {"pipeline": {"stages": ["answers", "choices"]}})
    return lab
