"""Ctrl-C, SIGTERM and SIGHUP: the first asks for an orderly stop, and the second leaves at once."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from crucible_hydra.errors import Interrupted
from crucible_hydra.plugins.host import stopping

log = logging.getLogger(__name__)


@contextmanager
def handling_signals(stop: Callable[[], bool] = lambda: False) -> Iterator[list[int]]:
    """Yields the signals received. `stop` returns False when there is nothing to wind down."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if received and number == signal.SIGHUP:  # A closing terminal and its shell each send one.
            return
        received.append(number)
        if len(received) > 1 or not stop():
            raise Interrupted(number)
        stopping.set()
        # Logging takes locks that the interrupted code may hold.
        message = "Finishing the queued steps and saving. Press Ctrl-C again to leave at once."
        threading.Thread(target=log.warning, args=(message,), daemon=True).start()

    on_main_thread = threading.current_thread() is threading.main_thread()
    hangup = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # As under nohup.
    numbers = (signal.SIGINT, signal.SIGTERM, *hangup) if on_main_thread else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        if received:
            stopping.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)
