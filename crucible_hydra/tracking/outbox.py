"""A queue on disk of the records that MLflow has yet to receive."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from crucible_hydra.errors import TrackingError
from crucible_hydra.files import append_lines, check_format, sync, write_atomically

FORMAT = 1
BATCH = 500
QUEUE, CURSOR, REFUSED = "outbox.jsonl", "outbox.cursor", "outbox.refused.jsonl"
LINE_START = b'{"format": 1, "kind": "'

OutboxRecord = dict[str, Any]

log = logging.getLogger(__name__)


class Outbox:
    """Lines are appended to one file; another holds how far delivery has come. Only the run's owner may use it.

    What the disk will not take waits in memory, in order, until the disk or MLflow does.
    """

    def __init__(self, folder: Path) -> None:
        self._path, self._cursor, self._refused = folder / QUEUE, folder / CURSOR, folder / REFUSED
        self._lock = threading.Lock()
        self._unwritten: list[str] = []
        self._position = 0
        if not os.path.exists(self._path):  # noqa: PTH110 (Path.exists raises in a folder that is closed to us)
            self._cursor.unlink(missing_ok=True)
            return
        try:
            append_lines(self._path, "", durable=False)  # Drops half a line, which was never acted on.
        except OSError as error:
            raise TrackingError(f"{self._path} holds records for MLflow, but cannot be used: {error}.") from error
        self._position = self._stored_position()

    @staticmethod
    def exists(folder: Path) -> bool:
        return any(os.path.exists(folder / name) for name in (QUEUE, REFUSED))  # noqa: PTH110

    @property
    def delivered(self) -> bool:
        """Apart from what was set aside."""
        with self._lock:
            return not self._unwritten and self._position == self._size()

    def append(self, record: OutboxRecord, *, durable: bool = False) -> None:
        """`durable` raises OSError unless this record, and so every earlier one, is on disk."""
        with self._lock:
            self._unwritten.append(_line(record))
            try:
                self._write(durable=durable)
            except OSError:
                if durable:
                    self._unwritten.pop()
                    raise

    def deliver(self, send: Callable[[list[OutboxRecord]], None]) -> int:
        """Send all that waits, in order, and return the count. After a failure a batch is sent again."""
        delivered = 0
        while True:
            with self._lock:
                with suppress(OSError):
                    self._write()
                lines = self._next_lines()
                unwritten = [] if lines else self._unwritten[:BATCH]
            records = self._parse(lines or (line.encode() for line in unwritten))
            try:
                if records:
                    send(records)
            except Exception:
                with suppress(OSError):  # This file is their only copy now, perhaps for long.
                    sync(self._path)
                    sync(self._path.parent)
                raise
            with self._lock:
                self._position += sum(map(len, lines))
                sent = set(map(id, unwritten))
                self._unwritten = [line for line in self._unwritten if id(line) not in sent]
                more = len(lines) == BATCH or bool(self._unwritten)
            if lines:
                with suppress(OSError):  # Without it records are sent again, which is safe.
                    write_atomically(self._cursor, str(self._position), durable=False)
            delivered += len(records)
            if not more:
                return delivered

    def set_aside(self, record: OutboxRecord) -> None:
        """For a record that MLflow refuses and nothing later depends on."""
        append_lines(self._refused, _line(record))

    def retry_refused(self) -> None:
        if self._refused.exists():
            for record in self._parse(dict.fromkeys(self._refused.read_bytes().splitlines())):
                self.append(record, durable=True)
            self._refused.unlink()

    def remove_if_delivered(self) -> None:
        with self._lock:
            if self._position == self._size():
                self._path.unlink(missing_ok=True)
                self._position = 0
                self._cursor.unlink(missing_ok=True)

    def _write(self, *, durable: bool = False) -> None:
        if self._unwritten:
            append_lines(self._path, "".join(self._unwritten), durable=durable)
            self._unwritten = []

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _next_lines(self) -> list[bytes]:
        if self._position == self._size():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            return [line for line in islice(file, BATCH) if line.endswith(b"\n")]

    def _stored_position(self) -> int:
        """0 unless the cursor points at the start of a line."""
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            position = int(self._cursor.read_text())
            file.seek(position - 1)
            if file.read(1) == b"\n":
                return position
        return 0

    def _parse(self, lines: Iterable[bytes]) -> list[OutboxRecord]:
        records = []
        for line in lines:
            try:
                # Release 1 appended straight after half a line, so a whole record may follow the damage.
                record = json.loads(line[max(line.rfind(LINE_START), 0) :])
                check_format(record["format"], FORMAT, self._path)
            except (ValueError, KeyError, TypeError):
                log.warning("A damaged line of %s was skipped.", self._path)
            else:
                records.append(record)
        return records


def _line(record: OutboxRecord) -> str:
    return json.dumps({"format": FORMAT, **record}) + "\n"
