"""A run's folder. Its lock tells this host whether the run is alive, since a lock goes with a killed process."""

import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from crucible_hydra.errors import ConfigError
from crucible_hydra.events import Event
from crucible_hydra.files import append_lines, finite_json
from crucible_hydra.tracking.claim import PRESUMED_DEAD_AFTER_S, StillRunningError
from crucible_hydra.tracking.runs import Run, Tag

EVENTS_FORMAT = 1

log = logging.getLogger(__name__)


@contextmanager
def owning(folder: Path, what: str, wait_s: float = 1.0) -> Iterator[None]:
    """The wait outlasts another process's brief check of the lock."""
    lock = FileLock(folder / "lock", timeout=wait_s, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StillRunningError(f"{what} is still running in another process. Wait for it, or stop it.") from None
    except PermissionError as error:
        raise ConfigError(f"{what} is in {folder}, where you cannot write. Give an output_dir of your own.") from error
    try:
        yield
    finally:
        lock.release()


def run_folder(output_dir: Path, run_id: str) -> Path:
    return output_dir / "runs" / run_id


def ownership_tags(output_dir: Path) -> dict[str, str]:
    return {Tag.HOST: socket.gethostname(), Tag.OUTPUT_DIR: str(output_dir), Tag.HEARTBEAT: str(time.time())}


def folder_on_this_host(run: Run) -> Path | None:
    """None too where this user may not look."""
    if run.tags.get(Tag.HOST) != socket.gethostname():
        return None
    output_dir = Path(run.tags[Tag.OUTPUT_DIR])
    return run_folder(output_dir, run.id) if os.access(output_dir, os.X_OK) else None


def is_alive(run: Run) -> bool:
    """By its lock where that can be read, and otherwise by its heartbeat. It writes nothing."""
    if folder := folder_on_this_host(run):
        with suppress(OSError):
            return _is_locked(folder / "lock")
    last_sign = float(run.tags.get(Tag.HEARTBEAT, run.started_at))
    return run.claimed and time.time() - last_sign < PRESUMED_DEAD_AFTER_S


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


class EventLog:
    """A subscriber that appends each event to `events.jsonl`. An event that the disk refuses is left out."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"
        self._failing = False

    def __call__(self, event: Event) -> None:
        try:
            line = json.dumps({"format": EVENTS_FORMAT, **finite_json(event.to_json())})
            append_lines(self._path, line + "\n", durable=False)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("Events are left out of %s: %s.", self._path, error.strerror or error)
            self._failing = True
