"""A run's folder: whoever holds its lock owns the run, and the lock goes with a killed process."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from crucible_hydra.errors import CrucibleError
from crucible_hydra.events import Event
from crucible_hydra.files import finite_json
from crucible_hydra.tracking.recorder import HEARTBEAT_S
from crucible_hydra.tracking.runs import Run, Tag

EVENTS_FORMAT = 1
PRESUMED_DEAD_AFTER_S = 4 * HEARTBEAT_S


class StillRunningError(CrucibleError):
    pass


@contextmanager
def owning(folder: Path, what: str, wait_s: float = 1.0) -> Iterator[None]:
    """The wait outlasts another process's brief check of the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock", timeout=wait_s, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise StillRunningError(f"{what} is still running in another process. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def run_folder(output_dir: Path, run_id: str) -> Path:
    return output_dir / "runs" / run_id


def ownership_tags(output_dir: Path) -> dict[str, str]:
    return {Tag.HOST: socket.gethostname(), Tag.OUTPUT_DIR: str(output_dir), Tag.HEARTBEAT: str(time.time())}


def folder_on_this_host(run: Run) -> Path | None:
    if run.tags.get(Tag.HOST) != socket.gethostname():
        return None
    folder = run_folder(Path(run.tags[Tag.OUTPUT_DIR]), run.id)
    return folder if folder.parents[1].is_dir() else None


def is_alive(run: Run) -> bool:
    if folder := folder_on_this_host(run):
        try:
            with owning(folder, run.id, wait_s=0):
                return False
        except StillRunningError:
            return True
    last_sign = float(run.tags.get(Tag.HEARTBEAT, run.started_at))
    return run.status == "RUNNING" and time.time() - last_sign < PRESUMED_DEAD_AFTER_S


class EventLog:
    """A subscriber that appends each event to `events.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"

    def __call__(self, event: Event) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"format": EVENTS_FORMAT, **finite_json(event.to_json())}) + "\n")
