import json

import httpx
import pytest
from safetensors.numpy import load_file

from crucible_hydra.config.schema import LoraConfig, ServiceConfig
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, ServiceError
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import AdamParams, Datum
from tests.peers.skyrl import ADAPTER_SLOTS, skyrl  # noqa: F401
from tests.tinker.fault_proxy import Proxy, drop_after_delivery
from tests.tinker.helpers import GREEDY, LORA, PROMPT, batch, logprobs, queue_steps, train

pytestmark = pytest.mark.peers


@pytest.fixture
def server(request):
    return request.getfixturevalue("skyrl")


@pytest.fixture
def client(server):
    with open_client(server.base_url, server.api_key, ServiceConfig(stall_timeout_s=300)) as opened:
        yield opened


def sample(session, checkpoint=None):
    session.create_sampler(checkpoint)
    return session.sample(PROMPT, GREEDY).result()


def all_checkpoints(client):
    runs = httpx.get(f"{client.base_url}/api/v1/training_runs?limit=1000", trust_env=False).json()["training_runs"]
    return {path for run in runs for path in client.checkpoint_sizes(run["training_run_id"])}


def test_training_lowers_the_loss_and_continues_exactly_from_a_checkpoint(client, server):
    with Session(client, server.model, LORA, seed=0) as session:
        before = session.forward(batch())
        queue_steps(session, 2)
        after, saved = session.forward(batch()), session.save_checkpoint("two", ttl_seconds=3600)
        unbroken = train(session, 2, first=2)
    assert sum(logprobs(after)) > sum(logprobs(before))
    assert all(norm > 0 for _, norm in unbroken)
    with Session(client, server.model, state_path=saved.result().state_path, with_optimizer=True) as session:
        assert train(session, 2, first=2) == unbroken


def test_sampling_earlier_weights_does_not_undo_training(client, server):
    with Session(client, server.model, LORA, seed=0) as session:
        queue_steps(session, 1)
        snapshot, saved = session.create_sampler(), session.save_checkpoint("early")
        queue_steps(session, 2)
        trained = logprobs(session.forward(batch()))
        early = session.sample(PROMPT, GREEDY, sampler=snapshot.result()).result()
        assert sample(session, "early") == early
        assert logprobs(session.forward(batch())) == trained
        assert sample(session) != early
    with Session(client, server.model, None) as session:
        assert sample(session, saved.result().sampler_path) == early
        assert sample(session) != early


def test_samplers_and_sessions_give_back_their_slots_and_files(client, server):
    before = all_checkpoints(client)
    with Session(client, server.model, LORA) as session:
        assert len({tuple(sample(session)[0].tokens) for _ in range(ADAPTER_SLOTS)}) == 1
    for _ in range(ADAPTER_SLOTS):
        with Session(client, server.model, LORA):
            pass
    assert all_checkpoints(client) == before


def test_released_samplers_give_back_their_slots_and_score_as_the_trainer_does(client, server):
    datum = batch(rows=1)[0]
    tokens = [*datum.tokens, datum.loss_inputs["target_tokens"][-1]]
    with Session(client, server.model, LORA) as session:
        queue_steps(session, 1)
        kept = []
        for _ in range(ADAPTER_SLOTS):
            kept.append(session.create_sampler().result())
            scored = session.logprobs(tokens)
            session.release(kept[-1])
            scored.result()
        assert scored.result()[1:] == pytest.approx(logprobs(session.forward([datum])), abs=0.1)  # It uses bfloat16.


def test_a_checkpoint_is_listed_downloaded_and_deleted(client, server, tmp_path):
    with Session(client, server.model, LORA) as session:
        queue_steps(session, 1)
        paths = session.save_checkpoint("kept").result()
    both = {paths.state_path, paths.sampler_path}
    assert both <= all_checkpoints(client)
    assert {client.weights_info(path).lora_rank for path in both} == {4}
    assert not client.supports_ttl()
    client.set_ttl(paths.state_path, 3600)

    fetch_adapter(client, server.model, paths, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 4
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())

    for path in [*both, *both]:
        client.delete_checkpoint(path)
    model_id = parse_path(paths.state_path).model_id
    assert client.checkpoint_sizes(model_id) == {}
    assert client.knows_run(model_id) and not client.knows_run("model_00000000")
    with pytest.raises(CheckpointNotFoundError), Session(client, server.model, state_path=paths.state_path):
        pass
    with pytest.raises(CheckpointNotFoundError), Session(client, server.model, None) as session:
        session.create_sampler(paths.sampler_path).result()
    with pytest.raises(CheckpointNotFoundError):
        fetch_adapter(client, server.model, paths, tmp_path)


def test_a_save_whose_reply_was_lost_is_found(server):
    with Proxy(server.base_url) as proxy, open_client(proxy.base_url, server.api_key) as client:
        proxy.on("save_weights", drop_after_delivery, times=1)
        with Session(client, server.model, LORA) as session:
            queue_steps(session, 2)
            paths = session.save_checkpoint("once").result()
        assert client.weights_info(paths.state_path).base_model == server.model
    assert proxy.seen("save_weights")[1].reply.status == 409


def test_settings_that_it_would_ignore_are_refused(client, server):
    with (
        pytest.raises(ConfigError, match="choice of layers"),
        Session(client, server.model, LoraConfig(train_mlp=False)),
    ):
        pass
    with pytest.raises(ConfigError, match="grad_clip_norm=0"), Session(client, server.model, LORA) as session:
        session.optim_step(AdamParams(grad_clip_norm=1.0))
    [datum] = batch(rows=1)
    rejected = Datum(datum.tokens, {**datum.loss_inputs, "weights": -datum.loss_inputs["weights"]})
    with pytest.raises(ConfigError, match="method=dpo"), Session(client, server.model, LORA) as session:
        session.forward_backward([rejected]).result()


def test_its_refusals_name_the_cause(client, server):
    with pytest.raises(ServiceError, match="does not serve"), Session(client, "another/model"):
        pass
    with pytest.raises(ServiceError, match="rank 64"), Session(client, server.model, LoraConfig(rank=64)):
        pass
