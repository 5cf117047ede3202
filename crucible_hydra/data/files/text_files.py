"""Opens a text file however it was saved: gzipped or not, in any common encoding, with any line ending."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from crucible_hydra.data.files.rows import MAX_ROW_CHARS, Warn
from crucible_hydra.errors import DataError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}
# Western text has an accented letter here and there; long runs mean Cyrillic, Greek or an East Asian code page.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]")
_BLOCK = 1 << 20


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


def open_text(path: Path, warn: Warn, encoding: str | None = None) -> TextIO:
    """Line endings become LF. Bytes that are invalid in the encoding become surrogates, which break only their row."""
    encoding = codecs.lookup(encoding or _encoding(path, warn)).name
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding, errors)


def bounded_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one over the size limit, which is never held in memory."""
    while line := file.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(_BLOCK)


def _encoding(path: Path, warn: Warn) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for signature, description in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise DataError(f"{path} is {description}. Save the data as plain or gzipped CSV, JSON or JSONL.")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    if _is_utf8(path):
        return "utf-8"
    with open_bytes(path) as file:
        if any(_NOT_WESTERN.search(block) for block in iter(lambda: file.read(_BLOCK), b"")):
            raise DataError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    warn("is not UTF-8 and was read as Windows-1252. If its accents look wrong, save it as UTF-8.")
    return "cp1252"


def _is_utf8(path: Path) -> bool:
    """A file with some valid multi-byte characters and a few bad bytes is damaged UTF-8, not another encoding."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    valid = invalid = 0
    with open_bytes(path) as file:
        for block in iter(lambda: file.read(_BLOCK), b""):
            text = decoder.decode(block)
            if not text.isascii():
                replaced = text.count("\ufffd") - block.count("\ufffd".encode())
                invalid += replaced
                valid += len(text) - len(text.encode("ascii", "ignore")) - replaced
    invalid += len(decoder.decode(b"", final=True))
    return invalid <= 2 * valid
