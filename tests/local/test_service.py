"""Real service processes, through Session."""

import importlib.util
import os
import signal
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest
import torch

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.errors import ConfigError
from crucible_hydra.local.launcher import LocalService, require_local_extra
from crucible_hydra.local.weights import Address, WeightStore
from crucible_hydra.tinker.adapter_files import ADAPTER_WEIGHTS
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, AdamParams, SamplingParams
from tests.local.models import load_with_peft, random_batch, reference_logprobs, reference_loss
from tests.tinker.helpers import held_by

ADAM = AdamParams(learning_rate=2e-3, eps=1e-8, weight_decay=0.01)
FAST = {TRAINED_LOGPROBS_ONLY: "1"}


def train(session, steps):
    queued = [(session.forward_backward(random_batch(step)), session.optim_step(ADAM)) for step in steps]
    return [loss.result().metrics["loss:sum"] for loss, _ in queued]


def test_ten_steps_give_the_losses_of_a_plain_peft_and_adamw_loop(client, tiny_model, tmp_path):
    with Session(client, tiny_model, LoraConfig(rank=4), seed=0, user_metadata=FAST) as session:
        fetch_adapter(client, tiny_model, session.save_checkpoint("start").result(), tmp_path)
        losses = train(session, [0, 1] * 5)
    model = load_with_peft(tiny_model, tmp_path, is_trainable=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, ADAM.learning_rate, (ADAM.beta1, ADAM.beta2), ADAM.eps, ADAM.weight_decay)
    expected = []
    for step in [0, 1] * 5:
        loss = reference_loss(model, random_batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-4)
    assert losses[-2] < losses[0] - 1


def test_a_download_with_the_tied_unembedding_trained_matches_the_service(client, tiny_model, tmp_path):
    example = random_batch(0)[0]
    with Session(client, tiny_model, LoraConfig(rank=4, train_unembed=True), seed=0) as session:
        train(session, range(2))
        served = session.forward([example]).result().outputs[0]["logprobs"]
        fetch_adapter(client, tiny_model, session.save_checkpoint("trained").result(), tmp_path)
    model = load_with_peft(tiny_model, tmp_path)
    assert model.get_output_embeddings().lora_B.default.weight.any()
    np.testing.assert_allclose(reference_logprobs(model, example).detach().numpy(), served, atol=1e-4, rtol=0)


@pytest.mark.peers
def test_a_busy_later_process_repeats_and_resumes_a_run_bit_for_bit(service, client, tiny_model):
    def weights(session):
        path = session.save_checkpoint("end").result().sampler_path
        return (WeightStore(service.weights_dir).folder(Address.parse(path)) / ADAPTER_WEIGHTS).read_bytes()

    def open_session(through, **options):
        return Session(through, tiny_model, LoraConfig(rank=4), **{"seed": 3, "user_metadata": FAST} | options)

    with LocalService([tiny_model], service.weights_dir) as later, open_client(later.base_url, later.api_key) as second:
        with open_session(client) as session:
            train(session, range(2))
            middle = session.save_checkpoint("middle").result().state_path
            train(session, range(2, 4))
            unbroken = weights(session)
        with open_session(second, seed=4) as noisy, open_session(second) as repeated:
            for step in range(4):
                noisy.create_sampler()
                noisy.sample([3, 4], SamplingParams(max_tokens=5))
                noisy.forward_backward(random_batch(9))
                train(repeated, [step])
                noisy.optim_step(ADAM)
            assert weights(repeated) == unbroken
        for with_optimizer in (True, False):
            with open_session(second, state_path=middle, with_optimizer=with_optimizer) as resumed:
                train(resumed, range(2, 4))
                assert (weights(resumed) == unbroken) == with_optimizer
        with open_session(second, state_path=middle, user_metadata={GRADIENT_STATISTICS: "1"}) as loaded:
            assert "layer/model.layers.1.mlp.up_proj/norm" in loaded.optim_step(ADAM).result().metrics


def test_a_service_without_models_manages_checkpoints_without_torch(service, client, tiny_model):
    with Session(client, tiny_model, LoraConfig(rank=3, train_mlp=False)) as session:
        paths = session.save_checkpoint("a", ttl_seconds=3600).result()
    with LocalService([], service.weights_dir) as bare, open_client(bare.base_url, bare.api_key) as rest:
        info = rest.weights_info(paths.state_path)
        assert (info.base_model, info.lora_rank, info.train_attn, info.train_mlp) == (tiny_model, 3, True, False)
        rest.set_ttl(paths.state_path, None)
        model_id = Address.parse(paths.state_path).model_id
        listed = held_by(bare)
        assert listed[paths.state_path].size_bytes > listed[paths.sampler_path].size_bytes > 0
        assert (listed[paths.state_path].expires_at, bool(listed[paths.sampler_path].expires_at)) == (None, True)
        rest.delete_checkpoint(paths.state_path)
        assert list(client.checkpoint_sizes(model_id)) == [paths.sampler_path]
        child = psutil.Process(bare.pid)
        assert bare.api_key not in " ".join(child.cmdline())
        if hasattr(child, "memory_maps"):
            assert not [mapped.path for mapped in child.memory_maps() if "libtorch" in mapped.path]
    assert not child.is_running()


def test_one_server_takes_on_each_base_model_that_a_command_or_its_trials_ask_for(small_models, tmp_path):
    names, before = [small_models("llama"), small_models("gpt2")], set(psutil.Process().children())
    with Services(tmp_path) as services:
        client = services.local_client(tmp_path)
        assert services.local_client(tmp_path, names[0]) is client
        (server,) = services._servers
        with Services(tmp_path, running={names[0]: (server.base_url, server.api_key)}) as of_a_trial:
            of_a_trial.local_client(tmp_path, *names)
            assert [child.pid for child in set(psutil.Process().children()) - before] == [server.pid]
        for name in names:
            with Session(client, name, LoraConfig(rank=2)) as session:
                assert train(session, [0])[0] > 0


PARENT = """
import pathlib, signal, sys
from crucible_hydra.local.launcher import LocalService
signal.signal(signal.SIGINT, lambda *_: None)
with LocalService(sys.argv[2:], pathlib.Path(sys.argv[1])) as service:
    print(service.pid, service.base_url, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("still_starting", [True, False])
def test_the_child_survives_ctrl_c_and_dies_with_its_parent(tiny_model, tmp_path, still_starting):
    command = [sys.executable, "-c", PARENT, str(tmp_path), tiny_model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as parent:
        pid, url = parent.stdout.readline().split()
        child = psutil.Process(int(pid))
        os.killpg(parent.pid, signal.SIGINT)
        if not still_starting:
            assert httpx.get(f"{url}/api/v1/healthz", timeout=60).json() == {"status": "ok"}
        parent.kill()
        # The child holds the other end of this pipe, so it closes only when the child is gone.
        assert parent.communicate(timeout=60)[1] == ""
    _, alive = psutil.wait_procs([child], timeout=1)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_dead_child_refuses_connections_and_is_reported(tmp_path):
    with LocalService([], tmp_path) as service:
        assert service.failure() is None
        os.kill(service.pid, signal.SIGKILL)
        os.waitid(os.P_PID, service.pid, os.WEXITED | os.WNOWAIT)
        assert "ended by signal 9" in service.failure()
        with pytest.raises(httpx.ConnectError):
            httpx.get(service.base_url)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(ConfigError, match=r"needs torch.*crucible-hydra\[local\]"):
        require_local_extra()
