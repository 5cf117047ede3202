"""Clients for the services that runs and checkpoints name, and the local servers behind them."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from crucible_hydra.config.schema import Config, ServiceConfig
from crucible_hydra.errors import ConfigError, ServiceError
from crucible_hydra.events import EventStream
from crucible_hydra.local.launcher import LocalService, add_models
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.client import Client, open_client
from crucible_hydra.tinker.credentials import HOSTED_URL, default_base_url, find_api_key
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint

Endpoint = tuple[str, str]
"""An address and its key."""


def address_of(service: ServiceConfig) -> str:
    return LOCAL if service.kind == "local" else (service.base_url or default_base_url()).rstrip("/")


class Services:
    """Starts a local server on first use, shares it between threads, and stops it on leaving."""

    def __init__(
        self,
        weights_dir: Path,
        service: ServiceConfig | None = None,
        running: Mapping[str, Endpoint] | None = None,
    ) -> None:
        """`service` is what the user configured; `running` holds another process's local server, by model."""
        self._weights_dir = weights_dir
        self._service = service or ServiceConfig()
        self._local: dict[Path, tuple[Endpoint, set[str]]] = {}
        for model, endpoint in (running or {}).items():
            self._local.setdefault(weights_dir, (endpoint, set()))[1].add(model)
        self._servers: list[LocalService] = []
        self._clients: dict[Endpoint, Client] = {}
        self._stack = ExitStack()
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def endpoint(self, config: Config, *models: str) -> Endpoint:
        """`models` are those that the service must hold beside the config's own."""
        if config.service.kind == "local":
            return self._local_endpoint(config.weights_dir, config.model.name, *models)
        return address_of(config.service), find_api_key()

    def connect(self, config: Config, events: EventStream | None = None, *models: str) -> Client:
        """A new client for a config that the user gave. The caller closes it."""
        return open_client(*self.endpoint(config, *models), config.service, events)

    def client_for(self, checkpoint: Checkpoint, *, with_model: bool = False, others: Sequence[str] = ()) -> Client:
        if checkpoint.service == LOCAL:
            models = [checkpoint.base_model, *others] if with_model else []
            return self.local_client(self.weights_dir_of(checkpoint), *models)
        self.require_trusted(checkpoint.service, f"Checkpoint {checkpoint.name}")
        return self._client((checkpoint.service, find_api_key()))

    def client_for_stored(self, config: Config, what: str, *models: str) -> Client:
        """For a config that came from the store, and so may name any address."""
        self.require_trusted(address_of(config.service), what)
        return self._client(self.endpoint(config, *models))

    @property
    def remote(self) -> ServiceConfig:
        """The server that the user configured, or else hosted Tinker."""
        return ServiceConfig(kind="tinker", base_url=(self._service.base_url or default_base_url()).rstrip("/"))

    def default_config(self) -> Config:
        """For a model that no run describes: on the server that the user named, or else on the local service."""
        service = ServiceConfig() if self.remote.base_url == HOSTED_URL else self.remote
        return Config(output_dir=str(self._weights_dir.parent), service=service)

    def config_for(self, path: str) -> Config:
        """For weights that no run saved: on the local service if this folder holds them, or else on the remote."""
        with suppress(ServiceError):  # The local service would not have given that name.
            if saved := WeightStore(self._weights_dir).find(Address.parse(path)):
                return self.default_config().with_values({"service": ServiceConfig(), "model.name": saved.base_model})
        return self.default_config().with_values({"service": self.remote})

    def local_client(self, weights_dir: Path, *models: str) -> Client:
        return self._client(self._local_endpoint(weights_dir, *models))

    def weights_dir_of(self, checkpoint: Checkpoint) -> Path:
        """This output folder's, if it was moved or copied with the checkpoint; otherwise where that was written."""
        recorded = Path(checkpoint.weights_dir or self._weights_dir)
        is_here = WeightStore(self._weights_dir).folder(Address.parse(checkpoint.state_path)).parents[1].is_dir()
        return self._weights_dir if is_here or not recorded.is_dir() else recorded

    def require_trusted(self, address: str, what: str) -> None:
        """Anyone who can write to the store can name an address, and the API key would follow it."""
        if address not in (LOCAL, HOSTED_URL, default_base_url(), address_of(self._service)):
            raise ConfigError(
                f"{what} names the server {address}, and your API key goes only where you send it. If you trust "
                "that server, give its address with --base-url, service.base_url or TINKER_BASE_URL."
            )

    def local_failure(self) -> str | None:
        return next(filter(None, (server.failure() for server in self._servers)), None)

    def _client(self, endpoint: Endpoint) -> Client:
        with self._lock:
            if endpoint not in self._clients:
                self._clients[endpoint] = self._stack.enter_context(open_client(*endpoint, self._service))
            return self._clients[endpoint]

    def _local_endpoint(self, weights_dir: Path, *models: str) -> Endpoint:
        """One server a folder, which takes on models as they are asked for. To list and delete, it needs none."""
        with self._lock:
            if weights_dir not in self._local:
                server = LocalService(models, weights_dir, self._service.device, self._service.dtype)
                self._stack.enter_context(server)
                self._servers.append(server)
                self._local[weights_dir] = (server.base_url, server.api_key), set(models)
            endpoint, served = self._local[weights_dir]
            if not served.issuperset(models):
                add_models(*endpoint, models)
                served.update(models)
            return endpoint
