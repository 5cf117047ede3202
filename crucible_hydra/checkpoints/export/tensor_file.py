"""Safetensors files as raw elements. Export only moves numbers, and numpy has no bfloat16 to read them as."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from crucible_hydra.errors import CheckpointError

_LENGTH_BYTES = 8
_HEADER_BYTES_PER_TENSOR = 512


class DamagedAdapterError(CheckpointError):
    """The files are at fault, so fetching them again may help."""


@dataclass(frozen=True)
class Tensor:
    dtype: str
    """As safetensors names it, such as BF16."""
    bits: NDArray[Any]
    """Unsigned integers of the same width. All-zero bits are 0.0 in every float type."""


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Maps the file into memory, so that only what is used gets read."""
    try:
        with safe_open(path, "numpy"):  # Checks the header against the file.
            content = np.memmap(path, np.uint8, "r")
    except (OSError, SafetensorError) as error:
        raise DamagedAdapterError(f"{path.name} cannot be read ({error}). Download the checkpoint again.") from error
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(content[_LENGTH_BYTES:data_start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        width = (end - start) // int(np.prod(entry["shape"])) if end > start else 1
        bits = content[data_start + start : data_start + end].view(f"<u{width}").reshape(entry["shape"])
        tensors[name] = Tensor(entry["dtype"], bits)
    return tensors


def write_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]], at_most: int) -> None:
    """Holds one tensor at a time, since experts' adapters run to gigabytes: the header is filled in last."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    header_size = _HEADER_BYTES_PER_TENSOR * (at_most + 1)
    offset = 0
    with path.open("wb") as file:
        file.seek(_LENGTH_BYTES + header_size)
        for name, tensor in tensors:
            end = offset + file.write(tensor.bits.tobytes())
            header[name] = {"dtype": tensor.dtype, "shape": tensor.bits.shape, "data_offsets": [offset, end]}
            offset = end
        encoded = json.dumps(header).encode()
        if len(encoded) > header_size:
            raise CheckpointError("The adapter's tensor names are too long to be a model's. Check the service.")
        file.seek(0)
        file.write(header_size.to_bytes(_LENGTH_BYTES, "little") + encoded.ljust(header_size))
