"""A queue on disk of the records that MLflow has yet to receive."""

import json
import threading
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from crucible_hydra.files import check_format, write_atomically

FORMAT = 1
BATCH = 500

Record = dict[str, Any]


class Outbox:
    """Lines are appended to one file; another holds how far delivery has come. Only the run's owner may use it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "outbox.jsonl"
        self._cursor = folder / "outbox.cursor"
        self._append_lock = threading.Lock()
        if self._path.exists():
            with self._path.open("rb+") as file:  # A kill can leave half a line, which was never acted on.
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        else:
            self._cursor.unlink(missing_ok=True)

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "outbox.jsonl").exists()

    def append(self, record: Record) -> None:
        line = json.dumps({"format": FORMAT, **record}) + "\n"
        with self._append_lock, self._path.open("a") as file:
            file.write(line)

    def deliver(self, send: Callable[[list[Record]], None]) -> int:
        """Send all that waits, in order, and return the count. After a failure a batch is sent again."""
        delivered = 0
        while self._path.exists():
            position = self._position()
            with self._path.open("rb") as file:
                file.seek(position)
                lines = [line for line in islice(file, BATCH) if line.endswith(b"\n")]
            records = [json.loads(line) for line in lines]
            for record in records:
                check_format(record["format"], FORMAT, self._path)
            if records:
                send(records)
                write_atomically(self._cursor, str(position + sum(map(len, lines))))
            delivered += len(records)
            if len(records) < BATCH:
                break
        return delivered

    def remove_if_delivered(self) -> None:
        with self._append_lock:
            if self._path.exists() and self._path.stat().st_size == self._position():
                self._path.unlink()
                self._cursor.unlink(missing_ok=True)

    def _position(self) -> int:
        return int(self._cursor.read_text()) if self._cursor.exists() else 0
