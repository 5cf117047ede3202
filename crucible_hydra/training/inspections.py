"""Evaluating and saving the weights of one step, while later steps are already queued behind it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from crucible_hydra.checkpoints.saving import QueuedSave, Saver
from crucible_hydra.evaluation.evaluator import Evaluation, Evaluator, Generations
from crucible_hydra.evaluation.results import ExampleResult
from crucible_hydra.evaluation.stored import store_examples
from crucible_hydra.events import CheckpointChanged, Evaluated, EventStream
from crucible_hydra.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.outbox import Record
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.training.budget import Budget
from crucible_hydra.training.steering import SaveRequest, Steering
from crucible_hydra.training.updates import Totals, require_finite

Finish = Callable[[], None]


@dataclass
class Inspection:
    """What is known about the weights of one step."""

    step: int
    evaluation: Evaluation | None = None
    generations: Future[Generations] | None = None
    records: list[Record] = field(default_factory=list)
    saves: dict[str | None, QueuedSave] = field(default_factory=dict)


@dataclass(kw_only=True)
class Inspections:
    session: Session
    evaluator: Evaluator | None
    saver: Saver
    recorder: Recorder
    budget: Budget
    steering: Steering
    events: EventStream
    totals: Totals
    offered: dict[str, Checkpoint]
    """By name. Retention may have deleted some since, but never the best."""
    unfinished_saves: dict[str, QueuedSave] = field(default_factory=dict)
    _latest: Inspection | None = None
    _scoring: deque[Inspection] = field(default_factory=deque)

    @property
    def usage(self) -> Usage:
        return self.evaluator.usage if self.evaluator else Usage()

    def queue(self, step: int, saves: Sequence[SaveRequest] = ()) -> list[Finish]:
        """Evaluate the step, unless that is done, and save it as asked. Returns the functions that finish this."""
        if self._latest and self._latest.step == step:
            return list(self._queue_saves(self._latest, saves))
        inspection = self._latest = Inspection(step)
        loss = None
        if self.evaluator:
            self.budget.charge(self.evaluator.loss_usage)
            loss = self.evaluator.queue_loss(self.session)
        finishes = [lambda: self._finish_loss(inspection, loss), *self._queue_saves(inspection, saves)]
        self._queue_generations(inspection, next((save.checkpoint.name for save in inspection.saves.values()), None))
        return finishes

    def score_again(self, checkpoint: Checkpoint, examples: Sequence[ExampleResult]) -> None:
        """For a checkpoint whose generations were lost when its run died."""
        metrics = {name.removeprefix("eval/"): value for name, value in checkpoint.metrics.items() if "eval/" in name}
        inspection = Inspection(checkpoint.step, Evaluation(metrics, examples))
        self._queue_generations(inspection, checkpoint.sampler_path)
        if inspection.generations:
            self._scoring.append(inspection)

    def collect_scores(self, wait_through_step: float = -1) -> None:
        """Record, in order, the scores that have arrived, and wait for those up to the given step."""
        while self._scoring and (generations := self._scoring[0].generations):
            if not generations.done() and self._scoring[0].step > wait_through_step:
                return
            self._finish_scores(self._scoring.popleft(), generations.result())

    def _queue_generations(self, inspection: Inspection, checkpoint: str | None) -> None:
        if self.evaluator and self.evaluator.scorers:
            self.budget.charge(self.evaluator.generation_usage)
            sampler = self.session.create_sampler(checkpoint)
            inspection.generations = self.evaluator.queue_generations(self.session, sampler)

    def _queue_saves(self, inspection: Inspection, requests: Sequence[SaveRequest]) -> Iterator[Finish]:
        for request in requests:
            if request.label not in inspection.saves:
                save = inspection.saves[request.label] = self.saver.queue(inspection.step, request.label)
                self.unfinished_saves[save.checkpoint.name] = save
            yield partial(self._finish_save, inspection, request)

    def _finish_loss(self, inspection: Inspection, loss: Callable[[], Evaluation] | None) -> None:
        step, metrics = inspection.step, {} if self.totals.loss is None else {"train/loss": self.totals.loss}
        if loss:
            evaluation = inspection.evaluation = loss()
            require_finite(step, {"The held-out loss": evaluation.metrics["loss"]})
            inspection.records.append(self.recorder.metrics(step, evaluation.named("eval")))
            store_examples(self.recorder, "eval", step, evaluation)
            self.steering.observe(step, metrics | evaluation.named("eval"))
            if inspection.generations:
                self._scoring.append(inspection)
            else:
                self.steering.hold(self.events.emit(Evaluated(step=step, metrics=evaluation.named("eval"))))
                self.steering.deliver(step)
        if self.recorder.last_step:
            inspection.records.append(self.recorder.last_step | {"values": metrics})

    def _finish_save(self, inspection: Inspection, request: SaveRequest) -> None:
        save = inspection.saves[request.label]
        name = save.checkpoint.name
        if name in self.unfinished_saves:
            self.offered[name] = self.saver.offer(save, inspection.records, awaits_scores=bool(inspection.generations))
            del self.unfinished_saves[name]
            event = self.events.emit(CheckpointChanged(action="created", name=name, step=inspection.step))
            for callback in self.steering.callbacks:
                callback.on_checkpoint(event, self.steering.requests)
        request.saved.set_result(self.offered[name])

    def _finish_scores(self, inspection: Inspection, generations: Generations) -> None:
        assert self.evaluator and inspection.evaluation
        step = inspection.step
        self.budget.settle(self.evaluator.generation_usage.sample, generations.tokens)
        evaluation = self.evaluator.with_generations(inspection.evaluation, generations)
        scores = {f"eval/{name}": value for name, value in generations.metrics.items()}
        record = self.recorder.metrics(step, scores)
        inspection.records.append(record)
        inspection.generations = None
        store_examples(self.recorder, "eval", step, evaluation)
        for name, checkpoint in self.offered.items():
            if checkpoint.step == step and checkpoint.awaits_scores:
                self.offered[name] = self.saver.add_scores(checkpoint, record)
        self.steering.observe(step, scores)
        self.steering.hold(self.events.emit(Evaluated(step=step, metrics=evaluation.named("eval"))))
