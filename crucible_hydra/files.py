"""What all stored files share: writes that a crash or a full disk cannot leave half done, a version, strict JSON."""

import errno
import fcntl
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from crucible_hydra.errors import CrucibleError


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a file to write, which takes the place and the permissions of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.touch(0o600 if (replaces := path.exists()) else 0o666)
        yield partial
        if durable:
            sync(partial)
        if replaces:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def append_lines(path: Path, text: str, *, durable: bool = True) -> None:
    """Appends all of `text` or none of it, after dropping half a line that a kill or a full disk left there."""
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        end = file.seek(0, os.SEEK_END)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            end = file.truncate(path.read_bytes().rfind(b"\n") + 1)
        rest = text.encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
            if durable:
                sync(path)
                sync(path.parent)
        except OSError:
            file.truncate(end)
            raise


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
