"""The preference losses and their gradients. Each array has a row per pair: the chosen answer, then the rejected."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.config.fields import NonNegative, Positive
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates

Floats = NDArray[np.float64]

LOSSES = ("dpo", "ipo", "simpo")
TIE = 1e-4
"""A smaller margin is rounding, as when the weights are still the reference's."""
_SIGNS = np.array([1.0, -1.0])


class DpoConfig(MethodConfig):
    rates = Rates(large=1e-5, small=2e-4)

    loss: str = "dpo"
    beta: Positive = 0.1
    gamma: NonNegative = 0.5
    sft_weight: NonNegative = 0.0


@dataclass(frozen=True)
class PairLosses:
    figures: dict[str, Floats]
    """Each metric's value for each pair. Their mean is the batch's."""
    gradients: Floats
    """Of each pair's loss, by the summed log-probability of each answer."""


def pair_losses(
    settings: DpoConfig, scores: Floats, reference: Floats, lengths: Floats, mean_chosen_length: float
) -> PairLosses:
    """`scores` and `reference` are summed log-probabilities; `simpo` takes a reference of zeros."""
    beta, gains = settings.beta, scores - reference
    scale = _SIGNS / lengths if settings.loss in ("ipo", "simpo") else np.broadcast_to(_SIGNS, scores.shape)
    lead = (gains * scale).sum(axis=1)
    if settings.loss == "ipo":
        loss, slope = (lead - 1 / (2 * beta)) ** 2, 2 * (lead - 1 / (2 * beta))
    else:
        logit = beta * lead - (settings.gamma if settings.loss == "simpo" else 0.0)
        loss, slope = np.logaddexp(0, -logit), -beta * np.exp(-np.logaddexp(0, logit))
    margin = beta * (gains @ _SIGNS if settings.loss == "ipo" else lead)
    per_token = settings.sft_weight / mean_chosen_length
    figures = {
        "loss": loss - per_token * scores[:, 0],
        "accuracy": np.where(np.abs(margin) < TIE, 0.5, margin > 0),
        "margin": margin,
        "chosen_logprob": scores[:, 0],
        "rejected_logprob": scores[:, 1],
    }
    return PairLosses(figures, slope[:, None] * scale - np.array([per_token, 0.0]))
