"""Tinker's built-in losses. Each gives one term per token, and the loss is their plain sum."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from crucible_hydra.local.values import LOSS_SETTINGS

Loss = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
"""From the targets' log-probabilities and the loss inputs at the same tokens."""


def make_loss(name: str, config: Mapping[str, float | str]) -> Loss:
    settings = {key: float(config.get(key, default)) for key, default in LOSS_SETTINGS.get(name, {}).items()}

    def clip(ratio: Tensor) -> Tensor:
        return ratio.clamp(settings["clip_low_threshold"], settings["clip_high_threshold"])

    def cross_entropy(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return -logprobs * inputs["weights"]

    def importance_sampling(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return -(logprobs - inputs["logprobs"]).exp() * inputs["advantages"]

    def ppo(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        ratio = (logprobs - inputs["logprobs"]).exp()
        return -torch.minimum(ratio * inputs["advantages"], clip(ratio) * inputs["advantages"])

    def cispo(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return -clip((logprobs.detach() - inputs["logprobs"]).exp()) * inputs["advantages"] * logprobs

    return {loss.__name__: loss for loss in (cross_entropy, importance_sampling, ppo, cispo)}[name]
