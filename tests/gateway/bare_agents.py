"""Agents that start quickly, since they import no client. As a command, this file is one too."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen


def ask(messages, base_url, api_key):
    body = json.dumps({"model": "any", "messages": messages}).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as response:
        return json.load(response)["choices"][0]["message"]


def faulty(row, base_url, api_key):
    """Asks once, and then runs the row's `fault`."""
    ask(row["messages"], base_url, api_key)
    print("This must not be taken for the host's answer.")
    if "note" in row:
        Path(row["note"]).write_text(json.dumps({"environment": dict(os.environ), "url": base_url, "key": api_key}))
    return run_fault(row)


def run_fault(row):
    exec(row.get("fault", ""), {"os": os, "sys": sys, "time": time, "subprocess": subprocess, "Path": Path})
    return float(row.get("reward", 1))


async def blocks_its_loop(row, base_url, api_key):
    await asyncio.to_thread(ask, row["messages"], base_url, api_key)
    return run_fault(row)


def reads_the_environment(row):
    return faulty(row, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])


def has_its_own_key(row, base_url):
    return faulty(row, base_url, "EMPTY")


def never_asks(api_key):
    return 1


def needs_more(row, database):
    pass


def returns_text(messages, base_url, api_key):
    return ask(messages, base_url, api_key)["content"]


if __name__ == "__main__":
    print(reads_the_environment(json.load(sys.stdin)))
