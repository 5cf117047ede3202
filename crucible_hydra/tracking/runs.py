"""Runs as MLflow stores them."""

import getpass
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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
from crucible_hydra.tracking.connection import Connection, NotFoundError
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.reader import CLAIM_PARAM, PARENT_TAG, Detail, RunQuery, reader_of

FORMAT = 1
LATEST = "latest"
CONFIG_FILE = "config.yaml"
TEMPLATE_FILE = "chat_template.jinja"
STATE_FOLDER = "state"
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
    TOTAL_STEPS = "crucible.total_steps"
    CHOSEN = "crucible.chosen"
    """A JSON object: the evaluation settings that the run chose for itself."""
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
    PARENT_RUN = PARENT_TAG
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


def state_file(step: int, *, binary: bool) -> str:
    """Where a run's artifacts hold what its learner needs to resume from that step."""
    return f"{STATE_FOLDER}/step-{step:06d}.{'npz' if binary else 'json'}"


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
        self._reader = reader_of(connection)
        self._artifacts = Artifacts(connection)
        self.unclaimed: set[str] = set()
        """The ids of the runs created here that are still to be claimed."""

    def experiments(self, *, deleted: bool = False) -> dict[str, str]:
        """The name of each experiment, by id."""
        return self._reader.experiments(deleted)

    def experiment_name(self, run: Run) -> str:
        return str(self._connection.api.get_experiment(run.experiment_id).name)

    def ensure_experiment(self, name: str) -> str:
        self._connection.follow_move()
        api = self._connection.api
        with self._connection.exclusive():
            experiment = api.get_experiment_by_name(name)
            if experiment is None:
                try:
                    experiment = api.get_experiment(api.create_experiment(name, self._artifacts.new_location()))
                except TrackingError:  # On a server, another process may have just created it.
                    if (experiment := api.get_experiment_by_name(name)) is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise TrackingError(f"The MLflow experiment {name!r} is deleted. Restore it, or choose another name=...")
        self._artifacts.require_usable(name, experiment.artifact_location)
        return str(experiment.experiment_id)

    def create(self, experiment: str, name: str | None, tags: Mapping[str, str]) -> Run:
        experiment_id = self.ensure_experiment(experiment)
        tags = {Tag.FORMAT: str(FORMAT), Tag.USER: current_user(), **tags}
        run = _run(self._connection.api.create_run(experiment_id, tags=tags, run_name=name))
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
            return next((run for run in self.own(list(self.experiments())) if Tag.PARENT_RUN not in run.tags), None)
        if not re.fullmatch("[0-9a-f]{1,32}", run_id):
            return None
        if len(run_id) < 32:
            return self._starting_with(run_id)
        with suppress(NotFoundError):
            found = self._reader.run(run_id)
            return _run(found) if Tag.FORMAT in found.data.tags else None
        return None

    def search(self, experiment_ids: Sequence[str], **query: Any) -> Iterator[Run]:
        """Our runs, newest first. `query` holds fields of `RunQuery`."""
        return self._search(RunQuery(experiment_ids, **query), {Tag.FORMAT})

    def listed(
        self,
        experiment_ids: Sequence[str],
        parent_id: str | None = None,
        *,
        everything: bool = False,
        detail: Detail = "brief",
    ) -> list[Run]:
        """Many runs at once, newest first. `everything` adds deleted ones, and the records of what commands spent."""
        query = RunQuery(experiment_ids, parent_id=parent_id, deleted=everything, detail=detail)
        return list(self._search(query, {Tag.FORMAT, Tag.COMMAND} if everything else {Tag.FORMAT}))

    def own(self, experiment_ids: Sequence[str]) -> Iterator[Run]:
        """This user's runs, newest first."""
        found = self.search(experiment_ids, tag=Tag.FORMAT, few=True)
        return (run for run in found if run.tags.get(Tag.USER) == current_user())

    def tag(self, run_id: str, name: str, value: str) -> None:
        """Sets a tag at once, past the outbox."""
        self._connection.api.set_tag(run_id, name, value, synchronous=True)

    def set_note_line(self, run: Run, start: str, text: str) -> None:
        """Replaces the paragraph of the run's description that begins with `start`, and keeps what people wrote."""
        others = [part for part in run.tags.get(Tag.NOTE, "").split("\n\n") if part and not part.startswith(start)]
        self.tag(run.id, Tag.NOTE, "\n\n".join([f"{start} {text}", *others]))

    def children(self, parent: Run) -> list[Run]:
        return list(self.search([parent.experiment_id], parent_id=parent.id))

    def history(self, run: Run, metric: str) -> dict[int, float]:
        """The metric by step, in order. A step that was repeated after a crash counts once."""
        resumes = json.loads(run.tags.get(Tag.RESUMES, "[]"))
        return {
            step: value
            for step, time_ms, value in sorted(self._reader.points(run.id, metric))
            if not any(step > resumed_step and time_ms < resumed_ms for resumed_step, resumed_ms in resumes)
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

    def learner_state(self, run_id: str, step: int) -> str | bytes | None:
        """What `Recorder.learner_state` stored for that step."""
        arrays = self.read_artifact_bytes(run_id, state_file(step, binary=True))
        return arrays or self.read_artifact(run_id, state_file(step, binary=False))

    def delete_artifact(self, run_id: str, path: str) -> None:
        self._artifacts.delete(run_id, path)

    def artifacts(self, run_id: str, folder: str) -> list[str]:
        return self._artifacts.paths(run_id, folder)

    def store_files(self, run_id: str, files: Sequence[Path], folder: str) -> None:
        for file in files:
            self._artifacts.add_to_run(run_id, file, folder)

    def _search(self, query: RunQuery, marks: set[str]) -> Iterator[Run]:
        """Those that have any of the tags `marks`."""
        found = self._reader.runs(query) if query.experiment_ids else ()
        return (_run(run) for run in found if not marks.isdisjoint(run.data.tags))

    def _starting_with(self, prefix: str) -> Run | None:
        found = list(islice(self.search(list(self.experiments()), id_prefix=prefix, deleted=True, few=True), 5))
        if len(found) > 1:
            candidates = ", ".join(f"{run.id} ({run.name})" for run in found)
            raise TrackingError(f"Several runs' ids start with {prefix!r}, among them {candidates}. Give more of it.")
        return found[0] if found else None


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
