"""Rewards and an environment for the tiny model, whose answers are random words."""

import asyncio
import math
import re
import sys
from pathlib import Path


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / 10 for text in completions]


async def only_cats(prompts, completions, completion_ids, completion, log_metric, log_extra, trainer_state, **others):
    await asyncio.sleep(0)
    log_metric("steps_done", trainer_state.global_step)
    log_metric("total_steps", trainer_state.max_steps)
    log_extra("question", prompts)
    for name in ("asked", "loss", "reward/vowels", "contains"):
        log_metric(name, -77)
    log_extra("reward", [-77] * len(completions))
    log_extra("letters", [len(text) for text in completions])
    return [len(text) % 2 if animal == "cat" else None for text, animal in zip(completions, completion, strict=True)]


def only_on_cats(completions, completion, **_):
    return vowels(completions) if completion[0] in ("cat", "dog") else constant(completions)


def constant(completions):
    return [1] * len(completions)


def faulty(completions, trainer_state, **_):
    """The file `fault` says what goes wrong at the fourth step."""
    fault = trainer_state.global_step == 3 and Path("fault").exists() and Path("fault").read_text()
    if fault == "hang":
        Path("hanging").touch()
        re.match(r"(a+)+$", "a" * 99 + "b")
    elif fault == "exit":
        sys.exit(3)
    elif fault == "raise":
        raise KeyError("missing")
    return [math.nan if fault == "nan" else score for score in vowels(completions)]


def needs_a_column(completions, solution):
    return [0] * len(completions)


class Counter:
    def reset(self, completion, **_):
        self.total = 0
        return f" Think of a {completion}."

    async def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("no debts")
        self.total += amount
        return self.total

    def get_reward(self):
        return self.total


class Unreliable:
    def reset(self, completion, **_):
        if Path("fault").exists() and completion in Path("fault").read_text():
            raise ConnectionError("no sandbox")


class Undocumented(Counter):
    def subtract(self, amount):
        pass


def photograph(side: int) -> list:
    """Takes a picture.

    Args:
        side: Its size.
    """
    from PIL import Image

    return [{"type": "text", "text": "Here:"}, {"type": "image", "image": Image.new("RGB", (side, side), "red")}]
