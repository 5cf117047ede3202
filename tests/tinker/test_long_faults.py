"""Faults that last five minutes, as long as the official SDK bears them, on a clock that skips ahead."""

import threading

import pytest

from crucible_hydra.errors import ConfigError, ServiceError
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker import retries
from crucible_hydra.tinker.adapter_files import ADAPTER_WEIGHTS
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.credentials import find_api_key
from crucible_hydra.tinker.http import auth, model
from crucible_hydra.tinker.session import Session
from tests.tinker.fault_proxy import Clock, answer
from tests.tinker.helpers import GREEDY, LORA, PROMPT, TokenGate, train, wait_until

NO_RETRY = {"x-should-retry": "false", "retry-after-ms": "1"}


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (retries, auth, model):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(model, "LONGEST_LOOKUP_GAP_S", 0.001)
    return clock


@pytest.fixture(scope="module")
def run(warm_service, tiny_model):
    def weights_and_sample(client, midway=lambda: None):
        with Session(client, tiny_model, LORA, seed=0) as session:
            train(session, 1)
            midway()
            train(session, 1, first=1)
            paths = session.save_checkpoint("end").result()
            session.create_sampler()
            sampled = session.sample(PROMPT, GREEDY).result()
        client.delete_checkpoint(paths.state_path)
        folder = WeightStore(warm_service.weights_dir).folder(Address.parse(paths.sampler_path))
        return (folder / ADAPTER_WEIGHTS).read_bytes(), sampled

    return weights_and_sample


@pytest.fixture(scope="module")
def clean(run, warm_service):
    with open_client(warm_service.base_url, warm_service.api_key) as client:
        return run(client)


@pytest.mark.parametrize(
    ("route", "status"),
    [
        *[(route, 409) for route in ("optim_step", "forward_backward", "save_weights")],
        *[(route, 503) for route in ("create_session", "optim_step", "retrieve_future", "retrieve_futures")],
        *[("asample", 429), ("optim_step", 402), ("checkpoints/weights", 503)],
    ],
)
def test_five_minutes_of_refusals_end_in_the_weights_of_a_clean_run(client, proxy, clock, run, clean, route, status):
    proxy.on(route, clock.for_five_minutes(answer({"detail": "not now"}, status, NO_RETRY)))
    assert run(client) == clean
    assert clock.skipped > 300


def test_a_token_that_is_spent_and_cannot_be_renewed_for_five_minutes(client, proxy, service, clock, run, clean):
    def spend_the_token():
        gate.revoked.update(gate.issued)
        clock.skipped += 3600
        issuers.append(clock.for_five_minutes(answer({}, 503, NO_RETRY), gate.issue))

    proxy.on("auth/token", lambda call: issuers[-1](call))
    gate = TokenGate(proxy, service.api_key, clock=clock)
    issuers = [gate.issue]
    assert run(client, spend_the_token) == clean
    assert clock.skipped > 3900


def test_a_renewal_that_hangs_and_then_fails_holds_nothing_up(client, proxy, service, clock, run, clean):
    def age_the_token():
        clock.skipped += 1801

    answered = threading.Event()
    proxy.on("auth/token", lambda _: answered.wait(60) and answer({}, 401), times=1, skip=1)
    gate = TokenGate(proxy, service.api_key, clock=clock)
    assert run(client, age_the_token) == clean
    assert (len(proxy.seen("auth/token")), len(gate.issued)) == (2, 1)
    answered.set()

    def uses_a_new_token():
        clock.skipped += 1
        client.checkpoint_sizes("a")
        return proxy.seen("checkpoints")[-1].headers["x-api-key"] != gate.issued[0]

    wait_until(uses_a_new_token)
    assert clock.skipped < 3400  # Before the first token was spent.


@pytest.mark.parametrize("kind", ["http", "sdk"])
def test_a_credential_command_takes_the_place_of_a_key(connect, start, proxy, service, monkeypatch, kind):
    monkeypatch.setenv("TINKER_CREDENTIAL_CMD", f"echo {service.api_key}")
    gate = TokenGate(proxy, service.api_key, credential_default_source="credential_cmd")
    with start(connect(find_api_key(), client=kind)) as session:
        train(session, 1)
    assert proxy.seen("optim_step")[0].headers["x-api-key"] in gate.issued


@pytest.mark.parametrize(("kind", "error"), [("http", ConfigError), ("sdk", ServiceError)])
def test_a_credential_command_that_prints_nothing_is_named(connect, monkeypatch, kind, error):
    monkeypatch.setenv("TINKER_CREDENTIAL_CMD", "false")
    with pytest.raises(error, match="TINKER_CREDENTIAL_CMD"):
        connect(find_api_key(), client=kind).served_models()
