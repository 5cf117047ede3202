"""The simplest kind of learner: a batch's cost is known beforehand, and its only result is a loss."""

from collections.abc import Callable, Sequence
from typing import Protocol

from crucible_hydra.data.batches import Batches
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult


class Objective(Protocol):
    def usage(self, rows: Sequence[int]) -> Usage:
        """The tokens that `queue` sends for these rows."""

    def queue(self, session: Session, rows: Sequence[int]) -> Callable[[], float]:
        """Queue the work that leaves this batch's gradient on the service. Returns a function that awaits the loss."""


class ObjectiveLearner(Learner):
    def __init__(self, objective: Objective, batches: Batches, session: Session, budget: Budget) -> None:
        self._objective, self._batches, self._session, self._budget = objective, batches, session, budget

    def usage(self, step: int) -> Usage:
        return self._objective.usage(self._batches.rows(step).tolist())

    def queue(self, step: int) -> QueuedStep:
        self._budget.charge(usage := self.usage(step))
        loss = self._objective.queue(self._session, self._batches.rows(step).tolist())
        return QueuedStep(usage, lambda: StepResult(loss()))
