"""What commands outside training spend, and the total of everything since a date."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from crucible_hydra.errors import TrackingError
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.runs import Run, Tag, current_user

COST = "cost/usd"

log = logging.getLogger(__name__)


class SpendingEntry:
    """One command's spending, as an MLflow run of its own under the run that it used.

    It lacks `Tag.FORMAT`, so no listing, ranking or `latest` sees it.
    """

    def __init__(self, connection: Connection, run: Run, command: str, subject: str) -> None:
        """`subject` names the checkpoint or checkpoints. Nothing is written until `update`."""
        self._connection, self._run = connection, run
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
            with self._connection.client() as client:
                if self._id is None:
                    tags = {Tag.COMMAND: self._command, Tag.PARENT_RUN: self._run.id, Tag.USER: current_user()}
                    name = f"{self._command} {self._subject}"[:250]
                    self._id = client.create_run(self._run.experiment_id, tags=tags, run_name=name).info.run_id
                client.log_batch(self._id, metrics=points, synchronous=True)
                client.set_terminated(self._id)  # Each time, so that a killed command does not stay running.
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


def spending_since(connection: Connection, since: float = 0.0) -> list[Expense]:
    """In every experiment, deleted runs included, newest first. Of an older run, the part spent since then."""
    from mlflow.entities import ViewType

    found = connection.pages(lambda client, token: client.search_experiments(ViewType.ALL, page_token=token))
    names = {experiment.experiment_id: experiment.name for experiment in found}
    runs = connection.pages(
        lambda client, token: client.search_runs(list(names), f"metrics.`{COST}` > 0", ViewType.ALL, page_token=token)
    )
    expenses = []
    for run in runs:
        info, tags = run.info, run.data.tags
        ours = (Tag.FORMAT in tags and Tag.PIPELINE not in tags) or Tag.COMMAND in tags  # Stages hold their own cost.
        if ours and (cost := _cost_since(connection, run, since * 1000)):
            command, deleted = tags.get(Tag.COMMAND, "train"), info.lifecycle_stage != "active"
            where = (info.run_id, info.run_name, names[info.experiment_id])
            expenses.append(Expense(*where, command, tags.get(Tag.USER), info.start_time / 1000, cost, deleted))
    return expenses


def _cost_since(connection: Connection, run: Any, since_ms: float) -> float:
    info = run.info
    if info.status != "RUNNING" and info.end_time and info.end_time < since_ms:
        return 0.0
    if info.start_time >= since_ms and Tag.RESUMES not in run.data.tags:
        return float(run.data.metrics[COST])
    # MLflow's latest value is that of the highest step, which a resume from an earlier step may not have passed.
    with connection.client() as client:
        points = client.get_metric_history(info.run_id, COST)
    before = max((point.value for point in points if point.timestamp < since_ms), default=0.0)
    return float(max(point.value for point in points) - before)
