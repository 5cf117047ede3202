"""Whether a model fits in this machine's memory, found before any of its weights are fetched."""

from contextlib import suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from crucible_hydra.local.stored_model import skeleton

_FLOAT32_BYTES = 4
_HEADROOM = 1.2
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def bytes_to_load(model: str) -> int:
    """The local service holds the weights in float32, and needs some room to compute."""
    return int(skeleton(model).num_parameters() * _FLOAT32_BYTES * _HEADROOM)


def available_bytes() -> int:
    limits = [int(psutil.virtual_memory().available)]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Absent outside a container, and "max" in one without a limit.
            limits.append(int(file.read_text()))
    return min(limits)
