"""Brings an adapter's files from the service to a folder, continuing where an earlier try stopped."""

import logging
import shutil
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import httpx
from pydantic import BaseModel, ValidationError

from crucible_hydra.errors import CheckpointError, CheckpointNotFoundError, CrucibleError
from crucible_hydra.files import write_atomically
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES
from crucible_hydra.tinker.http import skyrl
from crucible_hydra.tinker.http.transport import USER_AGENT
from crucible_hydra.tinker.interface import Client
from crucible_hydra.tinker.paths import check_file_name
from crucible_hydra.tinker.retries import Fault, connection_fault, is_loopback, requested_delay, retry
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import CheckpointPaths

EXPORT_TTL_S = 3600
PATIENCE_S = 120.0
UNFINISHED = ".unfinished"

Progress = Callable[[int, int | None], None]

log = logging.getLogger(__name__)


class _Bookmark(BaseModel):
    """What a later process needs to continue. It holds no URL, since a signed one grants access."""

    format: Literal[1] = 1
    state_path: str
    export: str | None = None
    etags: dict[str, str] = {}


def fetch_adapter(
    client: Client, base_model: str, paths: CheckpointPaths, folder: Path, on_progress: Progress | None = None
) -> None:
    """Writes the service's two adapter files, unmodified, into an existing folder.

    A failure leaves nothing, unless some of the weights arrived: those stay in a hidden subfolder, and the next call
    continues from them. `on_progress` hears the bytes done and, when the server tells it, their total.
    """
    transfer = _Transfer(client, base_model, paths, folder / UNFINISHED)
    try:
        transfer.fetch_all(on_progress)
    except BaseException:
        if not transfer.is_worth_keeping():
            transfer.discard()
        raise
    try:
        if skyrl.ARCHIVE in transfer.names:
            skyrl.unpack_archive(transfer.folder / skyrl.ARCHIVE, ADAPTER_FILES, transfer.folder)
        _require(ADAPTER_FILES, [file.name for file in transfer.folder.iterdir()])
        for name in ADAPTER_FILES:
            (transfer.folder / name).replace(folder / name)
    finally:
        transfer.discard()


class _Transfer:
    """One checkpoint's files on their way into `folder`, and the temporary export that they come from."""

    def __init__(self, client: Client, base_model: str, paths: CheckpointPaths, folder: Path) -> None:
        self._client, self._base_model, self._paths, self.folder = client, base_model, paths, folder
        self.names: Sequence[str] = ADAPTER_FILES if client.supports_export() else [skyrl.ARCHIVE]
        self._bookmark_file = folder / "bookmark.json"
        self._bookmark = _Bookmark(state_path=paths.state_path)
        with suppress(FileNotFoundError, ValidationError):
            found = _Bookmark.model_validate_json(self._bookmark_file.read_bytes())
            if found.state_path == paths.state_path:
                self._bookmark = found
        self._save_bookmark()

    def fetch_all(self, on_progress: Progress | None) -> None:
        """The total is known once the last and by far largest file starts, so progress is reported from there."""
        *small, large = self.names
        for name in small:
            self._bookmark.etags.pop(name, None)  # Fetched whole, even if an earlier call had it.
            self._fetch(name, lambda done, total: None)
        earlier = sum(map(self._size, small))

        def report(done: int, total: int | None) -> None:
            if on_progress is not None:
                on_progress(earlier + done, None if total is None else earlier + total)

        self._fetch(large, report)

    def is_worth_keeping(self) -> bool:
        return self._resumable_bytes(self.names[-1]) > 0

    def discard(self) -> None:
        shutil.rmtree(self.folder)
        if export := self._bookmark.export:
            try:
                self._client.delete_checkpoint(export)
            except CrucibleError as error:
                log.warning("The temporary export %s will stay until it expires in an hour: %s", export, error)

    def _fetch(self, name: str, on_progress: Progress) -> None:
        """A try that gets further than any before it earns new patience, so a long download survives many breaks."""
        furthest = self._resumable_bytes(name)

        def attempt() -> bool:
            nonlocal furthest
            try:
                self._request(name, on_progress)
            except Fault:
                if self._resumable_bytes(name) <= furthest:
                    raise
                furthest = self._resumable_bytes(name)
                return False
            return True

        service = httpx.URL(self._client.base_url)
        while not retry(attempt, service, self._client.waits, PATIENCE_S, threading.Event()):
            pass

    def _request(self, name: str, on_progress: Progress) -> None:
        """Uses a client that has never held the API key. Errors leave out the address, since it grants access."""
        urls = self._fresh_urls()
        for offered in urls:
            check_file_name(offered)
        _require(self.names, list(urls))
        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
        if kept := self._resumable_bytes(name):
            headers |= {"Range": f"bytes={kept}-", "If-Range": self._bookmark.etags[name]}
        try:
            url = httpx.URL(urls[name])
            with httpx.stream(
                "GET", url, headers=headers, timeout=60, follow_redirects=True, trust_env=not is_loopback(url)
            ) as reply:
                self._receive(reply, name, on_progress)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects):
            raise CheckpointError(f"The service gave an unusable address for {name}.") from None
        except httpx.RequestError as error:
            raise connection_fault(error, str(error)) from None

    def _receive(self, reply: httpx.Response, name: str, on_progress: Progress) -> None:
        done, etag = self._resumable_bytes(name), reply.headers.get("etag", "")
        if done and reply.status_code in (206, 416):
            # Some stores ignore If-Range, and would send the end of another file.
            is_the_rest = reply.headers.get("content-range", "").startswith(f"bytes {done}-")
            if not is_the_rest or etag != self._bookmark.etags[name]:
                del self._bookmark.etags[name]
                raise Fault("doubtful", f"the download of {name} could not be continued")
        else:
            _check_reply(reply, name)
            done = 0
            (self.folder / name).write_bytes(b"")
            self._bookmark.etags[name] = "" if etag.startswith("W/") else etag  # A weak tag promises no equal bytes.
            self._save_bookmark()
        length = reply.headers.get("content-length", "")
        total = done + int(length) if length.isdecimal() else None
        with (self.folder / name).open("ab") as file:
            for block in reply.iter_bytes():
                file.write(block)
                on_progress(done + reply.num_bytes_downloaded, total)

    def _fresh_urls(self) -> Mapping[str, str]:
        """Signed for every try, so that none expires while we wait. The export is renewed too, or made again."""
        if not self._client.supports_export():
            return self._client.download_urls(self._paths.sampler_path)
        if export := self._bookmark.export:
            with suppress(CheckpointNotFoundError):
                self._client.set_ttl(export, EXPORT_TTL_S)
                return self._client.download_urls(export)
        # Only a loaded model can be exported. The expiry clears up after a download that is never continued.
        with Session(self._client, self._base_model, state_path=self._paths.state_path) as session:
            export = session.export_adapter(f"download-{uuid.uuid4().hex}", EXPORT_TTL_S).result()
            self._bookmark.export = export
            self._save_bookmark()
        return self._client.download_urls(export)

    def _resumable_bytes(self, name: str) -> int:
        """Without an ETag, nothing shows that the rest belongs to the same file."""
        return self._size(name) if self._bookmark.etags.get(name) else 0

    def _size(self, name: str) -> int:
        file = self.folder / name
        return file.stat().st_size if file.exists() else 0

    def _save_bookmark(self) -> None:
        write_atomically(self._bookmark_file, self._bookmark.model_dump_json())


def _require(wanted: Sequence[str], present: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in present]:
        raise CheckpointError(f"The service's copy of this checkpoint lacks {' and '.join(missing)}.")


def _check_reply(reply: httpx.Response, name: str) -> None:
    status, html = reply.status_code, "text/html" in reply.headers.get("content-type", "")
    if status == 200 and not html:
        return
    reason = f"the download of {name} was answered with HTTP {status}{' and an HTML page' if html else ''}"
    lasting = status < 500 and status not in (408, 429)
    error = CheckpointError(f"The checkpoint could not be fetched: {reason}. Check your proxy and try again.")
    raise Fault("doubtful" if lasting else "outage", reason, requested_delay(reply.headers), error)
