"""`sync`: deliver the records that waited on disk for MLflow."""

import logging
from typing import Any

from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.errors import CrucibleError
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

log = logging.getLogger(__name__)


def sync(store: Store, retention: Retention) -> list[dict[str, Any]]:
    """Deliver the records of every ended run in the output folder, then do the retention that had to wait for them."""
    delivered = []
    for folder in sorted(filter(Outbox.exists, (store.output_dir / "runs").glob("*"))):
        run = store.runs.find(folder.name)
        if run is None or run.deleted:
            log.warning("Run %s is deleted or belongs to another store; its records stay on disk.", folder.name)
        elif records := store.deliver_waiting(run):
            delivered.append({"run_id": run.id, "records": records})
            if Tag.SWEEP_NAME not in run.tags:
                _retain(store, retention, store.runs.get(run.id))
    return delivered


def _retain(store: Store, retention: Retention, run: Run) -> None:
    try:
        policy = store.runs.config(run).checkpoint
        retention.with_sizes(retention.apply(store.offered(run), policy, run.objective, finished=run.finished))
    except CrucibleError as error:
        log.warning("The old checkpoints of run %s were not cleaned up; `checkpoints prune` can. %s", run.id, error)
