import gc
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    DataError,
    NoSamplerError,
    ServiceError,
)
from crucible_hydra.tinker.codec import decode_loss_request
from crucible_hydra.tinker.http import session as http_session
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import Datum, ModelInput, SamplingParams, TextChunk
from tests.tinker.fault_proxy import answer
from tests.tinker.helpers import ADAM, GREEDY, PROMPT, batch, held_by, logprobs, queue_steps, train, wait_until


def hold(proxy, route):
    """Keeps requests to a route waiting until the returned event is set."""
    release = threading.Event()
    proxy.on(route, lambda call: release.wait(30) and call.deliver())
    return release


def test_both_clients_give_the_same_losses_and_samples(connect, start):
    def run(kind):
        with start(connect(client=kind)) as session:
            steps = train(session, 3)
            session.create_sampler()
            return steps, logprobs(session.forward(batch())), session.sample(PROMPT, GREEDY).result()

    steps, after, samples = run("http")
    assert run("sdk") == (steps, after, samples)
    assert sum(after) > sum(steps[0][0])
    assert all(norm > 0 for _, norm in steps)


def test_loading_with_the_optimizer_continues_exactly(either_client, start):
    with start(either_client) as session:
        queue_steps(session, 2)
        saved = session.save_checkpoint("two")
        unbroken = train(session, 2, first=2)
        assert saved.result() == session.checkpoint_paths("two")
    with start(either_client, state_path=saved.result().state_path, with_optimizer=True) as session:
        assert train(session, 2, first=2) == unbroken
    with start(either_client, state_path=saved.result().state_path) as session:
        fresh_optimizer = train(session, 2, first=2)
    assert fresh_optimizer[0] == unbroken[0]
    assert fresh_optimizer[1] != unbroken[1]


def test_each_sampler_keeps_the_weights_of_its_place_in_the_queue(either_client, start):
    def sample(session, sampler=None):
        return session.sample(PROMPT, GREEDY, sampler=sampler and sampler.result()).result()[0].logprobs

    with start(either_client) as session:
        queue_steps(session, 1)
        early = session.create_sampler()
        session.save_checkpoint("early")
        by_name = session.create_sampler("early")
        path = session.checkpoint_paths("early").sampler_path
        by_path = session.create_sampler(path)
        queue_steps(session, 2)
        session.create_sampler()
        late = sample(session)
        expected = sample(session, early)
        assert expected == sample(session, by_name) == sample(session, by_path) != late
    with start(either_client, None) as session:
        assert sample(session, session.create_sampler(path)) == expected
        assert sample(session, session.create_sampler()) != expected
        with pytest.raises(ServiceError, match="only samples"):
            session.optim_step(ADAM)


def test_checkpoints_are_listed_described_expired_and_deleted(either_client, start, tiny_model, service):
    with start(either_client) as session:
        paths = session.save_checkpoint("kept", ttl_seconds=3600).result()

    def listed():
        return either_client.checkpoint_sizes(parse_path(paths.state_path).model_id)

    assert listed().keys() == {paths.state_path, paths.sampler_path}
    assert held_by(service)[paths.state_path].expires_at == pytest.approx(time.time() + 3600, abs=300)
    assert listed()[paths.state_path] == held_by(service)[paths.state_path].size_bytes > 0
    info = either_client.weights_info(paths.state_path)
    assert (info.base_model, info.lora_rank, info.train_unembed) == (tiny_model, 4, False)
    assert either_client.supports_ttl()
    either_client.set_ttl(paths.state_path, None)
    assert held_by(service)[paths.state_path].expires_at is None

    either_client.delete_checkpoint(paths.state_path)
    either_client.delete_checkpoint(paths.state_path)
    assert listed().keys() == {paths.sampler_path}
    with pytest.raises(CheckpointNotFoundError):
        either_client.weights_info(paths.state_path)
    with pytest.raises(CheckpointNotFoundError):
        either_client.set_ttl(paths.state_path, 3600)
    with pytest.raises(CheckpointNotFoundError), start(either_client, state_path=paths.state_path):
        pass


def test_a_run_is_known_before_it_has_a_checkpoint_and_another_is_not(either_client, start):
    with start(either_client) as session:
        never_written = session.checkpoint_paths("never").state_path
    either_client.delete_checkpoint(never_written)
    assert either_client.knows_run(parse_path(never_written).model_id)
    assert not either_client.knows_run("elsewhere:train:0")
    assert either_client.checkpoint_sizes("elsewhere:train:0") == {}


def test_the_context_length_comes_from_the_service(either_client, tiny_model):
    assert (either_client.context_length(tiny_model), either_client.context_length("other")) == (4096, None)


def test_a_path_stays_text_in_the_url(either_client, proxy):
    proxy.on("training_runs", answer({}))
    either_client.delete_checkpoint("tinker://a:train:0/weights/b?c#d%2F")
    assert proxy.calls[-1].route == "training_runs/a:train:0/checkpoints/weights/b%3Fc%23d%252F"


def test_unknown_checkpoints_and_a_missing_sampler_are_distinct_and_harmless(either_client, start):
    with start(either_client) as session:
        with pytest.raises(NoSamplerError):
            session.sample(PROMPT)
        with pytest.raises(CheckpointNotFoundError, match="'never'"):
            session.create_sampler("never")
        with pytest.raises(CheckpointNotFoundError):
            session.create_sampler(session.checkpoint_paths("never").sampler_path).result()
        with pytest.raises(CheckpointError, match="holds training state"):
            session.create_sampler(session.checkpoint_paths("never").state_path)
        with pytest.raises(CheckpointError, match="cannot name"):
            session.save_checkpoint("../up")
        with pytest.raises(DataError):
            session.forward_backward([])
        session.save_checkpoint("once").result()
        with pytest.raises(CheckpointError, match="already saved"):
            session.save_checkpoint("once")
        assert session.status == "ready"


def test_settings_that_cannot_work_are_refused_before_any_request(client, start, proxy):
    with pytest.raises(CheckpointError, match="tinker://m/weights/x"):
        start(client, state_path="tinker://m/sampler_weights/x")
    with pytest.raises(ConfigError, match="state_path"):
        start(client, with_optimizer=True)
    with pytest.raises(ConfigError, match="Nothing would be trained"):
        start(client, LoraConfig(train_attn=False, train_mlp=False))
    with pytest.raises(ServiceError, match="not open"):
        start(client).optim_step(ADAM)
    assert proxy.calls == []


def test_an_unserved_model_fails_before_a_session_and_lists_the_served(either_client, proxy, tiny_model):
    session = Session(either_client, "no/such-model")
    with pytest.raises(ServiceError, match="does not serve no/such-model") as caught, session:
        pass
    assert tiny_model in str(caught.value)
    assert session.status == "failed"
    assert not proxy.seen("create_session")


def test_status_and_events_follow_the_life_cycle(client, start, events, proxy):
    session = start(client)
    assert session.status == "initializing"
    with session:
        assert session.status == events.status == "ready"
        release = hold(proxy, "retrieve_future")
        for call, status in [(session.forward, "evaluating"), (session.forward_backward, "training")]:
            release.clear()
            future = call(batch())
            assert session.status == events.status == status
            release.set()
            future.result()
        session.create_sampler()
        sequences = session.sample(np.array(PROMPT), GREEDY, num_samples=2).result()
        assert session.status == events.status == "ready"
    assert session.status == events.status == "completed"
    assert [(event.type, getattr(event, "phase", None), event.status) for event in events.seen] == [
        ("session_started", None, "initializing"),
        ("operation", "start", "training"),
        ("operation", "stop", "training"),
        ("sampler_created", None, "evaluating"),
        ("sample", None, "evaluating"),
        ("session_ended", None, "completed"),
    ]
    assert (events.seen[4].prompt_tokens, events.seen[4].tokens) == (3, sum(len(each.tokens) for each in sequences))
    created = proxy.seen("create_session")[0].json
    assert (created["tags"], created["user_metadata"]) == (["run-1234"], {"mlflow_run_id": "run-1234"})


@pytest.mark.parametrize(("error", "reason"), [(RuntimeError, "errored"), (KeyboardInterrupt, "interrupted")])
def test_leaving_fails_open_work_and_tells_the_service_why(either_client, start, proxy, error, reason):
    with pytest.raises(error), start(either_client) as session:
        release = hold(proxy, "retrieve_future")
        future = session.forward_backward(batch())
        with pytest.raises(TimeoutError):
            future.result(timeout=0.05)
        assert not future.cancel()
        raise error
    release.set()
    assert "session ended" in str(future.exception(0))
    assert "session ended" in str(session.optim_step(ADAM).exception(0))
    assert proxy.seen("finish")[0].json["reason"] == {"type": reason}
    assert session.status == "failed"


def test_steps_are_sent_in_order_without_waiting_for_results(client, start, proxy):
    with start(client) as session:
        release = hold(proxy, "retrieve_future")
        steps = queue_steps(session, 3)
        wait_until(lambda: len(proxy.seen("optim_step")) == 3)
        assert not steps[0][0].done()
        release.set()
        session.drain()
        assert all(future.exception(0) is None for step in steps for future in step)
    sent = [call for call in proxy.calls if call.route in ("forward_backward", "optim_step")]
    assert [decode_loss_request(call.body).seq_id for call in sent[::2]] == [1, 3, 5]
    assert [call.json["seq_id"] for call in sent[1::2]] == [2, 4, 6]


def test_hundreds_of_waiting_samples_all_reach_the_service_and_training_goes_on(client, start, proxy):
    release = threading.Event()
    with start(client) as session:
        session.create_sampler().result()
        proxy.on("asample", answer({"request_id": "slow"}))
        proxy.on(
            "retrieve",
            lambda call: release.wait(30) and answer({"error": "x"}) if b"slow" in call.body else call.deliver(),
        )
        samples = [session.sample(PROMPT, SamplingParams(stop=np.array([2]))) for _ in range(200)]
        wait_until(lambda: len(proxy.seen("asample")) == 200)
        train(session, 1)
        assert not any(sample.done() for sample in samples)
    release.set()
    assert sorted(call.json["seq_id"] for call in proxy.seen("asample")) == list(range(200))


def test_numpys_numbers_serve_as_settings(either_client, start):
    plain = SamplingParams(max_tokens=4, temperature=0.5, seed=7, stop=[2])
    given = SamplingParams(np.int64(4), np.float32(0.5), seed=np.int64(7), stop=np.array([2]))
    with start(either_client, None) as session:
        session.create_sampler()
        assert session.sample(PROMPT, given).result() == session.sample(PROMPT, plain).result()


def test_any_loss_and_its_config_pass_through(either_client, start, proxy):
    proxy.on("forward_backward", answer({"detail": "unknown loss"}, 400))
    with start(either_client) as session, pytest.raises(ServiceError, match="unknown loss"):
        session.forward_backward(batch(), "ppo", {"clip": 0.2, "mode": "token"}).result()
    request = decode_loss_request(proxy.seen("forward_backward")[0].body)
    assert (request.loss_fn, request.loss_fn_config) == ("ppo", {"clip": 0.2, "mode": "token"})


def test_the_heartbeat_runs_while_the_session_is_open(client, start, proxy, monkeypatch):
    monkeypatch.setattr(http_session, "HEARTBEAT_S", 0.01)
    proxy.on("session_heartbeat", answer({}, 503), times=1)
    earlier = set(threading.enumerate())
    with start(client):
        [heart] = [thread for thread in set(threading.enumerate()) - earlier if thread.name == "tinker-heartbeat"]
        wait_until(lambda: any(call.reply and call.reply.status == 200 for call in proxy.seen("session_heartbeat")))
    wait_until(lambda: not heart.is_alive())


def test_finished_steps_are_freed_without_the_garbage_collector(client, start):
    gc.disable()
    try:
        with start(client) as session:
            data = batch()
            output = session.forward_backward(data).result()
            watched = [weakref.ref(data[0]), weakref.ref(output)]
            del data, output
            train(session, 2)
            wait_until(lambda: not any(ref() for ref in watched))
    finally:
        gc.enable()


def test_a_process_exits_at_once_with_a_request_in_flight(proxy, service, tiny_model):
    release = hold(proxy, "optim_step")
    script = """
import sys
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import AdamParams
Session(open_client(*sys.argv[1:3]), sys.argv[3]).__enter__().optim_step(AdamParams())
assert not {"torch", "tinker"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, proxy.base_url, service.api_key, tiny_model], check=True, timeout=25)
    release.set()


def test_an_input_in_several_chunks_reads_as_their_tokens(either_client, start):
    tokens = np.arange(5, 12, dtype=np.int32)
    chunked = ModelInput([TextChunk(tokens[:3]), TextChunk(tokens[3:])])
    inputs = {"target_tokens": tokens.astype(np.int64) + 1, "weights": np.ones(7, np.float32)}
    with start(either_client) as session:
        whole, parts = (session.forward([Datum(given, inputs)]).result().outputs[0] for given in (tokens, chunked))
        np.testing.assert_array_equal(whole["logprobs"], parts["logprobs"])
        session.create_sampler()
        greedy = SamplingParams(max_tokens=3, temperature=0)
        assert session.sample(chunked, greedy).result() == session.sample(tokens.tolist(), greedy).result()
        np.testing.assert_array_equal(session.logprobs(chunked).result(), session.logprobs(tokens).result())
