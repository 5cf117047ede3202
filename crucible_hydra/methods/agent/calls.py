"""The side of an agent that runs in the worker. Async agents share its event loop, and others get a thread each."""

import asyncio
import atexit
import inspect
import json
import math
import os
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from tempfile import TemporaryFile
from typing import IO, Any, SupportsFloat, TypeVar

from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.plugins import build_plugin
from crucible_hydra.plugins.calls import accepted

T = TypeVar("T")
Json = dict[str, Any]
Outcome = float | str | None
"""An episode's reward, if the agent gave one, or as text what went wrong."""

KEY = "method.agent"
ARGUMENTS = ("row", "messages", "base_url", "api_key", "model")
_TAIL_BYTES = 2**16

_command_groups: set[int] = set()
_playing: dict[str, asyncio.Task[Any] | None] = {}
"""By the episode's key."""


def openai_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    return {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key, "OPENAI_MODEL": model}


def load(spec: str) -> bool:
    """Imports the agent that the JSON names, and says whether it takes `api_key`."""
    return "api_key" in inspect.signature(_agent(spec)).parameters


async def play(spec: str, key: str, arguments: str) -> Outcome:
    """The arguments come as JSON, so that no two of them share a list that the agent may change."""
    agent, _playing[key] = _agent(spec), asyncio.current_task()
    try:
        result = await _in_thread(partial(agent, **accepted(agent, json.loads(arguments))))
        result = await result if inspect.isawaitable(result) else result
    except BaseException as error:  # Also sys.exit.
        return _describe(error)
    finally:
        del _playing[key]
    reward = None
    with suppress(TypeError, ValueError, RuntimeError):  # An array of several numbers is no number.
        reward = float(result) if isinstance(result, SupportsFloat) else None
    return reward if reward is None or math.isfinite(reward) else f"gave the reward {reward}"


async def cancel(key: str) -> None:
    if task := _playing.get(key):
        task.cancel()
    await asyncio.sleep(0)  # Lets the task end its command, since this process may be killed next.


async def _run_command(words: Sequence[str], row: Json, base_url: str, api_key: str, model: str) -> float | str:
    """The number on the last line of its output, or else that line. Whatever it started ends with it."""
    with TemporaryFile("w+", encoding="utf-8") as given:
        print(json.dumps(row), file=given, flush=True)
        given.seek(0)
        environment, pipe = os.environ | openai_variables(base_url, api_key, model), subprocess.PIPE
        process = subprocess.Popen(words, stdin=given, stdout=pipe, stderr=pipe, env=environment, process_group=0)
    _command_groups.add(process.pid)
    reading = [_in_thread(partial(_last_line, stream)) for stream in (process.stdout, process.stderr) if stream]
    try:
        status = await _in_thread(process.wait)
    finally:
        _kill_group(process.pid)
        _command_groups.discard(process.pid)
    output, complaint = await asyncio.gather(*reading)
    if status:
        raise PluginError(f"exited with status {status}" + (f", after {complaint[:300]!r}" if complaint else ""))
    try:
        return float(output)
    except ValueError:
        return output


def _last_line(stream: IO[bytes]) -> str:
    tail = b""
    with stream:
        while chunk := stream.read(_TAIL_BYTES):
            tail = tail[-_TAIL_BYTES:] + chunk
    return tail.decode("utf-8-sig", "replace").strip().rpartition("\n")[2].strip()


@cache
def _agent(text: str) -> Callable[..., Any]:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # An agent must not read what the user types into `chat`.
    atexit.register(_kill_all)
    spec = json.loads(text)
    if isinstance(spec, dict) and "command" in spec:
        # Each command has a process group of its own, which the signal that the trainer is gone does not reach.
        signal.signal(signal.SIGIO, _kill_all)
        return partial(_run_command, [str(word) for word in spec["command"]])
    agent: Callable[..., Any] = build_plugin(spec, KEY, {})
    if not callable(agent):
        raise ConfigError(f"{KEY}: {spec} is not a function.")
    for name, parameter in inspect.signature(agent).parameters.items():
        named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if named and parameter.default is parameter.empty and name not in ARGUMENTS:
            raise ConfigError(f"{KEY}: nothing is passed as {name!r}. An agent may take: {', '.join(ARGUMENTS)}.")
    return agent


def _describe(error: BaseException) -> str:
    """With the line of the agent's own file at which it happened."""
    if isinstance(error, PluginError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"raised {error!r:.600}" + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """A thread for each call, since all episodes must be able to wait at once."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # An asyncio future cannot hold StopIteration.
            outcome.set_exception(PluginError(_describe(error)))

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _kill_all(*_: object) -> None:
    for leader in (*_command_groups, os.getpid()):
        _kill_group(leader)
