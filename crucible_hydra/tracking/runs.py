"""Runs as MLflow stores them."""

import getpass
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, cast

from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config
from crucible_hydra.config.stored import read_config
from crucible_hydra.errors import TrackingError
from crucible_hydra.files import check_format
from crucible_hydra.tracking.artifacts import Artifacts
from crucible_hydra.tracking.connection import Connection, absent_is_none, mlflow_key
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.tables import read_runs

FORMAT = 1
LATEST = "latest"
CLAIM_PARAM = "crucible.claim."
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
    TIE_BREAK = "crucible.tie_break"
    """`MODE METRIC`; absent when ties go to the earlier step."""
    DIRECTIONS = "crucible.directions"
    """A JSON object: `min` or `max` for each metric of the run's method and scorers, by its bare name."""
    SCALES = "crucible.scales"
    """A JSON object: for each metric whose scale the settings decide, by its bare name, a digest of those."""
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
    CLAIM = "crucible.claim"
    """`held N` or `released N`, for the run's Nth claim."""
    RECORDING = "crucible.recording_claim"
    """The last claim under which the run went on. What earlier owners have yet to deliver is out of date."""
    STOP = "crucible.stop"
    """Each new value asks the owner to stop."""
    COMMAND = "crucible.command"
    """On the record of what a command outside training spent."""
    RERUN_COMMAND = "crucible.rerun_command"
    SWEEP_NAME = "crucible.sweep_name"
    """On a sweep's parent run only."""
    WINNER = "crucible.winner"
    TRIAL = "crucible.trial"
    PIPELINE = "crucible.pipeline"
    """On a pipeline's parent run only."""
    LAST_STAGE_RUN = "crucible.last_stage_run"
    """On a pipeline's parent: the child whose best checkpoint is the pipeline's."""
    STAGE = "crucible.stage"
    BEST = "crucible.best"
    """The name of the run's best checkpoint, as its page gives it."""
    NOTE = "mlflow.note.content"
    """The description that the UI shows."""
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
    record_ids: Sequence[str]
    """Of every checkpoint that it ever offered."""
    claim: int = 0
    """How often it has been claimed since its creation."""
    step: int = 0
    """The highest step that it has recorded."""
    ended_at: float | None = None

    @property
    def claimed(self) -> bool:
        """Whether its last owner has not let go, as a dead one never does."""
        released = self.tags.get(Tag.CLAIM) == f"released {self.claim}"
        return not released and (self.claim > 0 or self.status == "RUNNING")

    @property
    def checkpoints_created(self) -> int:
        return len(self.record_ids)

    @property
    def named_best(self) -> str:
        """The checkpoint that its page calls best, or empty."""
        return self.tags.get(Tag.BEST) or self.tags.get(Tag.WINNER, "")

    @property
    def finished(self) -> bool:
        return self.status == "FINISHED"

    @property
    def objective(self) -> Criterion | None:
        return _criterion(self.tags.get(Tag.OBJECTIVE, ""), _criterion(self.tags.get(Tag.TIE_BREAK, "")))

    @property
    def directions(self) -> Mapping[str, Mode]:
        return cast(Mapping[str, Mode], _UNRECORDED_DIRECTIONS | json.loads(self.tags.get(Tag.DIRECTIONS, "{}")))

    def scale(self, metric: str) -> str | None:
        """Runs can be ranked by the metric only where this is the same."""
        return cast(str | None, json.loads(self.tags.get(Tag.SCALES, "{}")).get(metric.rpartition("/")[2]))


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def objective_tags(objective: Criterion | None) -> dict[str, str]:
    parts = {Tag.OBJECTIVE: objective, Tag.TIE_BREAK: objective and objective.tie_break}
    return {tag: f"{part.mode} {part.metric}" for tag, part in parts.items() if part}


def _criterion(tag: str, tie_break: Criterion | None = None) -> Criterion | None:
    mode, _, metric = tag.partition(" ")
    return Criterion(metric, cast(Mode, mode), tie_break) if metric else None


class Runs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._artifacts = Artifacts(connection)
        self.unclaimed: set[str] = set()
        """The ids of the runs created here that are still to be claimed."""

    def experiments(self, *, deleted: bool = False) -> dict[str, str]:
        """The name of each experiment, by id."""
        found = self._connection.pages(
            lambda client, token: client.search_experiments(_view(deleted), page_token=token)
        )
        return {experiment.experiment_id: experiment.name for experiment in found}

    def experiment_name(self, run: Run) -> str:
        with self._connection.client() as client:
            return str(client.get_experiment(run.experiment_id).name)

    def ensure_experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        self._connection.follow_move()
        with self._connection.exclusive(), self._connection.client() as client:
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    experiment = client.get_experiment(client.create_experiment(name, self._artifacts.new_location()))
                except MlflowException:  # On a server, another process may have just created it.
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise TrackingError(f"The MLflow experiment {name!r} is deleted. Restore it, or choose another name=...")
        self._artifacts.require_usable(name, experiment.artifact_location)
        return str(experiment.experiment_id)

    def create(self, experiment: str, name: str | None, tags: Mapping[str, str]) -> Run:
        experiment_id = self.ensure_experiment(experiment)
        tags = {Tag.FORMAT: str(FORMAT), Tag.USER: current_user(), **tags}
        with self._connection.client() as client:
            run = _run(client.create_run(experiment_id, tags=tags, run_name=name))
        self.unclaimed.add(run.id)
        return run

    def get(self, run_id: str) -> Run:
        run = self.find(run_id)
        if run is None:
            raise TrackingError(f"This store has no run {run_id!r}. The `runs` command lists them.")
        return run

    def find(self, run_id: str) -> Run | None:
        """By its id, a unique start of its id, or `latest`: this user's newest run that is no trial or stage."""
        if run_id == LATEST:
            return self.newest_own(list(self.experiments()), top_level=True)
        if not re.fullmatch("[0-9a-f]{1,32}", run_id):
            return None
        if len(run_id) < 32:
            return self._starting_with(run_id)
        with self._connection.client() as client, absent_is_none():
            found = client.get_run(run_id)
            return _run(found) if Tag.FORMAT in found.data.tags else None
        return None

    def search(
        self, experiment_ids: Sequence[str], *conditions: str, page_size: int = 1000, deleted: bool = False
    ) -> Iterator[Run]:
        """Our runs, newest first. Conditions are MLflow filters; build them only from ids and fingerprints."""
        query, view = " AND ".join(conditions), _view(deleted)

        def page(client: Any, token: str | None) -> Any:
            size = max(page_size, 100) if token else page_size  # A small first page is a guess that it will do.
            return client.search_runs(list(experiment_ids), query, view, size, page_token=token)

        found = self._connection.pages(page) if experiment_ids else ()
        return (_run(run) for run in found if Tag.FORMAT in run.data.tags)

    def listed(
        self,
        experiment_ids: Sequence[str],
        parent_id: str | None = None,
        *,
        everything: bool = False,
        only_tags: Sequence[str] = (),
    ) -> list[Run]:
        """Many runs at once, newest first. Of their params, only `model.name` is sure to be there.

        `everything` adds the deleted ones, and the records of what commands spent. `only_tags` is quicker, for a caller
        that needs no more than those tags and whether a run has any `record_ids`.
        """
        if self._connection.is_database:
            tags = [Tag.FORMAT, *only_tags] if only_tags else []
            found = read_runs(self._connection, experiment_ids, parent_id, ["model.name", f"{CLAIM_PARAM}%"], tags)
        else:
            query, view = f"tags.`{Tag.PARENT_RUN}` = '{parent_id}'" if parent_id else "", _view(everything)
            found = self._connection.pages(
                lambda client, token: client.search_runs(list(experiment_ids), query, view, page_token=token)
            )
        marks = {Tag.FORMAT, Tag.COMMAND} if everything else {Tag.FORMAT}
        runs = (_run(run) for run in (found if experiment_ids else ()) if marks & run.data.tags.keys())
        return [run for run in runs if everything or not run.deleted]

    def own(self, experiment_ids: Sequence[str]) -> Iterator[Run]:
        """This user's runs, newest first."""
        found = self.search(experiment_ids, f"tags.`{Tag.FORMAT}` != ''", page_size=20)
        return (run for run in found if run.tags.get(Tag.USER) == current_user())

    def newest_own(self, experiment_ids: Sequence[str], *, top_level: bool = False) -> Run | None:
        """This user's newest run; with `top_level`, one that is no trial or stage."""

        def fits(tags: Mapping[str, str]) -> bool:
            ours = Tag.FORMAT in tags and tags.get(Tag.USER) == current_user()
            return ours and not (top_level and Tag.PARENT_RUN in tags)

        with self._connection.client() as client:  # It is usually the newest of all, which needs no filter.
            for run in client.search_runs(list(experiment_ids), max_results=1) if experiment_ids else ():
                if fits(run.data.tags):
                    return _run(run)
        return next((run for run in self.own(experiment_ids) if fits(run.tags)), None)

    def tag(self, run_id: str, name: str, value: str) -> None:
        """Sets a tag at once, past the outbox."""
        with self._connection.client() as client:
            client.set_tag(run_id, name, value, synchronous=True)

    def set_note_line(self, run: Run, start: str, text: str) -> None:
        """Replaces the paragraph of the run's description that begins with `start`, and keeps what people wrote."""
        others = [part for part in run.tags.get(Tag.NOTE, "").split("\n\n") if part and not part.startswith(start)]
        self.tag(run.id, Tag.NOTE, "\n\n".join([f"{start} {text}", *others]))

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
        return read_config(text, f"Run {run.id}")

    def read_artifact(self, run_id: str, path: str) -> str | None:
        content = self.read_artifact_bytes(run_id, path)
        return None if content is None else content.decode()

    def read_artifact_bytes(self, run_id: str, path: str) -> bytes | None:
        return self._artifacts.read(run_id, path)

    def artifacts(self, run_id: str, folder: str) -> list[str]:
        return self._artifacts.paths(run_id, folder)

    def store_files(self, run_id: str, files: Sequence[Path], folder: str) -> None:
        for file in files:
            self._artifacts.add_to_run(run_id, file, folder)

    def _starting_with(self, prefix: str) -> Run | None:
        condition = f"attributes.run_id LIKE '{prefix}%'"
        found = list(islice(self.search(list(self.experiments()), condition, page_size=5, deleted=True), 5))
        if len(found) > 1:
            candidates = ", ".join(f"{run.id} ({run.name})" for run in found)
            raise TrackingError(f"Several runs' ids start with {prefix!r}, among them {candidates}. Give more of it.")
        return found[0] if found else None


def _view(deleted: bool) -> int:
    from mlflow.entities import ViewType

    return ViewType.ALL if deleted else ViewType.ACTIVE_ONLY


def _run(run: Any) -> Run:
    info, data = run.info, run.data
    check_format(int(data.tags.get(Tag.FORMAT, FORMAT)), FORMAT, f"Run {info.run_id}")
    claims = {int(key.removeprefix(CLAIM_PARAM)): key for key in data.params if key.startswith(CLAIM_PARAM)}
    claim, tags = max(claims, default=0), data.tags
    if claim and tags.get(Tag.CLAIM, "").rpartition(" ")[2] != str(claim):  # Its owner has not set the tags yet.
        owner = json.loads(data.params[claims[claim]])
        last_sign = max(owner[Tag.HEARTBEAT], tags.get(Tag.HEARTBEAT, "0"), key=float)
        tags = tags | {Tag.HOST: owner[Tag.HOST], Tag.OUTPUT_DIR: owner[Tag.OUTPUT_DIR], Tag.HEARTBEAT: last_sign}
    return Run(
        id=info.run_id,
        name=info.run_name,
        experiment_id=info.experiment_id,
        status=info.status,
        deleted=info.lifecycle_stage != "active",
        started_at=info.start_time / 1000,
        params={key: value for key, value in data.params.items() if not key.startswith(CLAIM_PARAM)},
        tags=tags,
        claim=claim,
        step=next((point.step for point in data._metric_objs if point.key == "tokens/train"), 0),
        ended_at=info.end_time / 1000 if info.end_time and info.status != "RUNNING" else None,
        metrics=data.metrics,
        record_ids=[output.model_id for output in run.outputs.model_outputs] if run.outputs else [],
    )
