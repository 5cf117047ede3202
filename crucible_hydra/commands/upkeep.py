"""`checkpoints prune` and `sync`."""

import logging
from typing import Any

from crucible_hydra.checkpoints.pruning import plan_pruning
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.commands.workspace import Workspace
from crucible_hydra.config.schema import Mode
from crucible_hydra.errors import CrucibleError
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.runs import Run, Tag

log = logging.getLogger(__name__)


def prune(workspace: Workspace, keep: int, metric: str | None, mode: Mode | None, *, dry_run: bool) -> list[Checkpoint]:
    plan = plan_pruning(workspace.store, workspace.selection, keep, metric, mode)
    return plan.losers if dry_run else _retention(workspace).prune(plan)


def sync(workspace: Workspace) -> list[dict[str, Any]]:
    """Deliver the records of every ended run in the output folder, then do the retention that had to wait for them."""
    store, delivered = workspace.store, []
    for folder in sorted(filter(Outbox.exists, (store.output_dir / "runs").glob("*"))):
        run = store.runs.find(folder.name)
        if run is None or run.deleted:
            log.warning("Run %s is deleted or belongs to another store; its records stay on disk.", folder.name)
        elif records := store.deliver_waiting(run):
            delivered.append({"run_id": run.id, "records": records})
            if Tag.SWEEP_NAME not in run.tags:
                _retain(workspace, store.runs.get(run.id))
    return delivered


def _retain(workspace: Workspace, run: Run) -> None:
    store, retention = workspace.store, _retention(workspace)
    try:
        policy = store.runs.config(run).checkpoint
        retention.with_sizes(retention.apply(store.offered(run), policy, run.objective, finished=run.finished))
    except CrucibleError as error:
        log.warning("The old checkpoints of run %s were not cleaned up; `checkpoints prune` can. %s", run.id, error)


def _retention(workspace: Workspace) -> Retention:
    return Retention(workspace.store.records, workspace.services, workspace.events)
