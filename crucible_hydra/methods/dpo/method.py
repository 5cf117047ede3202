"""`method=dpo`. A forward pass gives the loss's gradient, and a weighted cross-entropy pass applies it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config
from crucible_hydra.data.kinds import PAIRS
from crucible_hydra.data.split import Example, Split
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.setup import INIT_FROM, Setup
from crucible_hydra.methods.dpo.losses import LOSSES, DpoConfig, pair_losses
from crucible_hydra.methods.dpo.pairs import Pairs
from crucible_hydra.methods.dpo.reference import Reference
from crucible_hydra.methods.method import Method, loss_problems
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult
from crucible_hydra.training.updates import require_finite

DIRECTIONS: Mapping[str, Mode] = {
    "loss": "min",
    "accuracy": "max",
    "margin": "max",
    "chosen_logprob": "max",
    "rejected_logprob": "min",
}


class Preferences(Method):
    rows = PAIRS
    config_class = DpoConfig
    directions: ClassVar[Mapping[str, Mode]] = DIRECTIONS

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        idle = DpoConfig.of(config).loss != "simpo" and DpoConfig.of(config).gamma != DpoConfig().gamma
        return loss_problems(config, LOSSES) + ["method.gamma has no effect without method.loss=simpo."] * idle

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [INIT_FROM] if config.trainer.init_from and DpoConfig.of(config).loss != "simpo" else []

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return dict.fromkeys(("loss", "margin"), cls.measuring_keys(config))

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutPairs(setup, split)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.setup, self.data.train, Usage(forward=1))

    def usage(self, step: int) -> Usage:
        tokens = int(self.data.train.sent_tokens[self.batches.rows(step)].sum())
        return Usage(train=tokens, forward=tokens)

    def once(self, steps: int) -> Mapping[Hashable, Usage]:
        return self.reference.unpaid(
            list({row for step in range(steps) for row in self.batches.rows(step + 1).tolist()})
        )

    def preview(self, row: int) -> Sequence[tuple[str, Example]]:
        return list(zip(("chosen", "rejected"), self.data.train.examples(row), strict=True))

    def open(self, session: Session, budget: Budget, state: str | None) -> Learner:
        return PreferenceLearner(self, session, budget)


class PreferenceLearner(Learner):
    def __init__(self, method: Preferences, session: Session, budget: Budget) -> None:
        self._method, self._session, self._budget = method, session, budget

    def usage(self, step: int) -> Usage:
        unpaid = self._method.reference.unpaid(self._method.batches.rows(step).tolist())
        return sum(unpaid.values(), self._method.usage(step))

    def queue(self, step: int) -> QueuedStep:
        """The batch goes in two halves, so that the service works on one while the other makes its round trip."""
        method, session, rows = self._method, self._session, self._method.batches.rows(step)
        places = [part for part in np.array_split(np.arange(len(rows)), 2) if len(part)]
        halves = [Pairs.of(method.data.train, rows[part].tolist()) for part in places]
        mean_length = float(np.concatenate([half.lengths for half in halves])[:, 0].mean())
        with method.reference.scoring(session, self._budget, rows.tolist()) as reference_scores:
            self._budget.charge(usage := method.usage(step))
            queued = [half.queue_scores(session) for half in halves]
            reference = reference_scores()
        figures, sent = [], []
        for part, half, scores in zip(places, halves, queued, strict=True):
            losses = pair_losses(DpoConfig.of(method.config), scores(), reference[part], half.lengths, mean_length)
            require_finite(step, {"The loss": float(losses.figures["loss"].sum())})
            sent.append(session.forward_backward(half.with_gradients(losses.gradients / len(rows))))
            figures.append(losses.figures)
        means = {name: float(np.concatenate([found[name] for found in figures]).mean()) for name in DIRECTIONS}

        def result() -> StepResult:
            for output in sent:
                output.result()
            return StepResult(means["loss"], {name: value for name, value in means.items() if name != "loss"})

        return QueuedStep(usage, result)


class HeldOutPairs(Evaluator):
    pass_metrics = tuple(DIRECTIONS)

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._reference, self._rows = Reference(setup, split, Usage(eval=1)), range(len(split))
        self._is_paid = False

    @cached_property
    def pass_usage(self) -> Usage:
        return Usage(eval=int(self.split.sent_tokens.sum()))

    def once(self) -> Mapping[Hashable, Usage]:
        return {} if self._is_paid else self._reference.unpaid(self._rows)

    def queue_pass(self, session: Session, budget: Budget) -> Callable[[], Evaluation]:
        pairs = Pairs.of(self.split, self._rows)
        with self._reference.scoring(session, budget, self._rows) as reference_scores:
            budget.charge(self.pass_usage)
            scores = pairs.queue_scores(session)
            reference, self._is_paid = reference_scores(), True

        def finish() -> Evaluation:
            lengths = pairs.lengths
            figures = pair_losses(DpoConfig.of(self.config), scores(), reference, lengths, lengths[:, 0].mean()).figures
            examples = []
            for row, blank in enumerate(self.blanks):
                values = {name: float(found[row]) for name, found in figures.items()}
                examples.append(replace(blank, loss=values.pop("loss"), scores=values))
            return Evaluation({name: float(found.mean()) for name, found in figures.items()}, examples)

        return finish
