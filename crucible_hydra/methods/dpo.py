"""`method=dpo`: preference training on pairs of a chosen and a rejected answer."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from crucible_hydra.config.fields import Mode, NonNegative, Positive
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates
from crucible_hydra.config.schema import Config
from crucible_hydra.data.kinds import PAIRS
from crucible_hydra.data.split import Example
from crucible_hydra.methods.method import loss_problems
from crucible_hydra.methods.two_pass import Losses, Scores, TwoPass, accuracy

LOSSES = ("dpo", "ipo", "simpo")
_SIGNS = np.array([1.0, -1.0])


class DpoConfig(MethodConfig):
    rates = Rates(large=1e-5, small=2e-4)

    loss: str = "dpo"
    """`dpo`, `ipo` or `simpo`."""
    beta: Positive = 0.1
    """Higher keeps the model closer to the reference."""
    gamma: NonNegative = 0.5
    """The margin that `simpo` asks for."""
    sft_weight: NonNegative = 0.0
    """Adds this much of the chosen answers' cross-entropy per token."""


class Preferences(TwoPass):
    config_class = DpoConfig
    rows = PAIRS
    parts = 2
    directions: ClassVar[Mapping[str, Mode]] = {
        "loss": "min",
        "accuracy": "max",
        "margin": "max",
        "chosen_logprob": "max",
        "rejected_logprob": "min",
    }

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        idle = cls.has_reference(config) and DpoConfig.of(config).gamma != DpoConfig().gamma
        return loss_problems(config, LOSSES) + ["method.gamma has no effect without method.loss=simpo."] * idle

    @classmethod
    def has_reference(cls, config: Config) -> bool:
        return DpoConfig.of(config).loss != "simpo"

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return dict.fromkeys(("loss", "margin"), cls.measuring_keys(config))

    @classmethod
    def losses(cls, config: Config, scores: Scores) -> Losses:
        settings, gains = DpoConfig.of(config), scores.policy - scores.reference
        beta, scale = settings.beta, _SIGNS / (np.ones_like(gains) if settings.loss == "dpo" else scores.lengths)
        lead = (gains * scale).sum(axis=1)
        if settings.loss == "ipo":
            loss, slope = (lead - 1 / (2 * beta)) ** 2, 2 * (lead - 1 / (2 * beta))
        else:
            logit = beta * lead - (settings.gamma if settings.loss == "simpo" else 0.0)
            loss, slope = np.logaddexp(0, -logit), -beta * np.exp(-np.logaddexp(0, logit))
        margin = beta * (gains @ _SIGNS if settings.loss == "ipo" else lead)
        per_token = settings.sft_weight / scores.mean_length
        figures = {
            "loss": loss - per_token * scores.policy[:, 0],
            "accuracy": accuracy(margin),
            "margin": margin,
            "chosen_logprob": scores.policy[:, 0],
            "rejected_logprob": scores.policy[:, 1],
        }
        return Losses(figures, slope[:, None] * scale - np.array([per_token, 0.0]))

    def preview(self, row: int) -> Sequence[tuple[str, Example]]:
        return list(zip(("chosen", "rejected"), self.data.train.examples(row), strict=True))
