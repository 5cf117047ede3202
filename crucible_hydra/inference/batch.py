"""Many questions, read once into a scratch file and answered side by side, so that memory stays flat."""

import hashlib
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple

from crucible_hydra.errors import BudgetError, Interrupted
from crucible_hydra.inference.journal import Journal, Prediction
from crucible_hydra.inference.model import Model, is_refusal
from crucible_hydra.inference.questions import Question
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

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
    def __init__(self, model: Model, params: SamplingParams, questions: Iterable[Question], scratch: IO[bytes]) -> None:
        self._model, self._params, self._scratch = model, params, scratch
        self.count = 0
        self.columns: dict[Any, None] = {}
        whole = hashlib.sha256()
        request = repr((model.name, model.config.model.name, params))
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

    def answer(self, journal: Journal, on_progress: OnProgress) -> None:
        """The budget also covers what these rows cost before. After a signal, requests under way are kept first."""
        stopping, budget = threading.Event(), self._model.budget

        def stop() -> bool:
            stopping.set()
            return True

        if budget.limit:
            budget.limit -= journal.paid(item.key for item in self._items()).cost(budget.price) or 0.0
        with self._model, handling_signals(stop) as signals:
            requests = _OpenRequests(self._model, journal)
            for number, item in enumerate(self._items()):
                if _is_open(item, journal) and item.key not in requests.keys:
                    params = replace(self._params, seed=int.from_bytes(item.key[:4]) // 2)
                    if not requests.send(item, params, stopping):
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


class _OpenRequests:
    def __init__(self, model: Model, journal: Journal) -> None:
        self._model, self._journal = model, journal
        self._open: dict[Future[SampledSequence], _Item] = {}
        self.keys: set[bytes] = set()

    def send(self, item: _Item, params: SamplingParams, stopping: threading.Event) -> bool:
        """False when stopping, or if the budget cannot cover it even after the others have returned."""
        while not stopping.is_set():
            if len(self._open) < AT_ONCE:
                with suppress(BudgetError):
                    self._open[self._model.submit(item.question.prompt, params)] = item
                    self.keys.add(item.key)
                    return True
            if not self._open:
                break
            self.collect()
        return False

    def collect(self) -> None:
        """Waits for one at least. Answers are kept before any failure that came with them is raised."""
        done, _ = wait(self._open, return_when=FIRST_COMPLETED)
        for future in sorted(done, key=lambda one: one.exception() is not None):
            question, key = self._open.pop(future)
            if (error := future.exception()) and is_refusal(error):
                self._journal.put(key, Prediction(None, f"{REFUSED}: {error}"), Usage())
            else:
                sequence = future.result()
                text = self._model.chat.reply(question.prompt, sequence.tokens).content
                used = Usage(prefill=len(question.prompt), sample=len(sequence.tokens))
                self._journal.put(key, Prediction(text, None, sequence.stop_reason == "length"), used)
            self.keys.remove(key)
