"""Order, repeats, refusals and freeing, in raw HTTP."""

import json
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import zstandard

from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway import server
from crucible_hydra.local.server import bodies, session_routes
from crucible_hydra.local.server.sessions import ABANDONED_S, GRACE_S, MOST_SNAPSHOTS, NEWEST_SNAPSHOTS
from crucible_hydra.tinker.codec import LossRequest, decode_loss_output, decode_sample_output, encode_loss_request
from crucible_hydra.tinker.values import Datum
from tests.local.models import CONTEXT, VOCABULARY, datum, random_batch
from tests.local.wire import InProcessService

GOOD = datum([3, 4, 5])


@pytest.fixture
def model(wire):
    return wire.create_model()["model_id"]


def loss_of(wire, receipt):
    return decode_loss_output(wire.result(receipt).content).metrics["loss:sum"]


def norm_of(wire, receipt):
    return wire.result(receipt).json()["metrics"]["unclipped_grad_l2:mean"]


def altered(**inputs):
    return Datum(
        GOOD.tokens, {name: values for name, values in (GOOD.loss_inputs | inputs).items() if values is not None}
    )


def hold_worker(wire):
    release = threading.Event()
    wire.worker.submit(lambda engine: release.wait(30), Future())
    return release


def test_requests_run_in_seq_id_order_and_repeats_run_once(wire, model):
    def send(model_id, seq_id):
        return (
            wire.optim_step(model_id, 3)
            if seq_id == 3
            else wire.forward_backward(model_id, seq_id, random_batch(seq_id))
        )

    tidy = [send(model, seq_id) for seq_id in (1, 2, 3, 4)]
    other = wire.create_model(1)["model_id"]
    jumbled = [send(other, seq_id) for seq_id in (4, 2, 2, 3, 1, 1, 3, 4)]
    assert jumbled[0].json() == jumbled[-1].json()
    assert norm_of(wire, jumbled[3]) == norm_of(wire, tidy[2])
    assert loss_of(wire, jumbled[0]) == loss_of(wire, tidy[3])
    assert norm_of(wire, wire.optim_step(other, 5)) == norm_of(wire, wire.optim_step(model, 5))


def test_a_repeated_create_model_keeps_the_model(wire, model):
    wire.forward_backward(model, 1, [GOOD])
    assert wire.create_model()["model_id"] == model
    assert norm_of(wire, wire.optim_step(model, 2)) > 0


def test_a_pending_poll_tells_slow_work_from_a_gap(wire, model, monkeypatch):
    monkeypatch.setattr(session_routes, "LONG_POLL_S", 0.01)
    release = hold_worker(wire)
    slow, behind_gap = wire.result(wire.optim_step(model, 1)), wire.result(wire.optim_step(model, 3))
    release.set()
    assert (slow.status_code, slow.json()["queue_state"]) == (408, "active")
    assert behind_gap.status_code == 408
    assert "seq_id 2 has not arrived" in behind_gap.json()["queue_state_reason"]


BAD_LOSS_REQUESTS = [
    ({"data": [GOOD, altered(weights=np.ones(5, np.float32))]}, "Datum 1: weights has shape [5]"),
    ({"data": [altered(weights=np.array([1, np.nan], np.float32))]}, "not finite"),
    ({"data": [altered(weights=None)]}, "needs ['target_tokens', 'weights']"),
    ({"data": [altered(target_tokens=np.ones(2, np.float32))]}, "must hold integers"),
    ({"data": [datum([VOCABULARY, 4])]}, "token id 64, out of the range"),
    ({"data": [datum([3, -100])]}, "target_tokens holds the token id -100"),
    ({"data": [datum([3] * (CONTEXT + 2))]}, "97 tokens, but the model's context has room for 96"),
    (
        {"data": [GOOD, altered(target_tokens=np.ones((2, 3), int), weights=np.ones((2, 3), np.float32))]},
        "equally many",
    ),
    ({"data": [altered(target_tokens=np.ones((2, 3), int))]}, "weights has shape [2]"),
    ({"data": [datum([3])]}, "is empty"),
    ({"data": []}, "no data"),
    ({"data": [GOOD], "loss_fn": "hinge"}, "Unknown loss 'hinge'. This service has: cross_entropy"),
    ({"data": [GOOD], "config": {"smoothing": 0.1}}, "no setting 'smoothing'"),
    ({"data": [GOOD], "loss_fn": "ppo", "config": {"clip_low_threshold": "low"}}, "must be a number"),
]


def test_bad_requests_are_refused_again_when_repeated_and_never_stall_the_model(wire, model):
    for seq_id, (request, explanation) in enumerate(BAD_LOSS_REQUESTS, start=1):
        for _ in range(2):
            refusal = wire.forward_backward(model, seq_id, **request)
            assert refusal.status_code == 400
            assert explanation in refusal.json()["detail"]
    assert "adam_params.beta1" in wire.optim_step(model, seq_id + 1, beta1=1).json()["detail"]
    assert norm_of(wire, wire.optim_step(model, seq_id + 2)) == 0
    assert loss_of(wire, wire.forward_backward(model, seq_id + 3, [datum([3] * (CONTEXT + 1))])) > 0


def test_oversized_and_damaged_bodies_are_refused_and_never_stall_the_model(wire, model, monkeypatch):
    def send(seq_id, rows, compress=False, cut=None):
        body = encode_loss_request(LossRequest(model, seq_id, [GOOD] * rows, "cross_entropy", {}, False))[:cut]
        content, headers = (zstandard.compress(body), {"Content-Encoding": "zstd"}) if compress else (body, {})
        return wire.http.post("forward_backward", content=content, headers=headers)

    for module in (bodies, server):
        monkeypatch.setattr(module, "MAX_BODY_BYTES", 2000)
    for refusal in (send(1, 100), send(2, 100, compress=True)):
        assert refusal.status_code == 413
        assert "limit of 2,000 bytes" in refusal.text
    assert send(3, 2, cut=-20).status_code == 400
    assert loss_of(wire, send(4, 1, compress=True)) == loss_of(wire, send(5, 1))
    assert wire.http.post("forward_backward", content=b"x", headers={"Content-Encoding": "zstd"}).status_code == 400
    assert wire.http.post("forward_backward", content=b"x", headers={"Content-Encoding": "br"}).status_code == 415


def test_a_large_seq_id_is_read_from_a_cut_off_body():
    body = encode_loss_request(LossRequest("a:train:0", 300_000, [GOOD], "cross_entropy", {}, False))
    assert bodies.place_in_order(body[:20]).model_dump() == {"model_id": "a:train:0", "seq_id": 300_000}


def test_junk_gets_a_4xx_from_every_route(wire, model):
    routes = ["create_model", "load_weights", "get_info", "forward_backward", "optim_step", "save_weights", "asample"]
    routes += ["create_sampling_session", "retrieve_future", "retrieve_futures", "weights_info", "session_heartbeat"]
    stranger = json.dumps({"model_id": "x", "seq_id": 1, "session_id": "x", "request_id": "x", "tinker_path": "x"})
    for route in routes:
        for junk in (b"", b"\n", b"\n\xff\xfe", b"[]", b"{}", b"[" * 5000, stranger.encode()):
            refusal = wire.http.post(route, content=junk)
            assert 400 <= refusal.status_code < 500, (route, junk)
            assert refusal.json()["detail"]


def test_bad_sampling_requests_are_refused_and_answers_end_with_the_context(wire):
    sampler = wire.base_sampler()
    for tokens, params, explanation in [
        ([], {}, "is empty"),
        ([VOCABULARY], {}, "out of the range"),
        ([3] * CONTEXT, {}, "context"),
        ([3], {"temperature": -1}, "temperature"),
        ([3], {"max_tokens": 0}, "max_tokens"),
        ([3], {"stop": [""]}, "stop string is empty"),
    ]:
        refusal = wire.sample(sampler, 0, tokens, **params)
        assert refusal.status_code == 400
        assert explanation in refusal.json()["detail"]
    reply = wire.result(wire.sample(sampler, 1, [3] * (CONTEXT - 2), max_tokens=50, stop=[]))
    assert [len(sequence.tokens) for sequence in decode_sample_output(reply.content).sequences] == [2]


def test_only_the_named_models_are_served(wire):
    ids = {"session_id": wire.session_id, "model_seq_id": 0, "sampling_session_seq_id": 0}
    for route in ("create_model", "create_sampling_session"):
        refusal = wire.post(route, **ids, base_model="other", lora_config={"rank": 2})
        assert refusal.status_code == 400
        assert f"Served: {wire.models[0]}" in refusal.json()["detail"]
    assert wire.post("base_models", names=["other"]).status_code == 404


def test_a_model_that_cannot_load_fails_its_future_clearly(tmp_path):
    with InProcessService([str(tmp_path / "absent")], tmp_path) as wire:
        assert "Could not load the model" in wire.create_model()["error"]
        assert "Could not load the model" in wire.sample(wire.base_sampler(), 0, [3]).json()["detail"]


@pytest.mark.parametrize("name", ["../out", "a/b", "..", ".hidden", "", "a\\b", "a\n", "x" * 256])
def test_no_checkpoint_name_leaves_its_folder(wire, model, name):
    assert wire.post("save_weights", model_id=model, seq_id=1, path=name).status_code == 400
    assert wire.post("weights_info", tinker_path=f"tinker://{name}/weights/a").status_code == 400


def test_a_name_is_overwritten_only_when_asked(wire, model):
    def save(seq_id, **options):
        return wire.result(wire.post("save_weights", model_id=model, seq_id=seq_id, path="a", **options)).json()

    assert save(1) == save(1)
    assert "already exists" in save(2)["error"]
    assert save(3, overwrite=True)["path"] == f"tinker://{model}/weights/a"


def test_a_lost_reply_can_be_asked_for_again_until_the_grace_period_ends(wire, model):
    wire.forward_backward(model, 1, [GOOD])
    delivered, unread = wire.optim_step(model, 2), wire.forward_backward(model, 3, [GOOD])
    norm = norm_of(wire, delivered)
    wire.let_pass(GRACE_S - 1)
    assert norm_of(wire, delivered) == norm
    wire.let_pass(GRACE_S + 1)
    assert wire.result(delivered).status_code == 410
    assert wire.result(wire.optim_step(model, 2)).status_code == 410
    assert loss_of(wire, unread) > 0


def test_finishing_drops_queued_work_and_frees_the_model(wire, model):
    release = hold_worker(wire)
    queued = wire.post("save_weights", model_id=model, seq_id=1, path="late")
    assert wire.post(f"sessions/{wire.session_id}/finish").status_code == 200
    release.set()
    assert "session finished" in wire.result(queued).json()["error"]
    assert "has finished" in wire.optim_step(model, 2).text
    with pytest.raises(RefusedError):
        wire.worker.submit(lambda engine: engine.learner(model), Future()).result()
    assert wire.store.checkpoints() == []
    wire.let_pass(GRACE_S + 1)
    assert wire.sessions.find(wire.session_id) is None


def test_heartbeats_keep_a_session_and_silence_ends_it(wire):
    for seconds, status in [(ABANDONED_S - 1, 200), (ABANDONED_S - 1, 200), (ABANDONED_S + 1, 410)]:
        wire.let_pass(seconds)
        assert wire.post("session_heartbeat", session_id=wire.session_id).status_code == status


def snapshot(wire, model, number):
    receipt = wire.post("save_weights_for_sampler", model_id=model, seq_id=number + 1, sampling_session_seq_id=number)
    return wire.result(receipt).json()["sampling_session_id"]


def on_disk(wire):
    return len(list(wire.weights_dir.rglob("*.safetensors")))


def test_snapshots_do_not_pile_up_however_fast_they_come(wire, model):
    first = snapshot(wire, model, 0)
    for number in range(1, MOST_SNAPSHOTS + 5):
        wire.now += 1
        assert wire.http.get(f"samplers/{first}").status_code == 200  # Which counts as a use.
        last = snapshot(wire, model, number)
    assert on_disk(wire) == MOST_SNAPSHOTS
    wire.http.delete(f"samplers/{last}")
    wire.let_pass(0)
    assert on_disk(wire) == MOST_SNAPSHOTS - 1


def test_each_clone_of_a_sampler_hears_of_its_own_samples_until_it_acknowledges_them(wire):
    def news(clone, **body):
        target = {"sampling_session_id": sampler, "cloned_sampler_id": clone}
        return wire.post("retrieve_futures", target=target, **body).json()

    sampler, clone = wire.base_sampler(), 999_999_999
    receipts = {number: wire.sample(sampler, number * 10**9 + 5, [3], max_tokens=1) for number in (0, clone)}
    for number, receipt in receipts.items():
        heard, request_id = news(number), receipt.json()["request_id"]
        size = len(wire.result(receipt).content)
        assert heard["completions"] == [
            {"state": "finished", "request_id": request_id, "response_payload_uncompressed_size": size}
        ]
        assert news(number) == heard
        later = news(number, prev_cursor=heard["cursor"], timeout=0, retrieved_request_ids=[request_id])
        assert later == {"completions": [], "cursor": heard["cursor"]}
        assert wire.result(receipt).status_code == 410


def test_unnamed_samplers_are_freed_unless_new_or_in_use(wire, model):
    samplers = [snapshot(wire, model, number) for number in range(NEWEST_SNAPSHOTS + 2)]
    wire.let_pass(GRACE_S - 1)
    wire.result(wire.sample(samplers[1], 0, [3], max_tokens=1))
    wire.let_pass(2)
    assert [wire.sample(each, 1, [3], max_tokens=1).status_code for each in samplers[:3]] == [404, 200, 200]
    assert on_disk(wire) == NEWEST_SNAPSHOTS + 1
    wire.post(f"sessions/{wire.session_id}/finish")
    wire.let_pass(0)
    assert on_disk(wire) == 0


def test_training_and_sampling_both_advance_while_the_other_has_a_backlog(wire, model):
    sampler, finished = wire.base_sampler(), []
    release = hold_worker(wire)
    receipts = {"short sample": wire.sample(sampler, 0, [3], max_tokens=1)}
    receipts["long sample"] = wire.sample(sampler, 1, [3], max_tokens=90, stop=[])
    receipts |= {step: wire.forward_backward(model, step, random_batch(0)) for step in range(1, 21)}
    for name, receipt in receipts.items():
        result = wire.sessions.find(model).results[receipt.json()["request_id"]]
        result.future.add_done_callback(lambda _, name=name: finished.append(name))
    release.set()
    wire.result(receipts["long sample"])
    wire.let_pass(0)  # The reply can overtake the callback above.
    assert finished.index("short sample") < finished.index(5)
    assert finished.index(20) < finished.index("long sample")


def test_a_wrong_key_is_refused(wire):
    for key in ("tml-wrong", ""):
        assert wire.http.get("checkpoints", headers={"X-API-Key": key}).status_code == 401
    assert wire.http.get("checkpoints", headers={"Host": "trainer.example"}).status_code == 200


def test_without_a_key_programs_are_served_and_web_pages_are_not(tmp_path):
    with InProcessService([], tmp_path, api_key=None) as wire:
        for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
            assert wire.http.post("create_session", headers={"Host": host}).status_code == 200
        for headers in ({"Host": "rebound.example"}, {"Host": "127.0.0.1.example"}, {"Origin": "null"}):
            assert wire.http.post("create_session", headers=headers).status_code == 403


def test_download_urls_need_their_signature_and_no_key(wire, model):
    wire.result(wire.post("save_weights_external", model_id=model, seq_id=1, path="a"))
    wire.result(wire.post("save_weights_external", model_id=model, seq_id=2, path="b"))
    urls = wire.http.get(f"training_runs/{model}/checkpoints/external_weights/a/external_weights_urls").json()["urls"]
    url = urls["adapter_config.json"]
    del wire.http.headers["X-API-Key"]
    assert wire.http.get(url).json()["r"] == 2
    for old, new in [("expires=", "expires=9"), ("signature=", "x="), ("/a/", "/b/"), ("adapter_config", "checkpoint")]:
        assert wire.http.get(url.replace(old, new)).status_code == 403
