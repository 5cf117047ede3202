"""An ordered `map` that moves to other processes once the input proves long.

multiprocessing would run the user's script again in each worker, and its workers outlive a killed parent. These read
from a pipe, so they end with us.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from itertools import chain, cycle, islice
from typing import Any, TypeVar

from crucible_hydra.errors import CrucibleError

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")

# Below this, starting a process costs more than it saves.
ITEMS_BEFORE_WORKERS = 3_000
_MAX_WORKERS = 3
_CHUNK = 64


def parallel_map(
    function: Callable[[Item], Mapped], items: Iterable[Item], stays: Callable[[], bool] = lambda: False
) -> Generator[Mapped, None, None]:
    """`function` must pickle. Close the generator to stop early. `stays` is asked before any worker starts."""
    remaining = iter(items)
    count = min(_usable_cores(), _MAX_WORKERS)
    yield from map(function, islice(remaining, ITEMS_BEFORE_WORKERS if count > 1 else None))
    yield from map(function, remaining if stays() else ())
    chunks = iter(lambda: list(islice(remaining, _CHUNK)), [])
    if (first := next(chunks, None)) is None:
        return
    with ExitStack() as stack:
        workers = [_Worker(stack) for _ in range(count)]
        for worker in workers:
            worker.send(function)
        busy: deque[_Worker] = deque()
        for chunk, worker in zip(chain([first], chunks), cycle(workers)):
            # A worker holds one chunk at a time, so neither side can block on a full pipe for good.
            results = busy.popleft().receive() if len(busy) == count else []
            worker.send(chunk)
            busy.append(worker)
            yield from results
        for worker in busy:
            yield from worker.receive()


class _Worker:
    def __init__(self, stack: ExitStack) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        stack.callback(self._stop)

    def send(self, value: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it.
            self._input.write(pickle.dumps(value))
            self._input.flush()

    def receive(self) -> list[Any]:
        try:
            results = pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            raise CrucibleError(
                f"A process that tokenizes the data ended with status {self._process.wait()}. "
                "If memory ran out, free some and run again."
            ) from None
        if isinstance(results, CrucibleError):
            raise results
        return list(results)

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # A stray print must not mix with the results.
        function = pickle.load(sys.stdin.buffer)
        while True:
            try:
                output.write(pickle.dumps([function(item) for item in pickle.load(sys.stdin.buffer)]))
            except CrucibleError as error:
                output.write(pickle.dumps(error))
            output.flush()
