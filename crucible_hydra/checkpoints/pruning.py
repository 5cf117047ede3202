"""What a prune removes."""

from dataclasses import dataclass

from crucible_hydra.checkpoints.ranking import Ranking, rank
from crucible_hydra.config.schema import Mode
from crucible_hydra.errors import ConfigError
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.store import Selection, Store


@dataclass(frozen=True)
class PruningPlan:
    losers: list[Checkpoint]
    leftovers: list[Checkpoint]
    """Records that expiry or a crash left behind."""


def plan_pruning(store: Store, selection: Selection, keep: int, metric: str | None, mode: Mode | None) -> PruningPlan:
    if selection == Selection():
        raise ConfigError("Pruning needs a scope. Give --run, --sweep or --experiment.")
    if keep < 0:
        raise ConfigError(f"Cannot keep {keep} checkpoints. Give 0 or more.")
    scope = store.scope(selection)
    # In this order: only a run that had ended before its records were read cannot have offered one of them since.
    ended = {run.id: run for run in store.runs_in(scope) if not is_alive(run)}
    for run in ended.values():
        store.deliver_waiting(run)
    ranking = Ranking(store, scope)
    records = list(store.records_in(scope))
    live = sorted(filter(ranking.is_live, records), key=lambda checkpoint: checkpoint.step)
    latest_steps = {checkpoint.run_id: checkpoint.step for checkpoint in live}

    def is_protected(checkpoint: Checkpoint) -> bool:
        needed_to_resume = checkpoint.awaits_scores or checkpoint.step == latest_steps[checkpoint.run_id]
        return checkpoint.pinned or (needed_to_resume and not ranking.run(checkpoint.run_id).finished)

    def is_left_behind(checkpoint: Checkpoint) -> bool:
        if checkpoint.state == "offered":
            return checkpoint.expired
        run = ranking.run(checkpoint.run_id)
        return (run.id in ended or run.deleted) and not is_alive(run)

    losers = []
    if live:
        ranking.require_metric(metric, live)
        losers = [loser for loser in rank(live, ranking.objective(metric, mode))[keep:] if not is_protected(loser)]
    return PruningPlan(losers, list(filter(is_left_behind, records)))
