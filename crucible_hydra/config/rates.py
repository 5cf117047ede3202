"""The learning rate of a config that sets none."""

import re
from pathlib import PurePath
from typing import NamedTuple

SUPERVISED_RATES = {
    "Qwen/Qwen3-8B": 7.5e-4,
    "Qwen/Qwen3.5-35B-A3B-Base": 3.525e-4,
    "Qwen/Qwen3.5-397B-A17B": 5.25e-4,
    "Qwen/Qwen3.5-4B": 3.375e-4,
    "Qwen/Qwen3.5-9B": 4.125e-4,
    "Qwen/Qwen3.5-9B-Base": 3.975e-4,
    "Qwen/Qwen3.6-35B-A3B": 3.75e-4,
    "Qwen/Qwen3.8-27B": 4.275e-4,
    "Qwen/Qwen4-35B-A3B": 5.475e-4,
    "deepseek-ai/DeepSeek-V4.1-Flash": 6.75e-4,
    "deepseek-ai/DeepSeek-V4.1-Flash-1017": 6.75e-4,
    "moonshotai/Kimi-K2.6": 5.1e-4,
    "moonshotai/Kimi-K3.1-Pro": 3.3e-4,
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": 6.9e-4,
    "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": 5.925e-4,
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": 6.9e-4,
    "nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16": 5.1e-4,
    "openai/gpt-oss-120b": 4.35e-4,
    "openai/gpt-oss-20b": 4.95e-4,
    "thinkingmachines/Inkling": 8.25e-4,
    "thinkingmachines/Inkling-2-Mini": 5.4e-4,
    "thinkingmachines/Inkling-2-Small": 4.275e-4,
    "thinkingmachines/Inkling-Small": 12.75e-4,
    "zai-org/GLM-5.3": 3.45e-4,
    "zai-org/GLM-5.3-Flash": 5.775e-4,
}
"""tinker-cookbook 0.8.1's starting points. They were measured for supervised training, and suit no other method."""

_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z])")


class Rates(NamedTuple):
    large: float
    small: float
    """For a model of under 2 billion parameters."""

    def of(self, model: str, service_kind: str) -> float:
        """A model whose name gives no size counts as small on the local service, and as large elsewhere."""
        size = _SIZE.search(PurePath(model).name.lower())
        is_small = (size[2] == "m" or float(size[1]) < 2) if size else service_kind == "local"
        return self.small if is_small else self.large


def supervised_rate(model: str) -> float:
    return SUPERVISED_RATES.get(model.partition(":")[0], 5e-4)
