"""Background work that never keeps the process alive, and ways to join its futures."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_IDLE_S = 5.0


class Workers:
    """Runs tasks in order on up to `limit` threads. Unlike a ThreadPoolExecutor's, they are not joined at exit."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._unstarted = limit
        self._idle = 0
        self._tasks: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._tasks.append(partial(_settle, future, task))
            self._changed.notify()
            short_handed = len(self._tasks) > self._idle and self._unstarted > 0
            self._unstarted -= short_handed
        if short_handed:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while task := self._next_task():
            task()
            del task  # An idle thread must not keep a batch alive.

    def _next_task(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks, _IDLE_S)
            self._idle -= 1
            if self._tasks:
                return self._tasks.popleft()
            self._unstarted += 1
            return None


class Allowance:
    """Limits the total size of the work under way. What is larger than the limit goes alone."""

    def __init__(self, limit: int) -> None:
        self._limit, self._taken, self._changed = limit, 0, threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= self._limit)
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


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
