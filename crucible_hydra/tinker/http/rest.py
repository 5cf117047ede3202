"""The routes that need no session: served models and stored checkpoints."""

from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import quote

import httpx

from crucible_hydra.tinker.failures import ignoring, looking_for
from crucible_hydra.tinker.http import replies
from crucible_hydra.tinker.http.transport import Pool, Request, Transport
from crucible_hydra.tinker.interface import RemoteCheckpoint, ServedModel, WeightsInfo, epoch_seconds, served_by_name
from crucible_hydra.tinker.paths import parse_path

T = TypeVar("T")

PAGE_SIZE = 100


class Rest:
    supports_ttl = True
    supports_export = True

    def __init__(self, transport: Transport, pool: Pool) -> None:
        self.transport = transport
        self._pool = pool

    def call(self, request: Request, read: Callable[[httpx.Response], T]) -> T:
        return self.transport.call(self._pool, request, read)

    def get(self, route: str, shape: type[replies.AnyReply]) -> replies.AnyReply:
        return self.call(Request("GET", route), replies.reader(shape))

    def served_models(self) -> Mapping[str, ServedModel]:
        return served_by_name(self.get("get_server_capabilities", replies.Capabilities))

    def checkpoints_of(self, model_id: str) -> list[RemoteCheckpoint]:
        with ignoring(404):
            page = self.get(f"training_runs/{segment(model_id)}/checkpoints", replies.CheckpointPage)
            return [_remote(checkpoint) for checkpoint in page.checkpoints]
        return []

    def all_checkpoints(self) -> list[RemoteCheckpoint]:
        listed: list[replies.ListedCheckpoint] = []
        while True:
            page = self.get(f"checkpoints?limit={PAGE_SIZE}&offset={len(listed)}", replies.CheckpointPage)
            listed += page.checkpoints
            if not page.checkpoints or page.cursor is None or len(listed) >= page.cursor.total_count:
                # A save between two pages moves an entry from one onto the other.
                return list(dict.fromkeys(map(_remote, listed)))

    def weights_info(self, path: str) -> WeightsInfo:
        request = Request.json("weights_info", {"tinker_path": str(parse_path(path))})
        with looking_for(path):
            return WeightsInfo(**self.call(request, replies.reader(replies.Weights)).model_dump())

    def delete_if_found(self, path: str) -> bool:
        with ignoring(404):
            self.call(Request("DELETE", _route(path)), replies.ignore)
            return True
        return False

    def knows_run(self, model_id: str) -> bool:
        with ignoring(404):
            return self.get(f"training_runs/{segment(model_id)}", replies.TrainingRun).training_run_id == model_id
        return False

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        with looking_for(path):
            self.call(Request.json(f"{_route(path)}/ttl", {"ttl_seconds": ttl_seconds}, "PUT"), replies.ignore)

    def download_urls(self, path: str) -> Mapping[str, str]:
        with looking_for(path):
            return self.get(f"{_route(path)}/external_weights_urls", replies.DownloadUrls).urls


def segment(text: str) -> str:
    """Keeps `text` one part of a URL's path."""
    return quote(text, safe=":") if text.strip(".") else text.replace(".", "%2E")


def _route(path: str) -> str:
    parsed = parse_path(path)
    return f"training_runs/{segment(parsed.model_id)}/checkpoints/{parsed.kind}/{segment(parsed.name)}"


def _remote(checkpoint: replies.ListedCheckpoint) -> RemoteCheckpoint:
    return RemoteCheckpoint(checkpoint.tinker_path, checkpoint.size_bytes, epoch_seconds(checkpoint.expires_at))
