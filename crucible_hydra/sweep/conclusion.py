"""The end of a sweep: its winner, the winner's test score, the losers' weights, and the report."""

from dataclasses import dataclass
from operator import mul
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from crucible_hydra.checkpoints.ranking import baseline_of, best_of, lack_of_gain, rank
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config
from crucible_hydra.events import EventStream
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.labels import short_value
from crucible_hydra.run.plan import make_plan
from crucible_hydra.run.scoring import TestScores
from crucible_hydra.run.start import models_of
from crucible_hydra.spending.budget import Account, Budget, Ledger
from crucible_hydra.spending.prices import price_source, storage_cost
from crucible_hydra.sweep.plots import plot_curves, plot_parameters
from crucible_hydra.sweep.space import Space
from crucible_hydra.sweep.standings import TrialRow, leaderboard, ranked_settings
from crucible_hydra.sweep.trial import trial_runs
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

STATES = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass(kw_only=True)
class Conclusion:
    config: Config
    space: Space
    objective: Criterion | None
    store: Store
    services: Services
    parent: Run
    recorder: Recorder
    folder: Path
    test_budget: Budget
    trials: list[FrozenTrial]
    failed: set[int]
    """The trials that failed in this attempt, some perhaps before their run could say so."""

    def __post_init__(self) -> None:
        for run in self.store.runs_in(self.store.run_scope(self.parent)):
            self.store.deliver_waiting(run)
        self._runs = trial_runs(self.store, self.parent)
        accounts = Ledger(self.folder).read()
        self._rows = leaderboard([self._row(trial, accounts) for trial in self.trials])
        self._settings = ranked_settings(self._rows)
        self._winner = self._settings[0].trials[0] if self._settings else None
        self._checkpoint = self._winner and self._best_checkpoint(self._winner)
        self._test = TestScores.stored(self.store.runs, self.parent)

    def settle(self) -> bool:
        """Sets lifetimes and tests the winner, once no trial is left. Returns whether the budget covered the test."""
        if not (self._winner and self._checkpoint):
            return True
        # With several seeds the best single trial may not be the winner, and `best` must still find it.
        lasting = {self._checkpoint.name} | {best.name for best in [self._best_checkpoint(self._rows[0])] if best}
        retention = Retention(self.store.records, self.services, EventStream())
        for row in self._rows:
            if row.run_id and self.trials[row.number].state != TrialState.RUNNING:  # The next attempt resumes those.
                self._set_lifetimes(retention, row, lasting)
        config = self.store.config_as_trained(self._checkpoint.run_id)
        method = make_plan(config.with_values({"tracking.uri": self.config.tracking.uri}), size_evaluation=False).method
        models = models_of(config, method.setup.weights)
        client = self.services.client_for(self._checkpoint, with_model=True, others=models)
        return not method.test or self._test.complete(client, method, self._checkpoint, self.recorder, self.test_budget)

    def record(self) -> None:
        metric, names = self.objective.metric if self.objective else "value", list(self.space.distributions)
        data = [
            [row.number, *row.settings.values(), row.state, row.value, row.train_tokens, row.cost_usd, row.run_id]
            for row in self._rows
        ]
        columns = ["trial", *names, "state", metric, "train_tokens", "cost_usd", "run_id"]
        # The MLflow UI reads a dot in a column's name as a path, and shows the column blank.
        self.recorder.table("trials.json", {"columns": [name.replace(".", "_") for name in columns], "data": data})
        shown = [
            [row.number, *map(short_value, row.settings.values()), row.state, row.value, row.train_tokens]
            for row in self._rows
        ]
        self.recorder.note_table("Trials:", ["trial", *names, "state", metric, "tokens"], shown)
        if self.test_budget.used:  # The trials record their own spending.
            self.recorder.metrics(0, self.test_budget.metrics())
        if self._winner and self._checkpoint and self._winner.value is not None:
            settings = {f"crucible.winner.{key}": value for key, value in self._winner.settings.items()}
            self.recorder.describe({Tag.WINNER: self._checkpoint.name, **settings})
            self.recorder.note("Winner:", f"trial {self._winner.number}, {metric} {self._winner.value:.4f}")
            self.recorder.name_best(self._checkpoint.name)
            self.recorder.metrics(0, {f"best/{metric}": self._winner.value})
        if self.objective and self._rows:
            curves = {number: self.store.runs.history(run, metric) for number, run in self._runs.items()}
            self.recorder.artifact("plots/curves.png", plot_curves(self._rows, curves, metric))
        if self.objective and self._rows and names:
            self.recorder.artifact("plots/parameters.png", plot_parameters(self._rows, self.space.dimensions, metric))

    def report(self) -> dict[str, Any]:
        accounts = Ledger(self.folder).read().values()
        tokens = {row.number: row.train_tokens for row in self._rows}
        pruned = [trial for trial in self.trials if trial.state == TrialState.PRUNED]
        unspent = [max(0, trial.user_attrs["train_tokens"] - tokens[trial.number]) for trial in pruned]
        rates = [trial.user_attrs["token_usd"] for trial in pruned]
        costs = [account.cost for account in accounts]
        tested = self._checkpoint and self._test.winner_name == self._checkpoint.name
        return {
            "name": self.config.sweep.name,
            "run_id": self.parent.id,
            "metric": self.objective and self.objective.metric,
            "trials": [row.to_json() for row in self._rows],
            "settings": [setting.to_json() for setting in self._settings] if "seed" in self.space.distributions else [],
            "winner": self._winner and self._winner.to_json(),
            "checkpoint": self._checkpoint and self._checkpoint.to_json(),
            "test": {"base": self._test.base, "best": self._test.winner} if tested else {},
            "train_tokens": sum(account.train_tokens for account in accounts),
            "train_tokens_saved": sum(unspent),
            "cost_usd": None if None in costs else sum(filter(None, costs)),
            "cost_usd_saved": None if None in rates else sum(map(mul, unspent, rates)),
            "price_source": price_source(self.config),
            "warnings": [*self._edge_warnings(), *filter(None, [self._lack_of_gain()])],
            "losers": self._losers(),
            "repeat": self._winner and command_for(self.config, "rerun", str(self._winner.run_id)),
        }

    def _row(self, trial: FrozenTrial, accounts: dict[str, Account]) -> TrialRow:
        run = self._runs.get(trial.number)
        account = accounts.get(run.id if run else "", Account())
        failed = trial.number in self.failed or (run is not None and run.status == "FAILED")
        return TrialRow(
            number=trial.number,
            point=trial.params,
            settings=self.space.settings(trial.params),
            state=STATES.get(trial.state, "failed" if failed else "unfinished"),
            value=trial.user_attrs.get("value", trial.value) if self.objective and trial.value is not None else None,
            sort_key=self.objective.sign * (trial.value or 0.0) if self.objective else 0.0,
            run_id=run.id if run else None,
            train_tokens=account.train_tokens,
            cost_usd=account.cost,
        )

    def _best_checkpoint(self, row: TrialRow) -> Checkpoint | None:
        offered = self.store.offered(self._runs[row.number]) if row.run_id else []
        return best_of([found for found in offered if found.live], self.objective)

    def _set_lifetimes(self, retention: Retention, row: TrialRow, lasting: set[str]) -> None:
        for checkpoint in self.store.offered(self._runs[row.number]):
            if checkpoint.pinned or checkpoint.expired:
                continue
            if row.state == "pruned":
                retention.remove(checkpoint, "pruned")
            elif checkpoint.name in lasting:
                retention.set_lifetime(checkpoint, None)
            elif row is not self._winner:
                retention.set_lifetime(checkpoint, self.config.checkpoint.ttl_seconds)

    def _losers(self) -> dict[str, Any] | None:
        """The checkpoints that rank below the winner's and are kept for good."""
        records = self.store.records_in(self.store.run_scope(self.parent))
        ranked = rank([found for found in records if found.live], self.objective)
        names = [found.name for found in ranked]
        keep = names.index(self._checkpoint.name) + 1 if self._checkpoint and self._checkpoint.name in names else None
        if not (keep and (losers := [found for found in ranked[keep:] if not (found.pinned or found.expires_at)])):
            return None
        return {
            "count": len(losers),
            "size_bytes": sum(found.size_bytes or 0 for found in losers),
            "monthly_usd": storage_cost(sum(found.size_bytes or 0 for found in losers if found.service == HOSTED_URL)),
            "prune": command_for(self.config, "checkpoints", "prune", "--run", self.parent.id, "--keep", str(keep)),
        }

    def _lack_of_gain(self) -> str | None:
        if not (self._winner and self._checkpoint):
            return None
        return lack_of_gain(self._checkpoint, self.objective, baseline_of(self.store, self._runs[self._winner.number]))

    def _edge_warnings(self) -> list[str]:
        winner = self._winner
        return [
            f"The best {dimension.name}, {winner.settings[dimension.name]}, is at the edge of its range. Try beyond it."
            for dimension in self.space.dimensions
            if winner and dimension.is_at_edge(winner.point[dimension.name])
        ]
