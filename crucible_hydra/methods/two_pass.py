"""Methods whose loss the service lacks, and which is a function of whole answers' log-probabilities.

A forward pass gives the loss's gradient, and a weighted cross-entropy pass applies it.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Split
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation, Floats
from crucible_hydra.evaluation.setup import INIT_FROM, Setup
from crucible_hydra.methods.datums import PairedRows, Pairs
from crucible_hydra.methods.method import Method
from crucible_hydra.methods.reference import Reference
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult
from crucible_hydra.training.updates import require_finite

TIE = 1e-4
"""A smaller margin is rounding, as when the weights are still the reference's."""


@dataclass(frozen=True)
class Scores:
    """Summed log-probabilities and lengths, with a column for each of a row's two sequences."""

    policy: Floats
    reference: Floats
    lengths: Floats
    mean_length: float
    """Of the first sequences, over the whole batch."""
    labels: Floats


@dataclass(frozen=True)
class Losses:
    figures: Mapping[str, Floats]
    """Each metric's value for each row, masked where it does not apply. Their mean is the batch's."""
    gradients: Floats
    """Of each row's loss, by the summed log-probability of each sequence that is trained."""


class TwoPass(Method):
    parts: ClassVar[int] = 1
    """If rows' losses are independent, 2 lets the service work on one half while the other makes its round trip."""

    @classmethod
    @abstractmethod
    def losses(cls, config: Config, scores: Scores) -> Losses: ...

    @classmethod
    def paired(cls, config: Config, split: Split, *, held_out: bool) -> PairedRows:
        return split

    @classmethod
    def has_reference(cls, config: Config) -> bool:
        """Without one, `Scores.reference` is zero."""
        return True

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [INIT_FROM] if config.trainer.init_from and cls.has_reference(config) else []

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutPairs(setup, split, cls)

    @cached_property
    def reference(self) -> Reference:
        rows = self.paired(self.config, self.data.train, held_out=False)
        return Reference(self.setup, rows, Usage(forward=1), needed=self.has_reference(self.config))

    def usage(self, step: int) -> Usage:
        rows = self.batches.rows(step)
        trained, scored = self.data.train.sent_tokens[rows], self.reference.rows.sent_tokens[rows]
        return Usage(train=int(trained.sum()), forward=int(scored.sum()))

    def once(self, steps: int) -> Mapping[Hashable, Usage]:
        return self.reference.unpaid(self._rows_of(steps))

    def open(self, session: Session, budget: Budget, state: str | bytes | None) -> Learner:
        # Where a service limits its training clients, trials that each hold one would wait for a second in vain.
        if self.config.sweep.parallel > 1:
            self.reference.score_ahead(session, budget, self._rows_of(self.schedule.total_steps))
        return TwoPassLearner(self, session, budget)

    def _rows_of(self, steps: int) -> list[int]:
        return list({row for step in range(steps) for row in self.batches.rows(step + 1).tolist()})


class TwoPassLearner(Learner):
    def __init__(self, method: TwoPass, session: Session, budget: Budget) -> None:
        self._method, self._session, self._budget = method, session, budget

    def usage(self, step: int) -> Usage:
        unpaid = self._method.reference.unpaid(self._method.batches.rows(step).tolist())
        return sum(unpaid.values(), self._method.usage(step))

    def queue(self, step: int) -> QueuedStep:
        method, session, rows = self._method, self._session, self._method.batches.rows(step)
        places = [place for place in np.array_split(np.arange(len(rows)), method.parts) if len(place)]
        parts = [Pairs.of(method.reference.rows, rows[place].tolist()) for place in places]
        mean_length = float(np.concatenate([part.lengths for part in parts])[:, 0].mean())
        with method.reference.scoring(session, self._budget, rows.tolist()) as reference_scores:
            self._budget.charge(usage := method.usage(step))
            queued = [part.queue_scores(session) for part in parts]
            reference = reference_scores()
        found, sent, labels = [], [], method.data.train.labels[rows]
        for place, part, policy in zip(places, parts, queued, strict=True):
            scores = Scores(policy(), reference[place], part.lengths, mean_length, labels[place])
            found.append(losses := method.losses(method.config, scores))
            require_finite(step, {"The loss": float(losses.figures["loss"].sum())})
            sent.append(session.forward_backward(part.with_gradients(losses.gradients / len(rows))))
        means = _means(found)

        def result() -> StepResult:
            for output in sent:
                output.result()
            return StepResult(means["loss"], {name: value for name, value in means.items() if name != "loss"})

        return QueuedStep(usage, result)


class HeldOutPairs(Evaluator):
    def __init__(self, setup: Setup, split: Split, method: type[TwoPass]) -> None:
        super().__init__(setup, split)
        self.pass_metrics = tuple(method.directions)  # type: ignore[misc]
        paired, needed = method.paired(self.config, split, held_out=True), method.has_reference(self.config)
        self._reference, self._rows = Reference(setup, paired, Usage(eval=1), needed=needed), range(len(split))
        self._losses, self._is_paid = method.losses, False

    @cached_property
    def pass_usage(self) -> Usage:
        return Usage(eval=int(self._reference.rows.sent_tokens.sum()))

    def once(self) -> Mapping[Hashable, Usage]:
        return {} if self._is_paid else self._reference.unpaid(self._rows)

    def queue_pass(self, session: Session, budget: Budget) -> Callable[[], Evaluation]:
        pairs = Pairs.of(self._reference.rows, self._rows)
        with self._reference.scoring(session, budget, self._rows) as reference_scores:
            budget.charge(self.pass_usage)
            policy = pairs.queue_scores(session)
            reference, self._is_paid = reference_scores(), True

        def finish() -> Evaluation:
            scores = Scores(policy(), reference, pairs.lengths, pairs.lengths[:, 0].mean(), self.split.labels)
            losses, examples = self._losses(self.config, scores), []
            columns = {name: found.tolist() for name, found in losses.figures.items()}
            for row, blank in enumerate(self.blanks):
                values = {name: column[row] for name, column in columns.items() if column[row] is not None}
                examples.append(replace(blank, loss=values.pop("loss"), scores=values))
            return Evaluation(_means([losses]), examples)

        return finish


def accuracy(margins: Floats) -> Floats:
    return np.where(np.abs(margins) < TIE, 0.5, margins > 0)


def _means(parts: Sequence[Losses]) -> dict[str, float]:
    joined = {name: np.hstack([np.ma.compressed(part.figures[name]) for part in parts]) for name in parts[0].figures}
    return {name: float(values.mean()) for name, values in joined.items() if len(values)}
