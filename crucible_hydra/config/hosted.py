"""What we know of hosted Tinker's models beyond their presets."""

from collections.abc import Mapping
from typing import Any

from crucible_hydra.config.schema import Config

LARGEST_RANK = {"openai/gpt-oss-20b": 32, "openai/gpt-oss-120b": 32}
PROBABLY_RETIRED = ("deepseek-ai/DeepSeek-V3.1",)
RATE = "optimizer.learning_rate"
RELEASE_ONE_RATES = (5e-4, 4.7e-4)
"""What the hosted presets and the gsm8k experiment trained with, before each model had a rate."""


def hosted_problems(config: Config) -> list[str]:
    """For a config that goes to the hosted address; another server has its own limits."""
    largest = LARGEST_RANK.get(config.model.name.partition(":")[0], config.lora.rank)
    if config.lora.rank > largest:
        return [f"Hosted Tinker trains {config.model.name} up to rank {largest}. Set lora.rank={largest} or less."]
    return []


def retirement_warning(config: Config) -> str | None:
    if config.service.kind == "tinker" and config.model.name in PROBABLY_RETIRED:
        return f"Hosted Tinker has probably retired {config.model.name}. If it refuses the model, choose another."
    return None


def with_started_rate(config: Config, started: Mapping[str, Any]) -> Config:
    """A preset's rate gives way to the one that release 1 started this run or sweep with.

    `started` holds the stored keys. Release 1's sweeps, which may span models, lack `method.name`.
    """
    is_old = started.get("model.name") == config.model.name or "method.name" not in started
    from_preset = RATE not in config.overridden and config.optimizer.learning_rate == config.default_rate
    if is_old and from_preset and started.get(RATE) in RELEASE_ONE_RATES:
        return config.with_values({RATE: started[RATE]})
    return config
