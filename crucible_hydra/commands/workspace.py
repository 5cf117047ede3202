"""The store and the services that commands work on after training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from crucible_hydra.checkpoints.manager import CheckpointManager
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config, ServiceConfig
from crucible_hydra.errors import NoCheckpointsError
from crucible_hydra.events import Event, EventStream, Subscriber
from crucible_hydra.tinker.client import Client
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.run_folder import EventLog
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Selection, Store

BASE = "base"


@dataclass(frozen=True)
class Target:
    """A checkpoint, or the untuned model of a run."""

    run: Run
    config: Config
    checkpoint: Checkpoint | None

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else BASE


@dataclass(frozen=True)
class Workspace:
    store: Store
    services: Services
    selection: Selection
    events: EventStream

    @property
    def checkpoints(self) -> CheckpointManager:
        return CheckpointManager(self.store, self.services, self.selection, self.events)

    def target(self, name: str, like: Target | None = None) -> Target:
        """`base` takes its model and prompt settings from `like`, or else from the newest run of the scope."""
        if name == BASE and like:
            return Target(like.run, like.config, None)
        checkpoint = None if name == BASE else self.checkpoints.get(name)
        run = self.store.runs.get(checkpoint.run_id) if checkpoint else self._newest_run()
        return Target(run, self.store.config_as_trained(run.id), checkpoint)

    def client(self, target: Target, *models: str) -> Client:
        if target.checkpoint:
            return self.services.client_for(target.checkpoint, with_model=True, others=models)
        return self.services.client_for_stored(target.config, f"Run {target.run.id}", *models)

    def _newest_run(self) -> Run:
        scope = self.store.scope(self.selection)
        run = next(self.store.runs_in(scope, f"tags.`{Tag.TRAIN_DATA}` != ''", page_size=1), None)
        if run is None:
            raise NoCheckpointsError(f"There is no run in {scope.label} to say which model `base` means. Train first.")
        return run


@contextmanager
def open_workspace(
    output_dir: str | Path = "outputs",
    tracking_uri: str | None = None,
    service: ServiceConfig | None = None,
    selection: Selection | None = None,
) -> Iterator[Workspace]:
    store = Store(output_dir, tracking_uri)

    def keep_with_its_run(event: Event) -> None:
        if event.run_id and store.run_folder(event.run_id).is_dir():
            EventLog(store.run_folder(event.run_id))(event)

    events = EventStream()
    events.subscribe(keep_with_its_run)
    with Services(store.output_dir / "weights", service) as services:
        yield Workspace(store, services, selection or Selection(), events)


def service_at(base_url: str | None, client: str = "http") -> ServiceConfig:
    return ServiceConfig.model_validate({"kind": "tinker", "base_url": base_url, "client": client})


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
    with open_workspace(output_dir, tracking_uri, service_at(base_url), Selection(run, sweep, experiment)) as workspace:
        for subscriber in subscribers:
            workspace.events.subscribe(subscriber)
        yield workspace.checkpoints


@contextmanager
def connect(config: Config) -> Iterator[Client]:
    """A client of the configured service, for a `Session`. The local service runs for as long as this is open."""
    with Services(config.weights_dir, config.service) as services, services.connect(config) as client:
        yield client
