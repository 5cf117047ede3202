"""Opens a text file, gzipped or not."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from crucible_hydra.data.files.rows import MAX_ROW_CHARS
from crucible_hydra.errors import DataError

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow or Feather file",
    b"\xff\xff\xff\xff": "an Arrow stream, as `save_to_disk` writes",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}
_EARLIER_ENCODINGS = ("utf-8", "cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "big5")


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


def encoding_problems(encoding: str | None) -> list[str]:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        return [f"data.encoding: {encoding!r} is no text encoding. Give one such as utf-8, cp1252 or shift_jis."]
    return []


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Line endings become LF. With no `encoding` the file must be Unicode, as JSON must be.

    In an encoding that is named, invalid bytes become surrogates, which break only their row.
    """
    with open_bytes(path) as file:
        head = file.read(100)
    for signature, description in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise DataError(f"{path} is {description}. Save the data as CSV, JSON, JSONL or Parquet.")
    errors = "surrogateescape" if encoding else "strict"
    return io.TextIOWrapper(open_bytes(path), encoding or json.detect_encoding(head), errors)


def bounded_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one over the size limit, which is never held in memory."""
    while line := file.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARS)


def earlier_encoding(path: Path) -> str:
    """The one that was guessed under data.rules=1, which a stored run needs to resume on the same rows."""
    import chardet

    with open_bytes(path) as file:
        unicode = json.detect_encoding(file.read(4))
        file.seek(0)
        blocks = pairwise(chain([b""], iter(partial(file.read, 128), b"")))
        before, block = next((pair for pair in blocks if not pair[1].isascii()), (b"", b""))
        if unicode != "utf-8" or not (first := re.search(rb"[\x80-\xff]", block)):
            return unicode
        sample = before + block + file.read(first.start() // 4 * 4)
    found = chardet.detect(sample, include_encodings=_EARLIER_ENCODINGS)
    return (found["confidence"] >= chardet.MINIMUM_THRESHOLD and found["encoding"]) or "cp1252"
