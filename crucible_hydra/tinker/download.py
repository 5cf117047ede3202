"""Brings an adapter's files from the service to a folder."""

import logging
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

from crucible_hydra.errors import CheckpointError, CrucibleError
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES
from crucible_hydra.tinker.http import skyrl
from crucible_hydra.tinker.http.transport import USER_AGENT
from crucible_hydra.tinker.interface import Client
from crucible_hydra.tinker.paths import check_file_name
from crucible_hydra.tinker.retries import Fault, Retries, connection_fault, is_loopback, requested_delay
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import CheckpointPaths

EXPORT_TTL_S = 3600
PATIENCE_S = 120.0

Progress = Callable[[int, int | None], None]

log = logging.getLogger(__name__)


def fetch_adapter(
    client: Client, base_model: str, paths: CheckpointPaths, folder: Path, on_progress: Progress | None = None
) -> None:
    """Writes the service's two adapter files, unmodified, into an existing folder, or writes nothing.

    `on_progress` hears the bytes done and, when the server tells it, their total.
    """
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch_name:
        scratch = Path(scratch_name)
        if client.supports_export():
            with _exported(client, base_model, paths.state_path) as export:
                _download(client, export, ADAPTER_FILES, scratch, on_progress)
        else:
            _download(client, paths.sampler_path, [skyrl.ARCHIVE], scratch, on_progress)
            skyrl.unpack_archive(scratch / skyrl.ARCHIVE, ADAPTER_FILES, scratch)
        _require(ADAPTER_FILES, [file.name for file in scratch.iterdir()])
        for name in ADAPTER_FILES:
            (scratch / name).replace(folder / name)


@contextmanager
def _exported(client: Client, base_model: str, state_path: str) -> Iterator[str]:
    """Only a loaded model can be exported. The expiry clears up after a process that is killed."""
    with Session(client, base_model, state_path=state_path) as session:
        export = session.export_adapter(f"download-{uuid.uuid4().hex}", EXPORT_TTL_S).result()
    try:
        yield export
    finally:
        try:
            client.delete_checkpoint(export)
        except CrucibleError as error:
            log.warning("The temporary export %s will stay until it expires in an hour: %s", export, error)


def _download(client: Client, path: str, names: Sequence[str], folder: Path, on_progress: Progress | None) -> None:
    """The total is known once the last and by far largest file starts, so progress is reported from there."""
    earlier = 0

    def report(done: int, total: int | None) -> None:
        if on_progress is not None:
            on_progress(earlier + done, None if total is None else earlier + total)

    def attempt(name: str) -> int:
        # Signed afresh for every try, so an address cannot expire while we wait.
        url = _checked_urls(client.download_urls(path), names)[name]
        return _fetch(url, folder / name, report if name == names[-1] else None)

    for name in names:
        retries = Retries(httpx.URL(client.base_url), client.waits, PATIENCE_S, threading.Event())
        earlier += retries.run(partial(attempt, name))


def _checked_urls(urls: Mapping[str, str], wanted: Sequence[str]) -> Mapping[str, str]:
    for name in urls:
        check_file_name(name)
    _require(wanted, list(urls))
    return urls


def _require(wanted: Sequence[str], present: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in present]:
        raise CheckpointError(f"The service's copy of this checkpoint lacks {' and '.join(missing)}.")


def _fetch(url: str, file: Path, on_progress: Progress | None) -> int:
    """Uses a client that has never held the API key. Errors leave out the address, since it grants access."""
    headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
    try:
        trust_env = not is_loopback(httpx.URL(url))
        with httpx.stream("GET", url, headers=headers, timeout=60, follow_redirects=True, trust_env=trust_env) as reply:
            _check_reply(reply, file.name)
            length = reply.headers.get("content-length", "")
            total = int(length) if length.isdecimal() else None
            with file.open("wb") as target:
                for block in reply.iter_bytes():
                    target.write(block)
                    if on_progress is not None:
                        on_progress(reply.num_bytes_downloaded, total)
            return reply.num_bytes_downloaded
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects):
        raise CheckpointError(f"The service gave an unusable address for {file.name}.") from None
    except httpx.RequestError as error:
        raise connection_fault(error, str(error)) from None


def _check_reply(reply: httpx.Response, name: str) -> None:
    status, html = reply.status_code, "text/html" in reply.headers.get("content-type", "")
    if status == 200 and not html:
        return
    reason = f"the download of {name} was answered with HTTP {status}{' and an HTML page' if html else ''}"
    lasting = status < 500 and status not in (408, 429)
    error = CheckpointError(f"The checkpoint could not be fetched: {reason}. Check your proxy and try again.")
    raise Fault("doubtful" if lasting else "outage", reason, requested_delay(reply.headers), error)
