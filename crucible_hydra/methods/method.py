"""The contract that every kind of training meets."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.schema import Config
from crucible_hydra.data.kinds import ANSWERS, RowKind
from crucible_hydra.data.prepare import PreparedData
from crucible_hydra.data.split import Example, Split
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.judge import SET_JUDGE_PRICE, judge_is_priced
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Price, Usage, price_of
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.learner import Learner
from crucible_hydra.training.schedule import Schedule


class Method(ABC):
    """A kind of training, on one run's data. The class methods need no data, and building one calls no service."""

    rows: ClassVar[RowKind] = ANSWERS
    config_class: ClassVar[type[MethodConfig]] = MethodConfig
    """Its `method.*` keys. Any other is refused."""
    directions: ClassVar[Mapping[str, Mode]]
    """Its held-out metrics by bare name, and whether each is better low or high."""

    def __init__(self, setup: Setup, data: PreparedData) -> None:
        self.setup, self.data = setup, data
        self.config, self.chat = setup.config, setup.chat
        self.batches = data.batches(self.config.trainer.batch_size, self.config.seed, self.config.data.shuffle)
        self.schedule = Schedule(self.config, self.batches.steps_per_epoch)

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        return []

    @classmethod
    def metrics(cls, config: Config) -> list[str]:
        """The held-out metrics that can rank checkpoints."""
        return list(cls.directions)

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        """The config keys that name other weights which it needs for as long as it runs."""
        return []

    @classmethod
    def measuring_keys(cls, config: Config) -> list[str]:
        """The config keys that its held-out figures depend on. `compare` needs them equal on both sides."""
        return [*(f"method.{key}" for key in cls.config_class.model_fields if key != "name"), *cls.weight_keys(config)]

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        """By metric, the config keys that set its scale. Runs that differ in them cannot be ranked by it."""
        return {}

    @classmethod
    def price(cls, config: Config, weights: Mapping[str, Weights]) -> Price:
        return price_of(config)

    @classmethod
    @abstractmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator: ...

    @abstractmethod
    def usage(self, step: int) -> Usage:
        """The most that the step can cost, apart from what is paid `once`."""

    @abstractmethod
    def open(self, session: Session, budget: Budget, state: str | bytes | None) -> Learner:
        """`state` is what the learner gave for the checkpoint that the session resumes from."""

    def once(self, steps: int) -> Mapping[Hashable, Usage]:
        """Work for the first `steps` steps that is not yet done, and whose result all runs share, by its identity."""
        return {}

    def problems(self) -> list[str]:
        """Why it cannot train on this data."""
        return []

    def warnings(self) -> list[str]:
        found = [warning for evaluator in self.evaluators for warning in evaluator.warnings()]
        if self.config.eval.judge.model and not judge_is_priced(self.config):
            found.append(f"The cost is unknown without the judge's price. {SET_JUDGE_PRICE}")
        return list(dict.fromkeys(found))

    def fingerprints(self) -> dict[str, str]:
        """What its stored state depends on beside the config and the data, by description. A resume compares them."""
        return {}

    def preview(self, row: int) -> Sequence[tuple[str, Example]]:
        """A training row's sequences, each with a label that may be empty."""
        return [("", example) for example in self.data.train.examples(row)]

    @cached_property
    def held_out(self) -> Evaluator | None:
        return self.evaluator(self.setup, self.data.eval) if self.data.eval else None

    @cached_property
    def test(self) -> Evaluator | None:
        return self.evaluator(self.setup, self.data.test) if self.data.test else None

    @property
    def evaluators(self) -> list[Evaluator]:
        return [evaluator for evaluator in (self.held_out, self.test) if evaluator]

    def cost(self, usage: Usage) -> float | None:
        """In USD. None if a price that it needs is unknown."""
        return usage.cost(self.price(self.config, self.setup.weights))

    @property
    def test_usage(self) -> Usage:
        """`data.test` is scored on the winner and on the starting weights."""
        return self.test.usage + self.test.next_usage if self.test else Usage()


def loss_problems(config: Config, losses: Sequence[str]) -> list[str]:
    loss, name = dict(config.method)["loss"], config.method.name
    return (
        [] if loss in (None, *losses) else [f"method={name} has no loss {loss}. Set method.loss={' or '.join(losses)}."]
    )
