"""The config keys of the methods that train on their own samples."""

from typing import Annotated, Literal

from pydantic import Field

from crucible_hydra.config.fields import Count, Earlier, Incidental, NonNegative, Plugin, Positive, Whole
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.config.rates import Rates

_Stop = Annotated[str, Field(min_length=1)]

REFILL_ROUNDS = 3
"""For `method.refill=true`."""


class OnPolicyConfig(MethodConfig):
    group_size: Count = 8
    """Answers to each prompt."""
    max_tokens: Annotated[Count | None, Earlier(256)] = None
    """The longest answer. Null is 256, or 4,096 for a model that thinks."""
    lag: Annotated[Whole, Field(le=1)] = 0
    """With 1, step N samples from the weights of step N - 2, so the service never waits."""


class RlConfig(OnPolicyConfig):
    rates = Rates(large=4e-5, small=3e-4)

    loss: str = "importance_sampling"
    """`importance_sampling`, `ppo`, `cispo` or `gspo`."""
    clip_low: NonNegative | None = None
    """The lowest ratio of the trainer's to the sampler's probability. By default 0.8, and 0 for `cispo`."""
    clip_high: NonNegative | None = None
    """The highest such ratio. By default 1.2, and 4 for `cispo`."""
    updates: Count = 1
    """Splits a step's answers into so many parts, each with an update of its own."""
    rewards: list[Plugin] = []
    """Scorers by name, `module.function`, or `{name, weight}` with the function's further arguments."""
    advantage: Literal["centered", "standardized"] = "centered"
    """`standardized` also divides by the standard deviation of the group's rewards."""
    refill: Whole | bool = False
    """The most rounds in which other rows are sampled in place of groups whose rewards are all equal; true is 3."""
    cut_off: Literal["score", "skip"] = "score"
    """With `skip`, an answer that was cut off is not trained, and does not count in its group's mean."""
    kl_coef: NonNegative = 0.0
    """Penalises tokens that have drifted from the starting weights."""
    temperature: Positive = 1.0
    """Of the answers that are trained."""
    stop: list[_Stop] | _Stop = []
    """Texts that end an answer, and stay in it."""
    tools: list[Plugin] = []
    """Functions that the model may call, as `module.function`."""
    environment: Plugin | None = None
    """A `module.Class` whose methods are the model's tools, or a function that returns such an object."""
    agent: Plugin | None = None
    """A `module.function` that talks to an OpenAI client, or `{command: [python, agent.py]}`."""
    max_turns: Count = 4
    """The most answers in one episode."""
    threads: Incidental[bool] = True
    """Whether tools that are found to wait, as for a web request, move to threads and run side by side."""

    @property
    def refill_rounds(self) -> int:
        return REFILL_ROUNDS if self.refill is True else int(self.refill)

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def has_player(self) -> bool:
        """Whether an episode can have several turns."""
        return bool(self.environment or self.tools or self.agent)

    def problems(self, batch_size: int) -> list[str]:
        low, high = self.clip_low or 0, 1 if self.clip_high is None else self.clip_high
        checks = {
            "A group of one has nothing to compare. Set method.group_size to 2 or more.": self.group_size < 2,
            "method.max_turns has no effect without method.environment, method.tools or method.agent. Remove it.": (
                not self.has_player and self.max_turns != RlConfig().max_turns
            ),
            "method.threads has no effect without method.environment or method.tools. Remove it.": (
                not (self.environment or self.tools or self.threads)
            ),
            "method.agent runs its own tools. Remove method.environment and method.tools.": bool(
                self.agent and (self.environment or self.tools)
            ),
            "method.loss=importance_sampling clips nothing. Set method.loss=ppo, or remove method.clip_low and "
            "method.clip_high.": self.loss == "importance_sampling" and (self.clip_low, self.clip_high) != (None, None),
            "method.clip_low and method.clip_high are bounds of a ratio, below and above 1. For TRL's epsilon=0.2 and "
            "epsilon_high=0.28, set method.clip_low=0.8 method.clip_high=1.28.": not low <= 1 <= high,
            f"A batch has only {batch_size * self.group_size} answers to split into updates. Lower method.updates.": (
                self.updates > batch_size * self.group_size
            ),
        }
        return [problem for problem, is_found in checks.items() if is_found]
