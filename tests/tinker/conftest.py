from contextlib import ExitStack

import pytest

from crucible_hydra.config.schema import ServiceConfig
from crucible_hydra.events import EventStream
from crucible_hydra.tinker import retries
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.session import Session
from tests.tinker.fault_proxy import Proxy
from tests.tinker.helpers import LORA


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY_S", 0.002)
    monkeypatch.setattr(retries, "LONGEST_DELAY_S", 0.05)


@pytest.fixture(scope="session")
def warm_service(service, tiny_model):
    """Has its model loaded, so that a short stall timeout measures only the fault under test."""
    with open_client(service.base_url, service.api_key) as client, Session(client, tiny_model, LORA):
        return service


@pytest.fixture
def proxy(warm_service):
    with Proxy(warm_service.base_url) as running:
        yield running


@pytest.fixture
def events():
    stream = EventStream("run-1234")
    stream.seen = []
    stream.subscribe(stream.seen.append)
    return stream


@pytest.fixture
def connect(service, proxy, events):
    """Opens a client through the proxy."""
    with ExitStack() as stack:

        def open_one(api_key=service.api_key, **settings):
            return stack.enter_context(open_client(proxy.base_url, api_key, ServiceConfig(**settings), events))

        yield open_one


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture(params=["http", "sdk"])
def either_client(request, connect):
    return connect(client=request.param)


@pytest.fixture
def start(tiny_model, events):
    """Makes a Session that the test then enters."""
    return lambda client, lora=LORA, **options: Session(client, tiny_model, lora, seed=0, events=events, **options)
