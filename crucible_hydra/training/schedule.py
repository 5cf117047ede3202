"""What happens at which step."""

import math
from dataclasses import dataclass

from crucible_hydra.config.schema import Config
from crucible_hydra.tinker.values import NO_CLIPPING, AdamParams

MOST_LOOKAHEAD = 16
"""A step's checkpoint is offered only when the step is finished, and a crash loses all that is queued."""


@dataclass(frozen=True)
class Schedule:
    config: Config
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        steps = self.config.trainer.epochs * self.steps_per_epoch
        return min(steps, self.config.trainer.max_steps or steps)

    @property
    def lookahead(self) -> int:
        return min(self.config.trainer.lookahead, MOST_LOOKAHEAD)

    @property
    def evaluations(self) -> int:
        """How many steps `evaluates` holds for, step 0 included."""
        last = self.total_steps
        first, second = (every or last for every in (self.config.eval.every, self.config.checkpoint.every))
        return 2 + (last - 1) // first + (last - 1) // second - (last - 1) // math.lcm(first, second)

    def learning_rate(self, step: int) -> float:
        """The rate of the update that finishes `step`. A decay would reach 0 one step after the last."""
        optimizer = self.config.optimizer
        if step <= optimizer.warmup_steps:
            return optimizer.learning_rate * step / optimizer.warmup_steps
        progress = (step - 1 - optimizer.warmup_steps) / (self.total_steps - optimizer.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return optimizer.learning_rate * factors[optimizer.schedule]

    def adam_params(self, step: int) -> AdamParams:
        optimizer = self.config.optimizer
        return AdamParams(
            learning_rate=self.learning_rate(step),
            beta1=optimizer.beta1,
            beta2=optimizer.beta2,
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            grad_clip_norm=optimizer.grad_clip_norm or NO_CLIPPING,
        )

    def saves(self, step: int) -> bool:
        every = self.config.checkpoint.every
        return step == self.total_steps or _is_multiple(step, self.config.eval.every if every is None else every)

    def evaluates(self, step: int) -> bool:
        return step == 0 or self.is_periodic_evaluation(step) or self.saves(step)

    def is_periodic_evaluation(self, step: int) -> bool:
        """Only these steer a run: an extra evaluation, at a Ctrl-C say, must not change where it stops."""
        return _is_multiple(step, self.config.eval.every)

    def landing(self, step: int, *, scored: bool) -> int:
        """The step at which a decision made from the result of `step` takes effect."""
        earliest = step + self.lookahead
        if not scored:
            return earliest
        later = range(max(earliest, step + 1), self.total_steps)
        return next(filter(self.evaluates, later), self.total_steps)


def _is_multiple(step: int, every: int) -> bool:
    return step > 0 and every > 0 and step % every == 0
