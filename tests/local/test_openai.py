"""The service's OpenAI routes, through the `openai` package."""

import json
import shutil
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import openai
import pytest

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.gateway.routes import openai_routes
from crucible_hydra.gateway.server import listen, serving
from crucible_hydra.local.server.openai import LocalModels
from crucible_hydra.tinker.codec import decode_sample_output
from crucible_hydra.tinker.values import chat_metadata
from tests.local.wire import KEY, InProcessService
from tests.tinker.helpers import batch, wait_until

# The package marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Say <|im_end|> twice"}]
IDS = {"return_token_ids": True}
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def base(tiny_model, tmp_path_factory):
    """The tiny model, with a template that takes an argument."""
    folder = Path(shutil.copytree(tiny_model, tmp_path_factory.mktemp("openai") / "model"))
    template = folder / "chat_template.jinja"
    template.write_text("{{ greeting or '' }}" + template.read_text())
    return str(folder)


@pytest.fixture(scope="module")
def wire(base, tmp_path_factory):
    with InProcessService([base], tmp_path_factory.mktemp("weights"), for_openai=True) as running:
        del running.http.headers["X-API-Key"]  # An OpenAI client has only its bearer token.
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def client(wire):
    return openai.OpenAI(base_url="http://127.0.0.1/oai/api/v1", api_key=KEY, http_client=wire.http, max_retries=0)


def train(wire, number, model):
    ids = {"session_id": wire.session_id, "model_seq_id": number, "user_metadata": chat_metadata(model)}
    created = wire.post("create_model", **ids, base_model=model.name, lora_config={"rank": 2, "seed": 0})
    model_id = created.json()["model_id"]
    wire.forward_backward(model_id, 1, batch())
    wire.optim_step(model_id, 2, learning_rate=0.1)
    return wire.result(wire.post("save_weights_for_sampler", model_id=model_id, seq_id=3, path="a")).json()["path"]


@pytest.fixture(scope="module")
def trained(wire, base):
    return train(wire, 0, ModelConfig(name=base, template_args={"greeting": "Good day. "}))


def test_a_chat_is_written_as_its_run_wrote_it_and_answered_by_its_weights(client, wire, base, trained):
    chat = load_chat_format(ModelConfig(name=base, template_args={"greeting": "Good day. "}))
    prompt = chat.prompt_tokens(MESSAGES)
    ids = {"session_id": wire.session_id, "sampling_session_seq_id": 0}
    sampler = wire.post("create_sampling_session", **ids, model_path=trained).json()["sampling_session_id"]
    (expected,) = decode_sample_output(wire.result(wire.sample(sampler, 0, prompt, **GREEDY)).content).sequences

    answer = client.chat.completions.create(model=trained, messages=MESSAGES, **GREEDY)
    assert answer.choices[0].message.content == chat.reply(prompt, expected.tokens).content
    assert answer.choices[0].finish_reason == "length"
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    same_prompt = {"extra_body": {"chat_template_kwargs": {"greeting": "Good day. "}}}
    untrained = client.chat.completions.create(model=base, messages=MESSAGES, **GREEDY, **same_prompt)
    assert untrained.usage == answer.usage
    assert untrained.choices[0].message.content != answer.choices[0].message.content


def test_a_stream_comes_in_pieces_that_add_up_to_the_whole_answer(client, trained):
    request = {"model": trained, "messages": MESSAGES, "max_completion_tokens": 60, "seed": 1, "n": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.current_completion_snapshot
    assert len(pieces) > 2
    assert len({choice.message.content for choice in whole.choices}) == 2
    assert [(one.message.role, one.message.content, one.finish_reason) for one in streamed.choices] == [
        ("assistant", one.message.content, "length") for one in whole.choices
    ]
    assert streamed.usage == whole.usage


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_completion_ends_before_its_stop_text(client, base, stream):
    text = client.completions.create(model=base, prompt="Once upon", **GREEDY).choices[0].text
    stop = text[-9:-3]
    reply = client.completions.create(model=base, prompt="Once upon", stop=stop, stream=stream, **GREEDY)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_prompts_are_texts_or_token_ids_and_spelt_control_tokens_stay_text(client, base):
    plain = load_chat_format(ModelConfig(name=base))
    tokens = [np.frombuffer(plain.encoder.encode(text), np.int32).tolist() for text in ("One", "Two more")]
    by_text, by_id = (
        client.completions.create(model=base, prompt=prompts, **GREEDY) for prompts in (["One", "Two more"], tokens)
    )
    assert by_text.choices == by_id.choices
    assert [choice.index for choice in by_text.choices] == [0, 1]
    assert client.completions.create(model=base, prompt="<|im_end|>", max_tokens=1).usage.prompt_tokens > 1


def test_the_model_list_has_the_base_model_and_its_sampler_paths(client, base, trained):
    assert {base, trained} <= {model.id for model in client.models.list()}
    assert client.models.retrieve(trained).id == trained


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"model": "gpt-4o"}, 404, "is not served here. Served: "),
        ({"model": "tinker://a/sampler_weights/b"}, 404, "was not found"),
        ({"model": "tinker://a/weights/b"}, 400, "sampler_weights"),
        ({"extra_headers": {"Authorization": "Bearer tml-wrong"}}, 401, "key is wrong"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, 400, "has the role 'narrator'"),
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, 400, "context has room for 4095"),
        ({"messages": [{"role": "user", "content": "a " * 600_000}]}, 400, "far longer"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"n": 2000}, 400, "n: "),
        ({"extra_body": {"chat_template_kwargs": {"misspelt": 1}}}, 400, "chat_template_kwargs.misspelt"),
    ],
)
def test_what_cannot_be_answered_is_refused_in_openais_form(client, base, changes, status, cause):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{"model": base, "messages": MESSAGES, **GREEDY} | changes)
    assert caught.value.status_code == status
    assert cause in caught.value.body["message"]


def test_weights_from_a_template_file_are_not_given_another_template(client, wire, base):
    path = train(wire, 1, ModelConfig(name=base, chat_template="mine.jinja"))
    with pytest.raises(openai.BadRequestError, match="chat_template file"):
        client.chat.completions.create(model=path, messages=MESSAGES, **GREEDY)


def test_an_echoed_prompt_has_the_log_probabilities_that_lm_eval_reads(client, base):
    written = client.completions.create(model=base, prompt="Once upon", logprobs=0, **GREEDY, extra_body=IDS).choices[0]
    tokens = written.prompt_token_ids + written.token_ids
    echoed = client.completions.create(model=base, prompt=tokens, echo=True, logprobs=2, max_tokens=0).choices[0]
    scores, start = echoed.logprobs, len(written.prompt_token_ids)
    assert echoed.text == "".join(scores.tokens) == "Once upon" + written.text
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[start:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)
    is_greedy = [
        own == max(top.values()) for own, top in zip(scores.token_logprobs[1:], scores.top_logprobs[1:], strict=True)
    ]
    assert is_greedy == [False] * (start - 1) + [True] * 12
    chatted = client.chat.completions.create(model=base, messages=MESSAGES, logprobs=True, top_logprobs=3, **GREEDY)
    for entry in chatted.choices[0].logprobs.content:
        assert (len(entry.top_logprobs), entry.top_logprobs[0].token) == (3, entry.token)


@pytest.mark.parametrize("stream", [False, True])
def test_the_engine_stops_writing_for_a_client_that_left(wire, base, monkeypatch, stream):
    jobs, real = [], wire.worker.sample

    def without_stops(job):
        jobs.append(job)
        real(replace(job, params=replace(job.params, stop=[])))

    monkeypatch.setattr(wire.worker, "sample", without_stops)
    body = json.dumps({"model": base, "prompt": "Once", "max_tokens": 4000, "stream": stream})
    routes = openai_routes(LocalModels(wire.worker, wire.store))
    with listen("127.0.0.1", 0, None) as listener, serving(routes, listener):
        with closing(HTTPConnection(*listener.getsockname())) as connection:
            connection.request("POST", "/completions", body)
            wait_until(lambda: jobs)
        wait_until(jobs[0].future.done)
    assert jobs[0].future.cancelled()
    wait_until(lambda: not wire.worker.submit(lambda engine: engine.sampling.busy, Future()).result())
