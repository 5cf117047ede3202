"""The config keys of the methods that train on their own samples."""

from typing import Annotated

from pydantic import Field

from crucible_hydra.config.fields import Count, NonNegative, Plugin, Whole
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates


class OnPolicyConfig(MethodConfig):
    group_size: Count = 8
    """Answers to each prompt."""
    max_tokens: Count = 256
    """The longest answer."""
    lag: Annotated[Whole, Field(le=1)] = 0
    """With 1, step N samples from the weights of step N - 2, so the service never waits."""


class RlConfig(OnPolicyConfig):
    rates = Rates(large=4e-5, small=3e-4)

    loss: str = "importance_sampling"
    """`importance_sampling`, `ppo` or `cispo`."""
    rewards: list[Plugin] = []
    """Scorers by name, `module.function`, or `{name, weight}` with the function's further arguments."""
    kl_coef: NonNegative = 0.0
    """Penalises tokens that have drifted from the starting weights."""
    environment: Plugin | None = None
    """A `module.Class` whose methods are the model's tools."""
    max_turns: Count = 4
    """The most answers in one episode."""
