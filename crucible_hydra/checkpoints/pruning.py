"""What a prune removes, what it spares and why, and which checkpoints take the place of those that go."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from crucible_hydra.checkpoints.ranking import Ranking
from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import ConfigError
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Selection, Store


@dataclass(frozen=True)
class PruningPlan:
    scope: str
    """In words."""
    losers: list[Checkpoint] = field(default_factory=list)
    leftovers: list[Checkpoint] = field(default_factory=list)
    """Records that expiry or a crash left behind."""
    stranded: list[Checkpoint] = field(default_factory=list)
    """Weights whose records were deleted in the MLflow UI."""
    spared: dict[str, str] = field(default_factory=dict)
    """By name, why each checkpoint stays that is not among the best."""
    lasting: list[Checkpoint] = field(default_factory=list)
    """Those that lose their expiry: the new best, and any registered in the UI."""

    def freed_bytes(self, removed: Sequence[Checkpoint] | None = None) -> int:
        """Of the recorded sizes. `removed` is what `Retention.prune` returned, if it has run."""
        return sum(found.size_bytes or 0 for found in (*(self.losers if removed is None else removed), *self.stranded))


def plan_pruning(
    store: Store, selection: Selection, keep: int, metric: str | None, mode: Mode | None, *, mixed_data: bool = False
) -> PruningPlan:
    """In a pipeline, each stage keeps its own best `keep`."""
    if selection == Selection():
        raise ConfigError("Pruning needs a scope. Give --run, --sweep or --experiment.")
    if keep < 0:
        raise ConfigError(f"Cannot keep {keep} checkpoints. Give 0 or more.")
    scope = store.scope(selection)
    ranking, plan = Ranking(store, scope, store.runs_in(scope)), PruningPlan(scope.label)
    # In this order: only a run that had ended before its records were read cannot have offered one of them since.
    ended = {run.id: run for run in ranking.runs.values() if not is_alive(run)}
    if sum(map(store.deliver_waiting, ended.values())):
        ranking = Ranking(store, scope, store.runs_in(scope))
    records = list(store.records_in(scope))
    live = sorted(ranking.live(records), key=lambda checkpoint: checkpoint.step)
    hidden = [found for run in ended.values() for found in stranded(store, run, records)]
    registered = store.records.registry.addresses([*live, *hidden])
    latest_steps = {checkpoint.run_id: checkpoint.step for checkpoint in live}

    def reason_to_spare(checkpoint: Checkpoint) -> str | None:
        needed = checkpoint.awaits_scores or checkpoint.step == latest_steps[checkpoint.run_id]
        resumes = needed and not ranking.runs[checkpoint.run_id].finished
        return store.records.protection(checkpoint, registered) or ("needed to resume its run" if resumes else None)

    if metric and live:
        ranking.reference(metric, mode)  # Refuses a metric that none has.
    for group, members in _groups(ranking, live):
        if metric and all(found.metric(metric) is None for found in members):
            plan.spared.update({found.name: f"has no {metric}" for found in members})
            continue
        latest, criterion = group.reference(metric, mode)
        unlike = {} if keep == 0 or (mixed_data and criterion) else group.unlike(latest.run_id, criterion)
        for found in members:
            if reason := unlike.get(found.run_id):
                plan.spared[found.name] = f"its run has {reason} than the newest; prune it with --run"
            elif criterion and criterion.value(found.metrics) is None:
                plan.spared[found.name] = f"has no {criterion.metric}"
        ranked = ranking.rank([found for found in members if found.name not in plan.spared], criterion)
        plan.lasting.extend(ranked[: min(keep, 1)])
        _divide(ranked[keep:], map(reason_to_spare, ranked[keep:]), plan.losers, plan.spared)
    _divide(hidden, (store.records.protection(found, registered) for found in hidden), plan.stranded, plan.spared)
    _add_leftovers(plan, store, ranking, records, ended)
    plan.lasting.extend(found for found in live if found.record_id in registered)
    return replace(plan, lasting=list({found.name: found for found in plan.lasting if found.expires_at}.values()))


def stranded(store: Store, run: Run, records: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The run's checkpoints that were deleted while on offer, which only the UI does: we withdraw one first."""
    listed = {record.record_id for record in records}
    missing = [record_id for record_id in run.record_ids if record_id not in listed]
    experiment = store.runs.experiment_name(run) if missing else ""
    found = (store.records.get(record_id, experiment) for record_id in missing)
    return [one for one in found if one and one.run_id == run.id and one.live]


def _groups(ranking: Ranking, live: list[Checkpoint]) -> list[tuple[Ranking, list[Checkpoint]]]:
    """The groups that are ranked among themselves: each stage of a pipeline, and all the rest."""
    groups: defaultdict[str | None, list[Checkpoint]] = defaultdict(list)
    for checkpoint in live:
        groups[checkpoint.run_id if Tag.STAGE in ranking.runs[checkpoint.run_id].tags else None].append(checkpoint)
    return [(ranking.among({one.run_id for one in found}), found) for found in groups.values()]


def _divide(
    checkpoints: Sequence[Checkpoint], reasons: Iterable[str | None], going: list[Checkpoint], spared: dict[str, str]
) -> None:
    for checkpoint, reason in zip(checkpoints, reasons, strict=True):
        if reason:
            spared[checkpoint.name] = reason
        else:
            going.append(checkpoint)


def _add_leftovers(
    plan: PruningPlan, store: Store, ranking: Ranking, records: list[Checkpoint], ended: Mapping[str, Run]
) -> None:
    for checkpoint in records:
        run = ranking.runs.get(checkpoint.run_id) or store.runs.find(checkpoint.run_id)  # `mlflow gc` leaves none.
        if checkpoint.state != "offered":
            if run is None or ((run.id in ended or run.deleted) and not is_alive(run)):
                plan.leftovers.append(checkpoint)
        elif checkpoint.expired:
            plan.leftovers.append(checkpoint)
        elif run is None:
            plan.spared[checkpoint.name] = "its run was purged from the store; delete it by name"
        elif run.deleted:
            plan.spared[checkpoint.name] = "its run is deleted but can be restored; delete it by name"
