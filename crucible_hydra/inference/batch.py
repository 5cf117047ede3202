"""Many questions, read once into a scratch file and answered side by side, so that memory stays flat."""

import hashlib
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import IO, Any, NamedTuple

from crucible_hydra.errors import ConfigError, Interrupted
from crucible_hydra.inference.journal import Journal, Prediction
from crucible_hydra.inference.questions import Question
from crucible_hydra.inference.responder import Responder, most_usage
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.failures import RequestFailedError, StatusError
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

AT_ONCE = 64
"""Also the most answers that a kill can lose."""
RECORD_EVERY_S = 30.0
OVER_BUDGET = "the budget ran out before this row"
REFUSED = "the service refused it"
_FAULTS_OF_ONE_REQUEST = (400, 413, 422)

OnProgress = Callable[[int, int], object]


class _Item(NamedTuple):
    question: Question
    key: bytes
    """Stands for the weights, the prompt and the sampling settings, and so for the answer."""


class Batch:
    def __init__(
        self, responder: Responder, params: SamplingParams, questions: Iterable[Question], scratch: IO[bytes]
    ) -> None:
        self._responder, self._params, self._scratch = responder, params, scratch
        self.count = 0
        self.columns: dict[Any, None] = {}
        whole = hashlib.sha256()
        request = repr((responder.name, responder.config.model.name, params))
        for self.count, question in enumerate(questions, 1):
            draw = self.count if params.temperature else 0  # Greedy answers to equal prompts are paid for once.
            key = hashlib.sha256(f"{request}{question.prompt}{draw}".encode()).digest()
            pickle.dump(_Item(question, key), scratch)
            self.columns |= dict.fromkeys(question.row)
            whole.update(key)
        self.digest = whole.hexdigest()

    def rows(self) -> Iterator[Mapping[Any, Any]]:
        return (item.question.row for item in self._items())

    def predictions(self, journal: Journal) -> Iterator[Prediction]:
        for question, key in self._items():
            yield (
                Prediction(None, question.problem)
                if question.problem
                else journal.get(key) or Prediction(None, OVER_BUDGET)
            )

    def remaining(self, journal: Journal) -> tuple[int, Usage]:
        """How many rows are still to be asked, and the most that they can use."""
        count = prefill = 0
        for item in self._items():
            if _is_open(item, journal):
                count, prefill = count + 1, prefill + len(item.question.prompt)
        return count, Usage(prefill=prefill, sample=count * self._params.max_tokens)

    def answer(self, journal: Journal, budget_usd: float | None, on_progress: OnProgress) -> None:
        """The budget covers all that the journal holds. After a signal, the requests under way are kept first."""
        stopping = threading.Event()

        def stop() -> bool:
            stopping.set()
            return True

        with self._responder.open() as session, handling_signals(stop) as signals:
            flight = _Flight(self._responder, session, journal, budget_usd)
            for number, item in enumerate(self._items()):
                if _is_open(item, journal) and item.key not in flight.keys:
                    params = replace(self._params, seed=int.from_bytes(item.key[:4]) // 2)
                    if not flight.make_room(most_usage(item.question.prompt, params)) or stopping.is_set():
                        break
                    flight.send(item, params)
                on_progress(number + 1 - len(flight.keys), self.count)
            else:
                number = self.count
            while flight.keys:
                flight.collect()
                on_progress(number - len(flight.keys), self.count)
        if signals:
            raise Interrupted(signals[0], "Interrupted. Repeat the command to continue; the answers so far are kept.")

    def _items(self) -> Iterator[_Item]:
        """Several of these may be read in turns."""
        position = 0
        for _ in range(self.count):
            self._scratch.seek(position)
            item = pickle.load(self._scratch)  # Our own unnamed file, which nobody else can write.
            position = self._scratch.tell()
            yield item


def check_budget(budget_usd: float | None, responder: Responder) -> None:
    if budget_usd is not None and not budget_usd > 0:
        raise ConfigError(f"A budget of {budget_usd} allows nothing. Give a positive number of dollars.")
    if budget_usd and Usage(prefill=1, sample=1).cost(responder.price) is None:
        raise ConfigError(
            f"A budget needs prices, and those of {responder.config.model.name} are not known. "
            "Add model.price.prefill=USD model.price.sample=USD, per million tokens."
        )


def _is_open(item: _Item, journal: Journal) -> bool:
    return not item.question.problem and not journal.get(item.key)


class _Flight:
    """The requests under way. Each counts at its longest until it returns."""

    def __init__(self, responder: Responder, session: Session, journal: Journal, budget_usd: float | None) -> None:
        self._responder, self._session, self._journal, self._budget_usd = responder, session, journal, budget_usd
        self._paid_before = journal.paid()
        self._open: dict[Future[list[SampledSequence]], tuple[bytes, Usage]] = {}
        self._recorded_at = time.monotonic()
        self.keys: set[bytes] = set()

    def make_room(self, most: Usage) -> bool:
        """False if the budget cannot cover that even after the others have returned."""
        while self._open and (len(self._open) >= AT_ONCE or not self._affords(most)):
            self.collect()
        return self._affords(most)

    def send(self, item: _Item, params: SamplingParams) -> None:
        self._responder.budget.hold(most := most_usage(item.question.prompt, params))
        self._open[self._session.sample(item.question.prompt, params)] = item.key, most
        self.keys.add(item.key)

    def collect(self) -> None:
        """Waits for one at least. Answers are kept before any failure that came with them is raised."""
        done, _ = wait(self._open, return_when=FIRST_COMPLETED)
        for future in sorted(done, key=lambda one: one.exception() is not None):
            key, most = self._open.pop(future)
            prediction, used = self._outcome(future, most)
            self._responder.budget.settle(most, used)
            self._journal.put(key, prediction, used)
            self.keys.remove(key)
        if time.monotonic() - self._recorded_at > RECORD_EVERY_S:
            self._responder.record()
            self._recorded_at = time.monotonic()

    def _outcome(self, future: Future[list[SampledSequence]], most: Usage) -> tuple[Prediction, Usage]:
        try:
            sequence = future.result()[0]
        except (RequestFailedError, StatusError) as error:
            if isinstance(error, StatusError) and error.status not in _FAULTS_OF_ONE_REQUEST:
                raise
            return Prediction(None, f"{REFUSED}: {error}"), Usage()
        text = self._responder.chat.decode_answer(sequence.tokens)
        return Prediction(text, None, sequence.stop_reason == "length"), replace(most, sample=len(sequence.tokens))

    def _affords(self, most: Usage) -> bool:
        usage = self._paid_before + self._responder.budget.used + most
        return self._budget_usd is None or (usage.cost(self._responder.price) or 0.0) <= self._budget_usd
