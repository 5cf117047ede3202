"""Lets episodes outlast the end of their worker, as when another episode's tool crashes it."""

import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from crucible_hydra.errors import PluginError
from crucible_hydra.plugins.host import Host, PluginInterruptedError, PluginTimeoutError, ProcessEndedError

T = TypeVar("T")
Call = Callable[[Callable[[], bool]], Any]
"""Makes a call in the worker and returns its result. Its argument says whether the call is still wanted."""

_retrying = threading.Lock()


class Instance:
    """A handle on one episode's environment in the worker, which frees it once the handle has been dropped."""

    def __init__(self, host: Host, finished: deque[str], wanted: Callable[[], bool]) -> None:
        self.key, self._host, self._wanted = uuid.uuid4().hex, host, wanted
        self._restarts, self._history = host.restarts, list[tuple[Call, Any]]()
        weakref.finalize(self, finished.append, self.key)

    @property
    def is_lost(self) -> bool:
        return self._restarts != self._host.restarts

    def call(self, call: Call, *, changes_it: bool = True) -> Any:
        attempt = partial(call, self._wanted)
        try:
            result = attempt()
        except PluginError as error:
            result = retry(attempt, error, [self])
        if changes_it:
            self._history.append((call, result))
        return result

    def rebuild(self) -> None:
        """Repeats its calls in the new worker. If a result differs, the episode's transcript no longer fits it."""
        self._restarts = self._host.restarts
        if any(call(lambda: True) != result for call, result in self._history):
            raise PluginError(
                "A call that hung or crashed ended the environment's process, and an episode that was played again "
                "in a new one gave other results. Fix that call, or make the environment depend only on its row."
            )


def retry(attempt: Callable[[], T], error: PluginError, instances: Sequence[Instance]) -> T:
    """Makes a failed attempt again if the worker's end may be why it failed, and otherwise raises the error.

    Retries take turns, so one that ends the worker again was the cause.
    """
    if not (isinstance(error, ProcessEndedError) or _lacked_an_instance(error, instances)):
        raise error
    with _retrying:
        while True:
            try:
                for instance in instances:
                    if instance.is_lost:
                        instance.rebuild()
                return attempt()
            except PluginError as again:
                if not _lacked_an_instance(again, instances):
                    raise


def _lacked_an_instance(error: PluginError, instances: Sequence[Instance]) -> bool:
    was_cut_short = isinstance(error, PluginTimeoutError | PluginInterruptedError | ProcessEndedError)
    return not was_cut_short and any(instance.is_lost for instance in instances)
