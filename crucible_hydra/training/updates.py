"""Optimizer steps: queueing one, and turning its results into metrics and events."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from crucible_hydra.errors import DivergedError
from crucible_hydra.events import EpochEnded, EventStream, StepEnded
from crucible_hydra.spending.budget import Budget
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import OptimOutput
from crucible_hydra.training.gradient_hooks import GradientHooks
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import Steering

NO_UPDATE = OptimOutput(None, {})


def require_finite(step: int, figures: Mapping[str, float | None]) -> None:
    for name, value in figures.items():
        if value is not None and not math.isfinite(value):
            raise DivergedError(
                f"{name} is {value} at step {step}, so the run was stopped; earlier checkpoints are kept. "
                "Lower optimizer.learning_rate, or set optimizer.grad_clip_norm."
            )


@dataclass
class Totals:
    """What the finished steps come to."""

    steps_per_epoch: int
    losses: list[float | None] = field(default_factory=list)
    """One for each step. A step with nothing to learn has None."""
    tokens: int = 0

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def epoch(self) -> int:
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def loss(self) -> float | None:
        return self.losses[-1] if self.losses else None

    def mean_loss(self, after_step: int = 0) -> float | None:
        known = [loss for loss in self.losses[after_step:] if loss is not None]
        return sum(known) / len(known) if known else None


@dataclass
class QueuedUpdate:
    step: int
    work: QueuedStep
    cost: float | None
    optimized: Future[OptimOutput]
    queued_at: float
    done_at: float | None = None


@dataclass
class Updates:
    session: Session
    learner: Learner
    schedule: Schedule
    budget: Budget
    hooks: GradientHooks
    steering: Steering
    events: EventStream
    totals: Totals
    _last_done_at: float = 0.0

    def queue(self, step: int) -> Callable[[], None]:
        """Returns the function that finishes the step."""
        began, work = time.monotonic(), self.learner.queue(step)
        learns = work.usage.train > 0
        optimized = self.session.optim_step(self.schedule.adam_params(step)) if learns else resolved(NO_UPDATE)
        update = QueuedUpdate(step, work, self.budget.spent, optimized, began)
        optimized.add_done_callback(lambda _: setattr(update, "done_at", time.monotonic()))
        return lambda: self._finish(update)

    def _finish(self, update: QueuedUpdate) -> None:
        step, result, output = update.step, update.work.result(), update.optimized.result()
        require_finite(step, {"The loss": result.loss, "The gradient norm": output.grad_norm})
        self.totals.losses.append(result.loss)
        self.totals.tokens += update.work.usage.train
        event = self.events.emit(self._step_event(update, result, output))
        for callback in self.steering.callbacks:
            callback.on_step_end(event, self.steering.requests)
        if step % self.schedule.steps_per_epoch == 0:
            loss = self.totals.mean_loss(after_step=step - self.schedule.steps_per_epoch)
            ended = self.events.emit(EpochEnded(step=step, epoch=event.epoch, loss=loss))
            for callback in self.steering.callbacks:
                callback.on_epoch_end(ended, self.steering.requests)

    def _step_event(self, update: QueuedUpdate, result: StepResult, output: OptimOutput) -> StepEnded:
        done_at = max(update.done_at or time.monotonic(), self._last_done_at)
        seconds = done_at - max(self._last_done_at, update.queued_at)
        self._last_done_at = done_at
        hooks = {} if output is NO_UPDATE else self.hooks.run(update.step, output)
        figures = {
            "train/loss": result.loss,
            **{f"train/{name}": value for name, value in result.metrics.items()},
            "train/grad_norm": output.grad_norm,
            "train/learning_rate": self.schedule.learning_rate(update.step),
            "train/tokens_per_second": update.work.usage.train / seconds if seconds > 0 else None,
            "tokens/train": self.totals.tokens,
            "cost/usd": update.cost,
            **{f"grad/{hook}/{name}": value for hook, found in hooks.items() for name, value in found.items()},
        }
        return StepEnded(
            step=update.step,
            total_steps=self.schedule.total_steps,
            epoch=self.totals.epoch,
            loss=result.loss,
            grad_norm=output.grad_norm,
            seconds=seconds,
            metrics={name: value for name, value in figures.items() if value is not None},
            hooks=hooks,
        )
