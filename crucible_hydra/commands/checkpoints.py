"""Checkpoints for their whole life, with MLflow as the only record."""

import builtins
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from crucible_hydra.checkpoints.export import download as downloads
from crucible_hydra.checkpoints.pruning import plan_pruning, stranded
from crucible_hydra.checkpoints.ranking import Ranking
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.saving import save_outside_a_run
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.weights import Resolver, not_found, open_resolver
from crucible_hydra.commands.compare import Request, compare_weights
from crucible_hydra.commands.verdicts import enforce
from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    NotDownloadedError,
    TrackingError,
)
from crucible_hydra.events import Event, EventStream, Subscriber
from crucible_hydra.inference.model import Model
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint
from crucible_hydra.tracking.model_files import write_model_files
from crucible_hydra.tracking.registry import check_names
from crucible_hydra.tracking.run_folder import EventLog
from crucible_hydra.tracking.store import Selection

_RELEASES = {
    "pinned": "Unpin it first.",
    "registered": "Delete that version from MLflow's registry first.",
    "needed": "Let that run finish, or delete the run in the MLflow UI.",
}

log = logging.getLogger(__name__)


class CheckpointManager:
    """Get one from `open_checkpoints`.

    Where a method takes `checkpoint`, that is its name or `tinker://` path, a run id, `best`, `models:/NAME/VERSION`
    or `models:/NAME@ALIAS`.
    """

    def __init__(self, resolver: Resolver, subscribers: Sequence[Subscriber] = ()) -> None:
        self._resolver, self._store, self._services = resolver, resolver.store, resolver.services
        self._selection, self._find = resolver.selection, resolver.checkpoint
        events = EventStream()
        for subscriber in (self._add_to_run_log, *subscribers):
            events.subscribe(subscriber)
        self.retention = Retention(self._store.records, self._services, events)

    def save(
        self, session: Session, step: int, metrics: Mapping[str, float] | None = None, name: str | None = None
    ) -> Checkpoint:
        """Save the session's weights, after `step` updates, as a checkpoint of the run that is the scope."""
        if self._selection.run is None:
            raise ConfigError("A checkpoint belongs to a run. Open the manager with run=RUN_ID.")
        run = self._store.runs.get(self._selection.run)
        saved = save_outside_a_run(self._store, run, session, step, metrics or {}, name)
        self.retention.announce(saved, "created")
        return self.retention.with_sizes([self.get(saved.name)])[0]

    def list(self) -> builtins.list[Checkpoint]:
        """The live checkpoints of the scope, highest step first."""
        scope = self._store.scope(self._selection)
        live = Ranking(self._store, scope).live()
        return self._with_registrations(sorted(live, key=lambda checkpoint: (-checkpoint.step, -checkpoint.created_at)))

    def get(self, checkpoint: str) -> Checkpoint:
        return self._with_registrations([self._find(checkpoint)])[0]

    def best(self, metric: str | None = None, mode: Mode | None = None) -> Checkpoint:
        return Ranking(self._store, self._store.scope(self._selection)).verdict(metric, mode).best

    def prune(self, keep: int, metric: str | None = None, mode: Mode | None = None, *, mixed_data: bool = False) -> int:
        """Delete all but the best `keep` of the scope, and return how many went.

        Checkpoints that were scored on different held-out data are ranked together only with `mixed_data`.
        """
        plan = plan_pruning(self._store, self._selection, keep, metric, mode, mixed_data=mixed_data)
        return len(self.retention.prune(plan))

    def delete(self, name: str, *, local: bool = False) -> Checkpoint:
        """`local` deletes the downloaded copy too."""
        checkpoint = self._resolver.named(name)
        if checkpoint is None:
            raise not_found(name)
        copy = downloads.downloaded_copy(checkpoint)
        if local and copy is None:
            raise NotDownloadedError(f"{name} has no downloaded copy on this machine. Delete it without --local.")
        if not self.retention.remove(checkpoint, "deleted"):
            reason = self._store.records.protection(checkpoint) or "pinned"
            raise CheckpointError(f"{name} is {reason}. {_RELEASES[reason.split()[0]]}")
        self.retention.replace_best([checkpoint])
        if local and copy:
            downloads.remove_download(copy)
        return checkpoint

    def pin(self, checkpoint: str) -> Checkpoint:
        """A pinned checkpoint is never pruned and does not expire."""
        found = self._with_weights(checkpoint)
        self.retention.set_lifetime(found, None)
        self._store.records.update(found.record_id, pinned=True)
        return self.retention.secure(found)

    def unpin(self, checkpoint: str) -> Checkpoint:
        found = self._deleted_in_ui(checkpoint) or self._find(checkpoint)
        self._store.records.update(found.record_id, pinned=False)
        return self._with_registrations([replace(found, pinned=False)])[0]

    def register(
        self, checkpoint: str, name: str, alias: str | None = None, *, if_better: bool = False, **judging: Any
    ) -> str:
        """Makes it a version of a model in MLflow's registry, which keeps it, and returns `models:/NAME/VERSION`.

        `if_better` raises `GateError` unless it beats the version that has the alias, or none has. `judging` may
        hold `data`, `overrides`, `metric` and `mode`, as for `compare`.
        """
        check_names(name, alias)
        if judging and not if_better:
            raise ConfigError("Nothing is compared without --if-better. Add it.")
        if if_better and not alias:
            raise ConfigError("--if-better compares with the version that has an alias. Add --alias.")
        if if_better and (current := self.aliased(name, str(alias))):
            request = Request(require="better", **judging)
            enforce(compare_weights(self._resolver, current.name, self._find(checkpoint).name, request))
        found = self.retention.set_lifetime(self._with_weights(checkpoint), None)
        write_model_files(self._store.connection, found)
        self._store.records.describe(found)
        address = self._store.records.registry.add(found, name, alias)
        self.retention.secure(found)
        return address

    def aliased(self, name: str, alias: str) -> Checkpoint | None:
        """None only if the alias is not set. One that names a deleted checkpoint, or another tool's model, raises."""
        check_names(name, alias)
        try:
            self._store.records.registry.resolve(address := f"models:/{name}@{alias}")
        except CheckpointNotFoundError:
            return None
        return self._find(address)

    def tidy(self) -> None:
        """Catches up with the UI and the clock, across the store: see `Retention.tidy`."""
        self._store.connection.follow_move()
        self.retention.tidy()

    def download(
        self,
        checkpoint: str,
        folder: str | Path,
        *,
        merge: bool = False,
        overwrite: bool = False,
        to_mlflow: bool = False,
        on_progress: downloads.Progress | None = None,
    ) -> Checkpoint:
        """A PEFT adapter, or with `merge` a plain model. `to_mlflow` also stores it among the run's artifacts."""
        target = Path(folder).expanduser().resolve()
        downloads.check_target(target, overwrite=overwrite)
        if merge:
            require_local_extra()
        found = self._with_weights(checkpoint)
        config = self._store.config_as_trained(found.run_id).as_one_source()
        with self._exporter(found) as client:
            downloads.download(client, found, config, target, merge=merge, on_progress=on_progress)
        try:
            self._store.records.update(found.record_id, local_path=str(target))
        except TrackingError as error:
            log.warning("The download is complete, but its place could not be recorded. %s", error)
        if to_mlflow:
            files = [target / name for name in (downloads.MANIFEST, *downloads.read_manifest(target)["files"])]
            self._store.runs.store_files(found.run_id, files, f"downloads/{found.name}")
        self.retention.announce(found, "downloaded")
        return replace(found, local_path=str(target))

    def load_for_sampling(self, checkpoint: str) -> Model:
        """A context manager. It loads on the checkpoint's service, or from its downloaded copy when that is gone."""
        return Model(self._resolver, checkpoint, "sample")

    @contextmanager
    def _exporter(self, checkpoint: Checkpoint) -> Iterator[Client]:
        """The local service writes an export beside the weights, so it gets a copy of read-only ones."""
        weights_dir = self._services.weights_dir_of(checkpoint) if checkpoint.service == LOCAL else None
        if weights_dir is None or not weights_dir.is_dir() or os.access(weights_dir, os.W_OK):
            yield self._services.client_for(checkpoint, with_model=True)
            return
        with TemporaryDirectory() as scratch, Services(Path(scratch)) as services:
            for address in map(Address.parse, (checkpoint.state_path, checkpoint.sampler_path)):
                folder = WeightStore(Path(scratch)).folder(address)
                folder.mkdir(parents=True)
                for file in WeightStore(weights_dir).folder(address).glob("*"):
                    shutil.copyfile(file, folder / file.name)
            yield services.local_client(Path(scratch), checkpoint.base_model)

    def _add_to_run_log(self, event: Event) -> None:
        if event.run_id and (folder := self._store.run_folder(event.run_id)).is_dir():
            EventLog(folder)(event)

    def _with_registrations(self, checkpoints: builtins.list[Checkpoint]) -> builtins.list[Checkpoint]:
        registered = self._store.records.registry.addresses(checkpoints)
        for found in checkpoints:
            if found.record_id in registered and found.expires_at and not found.expired:
                log.warning("%s is registered but set to expire. Run: checkpoints pin %s", found.name, found.name)
        return [replace(found, registered=registered.get(found.record_id)) for found in checkpoints]

    def _deleted_in_ui(self, name: str) -> Checkpoint | None:
        run = "-" in name and not self._resolver.named(name) and self._store.runs.find(name.partition("-")[0])
        found = stranded(self._store, run, self._store.records_in(self._store.run_scope(run))) if run else []
        return next((checkpoint for checkpoint in found if checkpoint.name == name), None)

    def _with_weights(self, checkpoint: str) -> Checkpoint:
        found = self._find(checkpoint)
        if found.expired:
            raise CheckpointNotFoundError(f"{found.name} has expired. Pin checkpoints that must last.")
        return found


@contextmanager
def open_checkpoints(
    output_dir: str | Path = "outputs",
    *,
    run: str | None = None,
    sweep: str | None = None,
    experiment: str | None = None,
    tracking_uri: str | None = None,
    base_url: str | None = None,
    subscribers: Sequence[Subscriber] = (),
) -> Iterator[CheckpointManager]:
    """With no run, sweep or experiment, the scope is the experiment that this user ran last."""
    with open_resolver(output_dir, tracking_uri, base_url, Selection(run, sweep, experiment)) as resolver:
        yield CheckpointManager(resolver, subscribers)
