from itertools import count

import numpy as np
import pytest

from crucible_hydra.tinker.client import open_client
from tests.local.models import save_model
from tests.local.wire import InProcessService


@pytest.fixture(autouse=True)
def repeatable_draws(monkeypatch):
    """Requests without a seed still differ from each other, but a test draws the same tokens every time."""
    seeds, generator = count(), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator(next(seeds) if seed is None else seed))


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    """Gives the folder of a random model of the named architecture, with a vocabulary of 64."""
    root = tmp_path_factory.mktemp("small-models")
    return lambda name: str(root / name if (root / name).exists() else save_model(name, root / name))


@pytest.fixture
def client(service):
    with open_client(service.base_url, service.api_key) as opened:
        yield opened


@pytest.fixture
def wire(small_models, tmp_path):
    with InProcessService([small_models("llama")], tmp_path / "weights") as running:
        yield running
