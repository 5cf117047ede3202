"""What all stored files share: writes that a crash cannot leave half done, a format version, and strict JSON."""

import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crucible_hydra.errors import CrucibleError


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(found: int, supported: int, what: object) -> None:
    if found > supported:
        raise CrucibleError(f"{what} was written by a newer crucible_hydra (format {found}). Upgrade to read it.")


def finite_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
