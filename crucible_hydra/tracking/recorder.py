"""Everything that a run tells MLflow goes to disk first, and is delivered from a background thread."""

import base64
import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.config.keys import public
from crucible_hydra.errors import CrucibleError
from crucible_hydra.events import EpochEnded, Event, StepEnded
from crucible_hydra.files import write_atomically
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.checkpoint_records import BEST_LINE, Checkpoint
from crucible_hydra.tracking.claim import Claim, ClaimLostError
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.delivery import Delivery
from crucible_hydra.tracking.outbox import Outbox, OutboxRecord
from crucible_hydra.tracking.runs import Run, Tag, state_file

INTERVAL_S = 1.0
LONGEST_NOTE = 2000
"""Of one paragraph. A whole description holds 5,000 characters on some stores."""

log = logging.getLogger(__name__)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Recorder:
    """Delivers a run's records to MLflow until its claim is lost. Both callbacks run on its thread."""

    def __init__(self, connection: Connection, run: Run, folder: Path, claim: Claim | None = None) -> None:
        self._connection, self._folder = connection, folder
        self._claim, self._owns_claim = claim or Claim(connection, run), claim is None
        self._outbox = Outbox(folder)
        self._delivery = Delivery(connection.impatient(), run, folder, self._outbox.set_aside, self._claim.run.claim)
        self._delivering = threading.Lock()
        self._closed = threading.Event()
        self._checkpoints_changed = threading.Event()
        self._reachable = True
        self._hurried = False
        self._last_time = 0
        self.last_step: OutboxRecord | None = None
        self.on_checkpoints_delivered: Callable[[], object] = lambda: None
        self.on_stop_requested: Callable[[], object] = lambda: None
        """Called once."""
        self._thread = threading.Thread(target=self._deliver_until_closed, name="recorder", daemon=True)
        if claim and claim.run.claim:
            self.describe({Tag.RECORDING: str(claim.run.claim)})

    def start(self) -> None:
        self._claim.watch()
        self._thread.start()

    def close(self, timeout: float | None = None) -> bool:
        """Deliver what is left, and return whether all of it arrived. With no timeout, it outwaits a short outage."""
        self._hurried = timeout is not None
        self._closed.set()
        try:
            self._thread.join(timeout)
        finally:
            self._hurried = True
            if self._owns_claim:
                self._claim.stop_watching()
        return not self._thread.is_alive() and self._outbox.delivered

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self.last_step = self.metrics(event.step, event.metrics)
        elif isinstance(event, EpochEnded) and event.loss is not None:
            self.metrics(event.step, {"epoch/loss": event.loss})

    def describe(self, tags: Mapping[str, str], params: Mapping[str, Any] | None = None) -> None:
        values = public(params or {}).items()
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values}
        self._append({"kind": "describe", "tags": {key: redacted(tags[key]) for key in tags}, "params": texts})

    def status(self, status: str) -> None:
        self._append({"kind": "status", "status": status, "time": now_ms()})

    def metrics(self, step: int, values: Mapping[str, float]) -> OutboxRecord:
        """Returns the record, which `offer` and `scores` can attach to a checkpoint."""
        self._last_time = max(now_ms(), self._last_time + 1)  # Of two values at one step, the later must win.
        record = {"kind": "metrics", "step": step, "time": self._last_time, "values": dict(values)}
        self._append(record)
        return record

    def artifact(self, path: str, content: str | bytes, *, table: bool = False, keep: bool = True) -> None:
        """Without `keep`, the copy in the run's folder is deleted once MLflow has the file."""
        record = {"kind": "artifact", "path": path, "table": table, "keep": keep}
        try:
            write_atomically(self._folder / path, content)
        except OSError:
            record["content"] = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
        self._append(record)

    def learner_state(self, step: int, state: str | bytes) -> None:
        """Call before offering a checkpoint of that step. It is deleted with the last of them."""
        self.artifact(state_file(step, binary=isinstance(state, bytes)), state, keep=False)

    def dataset(self, source: str, fingerprint: str, rows: int, use: str = "train") -> None:
        """Fills in the UI's dataset column. `source` is the data as the config names it."""
        digest, name = hashlib.sha256(fingerprint.encode()).hexdigest()[:16], Path(source).name[:500] or "rows"
        self._append({"kind": "dataset", "name": name, "digest": digest, "source": source, "rows": rows, "use": use})

    def origin(self, source: str, rerun_command: str) -> None:
        """Fills in the UI's source column, and says in the run's description how to repeat it."""
        self.describe({"mlflow.source.name": source, "mlflow.source.type": "LOCAL", Tag.RERUN_COMMAND: rerun_command})
        self.note("Repeat it with:", f"`` {rerun_command} ``")

    def note(self, start: str, text: str) -> None:
        """Sets the paragraph of the run's description that begins with `start`."""
        self._append({"kind": "note", "start": start, "text": redacted(text)[:LONGEST_NOTE]})

    def note_table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """As preformatted text, so that nothing in it is read as Markdown. Rows that do not fit are left out."""
        cells = [[_cell(value) for value in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        fitting = (LONGEST_NOTE - 50) // (sum(widths) + 2 * len(widths))
        more = [f"and {len(lines) - fitting:,} more"] if len(lines) > fitting else []
        self.note(title, "\n".join(["", "```", *lines[:fitting], *more, "```"]))

    def name_best(self, checkpoint_name: str) -> None:
        self.describe({Tag.BEST: checkpoint_name})
        self.note(BEST_LINE, f"`{checkpoint_name}`" if checkpoint_name else "none")

    def table(self, path: str, table: Mapping[str, Any]) -> None:
        self.artifact(path, json.dumps(table), table=True)

    def announce(self, checkpoint: Checkpoint) -> None:
        """Raises unless the record is on disk, since weights that nothing records could never be deleted."""
        try:
            self._append({"kind": "announce", "checkpoint": asdict(checkpoint)}, durable=True)
        except OSError as error:
            raise CrucibleError(f"{self._folder} cannot be written ({error}). Make room there.") from error

    def offer(self, checkpoint: Checkpoint, metrics: Sequence[OutboxRecord]) -> None:
        values = {name: getattr(checkpoint, name) for name in ("state_path", "sampler_path", "awaits_scores")}
        self._append({"kind": "offer", "name": checkpoint.name, "values": values, "metrics": list(metrics)})
        self._checkpoints_changed.set()

    def scores(self, checkpoint_name: str, metrics: OutboxRecord) -> None:
        self._append({"kind": "scores", "name": checkpoint_name, "metrics": metrics})
        self._checkpoints_changed.set()

    def test_scores(self, checkpoint_name: str, metrics: OutboxRecord) -> None:
        self._append({"kind": "tested", "name": checkpoint_name, "metrics": metrics})

    def forget(self, checkpoint_name: str) -> None:
        """For a pending checkpoint whose weights are gone."""
        self._append({"kind": "forget", "name": checkpoint_name})

    def flush(self) -> bool:
        """Deliver now, and return whether MLflow took everything."""
        with self._delivering:
            changed = self._checkpoints_changed.is_set()
            self._checkpoints_changed.clear()
            try:
                self._claim.confirm(wait=False)
                self._outbox.deliver(self._delivery)
            except ClaimLostError:
                return False
            except (CrucibleError, OSError) as error:
                if self._reachable:
                    log.warning("%s Records wait on disk meanwhile.", error)
                self._reachable = False
                self._checkpoints_changed.set()
                return False
            self._reachable = True
            if changed:
                _call(self.on_checkpoints_delivered)
            return True

    def _append(self, record: OutboxRecord, *, durable: bool = False) -> None:
        claim = self._claim.run.claim
        self._outbox.append(record | {"claim": claim} if claim else record, durable=durable)

    def _deliver_until_closed(self) -> None:
        told_to_stop = False
        while not self._closed.wait(INTERVAL_S):
            if self._claim.stop_requested and not told_to_stop:
                told_to_stop = True
                _call(self.on_stop_requested)
            _call(self.flush)
        while not _call(self.flush) and self._connection.may_come_back() and not self._hurried:
            time.sleep(INTERVAL_S)
        with suppress(OSError):
            self._outbox.remove_if_delivered()


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
    return " ".join(text.split())[:40]


def _call(work: Callable[[], object]) -> object:
    """Nothing may end the thread, or the rest of the run would go unrecorded."""
    try:
        return work()
    except Exception:
        log.exception("Recording met an error, and goes on.")
        return None
