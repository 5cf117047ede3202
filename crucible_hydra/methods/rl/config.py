"""The config keys of the methods that train on their own samples."""

from typing import Annotated

from pydantic import Field

from crucible_hydra.config.fields import Count, NonNegative, Plugin, Whole
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates


class OnPolicyConfig(MethodConfig):
    group_size: Count = 8
    max_tokens: Count = 256
    lag: Annotated[Whole, Field(le=1)] = 0


class RlConfig(OnPolicyConfig):
    rates = Rates(large=4e-5, small=3e-4)

    loss: str = "importance_sampling"
    rewards: list[Plugin] = []
    kl_coef: NonNegative = 0.0
    environment: Plugin | None = None
    max_turns: Count = 4
