"""What depends on the device: the precision, the memory budgets, and whether sums keep one order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from crucible_hydra.errors import RefusedError

DETERMINISTIC_VARIABLE = "CRUCIBLE_DETERMINISTIC"


@dataclass(frozen=True)
class Profile:
    """How work is sized for a device. The defaults suit a laptop."""

    activation_bytes: int = 768 * 2**20
    max_pack_tokens: int = 4096
    logits_bytes: int = 30 * 2**20
    cache_bytes: int = 2**30
    max_rows: int = 128
    seeded_rows: int = 8
    """torch rounds by a tensor's shape, so seeded rows are decoded in batches of exactly this size. 0 is any size."""
    cuda: bool = False


def choose_device(name: str) -> torch.device:
    """`auto` is the first of CUDA, MPS and the CPU that torch finds."""
    if name == "cpu":  # Without asking after an accelerator, whose driver may be the reason for this choice.
        return torch.device(name)
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, is_there in found.items() if is_there))
    if not found[name]:
        raise RefusedError(f"torch {torch.__version__} finds no {name} device here. Set the device to cpu or auto.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def choose_profile(device: torch.device, weights_bytes: int) -> Profile:
    """From the card's whole memory, not from what is free now: a resumed run must cut its batches as before."""
    if device.type == "cuda":
        return cuda_profile(torch.cuda.get_device_properties(device).total_memory - weights_bytes)
    return Profile() if device.type == "cpu" else Profile(seeded_rows=0)


def cuda_profile(spare_bytes: int) -> Profile:
    return Profile(
        activation_bytes=min(spare_bytes // 2, 32 * 2**30),  # Larger packs take memory and gain no speed.
        max_pack_tokens=16_384,
        logits_bytes=min(spare_bytes // 40, 2**30),
        cache_bytes=min(spare_bytes // 4, 32 * 2**30),
        max_rows=256,
        seeded_rows=0 if os.environ.get(DETERMINISTIC_VARIABLE) == "0" else 64,
        cuda=True,
    )


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Not for sampling, where some of them would make a CUDA graph wait for the host."""
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error class for it."""
    said = isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def too_large(what: str, device: torch.device, dtype: torch.dtype, fix: str) -> RefusedError:
    memory = f"the {device.type} device's memory"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        memory = f"the GPU's {total / 1e9:.0f} GB, of which {free / 1e9:.0f} GB are free"
    precision = ", or set service.dtype=bfloat16" if dtype == torch.float32 else ""
    return RefusedError(f"{what} does not fit in {memory}. {fix}{precision}.")
