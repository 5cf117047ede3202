"""Rewards and an environment for the tiny model, whose answers are random words."""

import asyncio
import math
import sys
import time

faults = {}
calls = []


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / 10 for text in completions]


async def only_cats(prompts, completions, completion_ids, completion, log_metric, log_extra, trainer_state, **others):
    await asyncio.sleep(0)
    calls.append({"prompts": prompts, "ids": completion_ids, "step": trainer_state.global_step, **others})
    for name in ("asked", "loss", "reward/vowels", "contains"):
        log_metric(name, -77)
    log_extra("reward", [-77] * len(completions))
    log_extra("letters", [len(text) for text in completions])
    return [len(text) % 2 if animal == "cat" else None for text, animal in zip(completions, completion, strict=True)]


def constant(completions):
    return [1] * len(completions)


def faulty(completions, trainer_state, **_):
    fault = faults.get(trainer_state.global_step)
    if fault == "hang":
        time.sleep(30)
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


class Undocumented(Counter):
    def subtract(self, amount):
        pass
