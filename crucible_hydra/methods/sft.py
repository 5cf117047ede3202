"""Supervised training: the mean cross-entropy per trained token."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from crucible_hydra.config.fields import Mode
from crucible_hydra.data.split import Split
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.datums import to_datum, weighted_losses
from crucible_hydra.methods.method import Method
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import Datum
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult

LARGEST_EXPONENT = 700


class CrossEntropy(Learner):
    def __init__(self, method: Method, session: Session, budget: Budget) -> None:
        self._method, self._session, self._budget = method, session, budget

    def usage(self, step: int) -> Usage:
        return self._method.usage(step)

    def queue(self, step: int) -> QueuedStep:
        split, rows = self._method.data.train, self._method.batches.rows(step).tolist()
        examples = [example for row in rows for example in split.examples(row)]
        trained_tokens = sum(float(example.weights.sum()) for example in examples)
        data = [to_datum(example, trained_tokens) for example in examples]
        self._budget.charge(usage := self.usage(step))
        output = self._session.forward_backward(data)
        return QueuedStep(usage, lambda: StepResult(sum(weighted_losses(data, output.result()))))


class HeldOutLoss(Evaluator):
    pass_metrics = ("loss", "perplexity")

    @cached_property
    def pass_usage(self) -> Usage:
        return Usage(eval=int(self.split.sent_tokens.sum()))

    def queue_pass(self, session: Session, budget: Budget) -> Callable[[], Evaluation]:
        rows = [[to_datum(example) for example in self.split.examples(row)] for row in range(len(self.split))]
        data = [datum for row in rows for datum in row]
        budget.charge(self.pass_usage)
        output = session.forward(data)
        return lambda: self._evaluation(rows, weighted_losses(data, output.result()))

    def _evaluation(self, rows: Sequence[Sequence[Datum]], losses: Sequence[float]) -> Evaluation:
        remaining, examples, tokens = iter(losses), [], 0.0
        for blank, data in zip(self.blanks, rows, strict=True):
            weight = sum(float(datum.loss_inputs["weights"].sum()) for datum in data)
            examples.append(replace(blank, loss=sum(next(remaining) for _ in data) / weight, tokens=weight))
            tokens += weight
        loss = sum(losses) / tokens
        return Evaluation(
            {"loss": loss} | ({} if loss > LARGEST_EXPONENT else {"perplexity": math.exp(loss)}), examples
        )


class Supervised(Method):
    directions: ClassVar[Mapping[str, Mode]] = {"loss": "min", "perplexity": "min"}

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutLoss(setup, split)

    def usage(self, step: int) -> Usage:
        return Usage(train=int(self.data.train.sent_tokens[self.batches.rows(step)].sum()))

    def open(self, session: Session, budget: Budget, state: str | bytes | None) -> Learner:
        return CrossEntropy(self, session, budget)
