"""Many questions, read once into a scratch file and answered side by side, so that memory stays flat."""

import hashlib
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import IO, Any, NamedTuple

from crucible_hydra.errors import Interrupted
from crucible_hydra.inference.journal import Journal
from crucible_hydra.inference.model import Model
from crucible_hydra.inference.prediction import Prediction, Predictor
from crucible_hydra.inference.questions import Question
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.failures import is_refusal
from crucible_hydra.tinker.threads import Workers

AT_ONCE = 64
"""Also the most answers that a kill can lose."""
OVER_BUDGET = "the budget ran out before this row"
REFUSED = "the service refused it"

OnProgress = Callable[[int, int], object]


class _Item(NamedTuple):
    question: Question
    key: bytes
    """Stands for the weights, the prompt and the sampling settings, and so for the answer."""


class Batch:
    """The questions of one `predict` job. With several samples, each is repeated that many times."""

    def __init__(self, predictor: Predictor, questions: Iterable[Question], scratch: IO[bytes]) -> None:
        self.predictor, self._scratch = predictor, scratch
        self.count = 0
        self.columns: dict[Any, None] = {}
        whole, request = hashlib.sha256(), predictor.identity
        asked = (
            one._replace(number=n) for n, one in enumerate(questions) for _ in range(predictor.options.samples or 1)
        )
        for self.count, question in enumerate(asked, 1):
            draw = self.count if predictor.params.temperature else 0  # Greedy answers to equal prompts are paid once.
            # Tools and agents may read any column.
            columns = question.case.columns if question.case and predictor.model.episodes else ""
            key = hashlib.sha256(f"{request}{question.prompt}{draw}{columns}".encode()).digest()
            pickle.dump(_Item(question, key), scratch)
            self.columns |= dict.fromkeys(question.row)
            whole.update(key)
        self.digest = whole.hexdigest()

    def questions(self) -> Iterator[Question]:
        return (item.question for item in self._items())

    def rows(self) -> Iterator[Mapping[Any, Any]]:
        return (item.question.row for item in self._items())

    def keys(self) -> Iterator[bytes]:
        return (item.key for item in self._items())

    def predictions(self, journal: Journal) -> Iterator[Prediction]:
        for question, key in self._items():
            found = Prediction(None, question.problem) if question.problem else journal.get(key)
            yield found or Prediction(None, OVER_BUDGET)

    def remaining(self, journal: Journal) -> tuple[int, Usage]:
        """How many are still to be asked, and the most that they can use."""
        count, most = 0, Usage()
        for item in self._items():
            if _is_open(item, journal):
                count, most = count + 1, most + self.predictor.most(item.question.prompt)
        return count, most

    def answer(self, journal: Journal, on_progress: OnProgress, stopping: threading.Event | None = None) -> None:
        """The budget also covers what these rows cost before. After a signal, requests under way are kept first."""
        model, stopped = self.predictor.model, stopping or threading.Event()

        def stop() -> bool:
            stopped.set()
            return True

        model.record_earlier(journal.unrecorded())
        journal.note_recorded()
        if not any(_is_open(item, journal) for item in self._items()):
            return
        if model.budget.limit:
            model.budget.limit -= journal.paid().cost(model.budget.price) or 0.0
        with _OpenRequests(self.predictor, journal) as requests, model, handling_signals(stop) as signals:
            for number, item in enumerate(self._items()):
                if _is_open(item, journal) and item.key not in requests.keys and not requests.send(item, stopped):
                    break
                on_progress(number + 1 - len(requests.keys), self.count)
            else:
                number = self.count
            while requests.keys:
                requests.collect()
                on_progress(number - len(requests.keys), self.count)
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


def _is_open(item: _Item, journal: Journal) -> bool:
    return not item.question.problem and not journal.get(item.key)


class _Request(NamedTuple):
    key: bytes
    most: Usage
    model: Model
    reported: Usage
    """What MLflow had been told when this was sent."""


class _OpenRequests:
    """The rows being answered. Each reserves its largest possible cost, so the budget never stops one half way."""

    def __init__(self, predictor: Predictor, journal: Journal) -> None:
        self._predictor, self._model, self._journal = predictor, predictor.model, journal
        self._open: dict[Future[Prediction], _Request] = {}
        self._workers = Workers("predict", AT_ONCE)
        self.keys: set[bytes] = set()

    def __enter__(self) -> "_OpenRequests":
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.note_recorded()  # The model has told MLflow its total by now.

    def send(self, item: _Item, stopping: threading.Event) -> bool:
        """False when stopping, or if the budget cannot cover it even after the others have returned."""
        budget, case = self._model.budget, item.question.case
        assert case
        most, reported = self._predictor.most(case.prompt_tokens), budget.reported
        while stopping.is_set() or len(self._open) >= AT_ONCE or not budget.hold_within_limit(most):
            if stopping.is_set() or not self._open:
                return False
            self.collect()
        if budget.reported is not reported:
            self._journal.note_recorded()
        model = self._model.counted_apart()
        params = replace(self._predictor.params, seed=int.from_bytes(item.key[:4]) // 2)
        sent = self._workers.submit(lambda: self._predictor(model, case, params))
        self._open[sent] = _Request(item.key, most, model, reported)
        self.keys.add(item.key)
        return True

    def collect(self) -> None:
        """Waits for one at least. Answers are kept before any failure that came with them is raised."""
        done, _ = wait(self._open, return_when=FIRST_COMPLETED)
        for future in sorted(done, key=lambda one: one.exception() is not None):
            key, most, model, reported = self._open.pop(future)
            self._model.budget.settle(most, used := model.budget.total)
            error = future.exception()
            found = Prediction(None, f"{REFUSED}: {error}") if error and is_refusal(error) else future.result()
            self._journal.put(key, found, used, recorded=self._model.budget.reported is not reported)
            self.keys.remove(key)
