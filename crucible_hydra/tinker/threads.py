"""Background work that never keeps the process alive, and ways to join its futures."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Workers:
    """Runs tasks in order on up to `limit` threads. Unlike a ThreadPoolExecutor's, they are not joined at exit."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._free = limit
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._tasks.append(partial(_settle, future, task))
            if self._free:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._free -= 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._free += 1
                    return
                task = self._tasks.popleft()
            task()


def resolved(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def when_done(first: Future[T], read: Callable[[Future[T]], U]) -> Future[U]:
    """The future of `read(first)`, called once `first` has succeeded or failed."""
    future: Future[U] = Future()
    first.add_done_callback(lambda done: _settle(future, partial(read, done)))
    return future


def transform(first: Future[T], convert: Callable[[T], U]) -> Future[U]:
    return when_done(first, lambda done: convert(done.result()))


def flatten(nested: Future[Future[T]]) -> Future[T]:
    future: Future[T] = Future()

    def follow(outer: Future[Future[T]]) -> None:
        if (error := outer.exception()) is not None:
            future.set_exception(error)
        else:
            outer.result().add_done_callback(lambda inner: _settle(future, inner.result))

    nested.add_done_callback(follow)
    return future


def then(first: Future[T], start: Callable[[T], Future[U]]) -> Future[U]:
    return flatten(transform(first, start))


def gather(futures: Sequence[Future[T]]) -> Future[list[T]]:
    """All the results in order, or the first error, once every future is done."""
    gathered: Future[list[T]] = Future()
    waiting = list(futures)
    remaining = len(waiting)
    lock = threading.Lock()

    def count(_: Future[T]) -> None:
        nonlocal remaining
        with lock:
            remaining -= 1
            if remaining:
                return
        _settle(gathered, lambda: [future.result() for future in waiting])
        waiting.clear()  # A future keeps its callbacks, so this cycle would hold the results until a collection.

    for future in futures:
        future.add_done_callback(count)
    return gathered


def _settle(future: Future[T], compute: Callable[[], T]) -> None:
    try:
        result = compute()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)
