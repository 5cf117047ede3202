import logging
import math
import re
import threading
import time
import traceback
from dataclasses import replace
from email.utils import formatdate

import httpx
import pytest

from crucible_hydra import load_config
from crucible_hydra.errors import AuthenticationError, CheckpointNotFoundError, ServiceError, StalledError
from crucible_hydra.tinker import retries
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.codec import decode_loss_request
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.http import model as http_model
from crucible_hydra.tinker.http import skyrl, transport
from tests.tinker.fault_proxy import DROP, FAULTS, FaultProxy, Proxy, Reply, answer, drop_after_delivery, with_flags
from tests.tinker.helpers import ADAM, GREEDY, PROMPT, TokenGate, batch, logprobs, queue_steps, train, wait_until

HTML = b"<!DOCTYPE html><html><title>Bad gateway</title><body>nginx</body></html>"


def waits(events):
    return [event for event in events.seen if event.type == "waiting"]


def spoil_result(proxy, route, reply, nth=0):
    """Answers the polls for the nth request to a route."""

    def poll(call):
        sent = [each.reply.json["request_id"] for each in proxy.seen(route) if each.reply]
        if sent[nth : nth + 1] != [call.json["request_id"]]:
            return call.deliver()
        return reply(call) if callable(reply) else reply

    proxy.on("retrieve_future", poll)


def test_spoiling_a_fifth_of_all_requests_leaves_the_adapter_bit_equal(warm_service, start, tiny_model, tmp_path):
    def run(seed, rate):
        with FaultProxy(warm_service.base_url, seed, rate) as proxy:
            proxy.on("client/config", with_flags(fwdbwd_max_chunk_len=2, sample_use_retrieve_futures=seed % 2 == 0))
            with open_client(proxy.base_url, warm_service.api_key) as client:
                with start(client) as session:
                    queue_steps(session, 3, rows=5)
                    session.forward(batch())
                    middle = session.save_checkpoint("middle").result()
                with start(client, state_path=middle.state_path, with_optimizer=True) as session:
                    losses = train(session, 3, first=3, rows=5)
                    final = session.save_checkpoint("final")
                    session.create_sampler()
                    samples = session.sample(PROMPT, GREEDY).result()
                fetch_adapter(client, tiny_model, final.result(), tmp_path)
        return ((tmp_path / "adapter_model.safetensors").read_bytes(), losses, samples), proxy

    clean, _ = run(0, rate=0)
    spoiled = [run(seed, rate=0.2) for seed in range(5)]
    assert all(outcome == clean for outcome, _ in spoiled)
    assert {fault for _, proxy in spoiled for fault in proxy.faults} == FAULTS.keys()
    share = sum(proxy.faults.total() for _, proxy in spoiled) / sum(len(proxy.calls) for _, proxy in spoiled)
    assert share == pytest.approx(0.2, abs=0.05)


def test_a_repeated_request_is_the_same_request_and_waits_as_told(client, start, proxy):
    proxy.on("forward_backward", answer({}, 503, {"retry-after": "0.2"}), times=1)
    proxy.on("forward_backward", drop_after_delivery, times=1)
    with start(client) as session:
        session.forward_backward(batch()).result()
    first, second, third = proxy.seen("forward_backward")
    assert (first.body, first.headers) == (second.body, second.headers) == (third.body, third.headers)
    assert second.time - first.time >= 0.2


@pytest.mark.parametrize("route", ["optim_step", "retrieve_future"])
@pytest.mark.parametrize("rejection", [Reply(400), Reply(400, HTML)])
def test_connections_that_a_gateway_rejects_are_replaced(client, start, proxy, route, rejection):
    rejected = []

    def reject_six_connections(call):
        if call.client_port not in rejected and len(rejected) == 6:
            return call.deliver()
        rejected.append(call.client_port)
        return rejection

    with start(client) as session:
        proxy.on(route, reject_six_connections)
        assert session.optim_step(ADAM).exception(30) is None
    assert len(set(rejected)) == len(rejected) == 6


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "90"}, 90),
        *[({"retry-after": nonsense}, 0) for nonsense in ("-1", "nan", "inf", "soon", "", formatdate(0, usegmt=True))],
        ({}, 0),
    ],
)
def test_retry_after_is_read_in_every_form(headers, seconds):
    assert retries.requested_delay(httpx.Headers(headers)) == seconds


def test_retry_after_may_be_a_date():
    headers = httpx.Headers({"retry-after": formatdate(time.time() + 100, usegmt=True)})
    assert retries.requested_delay(headers) == pytest.approx(100, abs=10)


@pytest.mark.parametrize(
    ("route", "reply", "reason"),
    [
        ("optim_step", answer({"detail": "card declined"}, 402, {"retry-after-ms": "1"}), "billing.*card declined"),
        ("optim_step", answer({"detail": "too many"}, 429), "rate limited.*too many"),
        ("retrieve", answer({"queue_state": "paused_capacity", "queue_state_reason": "busy"}, 408), "capacity: busy"),
        ("retrieve", answer({"type": "try_again", "queue_state": "paused_rate_limit"}), "queued, rate limited"),
        ("retrieve", Reply(502, HTML), "502 with an HTML page"),
    ],
)
def test_a_pause_shows_its_reason_and_passes(client, start, proxy, events, route, reply, reason):
    with start(client) as session:
        proxy.on(route, reply, times=6)
        train(session, 1)
    assert re.search(reason, waits(events)[0].reason)
    assert waits(events)[0].seconds > 0


def test_a_client_with_no_event_stream_shows_a_pause_too(proxy, service, caplog):
    proxy.on("checkpoints", answer({"detail": "card declined"}, 402, {"retry-after-ms": "1"}), times=3)
    with open_client(proxy.base_url, service.api_key) as client:
        client.checkpoint_sizes("a")
    (shown,) = caplog.messages
    assert re.fullmatch(r"Waiting for the service, \d+ s so far: paused for billing.*card declined", shown)


def test_pending_and_two_step_results_are_polled_quietly(client, start, proxy, events):
    with start(client) as session:
        expected = logprobs(session.forward(batch()))
        proxy.on("retrieve_future", answer({"queue_state": "active"}, 408), times=1)
        proxy.on("retrieve_future", Reply(408), times=1)
        proxy.on("retrieve_future", answer({"status": "complete_metadata", "response_payload_size": 9}), times=1)
        assert logprobs(session.forward(batch())) == expected
    assert [call.json["allow_metadata_only"] for call in proxy.seen("retrieve_future")[-2:]] == [True, False]
    assert not waits(events)


def test_an_immediate_result_is_accepted_and_nothing_is_invented(client, start, proxy):
    for metrics in ({"unclipped_grad_l2:mean": 2.5}, {}, {"unclipped_grad_l2:mean": None}):
        proxy.on("optim_step", answer({"metrics": metrics}), times=1)
    proxy.on("optim_step", answer({}))
    with start(client) as session:
        assert session.optim_step(ADAM).result().grad_norm == 2.5
        assert session.optim_step(ADAM).result().grad_norm is None
        assert math.isnan(session.optim_step(ADAM).result().grad_norm)
        with pytest.raises(ServiceError, match="neither a request id nor a result"):
            session.optim_step(ADAM).result()


def test_no_progress_fails_everything_with_the_reason(either_client, start, proxy):
    with start(either_client) as session:
        either_client.waits.stall_timeout_s = 0.3
        proxy.on("retrieve_future", lambda _: time.sleep(0.02) or answer({"queue_state": "paused_capacity"}, 408))
        futures = [*queue_steps(session, 1)[0], session.create_sampler(), session.sample(PROMPT)]
        session.drain()
        assert all(isinstance(future.exception(), StalledError) for future in futures)
        assert isinstance(session.optim_step(ADAM).exception(), StalledError)
        assert session.status == "failed"
    assert "stall_timeout_s" in str(futures[0].exception())
    assert proxy.seen("finish")[0].json["reason"] == {"type": "errored"}


def test_idle_time_and_a_long_queue_are_not_a_stall(client, start, proxy):
    with start(client) as session:
        client.waits.stall_timeout_s = 1.0
        proxy.on("optim_step", lambda _: time.sleep(0.1) or answer({"metrics": {}}))
        time.sleep(1.1)
        steps = [session.optim_step(ADAM) for _ in range(12)]
        assert steps[-1].exception() is None


def test_an_endless_pause_stalls_with_its_reason(connect, proxy):
    proxy.on("client/config", answer({"detail": "no credit"}, 402))
    with pytest.raises(StalledError, match=r"billing.*no credit"):
        connect(stall_timeout_s=0.2).checkpoint_sizes("a")


def test_a_service_that_is_gone_fails_long_before_the_stall_timeout(client, start, proxy, monkeypatch):
    monkeypatch.setattr(retries, "REFUSED_LOCALLY_S", 0.1)
    with start(client) as session:
        proxy.close()
        error = session.forward_backward(batch()).exception(30)
    assert "connection was refused" in str(error)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(answer({}, 410), "lost a request's result"), (answer({"error": "out of memory"}), "out of memory")],
)
def test_nothing_after_a_lost_or_failed_step_counts_though_the_server_ran_it(either_client, start, proxy, reply, cause):
    later_work_ran = threading.Event()
    with start(either_client) as session:
        spoil_result(proxy, "optim_step", lambda _: later_work_ran.wait(30) and reply, nth=1)
        good, (loss, lost), later = queue_steps(session, 3)
        saved, model_id = session.save_checkpoint("tainted"), session.checkpoint_paths("x").state_path.split("/")[2]
        wait_until(lambda: len(either_client.checkpoint_sizes(model_id)) == 2)
        assert not saved.done()
        later_work_ran.set()
        session.drain()
        assert [future.exception() for future in (*good, loss)] == [None] * 3
        for future in (lost, *later, saved, session.create_sampler("tainted"), session.optim_step(ADAM)):
            assert isinstance(future.exception(), ServiceError)
            assert cause in str(future.exception())
    assert len(proxy.seen("optim_step")) == 3
    assert session.status == "failed"


def test_work_behind_a_refused_request_is_not_sent(client, start, proxy, events):
    queued = threading.Event()
    proxy.on("forward_backward", lambda _: queued.wait(30) and answer({"detail": "too long"}, 400))
    with start(client) as session:
        queue_steps(session, 2)
        saved = session.save_checkpoint("never")
        queued.set()
        assert "too long" in str(saved.exception())
    assert [call.route for call in proxy.calls[-2:]] == ["forward_backward", proxy.seen("finish")[0].route]
    assert sum(getattr(event, "phase", None) == "error" for event in events.seen) == 4


@pytest.mark.parametrize("status", [404, 410])
def test_a_lost_sample_is_resubmitted_and_a_failed_one_spares_training(either_client, start, proxy, status):
    with start(either_client) as session:
        session.create_sampler().result()
        proxy.on("retrieve_future", answer({}, status), times=1)
        assert len(session.sample(PROMPT, GREEDY).result()) == 1
        assert [call.json["seq_id"] for call in proxy.seen("asample")] == [0, 1]
        assert isinstance(session.sample([10**8], GREEDY).exception(), ServiceError)
        train(session, 1)
    assert session.status == "completed"


def test_a_save_answered_with_409_is_looked_up_until_the_server_gets_to_it(client, start, proxy):
    proxy.on("save_weights", drop_after_delivery, times=1)
    proxy.on(
        "save_weights", lambda call: answer({"detail": "exists"}, 409) if "overwrite" in call.json else call.deliver()
    )
    proxy.on("/checkpoints", answer({"checkpoints": []}), times=2)
    with start(client) as session:
        queue_steps(session, 1)
        assert session.save_checkpoint("twice").result() == session.checkpoint_paths("twice")
    assert len(proxy.seen("/checkpoints")) >= 3


def test_the_sdk_client_also_looks_up_a_409(connect, start, proxy, monkeypatch):
    def conflict(call):
        reply = call.deliver()
        wait_until(lambda: client.checkpoint_sizes(call.json["model_id"]))
        return answer({"detail": "name exists"}, 409) if "overwrite" in call.json else reply

    # The SDK would repeat the save for five minutes first.
    monkeypatch.setattr(
        "tinker.lib.internal_client_holder.InternalClientHolder._is_retryable_status_code", lambda _: False
    )
    client = connect(client="sdk")
    proxy.on("save_weights", conflict, times=2)
    proxy.on("save_weights", answer({"detail": "name exists"}, 409))
    with start(client) as session:
        assert session.save_checkpoint("twice").exception() is None
        assert "name exists" in str(session.save_checkpoint("ghost").exception())


def test_a_server_needs_no_front_page(client, proxy, monkeypatch):
    monkeypatch.setattr(skyrl, "FIRST_CONTACT_PATIENCE_S", 0.02)
    proxy.on("/", lambda call: Reply(503, HTML) if call.path == "/" else call.deliver())
    assert client.supports_ttl()


def test_a_409_with_no_checkpoint_behind_it_fails(client, start, proxy, monkeypatch):
    monkeypatch.setattr(http_model, "SAVE_LOOKUP_S", 0.1)
    proxy.on("save_weights", answer({"detail": "name exists"}, 409))
    with start(client) as session, pytest.raises(ServiceError, match="name exists"):
        session.save_checkpoint("ghost").result()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(502, HTML), 'HTML page titled "Bad gateway"'),
        (Reply(200, HTML), "HTML page"),
        (Reply(403, HTML, {"content-type": "text/html"}), "HTML page"),
        (Reply(200, b'{"pjwt_auth_enabled": false}', cut_after=5), "cut off"),
        (DROP, "cut off"),
        (Reply(200, b'{"pjwt_auth'), "malformed reply"),
        (answer({"fwdbwd_max_chunk_len": 0}), "malformed reply.*fwdbwd_max_chunk_len"),
        (answer({"detail": "Not Found"}, 404), "without /api/v1"),
        (answer({"detail": "broken"}, 500, {"x-should-retry": "false"}), "Gave up.*500: broken"),
        (answer({"detail": "\x1b[2Jcleared\x07"}, 400), r"\\x1b\[2Jcleared\\x07"),
        (answer({"detail": [{"loc": ["body", "x"], "msg": "required"}]}, 422), "body.x: required"),
        (answer({"detail": "Your SDK version is no longer supported."}, 400), "service.client=sdk"),
    ],
)
def test_a_lasting_bad_reply_is_a_typed_error_that_names_the_cause(client, proxy, monkeypatch, reply, cause):
    monkeypatch.setattr(transport, "FIRST_CONTACT_PATIENCE_S", 0.05)
    proxy.on("", reply)
    with pytest.raises(ServiceError, match=cause):
        client.checkpoint_sizes("a")


@pytest.mark.parametrize("kept", [0, 20])
def test_a_damaged_result_is_asked_for_again_and_never_believed(client, start, proxy, kept):
    def damage(call):
        reply = call.deliver()
        return replace(reply, body=reply.body[:kept])

    with start(client) as session:
        expected = logprobs(session.forward(batch()))
        proxy.on("retrieve_future", damage, times=2)
        assert logprobs(session.forward(batch())) == expected
        proxy.on("retrieve_future", damage)
        with pytest.raises(ServiceError, match="malformed reply"):
            session.forward(batch()).result()


@pytest.mark.parametrize("kind", ["http", "sdk"])
def test_a_rejected_key_is_named_as_the_cause_but_never_shown(connect, proxy, caplog, kind):
    key = "tml-planted-secret"
    caplog.set_level(logging.DEBUG, "crucible_hydra")
    proxy.on("", lambda call: answer({"detail": f"unknown key {call.headers['x-api-key']}"}, 401))
    client = connect(key, client=kind)
    with pytest.raises(AuthenticationError, match="TINKER_API_KEY") as caught:
        client.checkpoint_sizes("a")
    assert "unknown key [API key]" in str(caught.value)
    assert key not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(client)


def test_the_key_follows_no_redirect_and_no_proxy_setting(connect, proxy, monkeypatch):
    with Proxy(proxy.target) as elsewhere:
        monkeypatch.setenv("HTTP_PROXY", elsewhere.base_url)
        monkeypatch.setenv("NO_PROXY", "")
        proxy.on("", Reply(307, headers={"location": f"{elsewhere.base_url}/api/v1/client/config"}))
        with pytest.raises(ServiceError, match="redirected"):
            connect().checkpoint_sizes("a")
    assert elsewhere.calls == []


@pytest.mark.parametrize("route", ["", "checkpoints"])
def test_the_official_sdk_follows_no_redirect(connect, proxy, route):
    with Proxy(proxy.target) as elsewhere:
        proxy.on(route, Reply(307, headers={"location": f"{elsewhere.base_url}/api/v1/checkpoints"}))
        with pytest.raises(ServiceError, match="redirected"):
            connect(client="sdk").checkpoint_sizes("a")
    assert elsewhere.calls == []


def test_skyrl_refuses_the_settings_that_it_would_misapply(connect, proxy):
    config = load_config("optimizer.weight_decay=0.1", "checkpoint.ttl_seconds=3600")
    assert connect().setting_problems(config) == []
    proxy.on("", lambda call: answer({"name": "Tinker API Mock"}) if call.route == "/" else call.deliver())
    decay, expiry = connect().setting_problems(config)
    assert "weight_decay=0" in decay and "ttl_seconds" in expiry and connect().setting_problems(load_config()) == []


def test_skyrl_is_asked_about_checkpoints_by_its_own_routes(client, proxy):
    path = "tinker://m/sampler_weights/a"
    replies = {
        "/": answer({"name": "Tinker API Mock"}),
        "training_runs/m": answer({"training_run_id": "m", "base_model": "base", "lora_rank": 4}),
        "training_runs/m/checkpoints": answer({"checkpoints": [{"tinker_path": path}]}),
        "training_runs/m/checkpoints/a/archive": Reply(302, headers={"location": "/files/a"}),
    }
    proxy.on("client/config", answer({}))
    proxy.on("", lambda call: replies.get(call.route, answer({"detail": "not an id"}, 422)))
    assert (client.knows_run("m"), client.knows_run("x"), client.checkpoint_sizes("x")) == (True, False, {})
    assert client.weights_info(path).lora_rank == 4
    assert client.download_urls(path) == {skyrl.ARCHIVE: f"{proxy.base_url}/files/a"}
    with pytest.raises(CheckpointNotFoundError):
        client.weights_info(path + "b")
    client.set_ttl(path, 3600)
    assert not (client.supports_ttl() or client.supports_export() or proxy.seen("ttl"))


def test_a_rejected_token_is_replaced_once_and_never_shown(client, proxy, service):
    gate = TokenGate(proxy, service.api_key)
    client.checkpoint_sizes("a")
    gate.revoked.add(gate.issued[0])
    client.checkpoint_sizes("a")
    assert len(gate.issued) == 2
    with_key = {call.route for call in proxy.calls if call.headers["x-api-key"] == service.api_key}
    assert with_key == {"client/config", "auth/token"}

    gate.revoked = gate.issued
    with pytest.raises(AuthenticationError, match=r"bad token \[token\]"):
        client.checkpoint_sizes("a")
    assert len(gate.issued) == 3


@pytest.mark.parametrize(("parallel", "sent_last"), [(True, 1), (False, 3)])
def test_chunks_follow_the_servers_limits_and_join_in_order(connect, start, proxy, parallel, sent_last):
    with start(connect()) as session:
        whole = session.forward(batch(rows=5)).result()
    proxy.on("client/config", answer({"fwdbwd_max_chunk_bytes_count": 200, "parallel_fwdbwd_chunks": parallel}))
    with start(connect()) as session:
        chunked = session.forward(batch(rows=5)).result()
    sent = [decode_loss_request(call.body) for call in proxy.seen("forward_backward")[1:]]
    assert {request.seq_id: len(request.data) for request in sent} == {1: 2, 2: 2, 3: 1}
    assert sent[-1].seq_id == sent_last
    assert chunked.metrics["loss:sum"] == pytest.approx(whole.metrics["loss:sum"])
    for ours, expected in zip(chunked.outputs, whole.outputs, strict=True):
        assert ours["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def test_we_name_ourselves_and_declare_the_configured_version(connect, start, proxy, caplog):
    def warn(call):
        return answer({**call.deliver().json, "warning_message": "old client"})

    proxy.on("create_session", warn)
    with start(connect(sdk_version="9.9.9"), None):
        pass
    assert [proxy.seen(route)[0].json["sdk_version"] for route in ("config", "create_session")] == ["9.9.9"] * 2
    assert all(call.headers["user-agent"].startswith("crucible-hydra/") for call in proxy.calls)
    assert "old client" in caplog.text
