"""`serve`, with the official SDK as its client."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
import tinker
import torch

from crucible_hydra.errors import ConfigError
from crucible_hydra.local.serve import serve
from tests.local.models import random_batch
from tests.tinker.fault_proxy import Proxy, with_flags

KEY = "tml-serve-test"
SERVE = """
import contextlib, pathlib, signal, sys
from crucible_hydra.local.serve import serve
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits it as ignored.
with contextlib.suppress(KeyboardInterrupt):
    serve(sys.argv[2:], pathlib.Path(sys.argv[1]), port=0)
"""


@pytest.fixture(scope="module")
def url(small_models, tmp_path_factory):
    command = [sys.executable, "-c", SERVE, str(tmp_path_factory.mktemp("served")), small_models("gpt2")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"TINKER_API_KEY": f"{KEY}\n"}  # As read from a file of secrets.
    with subprocess.Popen(command, env=environment, text=True, **pipes) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == 0
        finally:
            server.kill()


@pytest.fixture(scope="module")
def sdk(url):
    with tinker.ServiceClient(base_url=url, api_key=KEY) as client:
        yield client


@pytest.fixture
def data():
    return [
        tinker.Datum(tinker.ModelInput.from_ints(each.tokens.tolist()), dict(each.loss_inputs))
        for each in random_batch(0)
    ]


def test_the_official_sdk_trains_saves_loads_samples_lists_and_deletes(url, sdk, small_models, data):
    trainer = sdk.create_lora_training_client(small_models("gpt2"), rank=4, seed=0, user_metadata={"a": "b"}).result()
    losses = []
    for _ in range(3):
        losses.append(trainer.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
        trainer.optim_step(tinker.AdamParams(learning_rate=3e-3)).result()
    assert losses[0] > losses[1] > losses[2]

    state, weights = trainer.save_state("a").result().path, trainer.save_weights_for_sampler("a").result().path
    loaded = sdk.create_training_client_from_state_with_optimizer(state).result()
    trained = trainer.forward(data, "cross_entropy").result()
    assert loaded.forward(data, "cross_entropy").result().metrics == trained.metrics

    named = sdk.create_sampling_client(model_path=weights).result()
    unnamed = loaded.save_weights_and_get_sampling_client().result()
    prompt, params = data[0].model_input, tinker.SamplingParams(max_tokens=4, seed=1, stop=[])
    first, second = (
        [each.tokens for each in sampler.sample(prompt, 2, params).result().sequences] for sampler in (named, unnamed)
    )
    assert first == second
    assert [len(tokens) for tokens in first] == [4, 4]
    expected = trained.loss_fn_outputs[0]["logprobs"].tolist()[:-1]
    assert named.compute_logprobs(prompt).result()[1:] == pytest.approx(expected, abs=1e-4)

    rest = tinker.RestClient(base_url=url, api_key=KEY)
    assert {each.tinker_path for each in rest.list_checkpoints(trainer.model_id).result().checkpoints} == {
        state,
        weights,
    }
    assert rest.get_training_run(trainer.model_id).result().last_checkpoint.tinker_path == state
    assert rest.get_training_run(trainer.model_id).result().user_metadata == {"a": "b"}
    assert rest.get_training_run(loaded.model_id).result().last_checkpoint is None
    for ask in (rest.get_training_run, rest.list_checkpoints):
        with pytest.raises(tinker.NotFoundError):
            ask("unknown:train:0").result()
    assert [run.lora_rank for run in rest.list_training_runs().result().training_runs] == [4]
    rest.delete_checkpoint_from_tinker_path(state).result()
    assert [each.tinker_path for each in rest.list_user_checkpoints().result().checkpoints] == [weights]


@pytest.mark.parametrize("flag", [True, False])
def test_the_official_sdk_and_its_clones_sample_with_and_without_retrieve_futures(url, small_models, flag):
    with Proxy(url) as proxy:
        proxy.on("client/config", with_flags(sample_use_retrieve_futures=flag))
        with tinker.ServiceClient(base_url=proxy.base_url, api_key=KEY) as sdk:
            original = sdk.create_sampling_client(base_model=small_models("gpt2")).result()
            prompt, params = tinker.ModelInput.from_ints([3, 4]), tinker.SamplingParams(max_tokens=3, temperature=0)
            samplers = [original, pickle.loads(pickle.dumps(original))] * 4
            futures = [sampler.sample(prompt, 1, params) for sampler in samplers]
            assert len({tuple(future.result().sequences[0].tokens) for future in futures}) == 1
    assert max(call.json["seq_id"] for call in proxy.seen("asample")) >= 10**9
    assert bool(proxy.seen("retrieve_futures")) == flag


def test_a_custom_loss_of_the_official_sdk_gives_the_built_in_gradient(sdk, small_models, data):
    def weighted_sum(examples, logprobs):
        weights = [example.loss_fn_inputs["weights"].to_torch() for example in data]
        return -torch.cat(logprobs) @ torch.cat(weights), {}

    trainer = sdk.create_lora_training_client(small_models("gpt2"), rank=4, seed=0).result()
    still = tinker.AdamParams(learning_rate=0)
    trainer.forward_backward(data, "cross_entropy").result()
    built_in = trainer.optim_step(still).result().metrics
    targets_only = [
        tinker.Datum(each.model_input, {"target_tokens": each.loss_fn_inputs["target_tokens"]}) for each in data
    ]
    trainer.forward_backward_custom(targets_only, weighted_sum).result()
    assert trainer.optim_step(still).result().metrics == pytest.approx(built_in, rel=1e-6)


def test_the_official_sdk_trains_on_a_teachers_top_tokens(sdk, small_models):
    teacher = sdk.create_sampling_client(base_model=small_models("gpt2")).result()
    prompt, params = tinker.ModelInput.from_ints([3, 4, 5, 6]), tinker.SamplingParams(max_tokens=1)
    scored = teacher.sample(prompt, 1, params, include_prompt_logprobs=True, topk_prompt_logprobs=3).result()
    first, *rest = scored.topk_prompt_logprobs
    ids, logprobs = torch.tensor(rest).unbind(-1)
    inputs = {"target_tokens": ids.long(), "weights": logprobs.exp() * torch.tensor([[0], [0], [1]])}
    trainer = sdk.create_lora_training_client(small_models("gpt2"), rank=4, seed=0).result()
    output = trainer.forward([tinker.Datum(tinker.ModelInput.from_ints([3, 4, 5]), inputs)], "cross_entropy").result()
    assert first is None
    torch.testing.assert_close(output.loss_fn_outputs[0]["logprobs"].to_torch(), logprobs, atol=1e-4, rtol=0)
    assert output.metrics["loss:sum"] == pytest.approx(-(logprobs * inputs["weights"]).sum().item(), abs=1e-4)


def test_the_key_comes_from_the_environment(url):
    statuses = [
        httpx.get(f"{url}/api/v1/checkpoints", headers={"X-API-Key": key}).status_code for key in (KEY, "tml-x")
    ]
    assert statuses == [200, 401]


def test_an_address_that_others_can_reach_needs_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It must not listen."))
    with pytest.raises(ConfigError, match="Set TINKER_API_KEY"):
        serve(["model"], tmp_path, host="0.0.0.0")


def test_a_taken_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="another host or port"):
        serve(["model"], tmp_path, port=taken.getsockname()[1])
