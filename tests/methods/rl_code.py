"""Users' tools, environments and rewards, for episodes whose answers are scripted."""

import asyncio
import json
import os
import sqlite3
import time
from pathlib import Path


def double(number: int, times: int = 2) -> int:
    """Multiplies.

    Args:
        number: What to multiply.
        times: By how much.
    """
    return number * times


class Library:
    def __init__(self, size=1):
        self.size = size

    def reset(self, **_):
        self.database, self.read_pages = sqlite3.connect(":memory:"), []

    def read(self, page: int) -> str:
        """Reads a page.

        Args:
            page: Its number.
        """
        time.sleep(999 if page < 0 else 0)
        self.read_pages += self.database.execute("select ?", [page]).fetchone()
        return "word " * self.size

    def get_reward(self):
        return len(self.read_pages)


class Fragile(Library):
    def reset(self, marker, **_):
        super().reset()
        self.marker = Path(marker)

    async def read(self, page: int) -> str:
        """Reads a page. Page 0 ends the process, once another episode is first reading page 2.

        Args:
            page: Its number.
        """
        if page == 2 and not self.marker.exists():
            self.marker.touch()
            await asyncio.sleep(999)
        while page == 0 and not self.marker.exists():
            await asyncio.sleep(0.01)
        return super().read(page) if page else os._exit(7)


class Fickle(Fragile):
    def reset(self, **row):
        super().reset(**row)
        return f" In process {os.getpid()}."


library = Library()


class Game:
    resets = 0

    def __init__(self, secret):
        self.secret = secret

    def reset(self, **_):
        Game.resets += 1
        if Game.resets % 3:
            raise ConnectionError
        return " Guess."

    async def user_turn(self, message):
        return None if message == self.secret else f"Not {message}."


def new_game(secret):
    return Game(secret)


def shown(completions, completion_ids, log_extra, environments=(), **_):
    log_extra("completion", map(json.dumps, completions))
    log_extra("ids", completion_ids)
    return [sum(found.read_pages) for found in environments] or [0] * len(completions)


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float((data_source, solution_str, ground_truth, extra_info) == ("sums", "four", "4", {"n": 1}))}


def verl_optional(data_source, solution_str, ground_truth=None, **_):
    return (solution_str, ground_truth) == ("four", "4")


async def verifiers(answer, completion, prompt, info, **_):
    return (prompt[0]["content"], completion[-1]["content"], answer, info) == ("Question", "four", "4", {})


def by_place(completion, reference):
    return (completion, reference) == ("four", "4")


def longer_than(letters):
    def long_enough(completions, **_):
        return [len(messages[0]["content"]) > letters for messages in completions]

    return long_enough


def not_a_number(completions):
    return [float("nan")] * len(completions)


def turns_taken(completion, answer):
    return len(completion)


def variables():
    """Shows the environment."""
    return f"KEY={os.environ['TINKER_API_KEY']}"
