"""Runs as MLflow stores them."""

import getpass
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from crucible_hydra.config.schema import Config, Mode
from crucible_hydra.errors import TrackingError
from crucible_hydra.files import check_format
from crucible_hydra.tracking.connection import Connection, mlflow_key
from crucible_hydra.tracking.relocation import artifact_root

FORMAT = 1
CONFIG_FILE = "config.yaml"
TEMPLATE_FILE = "chat_template.jinja"
# Release 1 recorded no directions, and could measure only these.
_UNRECORDED_DIRECTIONS = dict.fromkeys(("loss", "perplexity", "cut_off"), "min") | dict.fromkeys(
    ("exact_match", "contains", "numeric", "json_match", "macro_f1", "tool_call_match"), "max"
)


class Tag:
    FORMAT = "crucible.format"
    OBJECTIVE = "crucible.objective"
    """`MODE METRIC`; absent when the run has no held-out data."""
    DIRECTIONS = "crucible.directions"
    """A JSON object: `min` or `max` for each metric of the run's method and scorers, by its bare name."""
    TRAIN_DATA = "crucible.train_data"
    HELD_OUT = "crucible.held_out"
    """The fingerprints of the held-out rows and of the tokenizer."""
    CHAT_FORMAT = "crucible.chat_format"
    TESTED = "crucible.tested"
    """The name and step of the checkpoint that `test/...` describes."""
    STEPS_PER_EPOCH = "crucible.steps_per_epoch"
    OUTCOME = "crucible.outcome"
    ERROR = "crucible.error"
    RESUMES = "crucible.resumes"
    """A JSON list of [step, time in ms]."""
    PARENT_CHECKPOINT = "crucible.parent_checkpoint"
    INIT_FROM = "crucible.init_from"
    """As the user gave it, which may be `best` or a run id."""
    RERUN_OF = "crucible.rerun_of"
    HOST = "crucible.host"
    OUTPUT_DIR = "crucible.output_dir"
    HEARTBEAT = "crucible.heartbeat"
    SWEEP_NAME = "crucible.sweep_name"
    """On a sweep's parent run only."""
    WINNER = "crucible.winner"
    TRIAL = "crucible.trial"
    PARENT_RUN = "mlflow.parentRunId"
    USER = "mlflow.user"
    GIT_COMMIT = "mlflow.source.git.commit"


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    experiment_id: str
    status: str
    deleted: bool
    started_at: float
    params: Mapping[str, str]
    tags: Mapping[str, str]
    metrics: Mapping[str, float]
    checkpoints_created: int
    """Pruned ones included."""

    @property
    def finished(self) -> bool:
        return self.status == "FINISHED"

    @property
    def objective(self) -> tuple[str, Mode] | None:
        mode, _, metric = self.tags.get(Tag.OBJECTIVE, "").partition(" ")
        return (metric, cast(Mode, mode)) if metric else None

    @property
    def directions(self) -> Mapping[str, Mode]:
        return cast(Mapping[str, Mode], _UNRECORDED_DIRECTIONS | json.loads(self.tags.get(Tag.DIRECTIONS, "{}")))


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def dump_config(config: Config) -> str:
    """The tracking URI is left out: it may hold a password, and whoever reads the run has it already."""
    stored = config.with_values({"tracking.uri": None}).model_dump(mode="json")
    return yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)


class Runs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def experiments(self) -> dict[str, str]:
        """The name of each experiment that is not deleted, by id."""
        found = self._connection.pages(lambda client, token: client.search_experiments(page_token=token))
        return {experiment.experiment_id: experiment.name for experiment in found}

    def experiment_name(self, run: Run) -> str:
        with self._connection.client() as client:
            return str(client.get_experiment(run.experiment_id).name)

    def ensure_experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        file = self._connection.file
        with self._connection.exclusive(), self._connection.client() as client:
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    return client.create_experiment(name, artifact_root(file).as_uri() if file else None)
                except MlflowException:  # On a server, another process may have just created it.
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise TrackingError(f"The MLflow experiment {name!r} is deleted. Restore it, or choose another name=...")
        return str(experiment.experiment_id)

    def create(self, experiment: str, name: str | None, tags: Mapping[str, str]) -> Run:
        experiment_id = self.ensure_experiment(experiment)
        tags = {Tag.FORMAT: str(FORMAT), Tag.USER: current_user(), **tags}
        with self._connection.client() as client:
            return _run(client.create_run(experiment_id, tags=tags, run_name=name))

    def get(self, run_id: str) -> Run:
        run = self.find(run_id)
        if run is None:
            raise TrackingError(f"This store has no run {run_id!r}. The `runs` command lists them.")
        return run

    def find(self, run_id: str) -> Run | None:
        from mlflow.exceptions import MlflowException

        if not (run_id.isascii() and run_id.isalnum()):
            return None
        with self._connection.client() as client:
            try:
                found = client.get_run(run_id)
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    return None
                raise
        return _run(found) if Tag.FORMAT in found.data.tags else None

    def search(self, experiment_ids: Sequence[str], *conditions: str, page_size: int = 1000) -> Iterator[Run]:
        """Our runs, newest first. Conditions are MLflow filters; build them only from ids and fingerprints."""
        query = " AND ".join([f"tags.`{Tag.FORMAT}` != ''", *conditions])
        found = self._connection.pages(
            lambda client, token: client.search_runs(
                list(experiment_ids), query, max_results=page_size, page_token=token
            )
        )
        return map(_run, found) if experiment_ids else iter(())

    def children(self, parent: Run) -> list[Run]:
        return list(self.search([parent.experiment_id], f"tags.`{Tag.PARENT_RUN}` = '{parent.id}'"))

    def history(self, run: Run, metric: str) -> dict[int, float]:
        """The metric by step, in order. A step that was repeated after a crash counts once."""
        with self._connection.client() as client:
            points = client.get_metric_history(run.id, mlflow_key(metric))
        resumes = json.loads(run.tags.get(Tag.RESUMES, "[]"))
        return {
            point.step: point.value
            for point in sorted(points, key=lambda point: (point.step, point.timestamp))
            if not any(point.step > step and point.timestamp < time_ms for step, time_ms in resumes)
        }

    def config(self, run: Run) -> Config:
        text = self.read_artifact(run.id, CONFIG_FILE)
        if text is None:
            raise TrackingError(f"Run {run.id} has no stored config. If its records are still on disk, run `sync`.")
        return Config.model_validate(yaml.safe_load(text))

    def read_artifact(self, run_id: str, path: str) -> str | None:
        if path not in self.artifacts(run_id, path.rpartition("/")[0]):
            return None
        with self._connection.client() as client, tempfile.TemporaryDirectory() as folder:
            return Path(client.download_artifacts(run_id, path, folder)).read_text(encoding="utf-8")

    def artifacts(self, run_id: str, folder: str) -> list[str]:
        with self._connection.client() as client:
            return [file.path for file in client.list_artifacts(run_id, folder or None)]

    def store_files(self, run_id: str, files: Sequence[Path], folder: str) -> None:
        with self._connection.client() as client:
            for file in files:
                client.log_artifact(run_id, str(file), folder)


def _run(run: Any) -> Run:
    info, data = run.info, run.data
    check_format(int(data.tags[Tag.FORMAT]), FORMAT, f"Run {info.run_id}")
    return Run(
        id=info.run_id,
        name=info.run_name,
        experiment_id=info.experiment_id,
        status=info.status,
        deleted=info.lifecycle_stage != "active",
        started_at=info.start_time / 1000,
        params=data.params,
        tags=data.tags,
        metrics=data.metrics,
        checkpoints_created=len(run.outputs.model_outputs) if run.outputs else 0,
    )
