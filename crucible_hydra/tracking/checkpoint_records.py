"""Checkpoints as MLflow LoggedModels: PENDING before the save is sent, READY when offered, FAILED when withdrawn."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from crucible_hydra.files import check_format
from crucible_hydra.tracking.connection import Connection, absent_is_none, mlflow_key
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.registry import VERSIONS_TAG, Registry
from crucible_hydra.tracking.runs import Run, Runs, Tag

FORMAT = 1
MODEL_TYPE = "crucible_hydra checkpoint"
NAME = re.compile(r"[A-Za-z0-9_-]{1,200}")
LOCAL = "local"
"""The `service` of a checkpoint on the local service; any other holds its server's address."""
FIRST_PAGE = 2
"""Of an ordered search. Unless they tie, these settle the winner and the runner-up."""
HOLD = "held_by."
LASTING = "lasting"
USAGE = """Step {step} of {base_model}. In the project's folder:

```
python -m crucible_hydra sample {name} "PROMPT"
python -m crucible_hydra predict {name} FILE --output OUT
python -m crucible_hydra checkpoints download {name} FOLDER
```

`mlflow.pyfunc.load_model("models:/ID").predict(["PROMPT"])` takes this page's model ID. Unless it is its run's best or
latest, it may be pruned: `checkpoints pin {name}` keeps it, and so does registering it."""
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
    weights_dir: str | None = field(default=None, repr=False)
    state: State = field(default="pending", repr=False)
    awaits_scores: bool = field(default=False, repr=False)
    record_id: str = field(default="", repr=False)
    holds: Mapping[str, bool] = field(default_factory=dict, repr=False)
    """By the id of each run that needs it: whether that need outlasts the run."""
    once_registered: bool = field(default=False, repr=False, compare=False)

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
        self.runs, self.registry = Runs(connection), Registry(connection)

    def search(
        self,
        experiments: Mapping[str, str],
        run_ids: Sequence[str] | None = None,
        *,
        name: str | None = None,
        order: Criterion | None = None,
        expiring: bool = False,
        few: bool = False,
    ) -> Iterator[Checkpoint]:
        """Records in any state, newest first or best first, in experiments given as names by id.

        `few` says that the first will probably do.
        Do not combine `expiring` with `order`: on SQLite, ordering with a tag filter is quadratic.
        """
        if run_ids == [] or not experiments or (name is not None and not NAME.fullmatch(name)):
            return
        conditions = [f"name = '{name}'"] if name else []
        if expiring:
            conditions += ["tags.expires_at != ''", "status = 'READY'"]
        if run_ids:
            conditions.append(f"source_run_id IN ({', '.join(map(repr, run_ids))})")
        query = " AND ".join(conditions) or None
        order_by = order and [{"field_name": f"metrics.{mlflow_key(order.metric)}", "ascending": order.sign > 0}]
        tokens: list[str | None] = []

        def page(client: Any, token: str | None) -> Any:
            most = 1000 if self._connection.is_database else 50  # Databricks refuses more.
            most = 50 if order and len(tokens) < 3 else most  # Ties seldom go on for long.
            tokens.append(token)
            size = FIRST_PAGE if (order or few) and not token else most
            return client.search_logged_models(list(experiments), query, None, size, order_by, token)

        for model in self._connection.pages(page):
            if model.model_type == MODEL_TYPE:
                yield _checkpoint(model, experiments[model.experiment_id])

    def get(self, record_id: str, experiment: str = "") -> Checkpoint | None:
        """As it stands now, even if it was deleted. None if it is not ours, or was purged."""
        with self._connection.backend() as backend, absent_is_none():
            model = backend.get_logged_model(record_id, allow_deleted=True)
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

    def hold(self, checkpoint: Checkpoint, run_id: str, *, lasting: bool = False) -> None:
        """Only the record. `Retention.hold` also clears the expiry."""
        self.update(checkpoint.record_id, **{HOLD + run_id: LASTING if lasting else "while unfinished"})

    def release(self, checkpoint: Checkpoint, run_id: str) -> None:
        self.update(checkpoint.record_id, **{HOLD + run_id: None})

    def mark_best(self, run: Run, best: Checkpoint | None, others: Sequence[Checkpoint]) -> None:
        """Says so in the descriptions of the run and the checkpoint, since the UI shows no tags of a checkpoint."""
        old, new = run.tags.get(Tag.BEST, ""), best.name if best else ""
        if old == new or run.deleted:
            return
        for checkpoint in others:
            if checkpoint.name in (old, new):
                with self._connection.client() as client:
                    note = client.get_logged_model(checkpoint.record_id).tags.get(Tag.NOTE, "")
                note = (BEST_NOTE if checkpoint.name == new else "") + note.removeprefix(BEST_NOTE)
                self.update(checkpoint.record_id, **{Tag.NOTE: note})
        self.runs.set_note_line(run, "Best checkpoint:", f"`{new}`" if new else "none")
        self.runs.tag(run.id, Tag.BEST, new)

    def describe(self, checkpoint: Checkpoint) -> None:
        """Release 1 gave its checkpoints no description."""
        with self._connection.client() as client:
            note = client.get_logged_model(checkpoint.record_id).tags.get(Tag.NOTE, "")
        if note in ("", BEST_NOTE):
            self.update(checkpoint.record_id, **{Tag.NOTE: note + USAGE.format_map(vars(checkpoint))})

    def create(self, experiment_id: str, checkpoint: Checkpoint) -> str:
        # The UI shows params but not tags, so what never changes is a param.
        names = ("step", "base_model", "service", "state_path", "sampler_path", "weights_dir")
        params = {name: str(getattr(checkpoint, name)) for name in names if getattr(checkpoint, name) is not None}
        tags = {"format": str(FORMAT), "created_at": repr(checkpoint.created_at), "pinned": _text(checkpoint.pinned)}
        tags[Tag.NOTE] = USAGE.format_map(vars(checkpoint))
        with self._connection.client() as client:
            model = client.create_logged_model(
                experiment_id, checkpoint.name, checkpoint.run_id, tags, params, MODEL_TYPE
            )
        return str(model.model_id)

    def update(self, record_id: str, **values: float | str | None) -> None:
        from mlflow.entities import LoggedModelTag

        with self._connection.backend() as backend:
            backend.set_logged_model_tags(record_id, [LoggedModelTag(name, _text(values[name])) for name in values])

    def offer(self, record_id: str) -> None:
        with self._connection.client() as client:
            client.finalize_logged_model(record_id, "READY")

    def withdraw(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the record as it stood at that moment."""
        with self._connection.client() as client:
            return _checkpoint(client.finalize_logged_model(checkpoint.record_id, "FAILED"), checkpoint.experiment)

    def mark_expired(self, checkpoint: Checkpoint) -> None:
        """The UI stops showing it as ready. To us it stays offered, since a downloaded copy may still serve."""
        self.update(checkpoint.record_id, expired=True)
        self.withdraw(checkpoint)

    def remove(self, record_id: str) -> None:
        with self._connection.client() as client:
            client.delete_logged_model(record_id)


def _checkpoint(model: Any, experiment: str) -> Checkpoint:
    params, tags = model.params, model.tags
    check_format(int(tags["format"]), FORMAT, f"Checkpoint {model.name}")
    points = sorted(model.metrics or [], key=lambda point: (point.step, point.timestamp))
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
    )


def _text(value: float | str | None) -> str:
    return "" if value is None or value is False else str(value)


def _iso(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
