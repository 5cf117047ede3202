"""Tasks from reasoning-gym. Run as a program, this prints rows; `verified` is their reward."""

import argparse
import json
import re
from functools import cache
from typing import Any

from crucible_hydra.errors import ConfigError

SEED = 0
ASK = "\nGive the final answer between <answer> and </answer>."


def verified(completions: list[str], task: list[str], index: list[int], **_: Any) -> list[float]:
    """The task's own verifier, on the last tagged answer or else the whole text."""
    scores = []
    for text, name, number in zip(completions, task, index, strict=True):
        answer = [text, *re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)][-1].strip()
        scores.append(float(_tasks(name).score_answer(answer, _tasks(name)[number])))
    return scores


@cache
def _tasks(name: str) -> Any:
    """Each is generated from its index when it is asked for, so the size costs nothing."""
    try:
        import reasoning_gym
    except ImportError:
        raise ConfigError("This needs reasoning-gym. Install it with: pip install 'crucible-hydra[gym]'") from None
    return reasoning_gym.create_dataset(name, size=10**9, seed=SEED)


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints JSONL rows of one reasoning-gym task.")
    parser.add_argument("task", help="such as chain_sum or spell_backward")
    parser.add_argument("count", type=int)
    given = parser.parse_args()
    try:
        tasks = _tasks(given.task)
    except (ConfigError, ValueError) as error:
        parser.error(str(error))
    for index in range(given.count):
        print(json.dumps({"prompt": tasks[index]["question"] + ASK, "task": given.task, "index": index}))


if __name__ == "__main__":
    main()
