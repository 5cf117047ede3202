"""The model that a command's CKPT argument names."""

from dataclasses import dataclass

from crucible_hydra.checkpoints.manager import CheckpointManager
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import NoCheckpointsError
from crucible_hydra.tinker.client import Client
from crucible_hydra.tracking.checkpoint_records import Checkpoint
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

    def client(self, services: Services, *models: str) -> Client:
        if self.checkpoint:
            return services.client_for(self.checkpoint, with_model=True, others=models)
        return services.client_for_stored(self.config, f"Run {self.run.id}", *models)


def find_target(
    store: Store, services: Services, selection: Selection, name: str, like: Target | None = None
) -> Target:
    """`base` takes its model and prompt settings from `like`, or else from the newest run of the scope."""
    if name == BASE and like:
        return Target(like.run, like.config, None)
    checkpoint = None if name == BASE else CheckpointManager(store, services, selection).get(name)
    run = store.runs.get(checkpoint.run_id) if checkpoint else _newest_run(store, selection)
    return Target(run, store.config_as_trained(run.id), checkpoint)


def _newest_run(store: Store, selection: Selection) -> Run:
    scope = store.scope(selection)
    run = next(store.runs_in(scope, f"tags.`{Tag.TRAIN_DATA}` != ''", page_size=1), None)
    if run is None:
        raise NoCheckpointsError(f"There is no run in {scope.label} to say which model `base` means. Train first.")
    return run
