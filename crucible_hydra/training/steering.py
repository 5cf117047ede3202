"""Decides where a run stops and saves, from its results and from requests on any thread."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

from crucible_hydra.checkpoints.saving import check_label
from crucible_hydra.errors import CheckpointError
from crucible_hydra.events import Evaluated
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.training.callbacks import Callback
from crucible_hydra.training.schedule import Schedule

Outcome = Literal["completed", "stopped", "early_stopped", "pruned", "budget", "interrupted"]


@dataclass(frozen=True)
class SaveRequest:
    label: str | None
    saved: Future[Checkpoint] = field(default_factory=Future)


class Requests:
    """Stops and saves that were asked for, from any thread. Callbacks get this as their `Control`."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.saves: deque[SaveRequest] = deque()
        self._unanswered: set[Future[Checkpoint]] = set()
        self._labels: set[str] = set()
        self._served = self._closed = False
        self._lock = threading.Lock()

    def stop(self, outcome: Outcome = "stopped") -> None:
        self.outcome = self.outcome or outcome

    def interrupt(self) -> bool:
        """Stop for a signal or the `stop` command. Returns False when no loop is running that could do so."""
        self.stop("interrupted")
        return self._served

    @contextmanager
    def being_served(self) -> Iterator[None]:
        self._served = True
        try:
            yield
        finally:
            self._served = False
            self.close()

    def save_checkpoint(self, name: str | None = None) -> Future[Checkpoint]:
        request = SaveRequest(name)
        with self._lock:
            if self._closed:
                raise CheckpointError("This run has ended and saved its last step. Ask for checkpoints while it runs.")
            if name is not None:
                check_label(name)
                if name in self._labels:
                    raise CheckpointError(f"This run already has a checkpoint named {name!r}. Choose another name.")
                self._labels.add(name)
            self._unanswered.add(request.saved)
            request.saved.set_running_or_notify_cancel()
            request.saved.add_done_callback(self._unanswered.discard)
            self.saves.append(request)
        return request.saved

    def reserve_labels(self, labels: Iterable[str]) -> None:
        with self._lock:
            self._labels.update(labels)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for saved in list(self._unanswered):
            saved.set_exception(CheckpointError("The run ended before this checkpoint could be saved."))


class StoppingRule(Protocol):
    outcome: ClassVar[Outcome]

    def wants_stop(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Sees the ranking metrics of each periodic evaluation, in order, and all of them again after a resume."""


class EarlyStopping:
    outcome: ClassVar[Outcome] = "early_stopped"

    def __init__(self, patience: int, criterion: Criterion) -> None:
        self._patience, self._criterion = patience, criterion
        self._best = criterion.key({})
        self._since_best = 0

    def wants_stop(self, step: int, metrics: Mapping[str, float]) -> bool:
        key = self._criterion.key(metrics)
        self._since_best = 0 if key < self._best else self._since_best + 1
        self._best = min(self._best, key)
        return self._since_best >= self._patience


class Steering:
    """A stop lands on a step that follows from the step that caused it, so timing cannot move it."""

    def __init__(
        self,
        schedule: Schedule,
        criterion: Criterion,
        immediate: Sequence[str],
        requests: Requests,
        callbacks: Sequence[Callback],
        rules: Sequence[StoppingRule],
    ) -> None:
        """`immediate` are the held-out metrics that need no generation."""
        self.requests, self.callbacks = requests, callbacks
        self._schedule = schedule
        self.criterion, self._metric = criterion, criterion.metric
        self._awaiting_scores: dict[int, Mapping[str, float]] = {}
        patience = schedule.config.trainer.patience
        self._rules = [*rules, EarlyStopping(patience, criterion)] if patience else list(rules)
        self._scored = self._metric != "train/loss" and self._metric.rpartition("/")[2] not in immediate
        self._end: tuple[int, Outcome] = (schedule.total_steps, "completed")
        self._undelivered: deque[Evaluated] = deque()

    @property
    def needs_scores(self) -> bool:
        """Whether anything could act on a scorer's result, so that the run must wait for it at the next evaluation."""
        listens = any(type(callback).on_evaluation is not Callback.on_evaluation for callback in self.callbacks)
        return listens or (self._scored and bool(self._rules))

    def outcome_at(self, step: int) -> Outcome | None:
        last_step, outcome = self._end
        return outcome if step >= last_step else self.requests.outcome

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step's scores come after its other metrics, one of which may break their ties."""
        if not (self._rules and self._schedule.is_periodic_evaluation(step)):
            return
        metrics = {**self._awaiting_scores.pop(step, {}), **metrics}
        if self._metric not in metrics:
            self._awaiting_scores[step] = metrics
            return
        landing = self._schedule.landing(step, scored=self._scored)
        for rule in self._rules:
            if landing < self._end[0] and rule.wants_stop(step, metrics):
                self._end = (landing, rule.outcome)

    def hold(self, event: Evaluated) -> None:
        self._undelivered.append(event)

    def deliver(self, through_step: int) -> None:
        while self._undelivered and self._undelivered[0].step <= through_step:
            event = self._undelivered.popleft()
            for callback in self.callbacks:
                callback.on_evaluation(event, self.requests)
