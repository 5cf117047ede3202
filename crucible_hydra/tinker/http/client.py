"""Our own client. On first use it greets the server and finds out which dialect it speaks."""

import threading
from collections.abc import Mapping

from crucible_hydra.config.schema import Config
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tinker.http.rest import Rest
from crucible_hydra.tinker.http.session import HttpSession
from crucible_hydra.tinker.http.skyrl import SkyRLRest, SkyRLSession, is_skyrl, skyrl_problems
from crucible_hydra.tinker.http.transport import Transport
from crucible_hydra.tinker.interface import Client, RemoteCheckpoint, RemoteSession, ServedModel, WeightsInfo
from crucible_hydra.tinker.retries import PATIENCE_S, Waits


class HttpClient(Client):
    def __init__(self, base_url: str, api_key: str, protocol_version: str | None, waits: Waits) -> None:
        super().__init__(base_url, waits)
        self._transport = Transport(base_url, api_key, protocol_version, waits)
        self._pool = self._transport.pool(PATIENCE_S)
        self._greeted: Rest | None = None
        self._lock = threading.Lock()

    @property
    def _rest(self) -> Rest:
        with self._lock:
            if self._greeted is None:
                self._transport.greet(self._pool)
                skyrl = self.base_url != HOSTED_URL and is_skyrl(self._transport, self._pool)
                self._greeted = (SkyRLRest if skyrl else Rest)(self._transport, self._pool)
            return self._greeted

    def served_models(self) -> Mapping[str, ServedModel]:
        return self._rest.served_models()

    def open_session(self, run_id: str | None) -> RemoteSession:
        return (SkyRLSession if isinstance(self._rest, SkyRLRest) else HttpSession)(self._rest, run_id)

    def list_checkpoints(self, model_id: str | None = None) -> list[RemoteCheckpoint]:
        return self._rest.all_checkpoints() if model_id is None else self._rest.checkpoints_of(model_id)

    def weights_info(self, path: str) -> WeightsInfo:
        return self._rest.weights_info(path)

    def delete_if_found(self, path: str) -> bool:
        return self._rest.delete_if_found(path)

    def knows_run(self, model_id: str) -> bool:
        return self._rest.knows_run(model_id)

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        if self.supports_ttl():
            self._rest.set_ttl(path, ttl_seconds)

    def download_urls(self, path: str) -> Mapping[str, str]:
        return self._rest.download_urls(path)

    def setting_problems(self, config: Config) -> list[str]:
        return skyrl_problems(config) if isinstance(self._rest, SkyRLRest) else []

    def supports_ttl(self) -> bool:
        return self._rest.supports_ttl

    def supports_export(self) -> bool:
        return self._rest.supports_export

    def close(self) -> None:
        self._pool.close()
