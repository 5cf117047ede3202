"""Which checkpoint is best."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile

from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import ConfigError, MetricNotFoundError, NoCheckpointsError
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Scope, Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    best: Checkpoint
    runner_up: Checkpoint | None
    objective: Criterion | None
    """None when there is no held-out data, so that the latest counts as best."""


def natural_mode(metric: str, directions: Mapping[str, Mode]) -> Mode | None:
    """By the last part of the name that has a direction: `eval/math/reward/format` goes as `reward` does."""
    return next((directions[part] for part in reversed(metric.split("/")) if part in directions), None)


def rank(checkpoints: Iterable[Checkpoint], objective: Criterion | None) -> list[Checkpoint]:
    """Best first, ties to the earlier step, without those that lack the metric. With no objective, latest first."""
    if objective is None:
        return sorted(checkpoints, key=lambda checkpoint: -checkpoint.created_at)
    scored = (found for found in checkpoints if objective.value(found.metrics) is not None)
    return sorted(scored, key=lambda found: (objective.key(found.metrics), found.step, found.created_at))


def best_of(checkpoints: Iterable[Checkpoint], objective: Criterion | None) -> Checkpoint | None:
    return next(iter(rank(checkpoints, objective)), None)


def lack_of_gain(best: Checkpoint, objective: Criterion | None, baseline: Mapping[str, float]) -> str | None:
    """A sentence, if the checkpoint does not beat `baseline`, the metrics of its run's starting weights."""
    if objective is None or objective.value(baseline) is None:
        return None
    before, after = objective.key(baseline), objective.key(best.metrics)
    if after < before:
        return None
    decisive = objective.tie_break if objective.tie_break and after[0] == before[0] and after > before else objective
    return (
        f"Training {'made the model worse' if after > before else 'changed nothing'}: {decisive.metric} was "
        f"{decisive.value(baseline):.4g} before it, and is {decisive.value(best.metrics):.4g} at best."
    )


def baseline_of(store: Store, run: Run) -> dict[str, float]:
    """The metrics that rank the run, at step 0."""
    parts = filter(None, (run.objective, run.objective and run.objective.tie_break))
    return {part.metric: values[0] for part in parts if 0 in (values := store.runs.history(run, part.metric))}


def unlikeness(run: Run, other: Run, objective: Criterion | None) -> str | None:
    """Why the two cannot be ranked together, if so."""
    if objective and run.scale(objective.metric) != other.scale(objective.metric):
        return f"other settings that change what {objective.metric} means"
    # A sweep has checked that its trials hold out the same rows, whatever prompt each puts around them.
    if Tag.TRIAL in run.tags and run.tags[Tag.PARENT_RUN] == other.tags.get(Tag.PARENT_RUN):
        return None
    own, others = (one.tags.get(Tag.HELD_OUT) or one.tags.get(Tag.TRAIN_DATA) for one in (run, other))
    return None if own == others else "different held-out data or another tokenizer"


class Ranking:
    """Ranks the checkpoints of a scope, for one query."""

    def __init__(self, store: Store, scope: Scope, runs: Iterable[Run] | None = None) -> None:
        """`runs` are those to rank, if they have been read already or are only some of the scope's."""
        self._store, self._scope, self._runs = store, scope, runs

    @cached_property
    def runs(self) -> dict[str, Run]:
        """Those that are not deleted, by id."""
        found = self._store.runs_in(self._scope, "tags") if self._runs is None else self._runs
        return {run.id: run for run in found}

    def among(self, run_ids: Collection[str]) -> "Ranking":
        scope = replace(self._scope, run_ids=list(run_ids)) if len(run_ids) == 1 else self._scope
        return Ranking(self._store, scope, [self.runs[run_id] for run_id in run_ids])

    def live(self, checkpoints: Iterable[Checkpoint] | None = None) -> Iterator[Checkpoint]:
        """Those on offer that have not expired and whose run is not deleted; by default the scope's, newest first."""
        records = self._store.records_in(self._scope) if checkpoints is None else checkpoints
        return (found for found in records if found.live and found.run_id in self.runs)

    def reference(self, metric: str | None, mode: Mode | None) -> tuple[Checkpoint, Criterion | None]:
        """The newest run's latest checkpoint that can be ranked, and what ranks it. Others must be like that run."""
        newest = self._store.records_in(
            replace(self._scope, run_ids=[self._scope.newest.id] if self._scope.newest else [])
        )
        seen: list[Checkpoint] = []
        for found in chain(self.live(newest), self.live()):
            run = self.runs[found.run_id]
            wanted = metric or (run.objective and run.objective.metric)
            if not wanted or found.metric(wanted) is not None:
                return found, _objective(run, metric, mode)
            seen.append(found)
        if not seen:
            raise NoCheckpointsError(f"There are no checkpoints in {self._scope.label}. Train, or widen the scope.")
        if metric:
            existing = ", ".join(sorted({name for checkpoint in seen for name in checkpoint.metrics}))
            raise MetricNotFoundError(f"No checkpoint in {self._scope.label} has {metric}. They have: {existing}.")
        return seen[0], None

    def unlike(self, run_id: str, objective: Criterion | None) -> dict[str, str]:
        """By id, why each run that has offered a checkpoint cannot be ranked with this one."""
        reasons = ((other, unlikeness(self.runs[run_id], other, objective)) for other in self.runs.values())
        return {other.id: reason for other, reason in reasons if reason and other.record_ids}

    def rank(self, checkpoints: list[Checkpoint], objective: Criterion | None) -> list[Checkpoint]:
        """Across runs, a metric breaks ties only if it has one scale in all of them."""
        if objective and (tie := objective.tie_break):
            scales = {self.runs[found.run_id].scale(tie.metric) for found in checkpoints}
            objective = objective if len(scales) == 1 else replace(objective, tie_break=None)
        return rank(checkpoints, objective)

    def verdict(self, metric: str | None = None, mode: Mode | None = None) -> Verdict:
        if self._scope.decisive:
            return Ranking(self._store, self._scope.decisive).verdict(metric, mode)
        latest, objective = self.reference(metric, mode)
        if unlike := self.unlike(latest.run_id, objective):
            log.warning(
                "Left out %s of %s, with %s than the newest, %s. --run chooses one, and `compare --data FILE` "
                "measures two alike.",
                f"{len(unlike):,} run{'s' * (len(unlike) > 1)}",
                *(self._scope.label, ", or ".join(sorted(set(unlike.values()))), latest.run_id),
            )
        if objective is None:
            return Verdict(latest, None, None)
        best, *rest = self.rank(self._leaders(objective, unlike), objective) or [latest]
        runner_up = next((other for other in rest if (other.run_id, other.step) != (best.run_id, best.step)), None)
        return Verdict(best, runner_up, objective)

    def _leaders(self, objective: Criterion, left_out: Mapping[str, str]) -> list[Checkpoint]:
        """All that tie for the first place, or the best two if none does."""
        leaders: list[Checkpoint] = []
        ordered = self._ordered(objective)
        for found in self.live(takewhile(lambda found: objective.value(found.metrics) is not None, ordered)):
            if found.run_id in left_out:
                continue
            if leaders and objective.value(found.metrics) != objective.value(leaders[0].metrics):
                return leaders if len(leaders) > 1 else [*leaders, found]
            leaders.append(found)
        return leaders

    def _ordered(self, objective: Criterion) -> Iterator[Checkpoint]:
        """The store's best few nearly always do. Past those, all are read and sorted here."""
        seen = set()
        for found in self._store.records_in(self._scope, objective):
            seen.add(found.record_id)
            yield found
        yield from rank(
            (found for found in self._store.records_in(self._scope) if found.record_id not in seen), objective
        )


def _objective(run: Run, metric: str | None, mode: Mode | None) -> Criterion | None:
    """What was asked for, completed from the run."""
    own = run.objective
    if own and metric in (None, own.metric):
        return own if mode in (None, own.mode) else Criterion(own.metric, mode)
    if metric is None:
        return None
    if not (mode := mode or natural_mode(metric, run.directions)):
        raise ConfigError(f"Is {metric} better when low or high? Give the mode, min or max.")
    return Criterion(metric, mode)
