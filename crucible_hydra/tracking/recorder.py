"""Everything that a run tells MLflow goes to disk first, and is delivered from a background thread."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.errors import CrucibleError
from crucible_hydra.events import EpochEnded, Event, StepEnded
from crucible_hydra.files import write_atomically
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.delivery import Delivery
from crucible_hydra.tracking.outbox import Outbox, Record
from crucible_hydra.tracking.runs import Run, Tag

INTERVAL_S = 1.0
HEARTBEAT_S = 30.0

log = logging.getLogger(__name__)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Recorder:
    def __init__(self, connection: Connection, run: Run, folder: Path) -> None:
        self._folder = folder
        self._outbox = Outbox(folder)
        self._delivery = Delivery(connection, run, folder)
        self._delivering = threading.Lock()
        self._closed = threading.Event()
        self._checkpoints_changed = threading.Event()
        self._reachable = True
        self._last_time = 0
        self.last_step: Record | None = None
        self.on_checkpoints_delivered: Callable[[], object] = lambda: None
        self._thread = threading.Thread(target=self._deliver_until_closed, name="recorder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self, timeout: float | None = None) -> bool:
        """Deliver what is left, and return whether all of it arrived."""
        self._closed.set()
        self._thread.join(timeout)
        return not self._thread.is_alive() and not Outbox.exists(self._folder)

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self.last_step = self.metrics(event.step, event.metrics)
        elif isinstance(event, EpochEnded) and event.loss is not None:
            self.metrics(event.step, {"epoch/loss": event.loss})

    def describe(self, tags: Mapping[str, str], params: Mapping[str, Any] | None = None) -> None:
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in (params or {}).items()}
        self._outbox.append({"kind": "describe", "tags": dict(tags), "params": texts})

    def status(self, status: str) -> None:
        self._outbox.append({"kind": "status", "status": status, "time": now_ms()})

    def metrics(self, step: int, values: Mapping[str, float]) -> Record:
        """Returns the record, which `offer` and `scores` can attach to a checkpoint."""
        self._last_time = max(now_ms(), self._last_time + 1)  # Of two values at one step, the later must win.
        record = {"kind": "metrics", "step": step, "time": self._last_time, "values": dict(values)}
        self._outbox.append(record)
        return record

    def artifact(self, path: str, content: str | bytes, *, table: bool = False) -> None:
        write_atomically(self._folder / path, content)
        self._outbox.append({"kind": "artifact", "path": path, "table": table})

    def table(self, path: str, table: Mapping[str, Any]) -> None:
        self.artifact(path, json.dumps(table), table=True)

    def announce(self, checkpoint: Checkpoint) -> None:
        self._outbox.append({"kind": "announce", "checkpoint": asdict(checkpoint)})

    def offer(self, checkpoint: Checkpoint, metrics: Sequence[Record]) -> None:
        values = {name: getattr(checkpoint, name) for name in ("state_path", "sampler_path", "awaits_scores")}
        self._outbox.append({"kind": "offer", "name": checkpoint.name, "values": values, "metrics": list(metrics)})
        self._checkpoints_changed.set()

    def scores(self, checkpoint_name: str, metrics: Record) -> None:
        self._outbox.append({"kind": "scores", "name": checkpoint_name, "metrics": metrics})
        self._checkpoints_changed.set()

    def forget(self, checkpoint_name: str) -> None:
        """For a pending checkpoint whose weights are gone."""
        self._outbox.append({"kind": "forget", "name": checkpoint_name})

    def flush(self) -> bool:
        """Deliver now, and return whether MLflow took everything."""
        with self._delivering:
            changed = self._checkpoints_changed.is_set()
            self._checkpoints_changed.clear()
            try:
                self._outbox.deliver(self._delivery)
            except CrucibleError as error:
                if self._reachable:
                    log.warning("%s Records wait on disk meanwhile.", error)
                self._reachable = False
                self._checkpoints_changed.set()
                return False
            self._reachable = True
            if changed:
                self.on_checkpoints_delivered()
            return True

    def _deliver_until_closed(self) -> None:
        last_heartbeat = time.monotonic()
        while not self._closed.wait(INTERVAL_S):
            if time.monotonic() - last_heartbeat > HEARTBEAT_S:
                last_heartbeat = time.monotonic()
                self.describe({Tag.HEARTBEAT: str(time.time())})
            self.flush()
        self.flush()
        self._outbox.remove_if_delivered()
