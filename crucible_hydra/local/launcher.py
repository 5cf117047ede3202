"""Runs the local service as a child process that cannot outlive its parent."""

import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import httpx

from crucible_hydra.errors import ConfigError, ServiceError

SETTINGS_VARIABLE = "CRUCIBLE_LOCAL_SERVICE"
_STDERR = 2
# Freed memory is kept, or each step would take a page fault on every activation. The caches of small blocks are off,
# since those blocks stop the large ones around them from being joined and reused.
_MALLOC = {"arena_max": 1, "mmap_threshold": 2**25, "trim_threshold": 2**31, "tcache_count": 0, "mxfast": 0}
_MALLOC["hugetlb"] = 1  # Where the system offers huge pages, they make reading the weights a tenth faster.
# Read only as a process starts. The user's own values win.
_TUNING = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    # By default an idle math thread spins for milliseconds, on a core that other trials of a sweep need.
    "GOMP_SPINCOUNT": "10000",
}


def require_local_extra() -> None:
    missing = [name for name in ("torch", "peft", "fastapi", "uvicorn") if importlib.util.find_spec(name) is None]
    if missing:
        raise ConfigError(
            f"The local service needs {', '.join(missing)}. Install with: pip install 'crucible-hydra[local]'"
        )


def add_models(base_url: str, api_key: str, names: Sequence[str]) -> None:
    """Makes a running `LocalService`, of this process or another, serve these base models too."""
    url, key = f"{base_url}/api/v1/base_models", {"X-API-Key": api_key}
    try:
        httpx.post(url, json={"names": names}, headers=key, timeout=600, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise ServiceError(f"The local service did not take on {', '.join(names)}: {error}") from error


class LocalService:
    """Entering returns at once: the port is already bound, so early requests wait while the child starts."""

    base_url: str

    def __init__(self, models: Sequence[str], weights_dir: Path, device: str = "auto", dtype: str = "auto") -> None:
        self._worker = {"models": list(models), "device": device, "dtype": dtype}
        self.weights_dir = weights_dir.absolute()
        self.api_key = f"tml-{secrets.token_hex(24)}"  # The official SDK insists on this prefix.

    def __enter__(self) -> Self:
        require_local_extra()
        self._log = tempfile.TemporaryFile()
        # Our copy of the socket is closed here, so that a dead child refuses connections and nobody waits on it.
        with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
            self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            settings = {
                "worker": self._worker,
                "weights_dir": str(self.weights_dir),
                "api_key": self.api_key,
                "listener": listener.fileno(),
                "parent": os.getpid(),
            }
            environment = {name: value for name, value in os.environ.items() if name != "TINKER_API_KEY"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "crucible_hydra.local.child"],
                env=_TUNING | environment | {SETTINGS_VARIABLE: json.dumps(settings)},
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A download's progress and the notices of slow paths are printed there.
                stderr=self._log,
                start_new_session=True,  # Ctrl-C must not reach it: the trainer still has a checkpoint to save.
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def failure(self) -> str | None:
        """The exit status and last output of a child that died by itself."""
        status = self._process.poll()
        if status is None or self._log.closed:
            return None
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        output = self._log.read().decode(errors="replace").strip()
        ending = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        hint = " It may have run out of memory: try a smaller model or model.max_length." if status == -9 else ""
        return f"The local service {ending}.{hint}\n{output}".strip()
