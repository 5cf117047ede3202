"""`sync`: deliver the records that waited on disk for MLflow."""

import logging
from typing import Any

from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.weights import Resolver
from crucible_hydra.commands.checkpoints import CheckpointManager
from crucible_hydra.errors import CrucibleError
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

log = logging.getLogger(__name__)


def sync(resolver: Resolver) -> list[dict[str, Any]]:
    """Deliver the records of every ended run in the output folder, then do the retention that had to wait for them."""
    store, manager, delivered = resolver.store, CheckpointManager(resolver), []
    for folder in sorted(filter(Outbox.exists, (store.output_dir / "runs").glob("*"))):
        run = store.runs.find(folder.name)
        if run is None or run.deleted:
            log.warning("Run %s is deleted or belongs to another store; its records stay on disk.", folder.name)
        elif records := store.deliver_waiting(run):
            delivered.append({"run_id": run.id, "records": records})
            if not {Tag.SWEEP_NAME, Tag.PIPELINE} & run.tags.keys():  # A parent has no checkpoints of its own.
                _retain(store, manager.retention, store.runs.get(run.id))
    manager.tidy()
    return delivered


def _retain(store: Store, retention: Retention, run: Run) -> None:
    try:
        policy = store.runs.config(run).checkpoint
        retention.with_sizes(retention.apply(store.offered(run), policy, run.objective, finished=run.finished))
    except CrucibleError as error:
        log.warning("The old checkpoints of run %s were not cleaned up; `checkpoints prune` can. %s", run.id, error)
