"""How samples are collected, with the server's `sample_use_retrieve_futures` on and off."""

import threading
from concurrent.futures import wait

import pytest

from crucible_hydra.tinker.http import completions
from crucible_hydra.tinker.http.transport import IDLE_CONNECTIONS
from tests.tinker.fault_proxy import answer, with_flags
from tests.tinker.helpers import GREEDY, PROMPT, wait_until


def acknowledged(proxy):
    return [name for call in proxy.seen("retrieve_futures") for name in call.json["retrieved_request_ids"]]


def test_every_sample_is_fetched_once_and_acknowledged_as_the_sdk_does_it(either_client, start, proxy):
    with start(either_client, None) as session:
        session.create_sampler()
        assert all(future.result() for future in [session.sample(PROMPT, GREEDY) for _ in range(5)])
        wait_until(lambda: len(acknowledged(proxy)) == 5 and proxy.seen("retrieve_futures")[-1].reply)
        last = proxy.seen("retrieve_futures")[-1].json
    sent = sorted(call.reply.json["request_id"] for call in proxy.seen("asample"))
    assert sorted(acknowledged(proxy)) == sorted(call.json["request_id"] for call in proxy.seen("retrieve_future"))
    assert sorted(acknowledged(proxy)) == sent
    sampler = proxy.seen("asample")[0].json["sampling_session_id"]
    target = {"type": "sampling_session", "sampling_session_id": sampler, "cloned_sampler_id": 0}
    assert last | {"retrieved_request_ids": []} == {
        "target": target,
        "prev_cursor": 5,
        "timeout": 0,
        "retrieved_request_ids": [],
    }


@pytest.mark.parametrize(("flag", "slow"), [(True, 1999), (False, 100)])
def test_a_finished_sample_does_not_wait_behind_slow_ones(client, start, proxy, flag, slow):
    def never_end(call):
        return answer({"request_id": f"slow-{call.json['seq_id']}"}) if call.json["seq_id"] < slow else call.deliver()

    def hold_open(call):
        return over.wait(60) and answer({}, 408) if "slow" in call.json["request_id"] else call.deliver()

    over = threading.Event()
    proxy.on("client/config", with_flags(sample_use_retrieve_futures=flag))
    proxy.on("asample", never_end)
    proxy.on("retrieve_future", hold_open)
    with start(client, None) as session:
        session.create_sampler().result()
        *stuck, last = [session.sample(PROMPT, GREEDY) for _ in range(slow + 1)]
        assert len(last.result(50)) == 1
        assert not wait(stuck, 0).done
    over.set()


def test_a_silent_feed_hides_neither_a_pause_nor_a_loss(client, start, proxy, events, monkeypatch):
    monkeypatch.setattr(completions, "SHORTEST_EMPTY_POLL_S", 0.01)
    proxy.on("retrieve_futures", answer({"completions": [], "cursor": 0}))
    proxy.on("retrieve_future", answer({"queue_state": "paused_capacity"}, 408), times=1)
    proxy.on("retrieve_future", answer({}, 404), times=1)
    with start(client, None) as session:
        session.create_sampler()
        assert all(future.result(30) for future in [session.sample(PROMPT, GREEDY) for _ in range(3)])
    assert len(proxy.seen("asample")) == 4
    assert "short of capacity" in next(event.reason for event in events.seen if event.type == "waiting")


def test_samples_survive_a_feed_that_is_refused(client, start, proxy):
    proxy.on("retrieve_futures", answer({"detail": "no such route"}, 404))
    with start(client, None) as session:
        session.create_sampler()
        assert all(future.result(30) for future in [session.sample(PROMPT, GREEDY) for _ in range(3)])


def test_a_burst_leaves_few_connections_open(client, start, proxy):
    together = threading.Barrier(32)
    proxy.on("asample", lambda call: together.wait(30) >= 0 and call.deliver())
    with start(client, None) as session:
        session.create_sampler().result()
        assert all(future.result(30) for future in [session.sample(PROMPT, GREEDY) for _ in range(32)])
        wait_until(lambda: len(proxy.connections) <= IDLE_CONNECTIONS + 2)
