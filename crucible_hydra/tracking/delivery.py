"""Turns outbox records into MLflow calls. Each is safe to repeat, so a record arrives exactly once."""

import json
import math
from itertools import groupby
from pathlib import Path
from typing import Any

from crucible_hydra.tracking.artifacts import Artifacts
from crucible_hydra.tracking.checkpoint_records import Checkpoint, CheckpointRecords
from crucible_hydra.tracking.connection import Connection, mlflow_key
from crucible_hydra.tracking.outbox import Record
from crucible_hydra.tracking.runs import Run

TABLES_TAG = "mlflow.loggedArtifacts"
LONGEST_VALUE = 5000
CUT = " ... (whole in config.yaml)"


class Delivery:
    def __init__(self, connection: Connection, run: Run, folder: Path) -> None:
        self._connection, self._run, self._folder = connection, run, folder
        self._records = CheckpointRecords(connection)

    def __call__(self, records: list[Record]) -> None:
        for kind, group in groupby(records, key=lambda record: record["kind"]):
            if kind == "metrics":
                self._log([point for record in group for point in _points(record)])
            else:
                for record in group:
                    getattr(self, f"_{kind}")(record)

    def _log(self, points: list[Any]) -> None:
        with self._connection.client() as client:
            client.log_batch(self._run.id, metrics=points, synchronous=True)

    def _describe(self, record: Record) -> None:
        from mlflow.entities import Param, RunTag

        params = [Param(mlflow_key(key), _short(value)) for key, value in record["params"].items()]
        tags = [RunTag(mlflow_key(key), _short(value)) for key, value in record["tags"].items()]
        with self._connection.client() as client:
            client.log_batch(self._run.id, params=params, tags=tags, synchronous=True)

    def _status(self, record: Record) -> None:
        with self._connection.client() as client:
            if record["status"] == "RUNNING":
                client.update_run(self._run.id, "RUNNING")
            else:
                client.set_terminated(self._run.id, record["status"], record["time"])

    def _artifact(self, record: Record) -> None:
        path = record["path"]
        Artifacts(self._connection).add_to_run(self._run.id, self._folder / path, path.rpartition("/")[0])
        with self._connection.client() as client:
            if record["table"]:
                listed = json.loads(client.get_run(self._run.id).data.tags.get(TABLES_TAG, "[]"))
                entry = {"path": path, "type": "table"}
                # The tag has a length limit, so the UI's table view gets the first table and the latest ones.
                others = [other for other in listed if other != entry]
                client.set_tag(self._run.id, TABLES_TAG, json.dumps([*others[:1], *others[1:][-60:], entry]))

    def _announce(self, record: Record) -> None:
        checkpoint = Checkpoint(**record["checkpoint"])
        if not any(found.state_path == checkpoint.state_path for found in self._named(checkpoint.name)):
            self._records.create(self._run.experiment_id, checkpoint)

    def _offer(self, record: Record) -> None:
        from mlflow.entities import LoggedModelOutput

        # A record that a prune has cleared in the meantime has no weights, and must stay gone.
        for found in [found for found in self._named(record["name"]) if found.state == "pending"][:1]:
            self._records.update(found.record_id, **record["values"])
            self._log([point for part in record["metrics"] for point in _points(part, found.record_id)])
            with self._connection.client() as client:
                outputs = client.get_run(self._run.id).outputs
                if not outputs or all(output.model_id != found.record_id for output in outputs.model_outputs):
                    client.log_outputs(self._run.id, [LoggedModelOutput(found.record_id, found.step)])
            self._records.offer(found.record_id)

    def _scores(self, record: Record) -> None:
        for found in self._named(record["name"]):
            self._log(_points(record["metrics"], found.record_id))
            self._records.update(found.record_id, awaits_scores=False)

    def _forget(self, record: Record) -> None:
        for found in self._named(record["name"]):
            if found.state == "pending":
                self._records.remove(found.record_id)

    def _named(self, name: str) -> list[Checkpoint]:
        return list(self._records.search({self._run.experiment_id: ""}, [self._run.id], name=name))


def _points(record: Record, record_id: str | None = None) -> list[Any]:
    """A checkpoint's points carry the time of the run's own, so that MLflow shows each once."""
    from mlflow.entities import Metric

    return [
        Metric(mlflow_key(name), value, record["time"], record["step"], model_id=record_id)
        for name, value in record["values"].items()
        # MLflow stores a checkpoint's NaN as 0.0, which would win "lowest loss".
        if record_id is None or math.isfinite(value)
    ]


def _short(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE else value[: LONGEST_VALUE - len(CUT)] + CUT
