"""Our own client. On first use it greets the server and finds out whether that is SkyRL."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import httpx

from crucible_hydra.config.schema import Config
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tinker.failures import ignoring, looking_for
from crucible_hydra.tinker.http import skyrl
from crucible_hydra.tinker.http.session import HttpSession
from crucible_hydra.tinker.http.transport import Request, Transport
from crucible_hydra.tinker.interface import Client, RemoteSession
from crucible_hydra.tinker.paths import parse_path, segment
from crucible_hydra.tinker.retries import Waits

T = TypeVar("T")


class HttpClient(Client):
    def __init__(self, base_url: str, api_key: str, protocol_version: str | None, waits: Waits) -> None:
        super().__init__(base_url, waits)
        self._transport = Transport(base_url, api_key, protocol_version, waits)
        self._skyrl: bool | None = None
        self._lock = threading.Lock()

    def served_models(self) -> Sequence[replies.ServedModel]:
        return self._get("get_server_capabilities", replies.Capabilities).supported_models

    def open_session(self, run_id: str | None) -> RemoteSession:
        return (skyrl.SkyRLSession if self._is_skyrl() else HttpSession)(self, self._transport, run_id)

    def checkpoint_sizes(self, model_id: str) -> dict[str, int | None]:
        with self._ignoring_unknown_run():
            listed = self._get(f"training_runs/{segment(model_id)}/checkpoints", replies.Checkpoints)
            return {checkpoint.tinker_path: checkpoint.size_bytes for checkpoint in listed.checkpoints}
        return {}

    def weights_info(self, path: str) -> replies.WeightsInfo:
        request = Request.json("weights_info", {"tinker_path": str(parse_path(path))})
        if self._is_skyrl():
            return skyrl.weights_info(self, self._transport, path)
        with looking_for(path):
            return self._call(request, replies.reader(replies.WeightsInfo))

    def delete_checkpoint(self, path: str) -> None:
        with ignoring(404):
            self._call(Request("DELETE", parse_path(path).route), replies.ignore)

    def knows_run(self, model_id: str) -> bool:
        request = Request("GET", f"training_runs/{segment(model_id)}")
        with self._ignoring_unknown_run():
            return self._call(request, replies.text_field("training_run_id")) == model_id
        return False

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        request = Request.json(f"{parse_path(path).route}/ttl", {"ttl_seconds": ttl_seconds}, "PUT")
        if self.supports_ttl():
            with looking_for(path):
                self._call(request, replies.ignore)

    def download_urls(self, path: str) -> Mapping[str, str]:
        with looking_for(path):
            if self._is_skyrl():
                return {skyrl.ARCHIVE: skyrl.archive_url(self._transport, path)}
            return self._get(f"{parse_path(path).route}/external_weights_urls", replies.DownloadUrls).urls

    def setting_problems(self, config: Config) -> list[str]:
        return skyrl.setting_problems(config) if self._is_skyrl() else []

    def supports_ttl(self) -> bool:
        return not self._is_skyrl()

    def supports_export(self) -> bool:
        return not self._is_skyrl()

    def close(self) -> None:
        self._transport.pool.close()

    def _is_skyrl(self) -> bool:
        self._greet()
        return bool(self._skyrl)

    def _greet(self) -> None:
        with self._lock:
            if self._skyrl is None:
                self._transport.greet()
                self._skyrl = self.base_url != HOSTED_URL and skyrl.is_skyrl(self._transport)

    def _call(self, request: Request, read: Callable[[httpx.Response], T]) -> T:
        self._greet()
        return self._transport.call(request, read)

    def _get(self, route: str, shape: type[replies.AnyReply]) -> replies.AnyReply:
        return self._call(Request("GET", route), replies.reader(shape))

    def _ignoring_unknown_run(self) -> AbstractContextManager[None]:
        return ignoring(404, skyrl.FOREIGN_ID_STATUS) if self._is_skyrl() else ignoring(404)
