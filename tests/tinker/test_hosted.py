"""What only the hosted service says in its replies, played by the proxy."""

from dataclasses import replace

import numpy as np
import pytest
import tinker
from tinker.proto.request_conv import _tensor_data_to_proto

from crucible_hydra import ServiceError, load_config
from crucible_hydra.spending.prices import Usage, price_of
from crucible_hydra.tinker import codec, messages
from crucible_hydra.tinker.values import EMPTY_LOGPROB
from tests.tinker.fault_proxy import Reply, answer
from tests.tinker.helpers import GREEDY, PROMPT


def amend_samples(proxy, amend):
    def relay(call):
        reply = call.deliver()
        if "protobuf" not in str(reply.headers):
            return reply
        body = codec.encode_sample_output(amend(codec.decode_sample_output(reply.body)))
        return Reply(200, body, {"content-type": reply.headers["content-type"]})

    proxy.on("retrieve_future", relay)


def test_cached_prompt_tokens_are_read_and_priced(either_client, start, proxy):
    amend_samples(proxy, lambda found: replace(found, sequences=codec.with_cached_tokens(found.sequences, 2)))
    with start(either_client, None) as session:
        [sequence] = session.sample(PROMPT, GREEDY, sampler=session.shared_sampler()).result()
    assert Usage.of_sample(len(PROMPT), sequence) == Usage(
        prefill=len(PROMPT) - 2, cached=2, sample=len(sequence.tokens)
    )


@pytest.mark.parametrize(
    ("overrides", "cost"), [((), 0.039), (("model.price.prefill=3",), 3), (("model.price.cached=0.5",), 0.5)]
)
def test_a_cached_token_costs_the_prefill_price_unless_its_own_is_known(overrides, cost):
    price = price_of(load_config("service=tinker", "model=qwen3-8b", "eval.judge.model=Qwen/Qwen3.5-4B", *overrides))
    assert Usage(cached=10**6).cost(price) == pytest.approx(cost)
    assert Usage(cached=10**6).as_judge().cost(price) == pytest.approx(0.066)


def test_top_logprobs_are_read_and_their_absence_is_an_error(either_client, start, proxy):
    tokens = np.arange(2 * len(PROMPT), dtype=np.int32).reshape(-1, 2)
    tops = [(tokens, -tokens.astype(np.float32))]
    amend_samples(proxy, lambda found: replace(found, top_prompt_logprobs=tops[-1]))
    proxy.on("asample", lambda call: replace(call, body=call.body.replace(b'_logprobs":2', b'_logprobs":0')).deliver())
    with start(either_client, None) as session:
        sampler = session.shared_sampler()
        found = session.top_logprobs(PROMPT, 2, sampler=sampler).result()
        np.testing.assert_array_equal(found.logprobs, session.logprobs(PROMPT, sampler=sampler).result())
        assert found.top_tokens.tolist() == [[0, 0], *tokens[1:].tolist()]
        assert found.top_logprobs.tolist() == [[EMPTY_LOGPROB] * 2, *(-tokens[1:]).tolist()]
        assert 2 in [call.json["topk_prompt_logprobs"] for call in proxy.seen("asample")]
        tops.append(None)
        with pytest.raises(ServiceError, match="top 2"):
            session.top_logprobs(PROMPT, 2, sampler=sampler).result()


def test_a_shared_sampler_is_opened_once(client, start, proxy, tiny_model):
    with start(client) as session:
        assert len({session.companion(tiny_model).shared_sampler() for _ in range(3)}) == 1
    assert len(proxy.seen("create_sampling_session")) == 1


def test_a_model_is_used_only_as_the_service_allows(either_client, start, proxy, tiny_model):
    models = [
        {"model_name": tiny_model, "trainable": False, "sampleable": True},
        {"model_name": "other", "sampleable": False},
    ]
    proxy.on("get_server_capabilities", answer({"supported_models": models}))
    with pytest.raises(ServiceError, match=r"cannot train .* can train: other"), start(either_client):
        pass
    assert not proxy.seen("create_model")
    with pytest.raises(ServiceError, match="cannot sample other"):
        either_client.require_model("other", "sample")
    with start(either_client, None) as session:
        assert session.status == "ready"


def test_a_sparse_matrix_of_the_sdk_is_read_and_a_false_one_refused():
    import torch

    matrix = torch.zeros(6, 4)
    matrix[4, 1], matrix[5, 3] = 0.25, 0.75
    request = messages.ForwardBackwardRequest()
    tensor = request.data.add().loss_fn_inputs["weights"]
    tensor.ParseFromString(_tensor_data_to_proto(tinker.TensorData.from_torch_sparse(matrix)).SerializeToString())
    assert tensor.HasField("sparse_csr")
    [datum] = codec.decode_loss_request(request.SerializeToString()).data
    np.testing.assert_array_equal(datum.loss_inputs["weights"], matrix.numpy())
    for shape in ([6, 3], [5, 4], [6, 2**40], [24]):
        tensor.shape[:] = shape
        with pytest.raises(codec.CodecError, match="sparse"):
            codec.decode_loss_request(request.SerializeToString())
