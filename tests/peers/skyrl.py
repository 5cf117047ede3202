"""The `skyrl` fixture: a real SkyRL server on the CPU, with `base_url`, `api_key` and `model`."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

ENVIRONMENT = Path(__file__).resolve().parents[2] / ".venv-skyrl"
ADAPTER_SLOTS = 6


@pytest.fixture(scope="session")
def skyrl(tiny_model, tmp_path_factory):
    assert (ENVIRONMENT / "built-by").exists(), "run tests/peers/install_skyrl.sh first"
    folder = tmp_path_factory.mktemp("skyrl")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "--base-model": tiny_model,
        "--backend": "jax",
        "--backend-config": json.dumps({"max_lora_adapters": ADAPTER_SLOTS, "max_lora_rank": 16}),
        "--host": "127.0.0.1",
        "--port": str(port),
        "--database-url": f"sqlite:///{folder}/tinker.db",
        "--checkpoints-base": str(folder / "checkpoints"),
    }
    # It starts its engine by repeating the `uv run` line that it was started with.
    command = ["uv", "run", "--no-project", "--python", ENVIRONMENT / "bin" / "python", "-m", "skyrl.tinker.api"]
    environment = os.environ | {
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "UV_OFFLINE": "1",
    }
    with (log := folder / "server.log").open("w") as output:
        server = subprocess.Popen(
            [*command, *(word for option in options.items() for word in option)],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        base_url = f"http://127.0.0.1:{port}"
        _wait_until_healthy(base_url, server, log)
        yield SimpleNamespace(base_url=base_url, api_key="tml-skyrl-takes-any-key", model=tiny_model)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _wait_until_healthy(base_url, server, log):
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"{base_url}/api/v1/healthz", trust_env=False).raise_for_status()
            return
        time.sleep(0.2)
    pytest.fail(f"SkyRL did not start:\n{log.read_text()[-3000:]}")
