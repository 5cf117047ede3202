"""Saving a run's checkpoints without waiting: each is recorded before its save is sent, and offered afterwards."""

import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from crucible_hydra.checkpoints.services import address_of
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointError
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import CheckpointPaths
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint
from crucible_hydra.tracking.connection import mlflow_key
from crucible_hydra.tracking.outbox import OutboxRecord
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import owning
from crucible_hydra.tracking.runs import Run
from crucible_hydra.tracking.store import Store

LABEL = re.compile(r"(?![0-9]+\Z)[A-Za-z0-9_-]{1,100}")


def check_label(label: str) -> None:
    if not LABEL.fullmatch(label):
        raise CheckpointError(
            f"{label!r} cannot name a checkpoint. Use up to 100 letters, digits, _ and -, and not digits alone."
        )


def checkpoint_name(run_id: str, step: int, label: str | None) -> str:
    return f"{run_id[:10]}-{label or f'{step:06d}'}"


@dataclass(frozen=True)
class QueuedSave:
    checkpoint: Checkpoint
    paths: Future[CheckpointPaths]


class Saver:
    def __init__(self, session: Session, recorder: Recorder, config: Config, run_id: str) -> None:
        self._session, self._recorder, self._config, self._run_id = session, recorder, config, run_id

    def queue(self, step: int, label: str | None = None) -> QueuedSave:
        """A labelled checkpoint is pinned: somebody asked for it by name."""
        if step < 1:
            raise CheckpointError(f"Step {step} cannot be saved: no update has finished yet. Save at step 1 or later.")
        if label is not None:
            check_label(label)
        name = checkpoint_name(self._run_id, step, label)
        paths = self._session.checkpoint_paths(name)
        service = address_of(self._config.service)
        checkpoint = Checkpoint(
            name=name,
            experiment=self._config.name,
            run_id=self._run_id,
            step=step,
            base_model=self._config.model.name,
            service=service,
            state_path=paths.state_path,
            sampler_path=paths.sampler_path,
            pinned=label is not None,
            weights_dir=str(self._config.weights_dir) if service == LOCAL else None,
        )
        self._recorder.announce(checkpoint)
        # No expiry yet: until a later one exists, this is the checkpoint that a resume needs.
        return QueuedSave(checkpoint, self._session.save_checkpoint(name))

    def offer(self, save: QueuedSave, metrics: Sequence[OutboxRecord], *, awaits_scores: bool = False) -> Checkpoint:
        """Wait for the service to confirm, then offer the checkpoint with metrics that the recorder returned."""
        paths = save.paths.result()
        checkpoint = replace(
            save.checkpoint,
            state="offered",
            state_path=paths.state_path,
            sampler_path=paths.sampler_path,
            awaits_scores=awaits_scores,
            metrics=_as_recorded(metrics),
        )
        self._recorder.offer(checkpoint, metrics)
        return checkpoint

    def add_scores(self, checkpoint: Checkpoint, metrics: OutboxRecord) -> Checkpoint:
        self._recorder.scores(checkpoint.name, metrics)
        return replace(checkpoint, awaits_scores=False, metrics={**checkpoint.metrics, **_as_recorded([metrics])})


def _as_recorded(records: Sequence[OutboxRecord]) -> dict[str, float]:
    """Without what is not finite, which cannot be ranked."""
    pairs = (pair for record in records for pair in record["values"].items())
    return {mlflow_key(name): value for name, value in pairs if math.isfinite(value)}


def save_outside_a_run(
    store: Store, run: Run, session: Session, step: int, metrics: Mapping[str, float], label: str | None
) -> Checkpoint:
    """Add a checkpoint to a run that no process owns, from a session of the caller's."""
    folder = store.run_folder(run.id)
    store.deliver_waiting(run)
    with owning(folder, f"Run {run.id}"):
        name = checkpoint_name(run.id, step, label)
        if any(other.name == name for other in store.records_in(store.run_scope(run))):
            raise CheckpointError(f"There is a checkpoint named {name} already. Give another step or name.")
        recorder = Recorder(store.connection, run, folder)
        saver = Saver(session, recorder, store.runs.config(run), run.id)
        recorder.start()
        try:
            return saver.offer(saver.queue(step, label), [recorder.metrics(step, metrics)])
        finally:
            recorder.close()
