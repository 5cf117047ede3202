"""Checkpoints as MLflow LoggedModels: PENDING before the save is sent, READY when offered, FAILED when withdrawn."""

import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from crucible_hydra.files import check_format
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.connection import Connection, NotFoundError, mlflow_key
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.reader import reader_of
from crucible_hydra.tracking.registry import VERSIONS_TAG, Registry
from crucible_hydra.tracking.runs import STATE_FOLDER, Run, Runs, Tag, state_file

FORMAT = 1
MODEL_TYPE = "crucible_hydra checkpoint"
NAME = re.compile(r"[A-Za-z0-9_-]{1,200}")
LOCAL = "local"
"""The `service` of a checkpoint on the local service; any other holds its server's address."""
HOLD = "held_by."
LASTING = "lasting"
USAGE = """Step {step} of {base_model}.

```sh
python -m crucible_hydra sample {name} "PROMPT" {place}
python -m crucible_hydra predict {name} FILE --output OUT {place}
python -m crucible_hydra checkpoints download {name} FOLDER {place}
```

```python
import mlflow

{setup}
print(mlflow.pyfunc.load_model("models:/{record_id}").predict(["PROMPT"]))
```

Unless it is its run's best or latest, it may be pruned. `checkpoints pin {name}` keeps it, as does registering it."""
BEST_LINE = "Best checkpoint:"
BEST_NOTE = "**The best checkpoint of its run.** "

State = Literal["pending", "offered", "withdrawn"]
STATES: dict[str, State] = {"PENDING": "pending", "READY": "offered", "FAILED": "withdrawn"}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str
    experiment: str
    run_id: str
    step: int
    base_model: str
    service: str
    state_path: str
    sampler_path: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    size_bytes: int | None = None
    created_at: float = field(default_factory=time.time)
    expires_at: float | None = None
    local_path: str | None = None
    pinned: bool = False
    registered: str | None = field(default=None, compare=False)
    """Its address in the model registry, where `list` and `get` have looked that up."""
    weights_dir: str | None = field(default=None, repr=False)
    state: State = field(default="pending", repr=False)
    awaits_scores: bool = field(default=False, repr=False)
    record_id: str = field(default="", repr=False)
    holds: Mapping[str, bool] = field(default_factory=dict, repr=False)
    """By the id of each run that needs it: whether that need outlasts the run."""
    once_registered: bool = field(default=False, repr=False, compare=False)
    marked_expired: bool = field(default=False, repr=False, compare=False)

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    @property
    def live(self) -> bool:
        return self.state == "offered" and not self.expired

    def metric(self, name: str) -> float | None:
        return self.metrics.get(mlflow_key(name))

    def to_json(self) -> dict[str, Any]:
        public = {name: getattr(self, name) for name, spec in self.__dataclass_fields__.items() if spec.repr}
        return public | {"created_at": _iso(self.created_at), "expires_at": _iso(self.expires_at)}


class CheckpointRecords:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._reader = reader_of(connection)
        self.runs, self.registry = Runs(connection), Registry(connection)

    def search(
        self,
        experiments: Mapping[str, str],
        run_ids: Sequence[str] | None = None,
        *,
        name: str | None = None,
        order: Criterion | None = None,
    ) -> Iterator[Checkpoint]:
        """Records in any state, newest first, in experiments given as names by id. `order` gives the best few."""
        if run_ids == [] or not experiments or (name is not None and not NAME.fullmatch(name)):
            return
        for model in self._reader.models(list(experiments), run_ids, name, order):
            if model.model_type == MODEL_TYPE:
                yield _checkpoint(model, experiments[model.experiment_id])

    def get(self, record_id: str, experiment: str = "") -> Checkpoint | None:
        """As it stands now, even if it was deleted. None if it is not ours, or was purged."""
        with suppress(NotFoundError):
            model = self._connection.backend.get_logged_model(record_id, allow_deleted=True)
            return _checkpoint(model, experiment) if model.model_type == MODEL_TYPE else None
        return None

    def protection(self, checkpoint: Checkpoint, registered: Mapping[str, str] | None = None) -> str | None:
        """Why it may neither go nor expire, if so. `registered` saves a query, from `Registry.addresses`."""
        if checkpoint.pinned:
            return "pinned"
        for run_id, lasting in checkpoint.holds.items():
            run = self.runs.find(run_id)
            if run and not run.deleted and (lasting or not run.finished):
                return f"needed by run {run_id}"
        registered = self.registry.addresses([checkpoint]) if registered is None else registered
        return f"registered as {registered[checkpoint.record_id]}" if checkpoint.record_id in registered else None

    def mark_best(self, run: Run, best: Checkpoint | None, others: Sequence[Checkpoint] = ()) -> None:
        """Says so in the descriptions of the run and of `others`, since the UI shows no tags of a checkpoint."""
        old, new = run.named_best, best.name if best else ""
        if old == new or run.deleted:
            return
        for checkpoint in others:
            if checkpoint.name in (old, new):
                note = self._note(checkpoint).removeprefix(BEST_NOTE)
                self.update(checkpoint.record_id, **{Tag.NOTE: BEST_NOTE * (checkpoint.name == new) + note})
        self.runs.set_note_line(run, BEST_LINE, f"`{new}`" if new else "none")
        if run.tags.get(Tag.WINNER):
            self.runs.tag(run.id, Tag.WINNER, "")
        self.runs.tag(run.id, Tag.BEST, new)

    def describe(self, checkpoint: Checkpoint) -> None:
        """Says how to use it, unless it has a description."""
        uri, output_dir = self._connection.uri, self._connection.output_dir
        place, setup = ["--output-dir", str(output_dir)], f"mlflow.set_tracking_uri({uri!r})"
        if redacted(uri) != uri:
            setup = "# Set MLFLOW_TRACKING_URI to this store first, also for the commands above."
        elif self._connection.file != output_dir / "mlflow.db":
            place += ["--tracking-uri", uri]
        if (note := self._note(checkpoint)) in ("", BEST_NOTE):
            usage = USAGE.format(**vars(checkpoint), place=shlex.join(place), setup=setup)
            self.update(checkpoint.record_id, **{Tag.NOTE: note + usage})

    def _note(self, checkpoint: Checkpoint) -> str:
        return str(self._connection.api.get_logged_model(checkpoint.record_id).tags.get(Tag.NOTE, ""))

    def create(self, experiment_id: str, checkpoint: Checkpoint) -> str:
        # The UI shows params but not tags, so what never changes is a param.
        names = ("step", "base_model", "service", "state_path", "sampler_path", "weights_dir")
        params = {name: str(getattr(checkpoint, name)) for name in names if getattr(checkpoint, name) is not None}
        tags = {"format": str(FORMAT), "created_at": repr(checkpoint.created_at), "pinned": _text(checkpoint.pinned)}
        model = self._connection.api.create_logged_model(
            experiment_id, checkpoint.name, checkpoint.run_id, tags, params, MODEL_TYPE
        )
        return str(model.model_id)

    def update(self, record_id: str, **values: float | str | None) -> None:
        from mlflow.entities import LoggedModelTag

        tags = [LoggedModelTag(name, _text(value)) for name, value in values.items()]
        self._connection.backend.set_logged_model_tags(record_id, tags)

    def offer(self, record_id: str) -> None:
        self._connection.api.finalize_logged_model(record_id, "READY")

    def withdraw(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the record as it stood at that moment."""
        model = self._connection.api.finalize_logged_model(checkpoint.record_id, "FAILED")
        return _checkpoint(model, checkpoint.experiment)

    def mark_expired(self, checkpoint: Checkpoint) -> None:
        """The UI stops showing it as ready. To us it stays offered, since a downloaded copy may still serve."""
        self.update(checkpoint.record_id, expired=True)
        self.withdraw(checkpoint)

    def delete_learner_state(self, checkpoint: Checkpoint) -> None:
        """Deletes each state of its run that no other checkpoint was saved with."""
        unused = set(self.runs.artifacts(checkpoint.run_id, STATE_FOLDER))  # First: a state arrives after its record.
        if not unused:
            return
        run = self.runs.get(checkpoint.run_id)
        for other in self.search({run.experiment_id: ""}, [run.id]):
            if other.record_id != checkpoint.record_id:
                unused -= {state_file(other.step, binary=binary) for binary in (True, False)}
        for path in unused:
            self.runs.delete_artifact(run.id, path)

    def remove(self, record_id: str) -> None:
        self._connection.api.delete_logged_model(record_id)


def _checkpoint(model: Any, experiment: str) -> Checkpoint:
    params, tags = model.params, model.tags
    check_format(int(tags["format"]), FORMAT, f"Checkpoint {model.name}")
    points = sorted(model.metrics or [], key=lambda point: (point.step, point.timestamp))
    if tags.get("tested"):  # Those scores are there for the UI. Nothing may be ranked by them.
        points = [point for point in points if not point.key.startswith("test/")]
    return Checkpoint(
        name=model.name,
        experiment=experiment,
        run_id=model.source_run_id,
        step=int(params["step"]),
        base_model=params["base_model"],
        service=params["service"],
        state_path=tags.get("state_path") or params["state_path"],
        sampler_path=tags.get("sampler_path") or params["sampler_path"],
        metrics={point.key: point.value for point in points},
        size_bytes=int(tags["size_bytes"]) if tags.get("size_bytes") else None,
        created_at=float(tags["created_at"]),
        expires_at=float(tags["expires_at"]) if tags.get("expires_at") else None,
        local_path=tags.get("local_path") or None,
        pinned=bool(tags.get("pinned")),
        weights_dir=params.get("weights_dir"),
        state="offered" if tags.get("expired") else STATES[str(model.status)],
        awaits_scores=bool(tags.get("awaits_scores")),
        record_id=model.model_id,
        holds={key.removeprefix(HOLD): kind == LASTING for key, kind in tags.items() if key.startswith(HOLD) and kind},
        once_registered=VERSIONS_TAG in tags,
        marked_expired=str(model.status) == "FAILED" and bool(tags.get("expired")),
    )


def _text(value: float | str | None) -> str:
    return "" if value is None or value is False else str(value)


def _iso(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
