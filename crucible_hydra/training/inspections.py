"""Evaluating and saving the weights of one step, while later steps are already queued behind it."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from crucible_hydra.checkpoints.saving import QueuedSave, Saver
from crucible_hydra.errors import CrucibleError
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.stored import store_examples, store_tables, stored_examples
from crucible_hydra.events import CheckpointChanged, Evaluated, Event
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.threads import Workers
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.outbox import OutboxRecord
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Runs
from crucible_hydra.training.learner import Table
from crucible_hydra.training.steering import SaveRequest
from crucible_hydra.training.updates import Updates, require_finite

Finish = Callable[[], None]
MOST_GENERATING = 2
"""Evaluations whose requests are in memory at once. One that waits its turn holds only a sampler."""
MOST_AWAITING_SCORES = 4
"""With more, training waits for the oldest. That changes when scores are recorded, never where they take effect."""


@dataclass(frozen=True, kw_only=True)
class ScoringStarted(Event):
    """The step's `Evaluated` event will come late, once its generations are scored."""

    type = "scoring"
    step: int


@dataclass
class Inspection:
    """What is known about the weights of one step."""

    step: int
    evaluation: Evaluation | None = None
    learner_state: Callable[[], str | bytes | None] = lambda: None
    generations: Future[Evaluation] | None = None
    records: list[OutboxRecord] = field(default_factory=list)
    saves: dict[str | None, QueuedSave] = field(default_factory=dict)


class Inspections:
    def __init__(
        self,
        updates: Updates,
        evaluator: Evaluator | None,
        saver: Saver,
        recorder: Recorder,
        offered: dict[str, Checkpoint],
    ) -> None:
        """`offered` is kept up to date, by name. Retention may have deleted some since, but never the best."""
        self.session, self.learner, self.budget = updates.session, updates.learner, updates.budget
        self.steering, self.events, self.totals = updates.steering, updates.events, updates.totals
        self.evaluator, self.saver, self.recorder, self.offered = evaluator, saver, recorder, offered
        self.unfinished_saves: dict[str, QueuedSave] = {}
        self._latest: Inspection | None = None
        self._scoring: deque[Inspection] = deque()
        self._generators = Workers("generation", MOST_GENERATING)

    @property
    def usage(self) -> Usage:
        return self.evaluator.next_usage if self.evaluator else Usage()

    def queue(self, step: int, saves: Sequence[SaveRequest] = ()) -> list[Finish]:
        """Evaluate the step, unless that is done, and save it as asked. Returns the functions that finish this."""
        self.budget.confirm()
        if self._latest and self._latest.step == step:
            return list(self._queue_saves(self._latest, saves))
        inspection = self._latest = Inspection(step, learner_state=self.learner.state())
        passed = self.evaluator.queue_pass(self.session, self.budget) if self.evaluator else None
        finishes: list[Finish] = [partial(self._finish_pass, inspection, passed, self.learner.tables())]
        finishes += self._queue_saves(inspection, saves)
        self._queue_generations(inspection, next((save.checkpoint.name for save in inspection.saves.values()), None))
        return finishes

    def score_again(self, runs: Runs) -> None:
        """Scores the checkpoints whose generations were lost when their run died."""
        unscored = {checkpoint.step: checkpoint for checkpoint in self.offered.values() if checkpoint.awaits_scores}
        for step, checkpoint in sorted(unscored.items()):
            examples = stored_examples(runs, checkpoint.run_id, step)
            if examples and self.budget.reserve(self.usage):
                metrics = {name.removeprefix("eval/"): x for name, x in checkpoint.metrics.items() if "eval/" in name}
                inspection = Inspection(step, Evaluation(metrics, examples))
                self._queue_generations(inspection, checkpoint.sampler_path)
                self._scoring.extend([inspection] if inspection.generations else [])
                self.collect_scores()
        self.collect_scores(wait_through_step=math.inf)

    def collect_scores(self, wait_through_step: float = -1) -> None:
        """Record, in order, the scores that have arrived, and wait for those up to the given step."""
        while self._scoring and (generations := self._scoring[0].generations):
            can_wait = self._scoring[0].step > wait_through_step and len(self._scoring) <= MOST_AWAITING_SCORES
            if can_wait and not generations.done():
                return
            self._finish_scores(self._scoring.popleft(), generations.result())

    def abandon(self) -> list[QueuedSave]:
        """After a failure, earlier checkpoints still get their scores. Returns the saves that were never offered."""
        self.session.drain()
        with suppress(CrucibleError):
            self.collect_scores(wait_through_step=math.inf)
        return list(self.unfinished_saves.values())

    def _queue_generations(self, inspection: Inspection, checkpoint: str | None) -> None:
        if not ((evaluator := self.evaluator) and evaluator.generation_usage):
            return
        self.budget.hold(evaluator.generation_usage)
        sampler = self.session.create_sampler(checkpoint)

        def generate() -> Evaluation:
            try:
                return evaluator.generate_and_settle(self.session, sampler, self.budget, inspection.step)
            finally:
                self.session.release(sampler.result())

        # On another thread, so that neither generating nor scoring holds up training.
        inspection.generations = self._generators.submit(generate)

    def _queue_saves(self, inspection: Inspection, requests: Sequence[SaveRequest]) -> Iterator[Finish]:
        for request in requests:
            if request.label not in inspection.saves:
                save = inspection.saves[request.label] = self.saver.queue(inspection.step, request.label)
                self.unfinished_saves[save.checkpoint.name] = save
            yield partial(self._finish_save, inspection, request)

    def _finish_pass(
        self, inspection: Inspection, passed: Callable[[], Evaluation] | None, tables: Mapping[str, Table]
    ) -> None:
        step, metrics = inspection.step, {} if self.totals.loss is None else {"train/loss": self.totals.loss}
        store_tables(self.recorder, "train", step, tables)
        self.recorder.metrics(step, self.budget.token_counts())
        if passed:
            evaluation = inspection.evaluation = passed()
            require_finite(step, {"The held-out loss": evaluation.metrics.get("loss")})
            inspection.records.append(self.recorder.metrics(step, evaluation.named("eval")))
            store_examples(self.recorder, "eval", step, evaluation)
            self.steering.observe(step, metrics | evaluation.named("eval"))
            if inspection.generations:
                self._scoring.append(inspection)
                self.events.emit(ScoringStarted(step=step))
            else:
                self.steering.hold(self.events.emit(Evaluated(step=step, metrics=evaluation.named("eval"))))
                self.steering.deliver(step)
        if self.recorder.last_step:
            inspection.records.append(self.recorder.last_step | {"values": metrics})

    def _finish_save(self, inspection: Inspection, request: SaveRequest) -> None:
        save = inspection.saves[request.label]
        name = save.checkpoint.name
        if name in self.unfinished_saves:
            if (state := inspection.learner_state()) is not None:
                self.recorder.learner_state(inspection.step, state)
            self.offered[name] = self.saver.offer(save, inspection.records, awaits_scores=bool(inspection.generations))
            del self.unfinished_saves[name]
            event = self.events.emit(CheckpointChanged(action="created", name=name, step=inspection.step))
            for callback in self.steering.callbacks:
                callback.on_checkpoint(event, self.steering.requests)
        request.saved.set_result(self.offered[name])

    def _finish_scores(self, inspection: Inspection, generated: Evaluation) -> None:
        assert inspection.evaluation
        step, scores = inspection.step, generated.named("eval")
        evaluation = inspection.evaluation.joined(generated)
        record = self.recorder.metrics(step, scores)
        inspection.records.append(record)
        inspection.generations = None
        store_examples(self.recorder, "eval", step, evaluation)
        for name, checkpoint in self.offered.items():
            if checkpoint.step == step and checkpoint.awaits_scores:
                self.offered[name] = self.saver.add_scores(checkpoint, record)
        self.steering.observe(step, scores)
        self.steering.hold(self.events.emit(Evaluated(step=step, metrics=evaluation.named("eval"))))
