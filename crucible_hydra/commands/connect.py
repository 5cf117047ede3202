"""`connect` and `open_checkpoints`: a service and a store's checkpoints, open for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.weights import open_resolver
from crucible_hydra.commands.checkpoints import CheckpointManager
from crucible_hydra.config.schema import Config
from crucible_hydra.events import Event, EventStream, Subscriber
from crucible_hydra.tinker.client import Client
from crucible_hydra.tracking.run_folder import EventLog
from crucible_hydra.tracking.store import Selection, Store


@contextmanager
def connect(config: Config) -> Iterator[Client]:
    """A client of the configured service, for a `Session`. The local service runs for as long as this is open."""
    with Services(config.weights_dir, config.service) as services, services.connect(config) as client:
        yield client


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
        yield CheckpointManager(resolver, open_events(resolver.store, subscribers))


def open_events(store: Store, subscribers: Sequence[Subscriber] = ()) -> EventStream:
    """A stream whose events are also added to the log of the run that they concern."""

    def keep_with_its_run(event: Event) -> None:
        if event.run_id and store.run_folder(event.run_id).is_dir():
            EventLog(store.run_folder(event.run_id))(event)

    events = EventStream()
    for subscriber in (keep_with_its_run, *subscribers):
        events.subscribe(subscriber)
    return events
