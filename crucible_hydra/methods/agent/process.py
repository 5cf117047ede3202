"""The trainer's end of a process that runs an agent."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

from crucible_hydra.config.fields import Plugin
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.methods.agent import calls
from crucible_hydra.methods.agent.recorder import Recorder
from crucible_hydra.plugins.host import Host, ProcessEndedError
from crucible_hydra.tinker.credentials import find_api_key

_TINKER_VARIABLES = ("TINKER_", "CLOUDFLARE_ACCESS_")
_LOADING_S = 300
_ANSWERING_S = 5
_SHORTEST_KEY = 12
"""A shorter key is a placeholder, and may well be part of some other variable."""


class AgentProcess:
    """A worker that is started without the Tinker key. Safe to share between threads."""

    def __init__(self, agent: Plugin, variables: Mapping[str, str]) -> None:
        self._host, self._spec = Host(environment=_agent_environment() | dict(variables)), json.dumps(agent)
        self._loaded = self._host.submit(calls.load, self._spec, what=calls.KEY, where="while loading", timeout_s=None)
        self._playing: set[str] = set()
        self._retired = False

    @property
    def usable(self) -> bool:
        return not (self._retired or self._host.restarts)

    def load(self) -> bool:
        """Waits for the agent's module, and says whether the agent takes `api_key`."""
        try:
            return bool(self._loaded.result(_LOADING_S))
        except (TimeoutError, PluginError) as error:
            self.close()
            raise ConfigError(str(error) or f"{calls.KEY}: importing it took more than {_LOADING_S} s.") from None

    def play(self, arguments: calls.Json, recorder: Recorder, timeout_s: float, where: str) -> calls.Outcome:
        """Raises ProcessEndedError if the process crashes or stops answering, which any episode in it may cause."""
        self.load()
        recorder.restart()
        self._playing.add(key := arguments["api_key"])
        try:
            playing = self._submit(where, calls.play, self._spec, key, json.dumps(arguments))
            ends = [playing, recorder.runs_on]
            while (left := timeout_s - recorder.idle_s()) > 0 and not any(end.done() for end in ends):
                wait(ends, min(left, threading.TIMEOUT_MAX), FIRST_COMPLETED)
            outcome: calls.Outcome = playing.result() if playing.done() else self._abandon(key, timeout_s, where)
            return f"The agent {outcome} {where}." if isinstance(outcome, str) else outcome
        finally:
            self._playing.remove(key)
            if not (self.usable or self._playing):
                self.close()

    def close(self) -> None:
        self._host.kill()

    def _abandon(self, key: str, timeout_s: float, where: str) -> str:
        """A thread cannot be stopped, so the process takes no more episodes, and ends with its last one."""
        self._retired = True
        try:
            self._submit(where, calls.cancel, key).result(_ANSWERING_S)
        except TimeoutError:
            self.close()
            raise ProcessEndedError(f"The agent stopped answering {where}.") from None
        return f"neither returned nor asked the model within trainer.plugin_timeout_s ({timeout_s:g} s)"

    def _submit(self, where: str, function: Callable[..., Any], *arguments: str) -> Future[Any]:
        """The host does not time it, since an agent's waits for the model do not count."""
        return self._host.submit(function, *arguments, what="The agent", where=where, timeout_s=None)


def _agent_environment() -> dict[str, str]:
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
