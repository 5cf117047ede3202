"""A sweep from its overrides to its report. Hydra's `-m` arrives here through the shim in hydra_plugins."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Endpoint, Services
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config.hydra_internals import conceal
from crucible_hydra.config.keys import differences
from crucible_hydra.config.overrides import key_of
from crucible_hydra.config.schema import Config
from crucible_hydra.config.stored import earlier_values
from crucible_hydra.errors import BudgetError, ConfigError, CrucibleError, Interrupted
from crucible_hydra.events import EventStream
from crucible_hydra.plugins.sources import code_fingerprint
from crucible_hydra.run.advice import PROGRAM
from crucible_hydra.run.checks import fingerprints
from crucible_hydra.run.context import require_fit
from crucible_hydra.run.labels import git_tags, program_name
from crucible_hydra.run.ownership import Owner, owned
from crucible_hydra.run.plan import Plan
from crucible_hydra.run.record import ranking_of, store_for, sweep_folder
from crucible_hydra.run.start import models_of
from crucible_hydra.spending.budget import Account, Budget, Ledger
from crucible_hydra.sweep.conclusion import Conclusion
from crucible_hydra.sweep.design import Design
from crucible_hydra.sweep.journal import repair
from crucible_hydra.sweep.launching import Launching, check_launcher, is_in_process
from crucible_hydra.sweep.scheduler import Scheduler
from crucible_hydra.sweep.state import SweepState
from crucible_hydra.sweep.trial import Ending, Trial, run_trial, stop_file
from crucible_hydra.tracking.claim import Claim
from crucible_hydra.tracking.run_folder import ownership_tags, owning
from crucible_hydra.tracking.runs import Run, Tag, objective_tags
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.steering import Requests

UNREPEATED = ("sweep.name", "hydra.mode")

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
        conceal(config)
        launching = Launching(Plugins.instance().instantiate_launcher(hydra_context, task_function, config))
    words = [word for word in (*config.hydra.overrides.hydra, *arguments) if key_of(word) not in UNREPEATED]
    conf = ["--config-dir", user_conf] if user_conf and Path(user_conf) != Path("conf").absolute() else []
    return Sweep(design, plan, launching, f"{PROGRAM} -m {shlex.join([*conf, *words])}").run()


class Sweep:
    def __init__(self, design: Design, plan: Plan, launching: Launching | None, command: str) -> None:
        """`command` repeats it as a new sweep."""
        self._design, self._plan, self._launching, self._command = design, plan, launching, command
        self._name = design.first.sweep.name or f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:19]
        self._config = design.shared.with_values({"sweep.name": self._name})
        self._folder = sweep_folder(self._config)
        self._again = f"Run the same command with sweep.name={self._name}"
        self._services = Services(self._config.weights_dir, self._config.service)

    def run(self) -> SweepResult:
        with owning(self._folder, f"Sweep {self._name}"), self._services:
            repair(self._folder)
            state = SweepState(self._folder, self._config)
            self._require_same_design(state)
            self._endpoints()
            require_fit(self._plan.method, self._services)
            store = store_for(self._config)
            with owned(store, self._parent_run(store, state), self._config) as owner:
                owner.advice = f"{self._again} to continue."
                owner.begin({}, self._design.space.identity())
                owner.recorder.origin(program_name(), self._command)
                # Later trials and the test score need these too, after the first trial has let go.
                for checkpoint in self._plan.method.setup.checkpoints:
                    Retention(store.records, self._services, EventStream()).hold(checkpoint, owner.run.id)
                result = self._run_trials(state, owner)
                owner.end(result.shortfall or "completed", hurried=isinstance(result.shortfall, Interrupted))
                return result

    def _run_trials(self, state: SweepState, owner: Owner) -> SweepResult:
        log.info("Sweep %s: %d trials. %s to continue it.", self._name, self._design.trial_count, self._again)
        test_budget = self._test_budget(owner.store, owner.claim)
        shared = {"sweep.name": self._name, "model.template_date": state.header["template_date"]}
        scheduler = Scheduler(self._design, state, owner.run.id, shared, self._run_trial, self._stop_jobs)
        with self._launching.started(self._config, self._endpoints()) if self._launching else nullcontext():
            idle, owner.on_stop = owner.on_stop, scheduler.interrupt
            if owner.claim.stop_requested:
                scheduler.interrupt()
            scheduler.run()
            owner.on_stop = idle
        conclusion = Conclusion(
            config=self._config,
            space=self._design.space,
            objective=ranking_of(self._plan.method),
            store=owner.store,
            services=self._services,
            parent=owner.run,
            recorder=owner.recorder,
            folder=self._folder,
            test_budget=test_budget,
            trials=state.trials,
            failed={number for number, ending in scheduler.endings.items() if ending.error},
        )
        cut_short = scheduler.interrupted or "interrupted" in scheduler.outcomes
        over_budget = "budget" in scheduler.outcomes or (not cut_short and not conclusion.settle())
        conclusion.record()
        report = conclusion.report()
        if cut_short and not scheduler.stopped_by_failure:
            return SweepResult(self._config, report, owner.interruption(f"Interrupted. {owner.advice}"))
        return SweepResult(self._config, report, self._shortfall(report, scheduler, over_budget))

    def _shortfall(self, report: dict[str, Any], scheduler: Scheduler, over_budget: bool) -> CrucibleError | None:
        if scheduler.stopped_by_failure:
            return CrucibleError(f"A trial failed, and sweep.stop_on_failure is set. {self._again} to continue.")
        if failures := sum(trial["state"] == "failed" for trial in report["trials"]):
            count = len(report["trials"])
            return CrucibleError(f"{failures} of {count} trials failed. {self._again} to retry any that can be.")
        if over_budget:
            return BudgetError(f"Stopped by the budget. {self._again} and a higher budget to continue.")
        return None

    def _endpoints(self) -> dict[str, Endpoint]:
        """The local service, by the models that it holds. It is started on the first call."""
        config = self._plan.method.config
        models = models_of(config, self._plan.method.setup.weights)
        return dict.fromkeys(models, self._services.endpoint(config, *models)) if config.service.kind == "local" else {}

    def _stop_jobs(self) -> None:
        if self._launching:
            with suppress(OSError):  # On a full disk they stop at their own next write.
                stop_file(self._config).touch()

    def _run_trial(self, trial: Trial, requests: Requests) -> Ending:
        return self._launching.run(trial) if self._launching else run_trial(trial, self._services, requests)

    def _test_budget(self, store: Store, claim: Claim) -> Budget:
        """The account for the winner's test score. It is reserved first, so that the trials cannot spend it."""
        ledger, config, trials = Ledger(self._folder), self._plan.method.config, store.runs.children(claim.run)
        with ledger.edit() as accounts:
            for run in trials:
                accounts.setdefault(run.id, Account.recorded(run.metrics))  # In case the ledger was lost.
            for account in accounts.values():
                account.reserved = 0.0  # Left by killed trials.
                account.apply(config.model.price)
        price, limit = self._plan.method.price(config, self._plan.method.setup.weights), config.sweep.budget_usd
        budget = Budget(price, ledger, "test", shared_limit=limit, recorded=claim.run.metrics, confirm=claim.confirm)
        budget.reserve(self._plan.method.test_usage)
        return budget

    def _identity(self) -> dict[str, Any]:
        return self._design.identity() | fingerprints(self._plan.method) | {"sweep.name": self._name}

    def _require_same_design(self, state: SweepState) -> None:
        now = self._identity()
        earlier = {key: value for key, value in earlier_values(self._config).items() if key in now}
        started = earlier | state.header.get("identity", {})
        if changed := state.header and differences(self._config.in_todays_keys(started, now), now):
            raise ConfigError(
                f"Sweep {self._name} was started with another search space, other settings or other data: "
                f"{'; '.join(changed.values())}. Restore them, or choose another sweep.name."
            )
        code = code_fingerprint(self._design.first.flatten())
        if any(trial.value is not None and trial.user_attrs.get("code", code) != code for trial in state.trials):
            raise ConfigError(
                f"The code of a reward, scorer or callback has changed since trials of sweep {self._name} were "
                "scored. Restore it, or choose another sweep.name."
            )

    def _parent_run(self, store: Store, state: SweepState) -> Run:
        if state.header:
            parent = store.runs.find(state.header["parent_run_id"])
            if parent is None or parent.deleted:
                raise ConfigError(f"This MLflow store has no record of sweep {self._name}. Choose another sweep.name.")
            return parent
        parent = self._new_parent_run(store)
        template_date = (self._config.model.template_date or date.today()).isoformat()
        began = {"identity": self._identity(), "chosen": self._design.chosen, "template_date": template_date}
        state.begin({**began, "parent_run_id": parent.id})
        return parent

    def _new_parent_run(self, store: Store) -> Run:
        """An attempt that died before its journal began may have left one, and two would make the name ambiguous."""
        ranking, owner = ranking_of(self._plan.method), ownership_tags(store.output_dir)
        tags = {Tag.SWEEP_NAME: self._name} | objective_tags(ranking)
        experiment = store.runs.ensure_experiment(self._config.name)
        for run in store.runs.search([experiment], tag=Tag.SWEEP_NAME):
            expected = tags | {tag: owner[tag] for tag in (Tag.HOST, Tag.OUTPUT_DIR)}
            if expected.items() <= run.tags.items() and Tag.CLAIM not in run.tags and not store.runs.children(run):
                return run
        return store.runs.create(self._config.name, f"sweep {self._name}", tags | owner | git_tags())
