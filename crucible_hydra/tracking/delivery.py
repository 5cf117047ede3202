"""Turns outbox records into MLflow calls. Each is safe to repeat, so a record arrives exactly once."""

import base64
import json
import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

from crucible_hydra.errors import TrackingError
from crucible_hydra.tracking.artifacts import Artifacts
from crucible_hydra.tracking.checkpoint_records import Checkpoint, CheckpointRecords
from crucible_hydra.tracking.connection import Connection, mlflow_key
from crucible_hydra.tracking.model_files import write_model_files
from crucible_hydra.tracking.outbox import OutboxRecord
from crucible_hydra.tracking.runs import Run

TABLES_TAG = "mlflow.loggedArtifacts"
LONGEST_VALUE = 5000
CUT = " ... (whole in config.yaml)"
OPTIONAL = ("artifact", "package", "dataset", "note", "tested")
"""The kinds that no later record depends on, so that a refusal of one need not hold up the rest."""

log = logging.getLogger(__name__)


class Delivery:
    """A record's `kind` names its method here, so those names are a stored format."""

    def __init__(
        self, connection: Connection, run: Run, folder: Path, set_aside: Callable[[OutboxRecord], None], claim: int = 0
    ) -> None:
        """Of the records of owners before `claim`, only announcements count: they let `prune` find the weights."""
        self._connection, self._run, self._folder = connection, run, folder
        self._set_aside, self._claim = set_aside, claim
        self._records = CheckpointRecords(connection)
        self._runs = self._records.runs

    def __call__(self, records: list[OutboxRecord]) -> None:
        current = (each for each in records if each.get("claim", 0) >= self._claim or each["kind"] == "announce")
        for kind, group in groupby(current, key=lambda record: record["kind"]):
            if kind == "metrics":
                self._log([point for record in group for point in _points(record)])
            else:
                for record in group:
                    (self._attempt if kind in OPTIONAL else self._send)(record)

    def _send(self, record: OutboxRecord) -> None:
        getattr(self, f"_{record['kind']}")(record)

    def _attempt(self, record: OutboxRecord) -> None:
        """A proxy may refuse a large file by hanging up, so a refusal is a failure while MLflow answers otherwise."""
        for last in (False, True):
            try:
                return self._send(record)
            except TrackingError as error:
                self._runs.get(self._run.id)
                if last:
                    what = record.get("path") or f"the {record['kind']} of {record.get('name', self._run.id)}"
                    log.warning("MLflow did not take %s, which waits in %s for `sync`. %s", what, self._folder, error)
        return self._set_aside(record)

    def _log(self, points: list[Any]) -> None:
        self._connection.api.log_batch(self._run.id, metrics=points, synchronous=True)

    def _describe(self, record: OutboxRecord) -> None:
        from mlflow.entities import Param, RunTag

        params = [Param(mlflow_key(key), _short(value)) for key, value in record["params"].items()]
        tags = [RunTag(mlflow_key(key), _short(value)) for key, value in record["tags"].items()]
        self._connection.api.log_batch(self._run.id, params=params, tags=tags, synchronous=True)

    def _status(self, record: OutboxRecord) -> None:
        if record["status"] == "RUNNING":
            self._connection.api.update_run(self._run.id, "RUNNING")
        else:
            self._connection.api.set_terminated(self._run.id, record["status"], record["time"])

    def _artifact(self, record: OutboxRecord) -> None:
        path = record["path"]
        with self._connection.translated_errors(), ExitStack() as stack:
            file = self._folder / path
            if "content" in record:
                file = Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name)
                file.write_bytes(base64.b64decode(record["content"]))
            if record.get("keep", True) or file.exists():
                Artifacts(self._connection).add_to_run(self._run.id, file, path.rpartition("/")[0])
            if not record.get("keep", True):
                file.unlink(missing_ok=True)
        if record["table"]:
            listed = json.loads(self._runs.get(self._run.id).tags.get(TABLES_TAG, "[]"))
            entry = {"path": path, "type": "table"}
            # The tag has a length limit, so the UI's table view gets the first table and the latest ones.
            others = [other for other in listed if other != entry]
            self._runs.tag(self._run.id, TABLES_TAG, json.dumps([*others[:1], *others[1:][-60:], entry]))

    def _dataset(self, record: OutboxRecord) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source, profile = json.dumps({"uri": record["source"]}), json.dumps({"num_rows": record["rows"]})
        dataset = Dataset(record["name"], record["digest"], "local", source, profile=profile)
        use = InputTag("mlflow.data.context", record["use"])
        self._connection.api.log_inputs(self._run.id, [DatasetInput(dataset, [use])])

    def _note(self, record: OutboxRecord) -> None:
        self._runs.set_note_line(self._runs.get(self._run.id), record["start"], record["text"])

    def _announce(self, record: OutboxRecord) -> None:
        checkpoint = Checkpoint(**record["checkpoint"])
        if any(found.state_path == checkpoint.state_path for found in self._named(checkpoint.name)):
            return
        # After a lost cursor it comes again, perhaps when it has been offered and pruned since.
        outputs = self._connection.api.get_run(self._run.id).outputs
        ids = [
            output.model_id for output in (outputs.model_outputs if outputs else []) if output.step == checkpoint.step
        ]
        earlier = filter(None, map(self._records.get, ids))
        if not any((found.name, found.created_at) == (checkpoint.name, checkpoint.created_at) for found in earlier):
            self._records.create(self._run.experiment_id, checkpoint)

    def _package(self, record: OutboxRecord) -> None:
        if checkpoint := self._records.get(record["record_id"]):
            write_model_files(self._connection, checkpoint)
            self._records.describe(checkpoint)

    def _offer(self, record: OutboxRecord) -> None:
        from mlflow.entities import LoggedModelOutput

        # A record that a prune has cleared in the meantime has no weights, and must stay gone. An earlier owner's
        # record of the same name has another model's.
        model = _model_of(record["values"]["state_path"])
        pending = [found for found in self._named(record["name"]) if found.state == "pending"]
        for found in [found for found in pending if _model_of(found.state_path) == model][:1]:
            self._attempt({"kind": "package", "name": found.name, "record_id": found.record_id, "claim": self._claim})
            self._records.update(found.record_id, **record["values"])
            self._log([point for part in record["metrics"] for point in _points(part, found.record_id)])
            if found.record_id not in self._runs.get(self._run.id).record_ids:
                self._connection.api.log_outputs(self._run.id, [LoggedModelOutput(found.record_id, found.step)])
            self._records.offer(found.record_id)

    def _scores(self, record: OutboxRecord) -> None:
        for found in self._named(record["name"]):
            self._log(_points(record["metrics"], found.record_id))
            self._records.update(found.record_id, awaits_scores=False)

    def _tested(self, record: OutboxRecord) -> None:
        """A sweep's winner belongs to another run."""
        for found in self._records.search({self._run.experiment_id: ""}, name=record["name"]):
            self._records.update(found.record_id, tested=True)
            self._log(_points(record["metrics"], found.record_id))

    def _forget(self, record: OutboxRecord) -> None:
        for found in self._named(record["name"]):
            if found.state == "pending":
                self._records.remove(found.record_id)

    def _named(self, name: str) -> list[Checkpoint]:
        return list(self._records.search({self._run.experiment_id: ""}, [self._run.id], name=name))


def _points(record: OutboxRecord, record_id: str | None = None) -> list[Any]:
    """A checkpoint's points carry the time of the run's own, so that MLflow shows each once."""
    from mlflow.entities import Metric

    return [
        Metric(mlflow_key(name), value, record["time"], record["step"], model_id=record_id)
        for name, value in record["values"].items()
        # MLflow stores a checkpoint's NaN as 0.0, which would win "lowest loss".
        if record_id is None or math.isfinite(value)
    ]


def _model_of(path: str) -> str:
    return path.rsplit("/", 2)[0]


def _short(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE else value[: LONGEST_VALUE - len(CUT)] + CUT
