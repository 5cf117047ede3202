"""`ui`: MLflow's own server on this store, on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from crucible_hydra.checkpoints.weights import Resolver
from crucible_hydra.commands.checkpoints import CheckpointManager
from crucible_hydra.errors import ConfigError, CrucibleError, TrackingError
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.store import Selection, Store

TIDY_EVERY_S = 10.0
POLL_S = 0.2
# Without this, MLflow opens its GenAI view, which has no curves.
TRAINING_VIEW = "?workflowType=machine_learning"


def serve_ui(resolver: Resolver, port: int, announce: Callable[[str], None]) -> None:
    """Announces the address once it answers, and runs until a signal. A store that is a server has its own UI."""
    store, selection = resolver.store, resolver.selection

    def tidy() -> None:
        with suppress(CrucibleError):
            CheckpointManager(resolver).tidy()

    page = _page(store, selection)
    tidy()
    uri = store.connection.uri
    if uri.startswith(("http://", "https://")):
        announce(redacted(uri.rstrip("/")) + page)
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Port {port} cannot be used ({error}). Choose another with --port.") from None
    # One worker and no job runner take 0.4 GB in place of 2.6. The URI may hold a password, so it stays out of argv.
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": store.connection.backend_uri}
    artifacts = ["--artifacts-destination", str(store.output_dir / "artifacts")]
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += [*artifacts, "--uvicorn-opts", "--log-level warning"]
    with subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr, start_new_session=True) as server:
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(POLL_S)
            if server.poll() is None:
                announce(f"http://127.0.0.1:{port}{page}")
            while _outlasts(server, TIDY_EVERY_S):
                tidy()
            if server.returncode:
                raise TrackingError(f"The MLflow server exited with status {server.returncode}; its output says why.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)  # Its worker is a grandchild.


def _page(store: Store, selection: Selection) -> str:
    try:
        return f"/#/experiments/{store.scope(selection).experiment_id}/runs{TRAINING_VIEW}"
    except TrackingError:
        if selection.experiment is not None:
            raise
        return f"/#/experiments{TRAINING_VIEW}"


def _answers(port: int) -> bool:
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def _outlasts(server: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        server.wait(seconds)
    return server.returncode is None
