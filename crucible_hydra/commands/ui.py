"""`ui`: MLflow's own server on this store, on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from crucible_hydra.errors import ConfigError, TrackingError
from crucible_hydra.tracking.connection import without_password
from crucible_hydra.tracking.store import Selection, Store


def serve_ui(store: Store, selection: Selection, port: int, announce: Callable[[str], None]) -> None:
    """Announces the address, and runs until a signal. A store that is a server already has its own UI."""
    page = "/#/experiments"
    with suppress(TrackingError):
        # Without the parameter, MLflow opens its GenAI view, which has no curves.
        page += f"/{store.scope(selection).experiment_id}/runs?workflowType=machine_learning"
    uri = store.connection.uri
    if uri.startswith(("http://", "https://")):
        announce(without_password(uri.rstrip("/")) + page)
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
            announce(f"http://127.0.0.1:{port}{page}")
            if server.wait():
                raise TrackingError(f"The MLflow server exited with status {server.returncode}; its output says why.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)  # Its worker is a grandchild.
