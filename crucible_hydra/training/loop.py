"""The training loop. It queues work ahead of the results, and finishes it in the order that it was queued."""

import math
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from crucible_hydra.errors import CrucibleError, DivergedError, PluginError, ServiceError
from crucible_hydra.plugins.host import PluginInterruptedError
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tracking.claim import ClaimLostError
from crucible_hydra.training.inspections import Finish, Inspections
from crucible_hydra.training.steering import Outcome, SaveRequest
from crucible_hydra.training.updates import Updates


class TrainingLoop:
    def __init__(self, updates: Updates, inspections: Inspections, afterwards: Usage) -> None:
        """`afterwards` is work that the budget must still cover once the loop has ended."""
        self._updates, self._inspections, self._afterwards = updates, inspections, afterwards
        self._schedule, self._steering, self._budget = updates.schedule, updates.steering, updates.budget
        self._lookahead = self._schedule.lookahead
        self._queued: deque[tuple[int, Finish]] = deque()
        self._step = updates.totals.step
        """The last that was queued."""

    def run(self) -> Outcome:
        first = self._step
        try:
            return self._run(first)
        except PluginError as error:
            # The steps so far are paid for and sound, whatever the user's code has done since.
            self._save_after_failure(first)
            if isinstance(error, PluginInterruptedError):
                return "interrupted"
            raise

    def _run(self, first: int) -> Outcome:
        if first == 0:
            if not self._reserve(1, self._inspections.usage):
                return "budget"
            self._queue(0, self._inspections.queue(0))
            self._finish_through(0 - self._lookahead)
        while not (outcome := self._steering.outcome_at(self._step)):
            if not self._reserve(step := self._step + 1):
                outcome = "budget"
                break
            self._queue_update(step, first)
            if self._schedule.evaluates(step):
                self._queue(step, self._inspections.queue(step, [SaveRequest(None)] * self._schedule.saves(step)))
            self._finish_through(step - self._lookahead)
            self._act_on_scores(step)
            self._queue_requested_saves(step)
        self._close(self._step, save=self._step > first and outcome != "pruned")
        return outcome

    def _queue(self, step: int, finishes: Iterable[Finish]) -> None:
        self._queued.extend((step, finish) for finish in finishes)

    def _queue_update(self, step: int, first: int) -> None:
        try:
            self._queue(step, [self._updates.queue(step)])
        except Exception as error:
            self._finish_through(step - 1)
            if not isinstance(error, ServiceError | DivergedError | ClaimLostError | PluginError):
                self._save_after_failure(first)
            raise
        self._step = step

    def _save_after_failure(self, first: int) -> None:
        with suppress(CrucibleError, OSError):
            self._close(self._step, save=self._step > first)

    def _finish_through(self, step: int) -> None:
        while self._queued and self._queued[0][0] <= step:
            self._queued.popleft()[1]()

    def _act_on_scores(self, step: int) -> None:
        """Scores are recorded as they arrive, but are acted on only at an evaluation."""
        if self._schedule.evaluates(step):
            if self._steering.needs_scores:
                self._inspections.collect_scores(wait_through_step=step - 1)
            self._steering.deliver(step - 1)
        self._inspections.collect_scores()

    def _queue_requested_saves(self, step: int) -> None:
        while self._steering.requests.saves:
            self._queue(step, self._inspections.queue(step, [self._steering.requests.saves.popleft()]))

    def _reserve(self, step: int, extra: Usage | None = None) -> bool:
        """Any step may turn out to be the last, so each needs room for a closing evaluation."""
        usage = self._updates.learner.usage(step) + self._inspections.usage + self._afterwards + (extra or Usage())
        if self._budget.reserve(usage):
            return True
        # Generations are held at their longest, and which of them have ended by now is a matter of timing.
        self._inspections.collect_scores(wait_through_step=math.inf)
        return self._budget.reserve(usage)

    def _close(self, step: int, *, save: bool) -> None:
        if save:
            self._queue(step, self._inspections.queue(step, [SaveRequest(None)]))
        while True:
            self._finish_through(step)
            self._inspections.collect_scores(wait_through_step=step)
            self._steering.deliver(step)
            if not (save and self._steering.requests.saves):
                return
            self._queue_requested_saves(step)
