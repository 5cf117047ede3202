"""The trainer's end of a process that runs an agent."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count

from crucible_hydra.config.fields import Plugin
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.methods.agent.host import KEY, Json
from crucible_hydra.tinker.credentials import find_api_key
from crucible_hydra.tinker.threads import Workers

_TINKER_VARIABLES = ("TINKER_", "CLOUDFLARE_ACCESS_")
_LOADING_S = 300
_ANSWERING_S = 5
_SHORTEST_KEY = 12
"""A shorter key is a placeholder, and may well be part of some other variable."""


class ProcessEndedError(PluginError):
    """It crashed or stopped answering, and so did every episode in it."""


class AgentProcess:
    """Safe to share between threads. The process ends at `close`, or else with the trainer."""

    def __init__(self, agent: Plugin, variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "crucible_hydra.methods.agent.host"],
            env=agent_environment() | dict(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not reach it: the step under way is still to be finished.
        )
        self._numbers, self._open = count(), dict[int, Future[Json]]()
        self._lock, self._writer = threading.Lock(), Workers("agent-write", 1)
        self._ending: str | None = None
        self._retired = False
        self._loaded = self._ask({"path": sys.path, "agent": agent})[1]
        threading.Thread(target=self._read, name="agent-read", daemon=True).start()

    @property
    def usable(self) -> bool:
        return not self._retired and self._ending is None

    def load(self) -> bool:
        """Waits for the agent's module, and says whether the agent takes `api_key`."""
        try:
            loaded = self._loaded.result(_LOADING_S)
        except (TimeoutError, ProcessEndedError) as error:
            self.close()
            raise ConfigError(f"{KEY}: importing it {str(error) or f'took more than {_LOADING_S} s'}.") from None
        if "error" in loaded:
            raise ConfigError(loaded["error"])
        return bool(loaded["takes_key"])

    def play(self, arguments: Json) -> tuple[int, Future[Json]]:
        """The episode's number here, and its `reward` or `error`."""
        return self._ask({"arguments": arguments})

    def abandon(self, number: int) -> None:
        """A thread cannot be stopped, so the process takes no more episodes, and ends with its last one."""
        self._retired = True
        try:
            self._ask({"cancel": number})[1].result(_ANSWERING_S)
        except TimeoutError:
            self.close()
            raise ProcessEndedError("stopped answering") from None
        self._settle(number, {})

    def close(self) -> None:
        if self._ending is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _ask(self, request: Json) -> tuple[int, Future[Json]]:
        future: Future[Json] = Future()
        with self._lock:
            if self._ending is not None:
                raise ProcessEndedError(self._ending)
            self._open[number := next(self._numbers)] = future
        self._writer.submit(partial(self._write, json.dumps({"id": number, **request})))  # The pipe may be full.
        return number, future

    def _write(self, line: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(line.encode() + b"\n")
        self._process.stdin.flush()

    def _read(self) -> None:
        assert self._process.stdout
        for answer in map(json.loads, self._process.stdout):
            self._settle(answer["id"], answer)
        self.close()
        with suppress(BrokenPipeError), self._process:  # Closes the pipes, and waits.
            pass
        status = self._process.wait()
        with self._lock:
            self._ending = f"ended its process with {f'signal {-status}' if status < 0 else f'status {status}'}"
            unanswered, self._open = self._open, {}
        for future in unanswered.values():
            future.set_exception(ProcessEndedError(self._ending))

    def _settle(self, number: int, answer: Json) -> None:
        with self._lock:
            future, idle = self._open.pop(number, None), not self._open
        if future:
            future.set_result(answer)
        if idle and self._retired:
            self.close()


def agent_environment() -> dict[str, str]:
    """Ours, without Tinker's variables or any other that holds the key."""
    key = ""
    with suppress(ConfigError):
        key = find_api_key()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_TINKER_VARIABLES) and not (len(key) >= _SHORTEST_KEY and key in value)
    }
    # A proxy cannot reach our loopback address.
    direct = ",".join(filter(None, (environment.get("no_proxy") or environment.get("NO_PROXY"), "127.0.0.1")))
    # With any OPENAI_API_KEY, the OpenAI Agents SDK uploads each chat to OpenAI.
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1"} | environment | {"no_proxy": direct, "NO_PROXY": direct}
