"""Opens a text file, gzipped or not, in the encoding that data.encoding names or that chardet finds."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from crucible_hydra.data.files.rows import MAX_ROW_CHARS, Warn
from crucible_hydra.errors import DataError

# The candidates under data.rules=1, which took whatever fitted none of them for cp1252.
_EARLIER_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_EARLIER_ENCODINGS = (*_EARLIER_UNICODE, "cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "big5")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}
_BLOCK = 1 << 20
_SAMPLE = 1 << 14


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


def open_text(path: Path, warn: Warn, encoding: str | None = None, rules: int = 2) -> TextIO:
    """Line endings become LF. Bytes that are invalid in the encoding become surrogates, which break only their row."""
    encoding = codecs.lookup(encoding or _detect_encoding(path, warn, rules)).name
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


def _detect_encoding(path: Path, warn: Warn, rules: int) -> str:
    import chardet

    sample = _sample(path)[: 256 if rules == 1 else None]
    found = chardet.detect(sample, include_encodings=_EARLIER_ENCODINGS if rules == 1 else None)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if encoding.startswith(("utf-8", "utf-16", "utf-32")):
        return encoding
    # chardet rules out UTF-8 for one damaged byte, and believes a charset that a row's HTML declares.
    text = sample.decode(errors="replace")
    if sample.isascii() or (rules > 1 and 2 * text.count("\ufffd") <= sum(not letter.isascii() for letter in text)):
        return "utf-8"
    line = next(line for line in sample.splitlines() if not line.isascii())[:200]
    if found["confidence"] < chardet.MINIMUM_THRESHOLD:
        if rules > 1:
            names = ("cp1252", encoding)
            readings = [f"  data.encoding={name} reads {line.decode(name, 'replace')!r}" for name in names]
            problem = f"{path} is not UTF-8, and its encoding cannot be told. Name it, or save the file as UTF-8."
            raise DataError("\n".join([problem, *dict.fromkeys(readings)]))
        encoding = "cp1252"
    excerpt = line.decode(encoding, "replace")
    warn(f"is not UTF-8 and was read as {encoding}, as in {excerpt!r}. If that looks wrong, set data.encoding.")
    return encoding


def _sample(path: Path) -> bytes:
    """The bytes around the first that is not ASCII, however late in the file that is."""
    with open_bytes(path) as file:
        head = block = file.read(_BLOCK)
        for signature, description in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise DataError(f"{path} is {description}. Save the data as plain or gzipped CSV, JSON or JSONL.")
        while block and block.isascii():
            block = file.read(_BLOCK)
        if not (first := re.search(rb"[\x80-\xff]", block)):
            return head[:_SAMPLE]
        start = max(first.start() // 4 * 4 - 128, 0)  # Aligned, for UTF-16.
        return (block + file.read(_SAMPLE))[start : start + _SAMPLE]
