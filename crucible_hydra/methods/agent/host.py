"""The process that runs an agent's episodes. It is started without the Tinker key, and can be killed.

Each line of its input is a request with an `id`, which a line of its output answers. The first names the agent.
"""

import asyncio
import inspect
import json
import math
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, SupportsFloat, TextIO, TypeVar

from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.plugins import build_plugin

T = TypeVar("T")
Json = dict[str, Any]

KEY = "method.agent"
ARGUMENTS = ("row", "messages", "base_url", "api_key", "model")
_TAIL_BYTES = 2**16

_command_groups: set[int] = set()


def openai_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    return {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key, "OPENAI_MODEL": model}


async def run_command(words: Sequence[str], row: Json, base_url: str, api_key: str, model: str) -> float | str:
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


def _load(spec: str | Json) -> Callable[..., Any]:
    if isinstance(spec, dict) and "command" in spec:
        return partial(run_command, [str(word) for word in spec["command"]])
    agent: Callable[..., Any] = build_plugin(spec, KEY, {})
    if not callable(agent):
        raise ConfigError(f"{KEY}: {spec} is not a function.")
    for name, parameter in inspect.signature(agent).parameters.items():
        named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if named and parameter.default is parameter.empty and name not in ARGUMENTS:
            raise ConfigError(f"{KEY}: nothing is passed as {name!r}. An agent may take: {', '.join(ARGUMENTS)}.")
    return agent


async def _play(agent: Callable[..., Any], arguments: Json) -> Json:
    parameters = inspect.signature(agent).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    try:
        result = await _in_thread(partial(agent, **arguments))
        result = await result if inspect.isawaitable(result) else result
    except BaseException as error:  # Also sys.exit, which would end every episode in this process.
        return {"error": _describe(error)}
    reward = None
    with suppress(TypeError, ValueError, RuntimeError):  # An array of several numbers is no number.
        reward = float(result) if isinstance(result, SupportsFloat) else None
    if reward is not None and not math.isfinite(reward):
        return {"error": f"gave the reward {reward}"}
    return {"reward": reward}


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


def _serve(agent: Callable[..., Any], requests: TextIO, answer: Callable[[Json, Json], None]) -> None:
    """Async agents share one loop, since an async client is bound to the loop that first used it."""
    loop, playing = asyncio.new_event_loop(), dict[int, asyncio.Task[None]]()

    async def play(request: Json) -> None:
        answer(request, await _play(agent, request["arguments"]))
        del playing[request["id"]]

    def handle(request: Json) -> None:
        if "arguments" in request:
            playing[request["id"]] = loop.create_task(play(request))
            return
        if task := playing.get(request["cancel"]):
            task.cancel()
        loop.call_soon(answer, request, {})

    def read() -> None:
        for line in requests:
            loop.call_soon_threadsafe(handle, json.loads(line))
        for leader in (*_command_groups, os.getpid()):  # The trainer is gone.
            _kill_group(leader)

    threading.Thread(target=read, daemon=True).start()
    loop.run_forever()


def main() -> None:
    # The agent keeps neither: it would read our requests, and its prints would end up among our answers.
    requests, answers = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(request: Json, content: Json) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps({"id": request["id"], **content}), file=answers, flush=True)

    first = json.loads(requests.readline())
    sys.path[:] = first["path"]
    try:
        agent = _load(first["agent"])
    except ConfigError as error:
        answer(first, {"error": str(error)})
    else:
        answer(first, {"takes_key": "api_key" in inspect.signature(agent).parameters})
        _serve(agent, requests, answer)


if __name__ == "__main__":
    main()
