"""Optimizer steps: queueing one, and turning its results into metrics and events."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from crucible_hydra.data.batches import Batches
from crucible_hydra.errors import DivergedError
from crucible_hydra.events import EpochEnded, EventStream, StepEnded
from crucible_hydra.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import OptimOutput
from crucible_hydra.training.budget import Budget
from crucible_hydra.training.gradient_hooks import GradientHooks
from crucible_hydra.training.objective import Objective
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import Steering


def require_finite(step: int, figures: Mapping[str, float | None]) -> None:
    for name, value in figures.items():
        if value is not None and not math.isfinite(value):
            raise DivergedError(
                f"{name} is {value} at step {step}, so the run was stopped; earlier checkpoints are kept. "
                "Lower optimizer.learning_rate, or set optimizer.grad_clip_norm."
            )


@dataclass
class Totals:
    """Of the finished steps."""

    steps_per_epoch: int
    step: int = 0
    tokens: int = 0
    loss: float | None = None
    loss_sum: float = 0.0
    epoch_loss_sum: float = 0.0

    def add(self, loss: float, tokens: int) -> None:
        starts_epoch = self.step % self.steps_per_epoch == 0
        self.epoch_loss_sum = loss if starts_epoch else self.epoch_loss_sum + loss
        self.step += 1
        self.tokens += tokens
        self.loss = loss
        self.loss_sum += loss


@dataclass
class QueuedUpdate:
    step: int
    tokens: int
    cost: float | None
    loss: Callable[[], float]
    optimized: Future[OptimOutput]
    queued_at: float = field(default_factory=time.monotonic)
    done_at: float | None = None


@dataclass(kw_only=True)
class Updates:
    session: Session
    objective: Objective
    batches: Batches
    schedule: Schedule
    budget: Budget
    hooks: GradientHooks
    steering: Steering
    events: EventStream
    totals: Totals
    _last_done_at: float = 0.0

    def usage(self, step: int) -> Usage:
        return self.objective.usage(self.batches.rows(step).tolist())

    def queue(self, step: int) -> Callable[[], None]:
        """Returns the function that finishes the step."""
        usage = self.usage(step)
        self.budget.charge(usage)
        loss = self.objective.queue(self.session, self.batches.rows(step).tolist())
        optimized = self.session.optim_step(self.schedule.adam_params(step))
        update = QueuedUpdate(step, usage.train, self.budget.spent, loss, optimized)
        optimized.add_done_callback(lambda _: setattr(update, "done_at", time.monotonic()))
        return lambda: self._finish(update)

    def _finish(self, update: QueuedUpdate) -> None:
        step, loss, output = update.step, update.loss(), update.optimized.result()
        require_finite(step, {"The loss": loss, "The gradient norm": output.grad_norm})
        self.totals.add(loss, update.tokens)
        event = self.events.emit(self._step_event(update, loss, output))
        for callback in self.steering.callbacks:
            callback.on_step_end(event, self.steering.requests)
        if step % self.batches.steps_per_epoch == 0:
            mean = self.totals.epoch_loss_sum / self.batches.steps_per_epoch
            ended = self.events.emit(EpochEnded(step=step, epoch=event.epoch, loss=mean))
            for callback in self.steering.callbacks:
                callback.on_epoch_end(ended, self.steering.requests)

    def _step_event(self, update: QueuedUpdate, loss: float, output: OptimOutput) -> StepEnded:
        done_at = max(update.done_at or time.monotonic(), self._last_done_at)
        seconds = done_at - max(self._last_done_at, update.queued_at)
        self._last_done_at = done_at
        hooks = self.hooks.run(update.step, output)
        figures = {
            "train/loss": loss,
            "train/grad_norm": output.grad_norm,
            "train/learning_rate": self.schedule.learning_rate(update.step),
            "train/tokens_per_second": update.tokens / seconds if seconds > 0 else None,
            "tokens/train": self.totals.tokens,
            "cost/usd": update.cost,
            **{f"grad/{hook}/{name}": value for hook, found in hooks.items() for name, value in found.items()},
        }
        return StepEnded(
            step=update.step,
            total_steps=self.schedule.total_steps,
            epoch=self.batches.epoch(update.step),
            loss=loss,
            grad_norm=output.grad_norm,
            seconds=seconds,
            metrics={name: value for name, value in figures.items() if value is not None},
            hooks=hooks,
        )
