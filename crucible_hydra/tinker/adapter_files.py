"""The files of an adapter, named as PEFT and every service name them, and where its base model's are."""

import os

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def published_name(base_model: str) -> str:
    """Where a service's model has its files: a folder, or a Hub id without a variant such as `:peft:262144`."""
    return base_model if os.path.isdir(base_model) else base_model.partition(":")[0]  # noqa: PTH112
