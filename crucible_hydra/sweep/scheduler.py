"""Keeps `sweep.parallel` trials going: as one ends, the next starts."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from crucible_hydra.errors import CrucibleError
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.plugins.sources import code_fingerprint
from crucible_hydra.redaction import redacted
from crucible_hydra.run.labels import LONGEST_NAME, short_name, short_value
from crucible_hydra.run.plan import make_plan
from crucible_hydra.run.record import sweep_folder
from crucible_hydra.spending.budget import Ledger
from crucible_hydra.spending.prices import Usage
from crucible_hydra.sweep.design import Design
from crucible_hydra.sweep.search import next_point
from crucible_hydra.sweep.state import SweepState
from crucible_hydra.sweep.trial import Ending, Trial
from crucible_hydra.training.steering import Requests

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        design: Design,
        state: SweepState,
        parent_run_id: str,
        shared_values: dict[str, Any],
        run: Callable[[Trial, Requests], Ending],
        stop_jobs: Callable[[], object],
    ) -> None:
        """`shared_values` are settings fixed for all trials. `stop_jobs` reaches trials in other processes."""
        self._design, self._state, self._run, self._stop_jobs = design, state, run, stop_jobs
        self._parent_run_id, self._shared_values = parent_run_id, shared_values
        self._active: dict[int, Requests] = {}
        self._ended: queue.SimpleQueue[tuple[FrozenTrial, Ending]] = queue.SimpleQueue()
        self.interrupted = False
        self.stopped_by_failure = self._exhausted = False
        self.endings: dict[int, Ending] = {}

    @property
    def outcomes(self) -> set[str]:
        return {ending.outcome for ending in self.endings.values()}

    def interrupt(self) -> bool:
        """Starts no more trials, and asks the running ones to save and stop."""
        self.interrupted = True
        for requests in list(self._active.values()):
            requests.interrupt()
        self._stop_jobs()
        return True

    def run(self) -> None:
        try:
            self._keep_going()
        except Exception:  # The running trials still need the service, to save.
            self.interrupt()
            while self._active:
                del self._active[self._ended.get()[0].number]
            raise

    def _keep_going(self) -> None:
        waiting = [trial for trial in self._state.trials if trial.state == TrialState.RUNNING]
        while True:
            while len(self._active) < self._design.first.sweep.parallel and not (self.interrupted or self._exhausted):
                trial = waiting.pop(0) if waiting else self._new_trial()
                if trial is None:
                    break
                self._start(trial)
            if not self._active:
                return
            self._finish(*self._ended.get())

    def _exhausts_sweep(self, trial: FrozenTrial, ending: Ending) -> bool:
        """Of the two budgets, the one with less left has stopped the trial. Its own stops that trial alone."""
        config = self._design.config(trial.params).with_values(self._shared_values)
        own, shared = config.trainer.budget_usd, config.sweep.budget_usd
        if own is None or shared is None:
            return shared is not None
        spent = sum(account.cost or 0.0 for account in Ledger(sweep_folder(config)).read().values())
        return shared - spent < own - (ending.cost_usd or 0.0)

    def _new_trial(self) -> FrozenTrial | None:
        trials, config, space = self._state.trials, self._design.first, self._design.space
        if len(trials) >= self._design.trial_count:
            return None
        mode = criterion_of(self._design.shared).mode
        return self._state.add(space, next_point(space, config.sweep.method, mode, config.seed, trials))

    def _start(self, frozen: FrozenTrial) -> None:
        try:
            config = self._design.config(frozen.params).with_values(self._shared_values)
            plan = make_plan(config, size_evaluation=False)
        except CrucibleError as error:  # A large space is checked at its extremes only.
            self._active[frozen.number] = Requests()
            self._ended.put((frozen, Ending("failed", error=str(error))))
            return
        live = self._state.live(frozen.number)
        live.set_user_attr("code", code_fingerprint(self._design.first.flatten()))
        live.set_user_attr("train_tokens", plan.training.train)
        live.set_user_attr("token_usd", plan.method.cost(Usage(train=1)))
        trial = Trial(
            number=frozen.number,
            name=self._run_name(frozen),
            parent_run_id=self._parent_run_id,
            config=config,
            overridden=config.overridden,
            ranked=plan.method.held_out is not None,
        )
        requests = self._active[frozen.number] = Requests()
        if self.interrupted:
            requests.interrupt()
        log.info("Trial %d started: %s", trial.number, self._name(frozen))
        threading.Thread(target=self._run_to_end, args=(frozen, trial, requests), daemon=True).start()

    def _run_to_end(self, frozen: FrozenTrial, trial: Trial, requests: Requests) -> None:
        try:
            ending = self._run(trial, requests)
        except BaseException as error:  # Even SystemExit, or the sweep would wait for this trial for ever.
            ending = Ending("failed", error=f"{type(error).__name__}: {error}")
        self._ended.put((frozen, ending))

    def _finish(self, trial: FrozenTrial, ending: Ending) -> None:
        """A trial that the budget, a signal or a fault stopped stays open, and the next attempt resumes it."""
        del self._active[trial.number]
        self.endings[trial.number] = ending
        if ending.outcome in ("completed", "stopped", "early_stopped"):
            self._state.end(trial.number, TrialState.COMPLETE, ending.metrics)
        elif ending.outcome in ("pruned", "unusable"):
            self._state.end(trial.number, TrialState.PRUNED if ending.outcome == "pruned" else TrialState.FAIL)
        elif ending.outcome == "budget":
            self._exhausted |= self._exhausts_sweep(trial, ending)
        if ending.error:
            log.error("Trial %d failed (%s). %s", trial.number, self._name(trial), ending.error)
            if self._design.first.sweep.stop_on_failure and not self.interrupted:
                self.stopped_by_failure = self.interrupt()
        else:
            criterion = criterion_of(self._design.shared)
            found = criterion.value(ending.metrics)
            value = "" if found is None else f", {criterion.metric} {found:.4f}"
            words = {"budget": "stopped by the budget", "early_stopped": "stopped early"}
            log.info("Trial %d %s%s", trial.number, words.get(ending.outcome, ending.outcome), value)

    def _run_name(self, trial: FrozenTrial) -> str:
        """The values come first, since the MLflow UI shows only the start of a name."""
        settings = self._design.space.settings(trial.params)
        values, keys = ", ".join(map(short_value, settings.values())), ", ".join(settings)
        return redacted(f"{trial.number}: {values} ({keys})")[:LONGEST_NAME] if settings else self._name(trial)

    def _name(self, trial: FrozenTrial) -> str:
        return redacted(short_name(self._design.space.settings(trial.params))) or f"trial {trial.number}"
