"""The file behind a sweep's Optuna study. Unlike Optuna's own backend, it outlives a kill and a full disk."""

import fcntl
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from crucible_hydra.files import append_lines, write_atomically

LINE_START = b'{"op_code":'

log = logging.getLogger(__name__)


class Journal(BaseJournalBackend):
    """One JSON object a line, as Optuna writes them. Several processes can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: list[dict[str, Any]] = []
        self._position = 0

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            new = _whole_lines(self._path, self._position)
            self._position += len(new)
            self._entries += _parsed(new)
        return self._entries[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        append_lines(self._path, "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in logs))


def journal_in(folder: Path) -> Path:
    return folder / "journal.log"


def fullest(folder: Path) -> Path:
    """The journal, or its copy if the journal has lost something that the copy holds."""
    return max((journal_in(folder), _copy_in(folder)), key=_count)


def keep_copy(folder: Path) -> None:
    with suppress(OSError):  # The last copy stays then.
        write_atomically(_copy_in(folder), _whole_lines(journal_in(folder)))


def repair(folder: Path) -> None:
    """For the sweep's owner, before any trial runs."""
    if (source := fullest(folder)) != journal_in(folder):
        log.warning("%s was damaged, and is restored from its copy.", journal_in(folder))
        write_atomically(journal_in(folder), source.read_bytes())


def _copy_in(folder: Path) -> Path:
    return folder / "journal.copy.log"


def _count(path: Path) -> int:
    try:
        return sum(1 for _ in _parsed(_whole_lines(path)))
    except OSError:
        return 0


def _whole_lines(path: Path, start: int = 0) -> bytes:
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # An append may first cut off half a line.
        file.seek(start)
        text = file.read()
    return text[: text.rfind(b"\n") + 1]


def _parsed(text: bytes) -> Iterator[dict[str, Any]]:
    for line in text.splitlines():
        # Release 1 appended straight after half a line, so a whole entry may follow the damage.
        if (start := line.rfind(LINE_START)) >= 0:
            with suppress(ValueError):
                yield json.loads(line[start:])
