"""`method=kto`: training on single answers that are labelled good or bad (Ethayarajh et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.config.fields import Mode, Positive
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates
from crucible_hydra.config.schema import Config
from crucible_hydra.data.batches import Batches
from crucible_hydra.data.kinds import RowKind, good_or_bad
from crucible_hydra.data.split import Example, Split
from crucible_hydra.methods.two_pass import Losses, Scores, TwoPass, accuracy

MOST_IMBALANCE = 2.0


class KtoConfig(MethodConfig):
    rates = Rates(large=1e-5, small=2e-4)

    beta: Positive = 0.1
    """Higher keeps the model closer to the reference."""
    good_weight: Positive = 1.0
    """Multiplies the loss of good answers."""
    bad_weight: Positive = 1.0
    """Multiplies the loss of bad answers."""


class Mismatched:
    """Each row, and its prompt with the answer of the row before it in its first batch, which estimates the KL.

    A row keeps that partner in later epochs, so that the reference scores it once.
    """

    def __init__(self, split: Split, batches: Batches, max_length: int) -> None:
        self._split, self._max_length, self._partners = split, max_length, np.arange(len(split))
        for step in range(1, batches.steps_per_epoch + 1):
            self._partners[batches.rows(step)] = np.roll(batches.rows(step), 1)

    @cached_property
    def sent_tokens(self) -> NDArray[np.int64]:
        return np.array([sum(len(found.tokens) - 1 for found in self.examples(row)) for row in range(len(self._split))])

    def examples(self, row: int) -> list[Example]:
        [own], [other] = self._split.examples(row), self._split.examples(self._partners[row])
        prompt, answer = slice(own.weights.argmax()), slice(other.weights.argmax(), None)
        tokens = np.concatenate([own.tokens[prompt], other.tokens[answer]])
        weights = np.concatenate([own.weights[prompt], other.weights[answer]])
        return [own, replace(own, tokens=tokens[: self._max_length], weights=weights[: self._max_length])]


class Kto(TwoPass):
    config_class = KtoConfig
    rows = RowKind(answers=1, label=good_or_bad)
    directions: ClassVar[Mapping[str, Mode]] = {
        "loss": "min",
        "accuracy": "max",
        "good_reward": "max",
        "bad_reward": "min",
        "kl": "min",
    }

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        alone = "method=kto pairs each prompt with another answer of its batch. Set trainer.batch_size to 2 or more."
        return [alone] if config.trainer.batch_size == 1 else []

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return dict.fromkeys(("loss", "good_reward", "bad_reward"), cls.measuring_keys(config))

    @classmethod
    def paired(cls, config: Config, split: Split, *, held_out: bool) -> Mismatched:
        """Held-out rows are one batch, in an order that no setting changes."""
        order = (len(split), 0, True) if held_out else (config.trainer.batch_size, config.seed, config.data.shuffle)
        return Mismatched(split, Batches(len(split), *order), config.model.max_length)

    @classmethod
    def losses(cls, config: Config, scores: Scores) -> Losses:
        settings, (gains, mismatched) = KtoConfig.of(config), (scores.policy - scores.reference).T
        good, kl = scores.labels > 0, np.maximum(mismatched.mean(), 0)
        signs, weights = np.where(good, 1.0, -1.0), np.where(good, settings.good_weight, settings.bad_weight)
        margin = settings.beta * signs * (gains - kl)
        shortfall = np.exp(-np.logaddexp(0, margin))  # 1 - sigmoid, without overflow.
        figures = {
            "loss": weights * shortfall,
            "accuracy": accuracy(margin),
            "good_reward": np.ma.masked_where(~good, settings.beta * gains),
            "bad_reward": np.ma.masked_where(good, settings.beta * gains),
            "kl": np.full(len(gains), kl),
        }
        return Losses(figures, (-settings.beta * signs * weights * shortfall * (1 - shortfall))[:, None])

    def problems(self) -> list[str]:
        if len(set(labels := self.data.train.labels)) > 1:
            return []
        fix = "or imitate them with method=sft" if labels[0] else "or add good ones"
        return [f"Every training answer is labelled {_name(labels[0])}. Check data.label_field, {fix}."]

    def warnings(self) -> list[str]:
        settings, good = KtoConfig.of(self.config), int(self.data.train.labels.sum())
        bad = len(self.data.train) - good
        lighter, heavier = sorted([good * settings.good_weight, bad * settings.bad_weight])
        if not lighter or heavier <= MOST_IMBALANCE * lighter:
            return super().warnings()
        return [
            *super().warnings(),
            f"There are {good:,} good and {bad:,} bad answers. For both kinds to count alike, "
            f"set method.good_weight={settings.bad_weight * bad / good:.2g}.",
        ]

    def preview(self, row: int) -> Sequence[tuple[str, Example]]:
        return [(_name(self.data.train.labels[row]), example) for example in self.data.train.examples(row)]


def _name(label: float) -> str:
    return "good" if label else "bad"
