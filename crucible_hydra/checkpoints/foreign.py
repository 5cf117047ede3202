"""Weights at a `tinker://` path that this store has no record of, because another tool saved them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from crucible_hydra.checkpoints.export.adapter import finish_adapter
from crucible_hydra.checkpoints.export.download import check_target
from crucible_hydra.checkpoints.manager import CheckpointManager
from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.config.schema import Config, ServiceConfig
from crucible_hydra.errors import CheckpointNotFoundError, ServiceError, TrackingError
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.adapter_files import published_name
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.download import Progress, fetch_adapter
from crucible_hydra.tinker.paths import TinkerPath, parse_path
from crucible_hydra.tinker.values import CheckpointPaths
from crucible_hydra.tracking.connection import UnreachableError
from crucible_hydra.tracking.store import Selection, Store


def is_foreign(output_dir: str | Path, tracking_uri: str | None, services: Services, name: str) -> bool:
    """There need be no store. One that is out of reach is an error, since it may hold the run's prompt settings."""
    if not name.startswith("tinker://"):
        return False
    try:
        CheckpointManager(Store(output_dir, tracking_uri), services, Selection()).get(name)
    except UnreachableError:
        raise
    except (CheckpointNotFoundError, TrackingError):
        return True
    return False


def foreign_weights(
    output_dir: str | Path, base_url: str | None, services: Services, path: str
) -> tuple[Config, Client]:
    """On the local service if the output folder holds them. The config has only the model and the service."""
    parse_path(path)
    config = Config(output_dir=str(Path(output_dir).expanduser().absolute()))
    try:
        saved = WeightStore(config.weights_dir).find(Address.parse(path))
    except ServiceError:  # The local service would not have given that name.
        saved = None
    if saved:
        model, client = saved.base_model, services.local_client(config.weights_dir, saved.base_model)
    else:
        address = address_of(ServiceConfig(kind="tinker", base_url=base_url))
        config = config.with_values({"service.kind": "tinker", "service.base_url": address})
        client = services.client_for_stored(config, path)
        model = client.weights_info(path).base_model
    return config.with_values({"model.name": model}), client


def download_foreign(
    client: Client, base_model: str, path: str, target: Path, overwrite: bool, on_progress: Progress
) -> list[str]:
    """The bare adapter, since nothing is known for a model card. Returns notes on where it will not load.

    A service that exports from training state needs that to have been saved under the same name.
    """
    check_target(target, overwrite=overwrite)
    given = parse_path(path)
    paths = (str(TinkerPath(given.model_id, kind, given.name)) for kind in ("weights", "sampler_weights"))
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        fetch_adapter(client, base_model, CheckpointPaths(*paths), Path(scratch), on_progress)
        notes = finish_adapter(Path(scratch), base_model=published_name(base_model))
        target.mkdir(exist_ok=True)
        for file in Path(scratch).iterdir():
            file.replace(target / file.name)
    return notes
