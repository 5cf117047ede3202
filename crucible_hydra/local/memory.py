"""Whether a model fits on this machine's default device, found before any of its weights are fetched."""

from contextlib import suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import torch

from crucible_hydra.local.engine.hardware import choose_device, choose_dtype
from crucible_hydra.local.stored_model import skeleton

_HEADROOM = 1.2
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def bytes_to_load(model: str) -> int:
    """The weights, and some room to compute."""
    dtype = choose_dtype("auto", choose_device("auto"))
    return int(skeleton(model).num_parameters() * dtype.itemsize * _HEADROOM)


def available_bytes() -> int:
    if (device := choose_device("auto")).type == "cuda":  # The weights go there without a stop in the host's memory.
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [int(psutil.virtual_memory().available)]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Absent outside a container, and "max" in one without a limit.
            limits.append(int(file.read_text()))
    return min(limits)
