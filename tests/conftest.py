"""Fixtures that every test folder shares: a tiny random model and a real local service."""

import gc
import logging
import os
from pathlib import Path

import pytest

# The SDK and `service=tinker` default to the hosted address; tests must reach loopback only.
os.environ.update(
    TINKER_BASE_URL="http://127.0.0.1:9",
    TINKER_TELEMETRY="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)
for name in ("TINKER_API_KEY", "TINKER_PROJECT_ID", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
# The SDK's heartbeat outlives a test's service, and its complaints would land in later tests' logs.
logging.getLogger("tinker").propagate = False
# With torch and MLflow loaded, each full collection takes half a second.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real data files is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny_model import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("tiny-model")))


@pytest.fixture(scope="session")
def service(tiny_model, tmp_path_factory):
    """A running local service with `base_url`, `api_key` and `weights_dir`."""
    from crucible_hydra.local.launcher import LocalService

    with LocalService([tiny_model], tmp_path_factory.mktemp("weights")) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_vlm(service, tmp_path_factory):
    """A model that reads pictures. `service` serves it too."""
    from crucible_hydra.local.launcher import add_models
    from tests.tiny_vlm import save_tiny_vlm

    name = str(save_tiny_vlm(tmp_path_factory.mktemp("tiny-vlm")))
    add_models(service.base_url, service.api_key, [name])
    return name


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Creating an MLflow store takes seconds; copying one does not."""
    from crucible_hydra.tracking.store import Store

    return Store(tmp_path_factory.mktemp("empty-store"), create=True).connection.file


@pytest.fixture
def lab(tmp_path, monkeypatch, service, tiny_model, empty_store):
    from tests.lab import Lab

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TINKER_BASE_URL", service.base_url)
    monkeypatch.setenv("TINKER_API_KEY", service.api_key)
    with Lab(tmp_path, service, tiny_model, empty_store) as opened:
        yield opened
