"""`retrieve_futures`: one poll that says which of a sampler's requests have ended, and acknowledges earlier ones."""

import logging
import threading
import time
from concurrent.futures import Future

import httpx

from crucible_hydra.errors import CrucibleError
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.http.polling import Channel
from crucible_hydra.tinker.http.transport import Request, without_nulls

SHORTEST_EMPTY_POLL_S = 0.5

log = logging.getLogger(__name__)


class CompletionFeed:
    """Its thread runs only while a request is awaited or something is left to acknowledge.

    The route shows neither pauses nor lost requests. So when a long poll brings nothing, the oldest request is
    fetched by its own id, and when the route fails for good, all are.
    """

    def __init__(self, channel: Channel, sampling_session_id: str) -> None:
        self._channel = channel
        self._target = {"type": "sampling_session", "sampling_session_id": sampling_session_id, "cloned_sampler_id": 0}
        self._cursor = self._acknowledged = 0
        self._awaited: dict[str, Future[None] | None] = {}  # None for one that is fetched without having ended.
        self._ended_early: set[str] = set()  # News of a request can overtake its receipt.
        self._retrieved: set[str] = set()
        self._polling = False
        self._lock = threading.Lock()

    def worth_fetching(self, request_id: str) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if request_id in self._ended_early:
                future.set_result(None)
            else:
                self._awaited[request_id] = future
                self._ensure_polling()
        return future

    def forget(self, request_id: str, *, retrieved: bool) -> None:
        """The server may drop a result that was `retrieved`."""
        with self._lock:
            self._awaited.pop(request_id, None)
            self._ended_early.discard(request_id)
            if retrieved:
                self._retrieved.add(request_id)
                self._ensure_polling()

    def _ensure_polling(self) -> None:
        if not self._polling:
            self._polling = True
            threading.Thread(target=self._run, name="tinker-completions", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._lock:
                waiting, retrieved = bool(self._awaited), set(self._retrieved)
                self._polling = bool(waiting or retrieved or self._cursor != self._acknowledged)
                if not self._polling:
                    return
            for future in self._poll(waiting, retrieved):
                if future is not None:
                    future.set_result(None)

    def _poll(self, waiting: bool, retrieved: set[str]) -> list[Future[None] | None]:
        """Returns the futures of the requests to fetch now."""
        body = without_nulls(
            target=self._target,
            prev_cursor=self._cursor,
            timeout=None if waiting else 0,
            retrieved_request_ids=sorted(retrieved),
        )
        asked = time.monotonic()
        try:
            news = self._channel.call(Request.json("retrieve_futures", body, timeout_s=45, answers=(408,)), self._read)
        except CrucibleError as error:
            log.debug("Samples are polled one by one, since retrieve_futures failed: %s", error)
            with self._lock:
                self._acknowledged, self._retrieved = self._cursor, set()
                return [self._awaited.pop(request_id) for request_id in list(self._awaited)]
        ended = {completion.request_id for completion in news.completions}
        with self._lock:
            self._acknowledged, self._cursor = self._cursor, news.cursor
            self._ended_early |= ended - self._awaited.keys() - self._retrieved
            self._retrieved -= retrieved
            ready = [self._awaited.pop(request_id) for request_id in ended & self._awaited.keys()]
            if waiting and not ended and (oldest := next(iter(self._awaited), None)):
                ready, self._awaited[oldest] = [self._awaited[oldest]], None
        if waiting and not any(ready) and not ended:  # A server that does not hold polls open gets no tight loop.
            self._channel.closed.wait(asked + SHORTEST_EMPTY_POLL_S - time.monotonic())
        return ready

    def _read(self, response: httpx.Response) -> replies.Completions:
        if response.status_code == 408:
            return replies.Completions(completions=[], cursor=self._cursor)
        return replies.reader(replies.Completions)(response)
