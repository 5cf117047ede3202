"""A sweep from its overrides to its report. Hydra's `-m` arrives here through the shim in hydra_plugins."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from crucible_hydra.checkpoints.services import Endpoint, Services
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config.keys import differences
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import BudgetError, ConfigError, CrucibleError, Interrupted
from crucible_hydra.run.checks import fingerprints
from crucible_hydra.run.plan import Plan
from crucible_hydra.run.record import ranking_of, sweep_folder
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.run.start import models_of
from crucible_hydra.sweep.conclusion import Conclusion
from crucible_hydra.sweep.design import Design
from crucible_hydra.sweep.launching import Launching, check_launcher, is_in_process
from crucible_hydra.sweep.scheduler import Scheduler
from crucible_hydra.sweep.state import SweepState
from crucible_hydra.sweep.trial import Ending, Trial, run_trial, stop_file
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import ownership_tags, owning
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.budget import Budget, Ledger
from crucible_hydra.training.steering import Requests

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    config: Config
    report: dict[str, Any]
    shortfall: CrucibleError | Interrupted | None
    """Why not every trial ended well, to raise once the report is shown."""


def sweep(
    arguments: Sequence[str], *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
) -> SweepResult:
    user_conf = next((source.path for source in config.hydra.runtime.config_sources if source.provider == "user"), None)
    design = Design.of(checking_composer(user_conf), [*config.hydra.overrides.hydra, *arguments])
    check_launcher(config.hydra.launcher, design.first)
    plan = design.check()
    for warning in plan.warnings:
        log.warning("%s", warning)
    launching = None
    if not is_in_process(config.hydra.launcher):
        launching = Launching(Plugins.instance().instantiate_launcher(hydra_context, task_function, config))
    return Sweep(design, plan, launching).run()


class Sweep:
    def __init__(self, design: Design, plan: Plan, launching: Launching | None) -> None:
        self._design, self._plan, self._launching = design, plan, launching
        self._name = design.first.sweep.name or f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:19]
        self._config = design.first.with_values({"sweep.name": self._name})
        self._folder = sweep_folder(self._config)
        self._services = Services(self._config.weights_dir, self._config.service)

    def run(self) -> SweepResult:
        config = self._config
        with owning(self._folder, f"Sweep {self._name}"), self._services:
            state = SweepState(self._folder, config)
            self._require_same_design(state)
            self._endpoints()
            store = Store(config.output_dir, config.tracking.uri, create=True)
            parent = self._parent_run(store, state)
            with owning(store.run_folder(parent.id), f"Sweep {self._name}"):
                recorder = Recorder(store.connection, parent, store.run_folder(parent.id))
                recorder.describe(ownership_tags(store.output_dir), self._design.space.identity())
                recorder.status("RUNNING")
                recorder.start()
                outcome = "interrupted"
                try:
                    result = self._run_trials(state, store, parent, recorder)
                    outcome = _outcome(result.shortfall)
                    return result
                except Exception:
                    outcome = "failed"
                    raise
                finally:
                    recorder.describe({Tag.OUTCOME: outcome})
                    recorder.status({"completed": "FINISHED", "failed": "FAILED"}.get(outcome, "KILLED"))
                    recorder.close(1.0 if outcome == "interrupted" else None)

    def _run_trials(self, state: SweepState, store: Store, parent: Run, recorder: Recorder) -> SweepResult:
        log.info(
            "Sweep %s: %d trials. The same command with sweep.name=%s continues it.",
            self._name,
            self._design.trial_count,
            self._name,
        )
        test_budget = self._test_budget()
        shared = {"sweep.name": self._name, "model.template_date": state.header["template_date"]}
        scheduler = Scheduler(self._design, state, parent.id, shared, self._run_trial)
        with ExitStack() as stack:
            if self._launching:
                stack.enter_context(self._launching.started(self._config, self._endpoints()))
            signals = stack.enter_context(handling_signals(lambda: self._interrupt(scheduler)))
            scheduler.run()
        conclusion = Conclusion(
            config=self._config,
            space=self._design.space,
            objective=ranking_of(self._plan.method),
            store=store,
            services=self._services,
            parent=parent,
            recorder=recorder,
            folder=self._folder,
            test_budget=test_budget,
            trials=state.trials,
            failed={number for number, ending in scheduler.endings.items() if ending.error},
        )
        interrupted = bool(signals) or "interrupted" in scheduler.outcomes
        over_budget = "budget" in scheduler.outcomes or (not interrupted and not conclusion.settle())
        conclusion.record()
        report = conclusion.report()
        failures = sum(trial["state"] == "failed" for trial in report["trials"])
        again = f"Run the same command with sweep.name={self._name}"
        shortfall: CrucibleError | Interrupted | None = None
        if interrupted:
            shortfall = Interrupted(signals[0] if signals else 2, f"Interrupted. {again} to continue.")
        elif failures:
            shortfall = CrucibleError(
                f"{failures} of {len(state.trials)} trials failed. {again} to retry any that can be."
            )
        elif over_budget:
            shortfall = BudgetError(f"Stopped by the budget. {again} and a higher budget to continue.")
        return SweepResult(self._config, report, shortfall)

    def _endpoints(self) -> dict[str, Endpoint]:
        """The local service, by the models that it holds. It is started on the first call."""
        config = self._plan.method.config
        models = models_of(config, self._plan.method.materials.weights)
        return dict.fromkeys(models, self._services.endpoint(config, *models)) if config.service.kind == "local" else {}

    def _interrupt(self, scheduler: Scheduler) -> bool:
        if self._launching:
            stop_file(self._config).touch()
        return scheduler.interrupt()

    def _run_trial(self, trial: Trial, requests: Requests) -> Ending:
        return self._launching.run(trial) if self._launching else run_trial(trial, self._services, requests)

    def _test_budget(self) -> Budget:
        """Reserved first, so that the trials cannot spend what the winner's test score will cost."""
        ledger, config = Ledger(self._folder), self._plan.method.config
        with ledger.edit() as accounts:
            for account in accounts.values():
                account.reserved = 0.0  # Left by killed trials.
                account.apply(config.model.price)
        price = self._plan.method.price(config, self._plan.method.materials.weights)
        budget = Budget(ledger, "test", price, shared_limit=config.sweep.budget_usd)
        budget.reserve(self._plan.method.test_usage)
        return budget

    def _identity(self) -> dict[str, Any]:
        return self._design.identity() | fingerprints(self._plan.method) | {"sweep.name": self._name}

    def _require_same_design(self, state: SweepState) -> None:
        now = self._identity()
        # A key that did not exist when the sweep began had its default.
        defaults = {key: value for key, value in Config().flatten().items() if key in now}
        if changed := state.header and differences(defaults | state.header["identity"], now):
            raise ConfigError(
                f"Sweep {self._name} was started with another search space, other settings or other data: "
                f"{'; '.join(changed.values())}. Restore them, or choose another sweep.name."
            )

    def _parent_run(self, store: Store, state: SweepState) -> Run:
        if state.header:
            parent = store.runs.find(state.header["parent_run_id"])
            if parent is None or parent.deleted:
                raise ConfigError(f"This MLflow store has no record of sweep {self._name}. Choose another sweep.name.")
            return parent
        ranking = ranking_of(self._plan.method)
        tags = {Tag.SWEEP_NAME: self._name, **ownership_tags(store.output_dir)}
        tags |= {Tag.OBJECTIVE: " ".join(reversed(ranking))} if ranking else {}
        parent = store.runs.create(self._config.name, f"sweep {self._name}", tags)
        template_date = (self._config.model.template_date or date.today()).isoformat()
        state.begin({"identity": self._identity(), "parent_run_id": parent.id, "template_date": template_date})
        return parent


def _outcome(shortfall: BaseException | None) -> str:
    if isinstance(shortfall, Interrupted | BudgetError):
        return "interrupted" if isinstance(shortfall, Interrupted) else "budget"
    return "failed" if shortfall else "completed"
