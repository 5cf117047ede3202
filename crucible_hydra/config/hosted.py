"""What we know of hosted Tinker's models beyond their presets."""

from crucible_hydra.config.schema import Config

LARGEST_RANK = {"openai/gpt-oss-20b": 32, "openai/gpt-oss-120b": 32}
IMAGE_PRESETS = ("model=qwen3.5-4b", "model=qwen3.5-9b", "model=qwen3.6-35b-a3b")
PROBABLY_RETIRED = ("deepseek-ai/DeepSeek-V3.1",)


def hosted_problems(config: Config) -> list[str]:
    """For a config that goes to the hosted address; another server has its own limits."""
    largest = LARGEST_RANK.get(config.model.name.partition(":")[0], config.lora.rank)
    if config.lora.rank > largest:
        return [f"Hosted Tinker trains {config.model.name} up to rank {largest}. Set lora.rank={largest} or less."]
    return []


def reads_no_images(model: str) -> str:
    return (
        f"{model} reads no images. Choose a model that does: on hosted Tinker {', '.join(IMAGE_PRESETS)} "
        "or another of the Qwen3.5 family, and on the local service model=smolvlm-256m."
    )


def retirement_warning(config: Config) -> str | None:
    if config.service.kind == "tinker" and config.model.name in PROBABLY_RETIRED:
        return f"Hosted Tinker has probably retired {config.model.name}. If it refuses the model, choose another."
    return None
