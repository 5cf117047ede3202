"""Tinker's built-in losses. Each gives one term per token, and the loss is their plain sum."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from crucible_hydra.local.values import LOSS_SETTINGS

Loss = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
"""From the targets' log-probabilities and the loss inputs at the same tokens."""


def make_loss(name: str, config: Mapping[str, float | str]) -> Loss:
    settings = {key: float(config.get(key, default)) for key, default in LOSS_SETTINGS.get(name, {}).items()}

    def cross_entropy(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return -logprobs * inputs["weights"]

    def importance_sampling(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return -(logprobs - inputs["logprobs"]).exp() * inputs["advantages"]

    def ppo(logprobs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        ratio = (logprobs - inputs["logprobs"]).exp()
        clipped = ratio.clamp(settings["clip_low_threshold"], settings["clip_high_threshold"])
        return -torch.minimum(ratio * inputs["advantages"], clipped * inputs["advantages"])

    return {"cross_entropy": cross_entropy, "importance_sampling": importance_sampling, "ppo": ppo}[name]
