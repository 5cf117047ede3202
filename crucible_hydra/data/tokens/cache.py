"""Tokenized rows on disk: one memory-mapped file an entry, which appears whole or not at all.

An entry is each row's JSON layout and tokens, then the index, then a JSON summary, then a footer with a checksum.
"""

import hashlib
import json
import mmap
import struct
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tokenizers

from crucible_hydra.errors import DataError

FORMAT_VERSION = 3
_FOOTER = struct.Struct("<QQI")  # Rows, summary bytes, format version. A CRC-32 of all that came before ends the file.
_CHECKSUM_BYTES = 4
_INDEX = np.dtype(
    [
        ("offset", "<u8"),
        ("layout_bytes", "<u4"),
        ("sent", "<i8"),
        ("trained", "<i8"),
        ("prompt_hash", "<u8"),
        ("question_hash", "<u8"),
        ("class_hash", "<u8"),
        ("label", "<f8"),
        ("digest", "V16"),
    ]
)


class StoredRow(NamedTuple):
    layout: bytes
    tokens: bytes
    sent: int
    trained: int
    prompt_hash: int
    question_hash: int
    class_hash: int
    """0 if the answer is too long to be a class label."""
    label: float
    digest: bytes


class EntryWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._checksum = 0
        self._index = bytearray()

    def add(self, row: StoredRow) -> None:
        self._index += np.array((self._offset, len(row.layout), *row[2:]), _INDEX).tobytes()
        self._write(row.layout + row.tokens)

    def finish(self, summary: Any) -> None:
        encoded = json.dumps(summary).encode()
        self._write(bytes(self._index))
        self._write(encoded + _FOOTER.pack(len(self._index) // _INDEX.itemsize, len(encoded), FORMAT_VERSION))
        self._file.write(self._checksum.to_bytes(_CHECKSUM_BYTES, "little"))

    def _write(self, content: bytes) -> None:
        self._file.write(content)
        self._offset += len(content)
        self._checksum = zlib.crc32(content, self._checksum)


class Entry:
    def __init__(self, file: BinaryIO) -> None:
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer = len(self._map) - _CHECKSUM_BYTES - _FOOTER.size
        rows, summary_bytes, version = _FOOTER.unpack_from(self._map, footer)
        if version > FORMAT_VERSION:
            raise DataError(f"{file.name} was written by a newer crucible_hydra. Upgrade, or delete that file.")
        self.summary = json.loads(self._map[footer - summary_bytes : footer])
        self.index = np.frombuffer(self._map, _INDEX, rows, footer - summary_bytes - rows * _INDEX.itemsize)

    def layout(self, row: int) -> tuple[Any, int]:
        """A row's layout, and where its tokens start."""
        start = int(self.index["offset"][row])
        end = start + int(self.index["layout_bytes"][row])
        return json.loads(self._map[start:end]), end

    def read(self, offset: int, size: int) -> bytes:
        return self._map[offset : offset + size]


def cached_entry(
    folder: Path, identity: Any, build: Callable[[EntryWriter], Any], is_current: Callable[[Any], bool]
) -> Entry:
    """The entry for `identity`. If it is absent, damaged or out of date, one caller runs `build`.

    That returns the summary, which `is_current` later judges.
    """
    key = hashlib.sha256(json.dumps([identity, _code_version()], sort_keys=True).encode()).hexdigest()[:32]
    path = folder / f"{key}.v{FORMAT_VERSION}.tokens"
    if (entry := _open(path)) and is_current(entry.summary):
        return entry
    from filelock import FileLock

    # Only the lock's holder writes, so what a killed process left is simply overwritten.
    partial = path.with_suffix(".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (entry := _open(path)) and is_current(entry.summary):
                return entry
            try:
                with partial.open("w+b", buffering=1 << 20) as file:
                    writer = EntryWriter(file)
                    writer.finish(build(writer))
                    file.flush()
                    entry = Entry(file)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return entry
    except OSError as error:
        raise DataError(
            f"Cannot write the token cache in {folder}: {error.strerror}. Free some space, or set another output_dir."
        ) from None


def _open(path: Path) -> Entry | None:
    try:
        with path.open("rb") as file:
            return Entry(file) if _is_intact(file) else None
    except OSError:
        return None


def _is_intact(file: BinaryIO) -> bool:
    """Reads in blocks, not through the map, so that checking a large entry takes no memory."""
    left = file.seek(0, 2) - _CHECKSUM_BYTES
    if left < _FOOTER.size:
        return False
    file.seek(0)
    checksum = 0
    while block := file.read(min(left, 1 << 20)):
        checksum = zlib.crc32(block, checksum)
        left -= len(block)
    return file.read() == checksum.to_bytes(_CHECKSUM_BYTES, "little")


@cache
def _code_version() -> str:
    """A fix to how rows are read or masked must never be hidden by an old entry."""
    package = Path(__file__).parents[2]
    source = b"".join(path.read_bytes() for part in ("data", "chat") for path in sorted((package / part).rglob("*.py")))
    return f"{hashlib.sha256(source).hexdigest()} {tokenizers.__version__}"
