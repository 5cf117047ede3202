"""What commands outside training spend, and the total of everything since a date."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from crucible_hydra.errors import TrackingError
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.reader import reader_of
from crucible_hydra.tracking.runs import Run, Runs, Tag, current_user

COST = "cost/usd"

log = logging.getLogger(__name__)


class SpendingEntry:
    """One command's spending, as an MLflow run of its own under the run that it used.

    It lacks `Tag.FORMAT`, so no listing, ranking or `latest` sees it.
    """

    def __init__(self, connection: Connection, run: Run, command: str, subject: str) -> None:
        """`subject` names the checkpoint or checkpoints. Nothing is written until `update`."""
        self._api, self._run = connection.api, run
        self._command, self._subject = command, subject
        self._id: str | None = None
        self._updates = 0
        self._warned = False

    def update(self, tokens: Mapping[str, int], cost_usd: float | None) -> None:
        """The totals so far, with `tokens` by purpose, such as `sample`. A failure is a warning, never an error."""
        from mlflow.entities import Metric

        values = {f"tokens/{purpose}": float(count) for purpose, count in tokens.items()}
        values |= {} if cost_usd is None else {COST: cost_usd}
        points = [Metric(name, value, int(time.time() * 1000), self._updates) for name, value in values.items()]
        self._updates += 1
        try:
            if self._id is None:
                tags = {Tag.COMMAND: self._command, Tag.PARENT_RUN: self._run.id, Tag.USER: current_user()}
                name = f"{self._command} {self._subject}"[:250]
                self._id = self._api.create_run(self._run.experiment_id, tags=tags, run_name=name).info.run_id
            self._api.log_batch(self._id, metrics=points, synchronous=True)
            self._api.set_terminated(self._id)  # Each time, so that a killed command does not stay running.
        except TrackingError as error:
            if not self._warned:
                log.warning("What this command spends could not be recorded. %s", error)
            self._warned = True


@dataclass(frozen=True)
class Expense:
    run_id: str
    name: str
    experiment: str
    command: str
    """`train` for a run, a trial, a stage or a sweep's test score."""
    user: str | None
    started_at: float
    cost_usd: float
    deleted: bool
    months: Mapping[str, float]
    """The cost by month of local time, such as `2026-03`."""


def expenses_of(connection: Connection, runs: Sequence[Run], since: float = 0.0) -> list[Expense]:
    """Of a run that began before `since`, the part spent since then."""
    names, expenses = Runs(connection).experiments(deleted=True), []
    for run in runs:
        paid = run.metrics.get(COST, 0) > 0 and Tag.PIPELINE not in run.tags  # Stages hold their own cost.
        if paid and (months := _monthly_cost(connection, run, since)):
            who = (run.tags.get(Tag.COMMAND, "train"), run.tags.get(Tag.USER))
            where = (run.id, run.name, names[run.experiment_id])
            expenses.append(Expense(*where, *who, run.started_at, sum(months.values()), run.deleted, months))
    return expenses


def _monthly_cost(connection: Connection, run: Run, since: float) -> dict[str, float]:
    ended_at, month = run.ended_at or time.time(), _month(run.started_at)
    if ended_at < since:
        return {}
    # MLflow's latest value is that of the highest step, which a resume from an earlier step may not have passed.
    if run.started_at >= since and Tag.RESUMES not in run.tags and _month(ended_at) == month:
        return {month: run.metrics[COST]}
    points = sorted((time_ms / 1000, cost) for _, time_ms, cost in reader_of(connection).points(run.id, COST))
    months, highest = defaultdict[str, float](float), 0.0
    for seconds, cost in points:
        if cost > highest and seconds >= since:
            months[_month(seconds)] += cost - highest
        highest = max(highest, cost)
    return dict(months)


def _month(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m}"
