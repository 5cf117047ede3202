"""Printing. Users' text is never read as markup, and cannot send control sequences to the terminal."""

import errno
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, TextIO, TypeVar

from rich.cells import cell_len, set_cell_size

from crucible_hydra.files import finite_json

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Shown = TypeVar("Shown")


class _LastingFile(io.FileIO):
    """Drops what it is given once its reader has gone, as after `| head` or when the terminal closes."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def lasting(stream: TextIO | None) -> TextIO:
    """The stream, made unable to end a paid run: it outlives its reader, and escapes what it cannot encode."""
    file = _LastingFile(stream.fileno(), "w", closefd=False) if stream else _LastingFile(os.devnull, "w")
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True)


def print_json(value: Any) -> None:
    """A dataclass is printed as its fields, unless it has a `to_json`."""

    def plain(found: Any) -> Any:
        return finite_json(found.to_json() if hasattr(found, "to_json") else vars(found))

    print(json.dumps(finite_json(value), indent=2, default=plain))


def report(as_json: bool, result: Shown, show: Callable[[Shown], None]) -> None:
    print_json(result) if as_json else show(result)


def keeping_json_clean(as_json: bool) -> AbstractContextManager[object]:
    """Whatever users' callbacks print meanwhile must not end up inside the JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(*lines: str) -> None:
    print(printable("\n".join(lines)))


def highlighted(text: str) -> str:
    """Green on a terminal, and bracketed in a pipe."""
    return f"\x1b[1;32m{printable(text)}\x1b[0m" if sys.stdout.isatty() else f"[[{printable(text)}]]"


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Never wrapped or cut, so that names can be copied whole."""
    lines = [[printable(figure(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(set_cell_size(cell, width) for cell, width in zip(line, widths, strict=True)).rstrip())


def figure(value: Any) -> str:
    if not isinstance(value, float):
        return "-" if value is None else f"{value:,}" if type(value) is int else str(value)
    if abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "-"
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def main_metrics(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.endswith(("/perplexity", "/cut_off"))]


def clipped(text: str | None, width: int = 40) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= width else text[: width - 3] + "..."
