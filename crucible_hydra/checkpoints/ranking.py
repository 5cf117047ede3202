"""Which checkpoint is best."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile

from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import ConfigError, MetricNotFoundError, NoCheckpointsError
from crucible_hydra.tracking.checkpoint_records import FIRST_PAGE, Checkpoint
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Scope, Store

Criterion = tuple[str, Mode]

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
    metric, mode = objective
    sign = 1 if mode == "min" else -1
    scored = [(value, checkpoint) for checkpoint in checkpoints if (value := checkpoint.metric(metric)) is not None]
    scored.sort(key=lambda pair: (sign * pair[0], pair[1].step, pair[1].created_at))
    return [checkpoint for _, checkpoint in scored]


def unlikeness(run: Run, other: Run, metric: str) -> str | None:
    """Why the two cannot be ranked together by the metric, if so."""
    if run.tags.get(Tag.HELD_OUT) != other.tags.get(Tag.HELD_OUT):
        return "were scored on different held-out data or tokenizers"
    return f"differ in settings that change what {metric} means" if run.scale(metric) != other.scale(metric) else None


class Ranking:
    """One query's view of a scope."""

    def __init__(self, store: Store, scope: Scope) -> None:
        self._store, self._scope = store, scope
        self.run = cache(store.runs.get)
        self._leaders = cache(self._find_leaders)

    def live(self, checkpoints: Iterable[Checkpoint], batch: int = 200) -> Iterator[Checkpoint]:
        """Those on offer that have not expired and whose run is not deleted. Each batch costs one query."""
        records = iter(checkpoints)
        while taken := list(islice(records, batch)):
            offered = [found for found in taken if found.state == "offered" and not found.expired]
            deleted = self._store.runs.deleted_among(self._scope.experiment_id, {found.run_id for found in offered})
            yield from (found for found in offered if found.run_id not in deleted)

    def objective(self, metric: str | None, mode: Mode | None) -> Criterion | None:
        """What was asked for, completed from the newest run whose own metric a live checkpoint has."""
        if metric and not mode:
            modes = (natural_mode(metric, run.directions) for run in self._store.runs_in(self._scope, page_size=20))
            mode = next(filter(None, islice(modes, 20)), None)
        if metric and mode:
            return metric, mode
        for own_metric, own_mode in self._own_objectives():
            if metric in (None, own_metric) and self._leaders(objective := (own_metric, mode or own_mode)):
                return objective
        if metric:
            self.require_metric(metric, list(self._live()))
            raise ConfigError(f"Is {metric} better when low or high? Give the mode, min or max.")
        return None

    def verdict(self, metric: str | None = None, mode: Mode | None = None) -> Verdict:
        if self._scope.decisive:
            return Ranking(self._store, self._scope.decisive).verdict(metric, mode)
        objective = self.objective(metric, mode)
        leaders = rank(self._leaders(objective), objective) if objective else []
        if not leaders:
            live = list(self._live())
            self.require_metric(metric, live)
            return Verdict(rank(live, None)[0], None, None)
        best = leaders[0]
        others = [other for other in leaders if (other.run_id, other.step) != (best.run_id, best.step)]
        assert objective
        self._warn_if_incomparable(best.run_id, objective[0])
        return Verdict(best, others[0] if others else None, objective)

    def require_metric(self, metric: str | None, live: list[Checkpoint]) -> None:
        if not live:
            raise NoCheckpointsError(f"There are no checkpoints in {self._scope.label}. Train, or widen the scope.")
        if metric and all(checkpoint.metric(metric) is None for checkpoint in live):
            existing = ", ".join(sorted({name for checkpoint in live for name in checkpoint.metrics}))
            raise MetricNotFoundError(f"No checkpoint in {self._scope.label} has {metric}. They have: {existing}.")

    def _live(self) -> Iterator[Checkpoint]:
        return self.live(self._store.records_in(self._scope))

    def _own_objectives(self) -> Iterator[Criterion]:
        """Newest first. The first nearly always serves, so it is fetched alone."""
        newest = self._scope.newest
        if newest and newest.objective:
            yield newest.objective
        ranked = f"tags.`{Tag.OBJECTIVE}` != ''"
        for page_size, most in ((1, 1), (1000, None)):
            runs = islice(self._store.runs_in(self._scope, ranked, page_size=page_size), most)
            yield from (run.objective for run in runs if run.objective)

    def _find_leaders(self, objective: Criterion) -> list[Checkpoint]:
        """The best two in the store's order, and all that tie with the first."""
        leaders: list[Checkpoint] = []
        ordered = self._store.records_in(self._scope, objective)
        for checkpoint in self.live(
            takewhile(lambda found: found.metric(objective[0]) is not None, ordered), FIRST_PAGE
        ):
            leaders.append(checkpoint)
            if checkpoint.metric(objective[0]) != leaders[0].metric(objective[0]):
                break
        return leaders

    def _unlike(self, run: Run, metric: str) -> list[str]:
        """The runs of the scope that cannot be ranked with this one."""
        held_out = run.tags.get(Tag.HELD_OUT, "")
        if not re.fullmatch(r"[\w/-]+", held_out):
            return []
        suspects = f"tags.`{Tag.HELD_OUT}` != '{'' if run.scale(metric) else held_out}'"
        return [other.id for other in self._store.runs_in(self._scope, suspects) if unlikeness(run, other, metric)]

    def _warn_if_incomparable(self, winner: str, metric: str) -> None:
        newest = self._scope.newest
        # When all are like the run that has been read already, the winner's need not be read.
        all_alike = newest and Tag.HELD_OUT in newest.tags and not self._unlike(newest, metric)
        if self._scope.run_ids == [winner] or all_alike:
            return
        experiment, unlike = {self._scope.experiment_id: self._scope.experiment}, self._unlike(self.run(winner), metric)
        if rival := next(self.live(self._store.records.search(experiment, unlike[:500])), None):
            log.warning(
                "Runs %s and %s %s, so their figures may not be comparable. Narrow the scope, or use "
                "`compare --data FILE`.",
                *(winner, rival.run_id, unlikeness(self.run(winner), self.run(rival.run_id), metric)),
            )
