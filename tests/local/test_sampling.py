"""Batched generation, against one-at-a-time generation without a cache."""

import shutil
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine import continuation
from crucible_hydra.local.engine.decoders import plain, protocol
from crucible_hydra.local.engine.engine import Engine
from crucible_hydra.local.engine.hardware import Profile
from crucible_hydra.local.engine.sampling import SamplingQueue
from crucible_hydra.local.values import SampleJob, SamplerWeights
from crucible_hydra.tinker.codec import decode_sample_output
from crucible_hydra.tinker.values import SamplingParams
from tests.local.models import (
    END,
    PACKED,
    PLAIN,
    VOCABULARY,
    datum,
    load_with_peft,
    random_adapter,
    random_batch,
    reference_logprobs,
)

PROMPT = [5, 6, 7]


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def base(small_models):
    return SamplerWeights(small_models("llama"), None)


def ask(engine, weights, prompt, samples=1, prompt_logprobs=False, **params):
    settings = SamplingParams(**{"max_tokens": 8, "temperature": 0, "top_p": 1, "stop": []} | params)
    job = SampleJob(weights, np.array(prompt, np.int32), settings, samples, prompt_logprobs, Future())
    engine.sampling.add(job)
    return job.future


def finish(engine, future):
    while not future.done():
        engine.sampling.advance()
    return future.result()


def answer(engine, future):
    return decode_sample_output(finish(engine, future))


def tokens_of(engine, future):
    return [list(sequence.tokens) for sequence in answer(engine, future).sequences]


@torch.no_grad()
def greedy(model, prompt, length):
    tokens, logprobs = list(prompt), []
    for _ in range(length):
        best = model(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        logprobs.append(best.values.item())
    return tokens[len(prompt) :], logprobs


@pytest.mark.parametrize(
    ("architecture", "cramped"),
    [
        *((name, False) for name in PACKED | PLAIN),
        ("llama", True),
        ("gpt2", True),
        ("qwen3_5_text", True),
        ("mistral", True),
    ],
)
def test_rows_that_join_and_leave_a_batch_get_the_answers_they_would_get_alone(
    engine, small_models, tmp_path, monkeypatch, architecture, cramped
):
    if cramped:
        monkeypatch.setattr(protocol, "PREFILL_TOKENS", 25)
        monkeypatch.setattr(plain, "MAX_ROWS", 2)
        engine.base_model(small_models(architecture)).profile = Profile(cache_bytes=30_000)
    name = small_models(architecture)
    random_adapter(engine.base_model(name)).save(tmp_path)
    twin, asked = load_with_peft(name, tmp_path), []
    for index, example in enumerate(random_batch(0)):
        length = 1 + index * 5 % 9
        asked.append(
            (example.tokens, length, ask(engine, SamplerWeights(name, tmp_path), example.tokens, max_tokens=length))
        )
        if index % 3 == 2:
            engine.sampling.advance()
            if engine.sampling.busy:
                engine.sampling.advance()
    for prompt, length, future in asked:
        (sequence,) = answer(engine, future).sequences
        tokens, logprobs = greedy(twin, prompt.tolist(), length)
        assert (list(sequence.tokens), sequence.stop_reason) == (tokens, "length")
        np.testing.assert_allclose(sequence.logprobs, logprobs, atol=1e-4)


def test_waiting_requests_share_their_passes_even_when_samplers_alternate(engine, base, tmp_path):
    random_adapter(engine.base_model(base.base_model)).save(tmp_path)
    tuned = SamplerWeights(base.base_model, tmp_path)
    futures = [ask(engine, (base, tuned)[index % 2], PROMPT) for index in range(40)]
    for _ in range(2 * 8):
        engine.sampling.advance()
    assert not engine.sampling.busy
    assert tokens_of(engine, futures[0]) == tokens_of(engine, futures[2]) != tokens_of(engine, futures[1])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_5_text", "mistral"])
def test_seeded_requests_for_one_answer_each_cost_what_one_for_them_all_does(engine, small_models, architecture):
    weights, read = SamplerWeights(small_models(architecture), None), []
    finish(engine, ask(engine, weights, PROMPT, seed=0))
    embedding = engine.base_model(weights.base_model).network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    prompt = range(40)
    finish(engine, ask(engine, weights, prompt, samples=8, seed=0))
    together, read[:] = read[:], []
    for future in [ask(engine, weights, prompt, seed=seed) for seed in range(8)]:
        finish(engine, future)
    assert read == together and max(read) == read[0] <= 40 and len(read) <= 9


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_request_that_comes_late_reuses_a_running_rows_prompt_and_keeps_its_bits(engine, small_models, architecture):
    weights, read, prompt = SamplerWeights(small_models(architecture), None), [], range(40)
    alone = finish(engine, ask(engine, weights, prompt, seed=1, temperature=1))
    ask(engine, weights, prompt, seed=0, temperature=1)
    for _ in range(3):
        engine.sampling.advance()
    embedding = engine.base_model(weights.base_model).network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    assert finish(engine, ask(engine, weights, prompt, seed=1, temperature=1)) == alone
    assert max(read) <= 8


@pytest.mark.parametrize(
    ("architecture", "requests", "other_sampler"),
    [("llama", 1, False), ("llama", 128, False), ("llama", 1, True), ("gpt2", 1, False), ("mistral", 1, False)],
)
def test_128_long_answers_do_not_hold_up_a_short_one(
    engine, small_models, tmp_path, architecture, requests, other_sampler
):
    name, written = small_models(architecture), []
    random_adapter(engine.base_model(name)).save(tmp_path)
    engine.sampling = SamplingQueue(engine.decoders, clock=count().__next__)  # Every step takes equally long.
    long = SamplingParams(max_tokens=80, stop=[])
    for _ in range(requests):
        job = SampleJob(SamplerWeights(name, None), np.array(PROMPT), long, 128 // requests, False, Future())
        engine.sampling.add(replace(job, on_token=lambda index, _, job=job: written.append((id(job), index))))
    engine.sampling.advance()
    short = ask(engine, SamplerWeights(name, tmp_path if other_sampler else None), PROMPT, max_tokens=12)
    assert len(tokens_of(engine, short)[0]) == 12
    assert 10 <= max(Counter(written).values()) <= 14


def test_a_stream_of_requests_does_not_starve_another_sampler(engine, base, tmp_path):
    random_adapter(engine.base_model(base.base_model)).save(tmp_path)
    ask(engine, base, PROMPT)
    other = ask(engine, SamplerWeights(base.base_model, tmp_path), PROMPT)
    for _ in range(2 * 8):
        engine.sampling.advance()
        ask(engine, base, PROMPT)
    assert other.done()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gpt2", "mistral"])
def test_a_seeded_answer_has_the_same_bits_whatever_else_is_in_flight(engine, small_models, tmp_path, architecture):
    name = small_models(architecture)
    random_adapter(engine.base_model(name)).save(tmp_path)
    tuned, random = SamplerWeights(name, tmp_path), np.random.default_rng(0)
    prompts = [example.tokens for example in random_batch(0)] + [random.integers(VOCABULARY, size=70)]

    def ask_for(index):
        settings = {"temperature": index % 3 / 2, "top_p": 0.9 if index == 4 else 1, "max_tokens": 2 + index}
        return ask(engine, tuned, prompts[index], 1 + index % 4, prompt_logprobs=index % 2, seed=index, **settings)

    alone = [finish(engine, ask_for(index)) for index in range(len(prompts))]
    for most_steps_between in (0, 3):
        futures = []
        for index in random.permutation(2 * [*range(len(prompts))]).tolist():  # Each is sent twice, as by a retry.
            futures.append((index, ask_for(index)))
            ask(engine, SamplerWeights(name, tmp_path if index % 5 else None), prompts[index - 1], max_tokens=3)
            for _ in range(random.integers(most_steps_between + 1)):
                if engine.sampling.busy:
                    engine.sampling.advance()
        assert [finish(engine, future) for _, future in futures] == [alone[index] for index, _ in futures]


def test_the_samples_of_a_request_and_of_another_seed_all_differ(engine, base):
    futures = [ask(engine, base, PROMPT, samples=3, temperature=1, seed=seed) for seed in (7, -8)]
    assert len({tuple(tokens) for future in futures for tokens in tokens_of(engine, future)}) == 6


@pytest.mark.parametrize(
    ("top_k", "top_p", "likely"), [(-1, 1, 64), (5, 1, 64), (-1, 0.8, 64), (-1, 0.8, 2), (9, 0.7, 2)]
)
def test_draws_follow_the_distribution_that_transformers_defines(engine, base, monkeypatch, top_k, top_p, likely):
    monkeypatch.setattr(continuation, "_LIKELY_TOKENS", likely)
    monkeypatch.setattr(continuation, "_DRAW_BLOCK", 7)
    logits = AutoModelForCausalLM.from_pretrained(base.base_model)(torch.tensor([PROMPT])).logits[:, -1].detach()
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k if top_k > 0 else 64), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    future = ask(engine, base, PROMPT, samples=1000, max_tokens=1, temperature=0.7, top_k=top_k, top_p=top_p, seed=0)
    counts = Counter(tokens[0] for tokens in tokens_of(engine, future))
    for token, probability in enumerate(logits.softmax(-1)[0].tolist()):
        assert abs(counts[token] - 1000 * probability) <= 4.5 * (1000 * probability) ** 0.5


def test_generation_ends_with_a_stop_token_or_a_stop_text(engine, base):
    (free,) = tokens_of(engine, ask(engine, base, PROMPT, temperature=5, seed=0))
    assert len(set(free[:4])) == 4
    for stop in ([free[3]], [f"{free[2]}><{free[3]}", "never"]):
        (sequence,) = answer(engine, ask(engine, base, PROMPT, temperature=5, seed=0, stop=stop)).sequences
        assert (list(sequence.tokens), sequence.stop_reason) == (free[:4], "stop")


def test_the_models_end_token_stops_unless_the_stop_list_is_empty(engine, base):
    settings = {"samples": 30, "max_tokens": 20, "temperature": 5, "seed": 0}
    free = tokens_of(engine, ask(engine, base, PROMPT, stop=[], **settings))
    expected = [tokens[: tokens.index(END) + 1] if END in tokens else tokens for tokens in free]
    assert tokens_of(engine, ask(engine, base, PROMPT, stop=None, **settings)) == expected != free


@pytest.mark.parametrize("prompt", [[5], [5, 6, 7, 8]])
def test_prompt_logprobs(engine, base, prompt):
    scored = answer(engine, ask(engine, base, prompt, prompt_logprobs=True)).prompt_logprobs
    expected = reference_logprobs(AutoModelForCausalLM.from_pretrained(base.base_model), datum([*prompt, 0]))
    np.testing.assert_allclose(scored, [np.nan, *expected[:-1].tolist()], atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral"])
def test_the_likeliest_tokens_at_each_place_of_a_prompt(engine, small_models, architecture):
    weights, prompt = SamplerWeights(small_models(architecture), None), np.array([5, 6, 7, 8], np.int32)
    jobs = [SampleJob(weights, prompt, SamplingParams(1), 1, True, Future(), top_logprobs=k) for k in (2, 5)]
    for job in jobs:
        engine.sampling.add(job)
    logits = AutoModelForCausalLM.from_pretrained(weights.base_model)(torch.tensor(prompt)[None]).logits[0, :-1]
    for job in jobs:
        ids, logprobs = answer(engine, job.future).top_prompt_logprobs
        expected = logits.detach().log_softmax(-1).topk(job.top_logprobs)
        assert ids.tolist() == [[0] * job.top_logprobs, *expected.indices.tolist()]
        np.testing.assert_allclose(logprobs, [[-99999] * job.top_logprobs, *expected.values.tolist()], atol=1e-4)


def test_a_teacher_of_another_architecture_scores_while_the_student_samples(engine, base, small_models):
    teacher = small_models("gpt2")
    sampled = ask(engine, base, PROMPT)
    engine.sampling.advance()
    scored = answer(engine, ask(engine, SamplerWeights(teacher, None), PROMPT, prompt_logprobs=True)).prompt_logprobs
    expected = reference_logprobs(AutoModelForCausalLM.from_pretrained(teacher), datum(PROMPT))
    np.testing.assert_allclose(scored[1:], expected.tolist(), atol=1e-4)
    assert tokens_of(engine, sampled) == [greedy(AutoModelForCausalLM.from_pretrained(base.base_model), PROMPT, 8)[0]]


def test_each_token_is_reported_before_the_answer(engine, base):
    future, seen = Future(), [[], []]
    params = SamplingParams(max_tokens=5, seed=0, stop=[END, "<9>"])

    def report(index, token):
        assert not future.done()
        seen[index].append(token)

    engine.sampling.add(SampleJob(base, np.array(PROMPT, np.int32), params, 2, False, future, report))
    assert tokens_of(engine, future) == seen


def test_cancelled_requests_stop_costing_work(engine, base):
    future = ask(engine, base, PROMPT, max_tokens=80)
    engine.sampling.advance()
    future.cancel()
    engine.sampling.advance()
    assert not engine.sampling.busy


def test_missing_weights_fail_their_own_requests_only(engine, base, tmp_path):
    lost, fine = ask(engine, SamplerWeights(base.base_model, tmp_path / "gone"), PROMPT), ask(engine, base, PROMPT)
    with pytest.raises(RefusedError, match="deleted or is damaged"):
        answer(engine, lost)
    assert len(tokens_of(engine, fine)[0]) == 8


def test_a_stop_text_without_a_tokenizer_fails_its_own_request_only(engine, small_models, tmp_path):
    folder = shutil.copytree(small_models("gpt2"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    weights = SamplerWeights(str(folder), None)
    needy, fine = ask(engine, weights, PROMPT, stop=["."]), ask(engine, weights, PROMPT)
    with pytest.raises(RefusedError, match="no tokenizer files"):
        answer(engine, needy)
    assert len(tokens_of(engine, fine)[0]) == 8
