"""The paths for a CUDA card, against PEFT in float32. They run on a simulated card, and on any real one."""

import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from crucible_hydra.errors import RefusedError
from crucible_hydra.local import memory
from crucible_hydra.local.engine import attention, hardware, passes
from crucible_hydra.local.engine import model as loading
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.decoders import choice, draws, steps
from crucible_hydra.local.engine.decoders.cache import FixedCache, FlashStepLayout
from crucible_hydra.local.engine.engine import Engine
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.packing import pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, require_close_logits
from crucible_hydra.local.values import SamplerWeights
from crucible_hydra.tinker.values import AdamParams
from tests.local import simulated_card
from tests.local.models import (
    VOCABULARY,
    datum,
    load_with_peft,
    random_adapter,
    random_batch,
    reference_logprobs,
    reference_loss,
)
from tests.local.test_learning import peft_twin, run
from tests.local.test_sampling import answer, ask, finish

NEEDS_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA card.")
FAMILIES = ["qwen3", "qwen3_5_text"]


@pytest.fixture(scope="module", params=["simulated", pytest.param("cuda", marks=NEEDS_CARD)])
def card(request):
    """An engine that keeps its models for all the tests, since their trials take a while."""
    return Engine("cuda") if request.param == "cuda" else Engine("cpu", "bfloat16")


@pytest.fixture
def engine(card, monkeypatch):
    if card._device == "cpu":
        simulated_card.simulate(monkeypatch)
    return card


def saved_adapter(engine, name, folder, factor=1):
    adapter = random_adapter(engine.base_model(name))
    adapter.values.mul_(factor)
    folder.mkdir(exist_ok=True)
    adapter.save(folder)
    return SamplerWeights(name, folder)


def assert_learns_as_peft(model, folder):
    learner = Learner(random_adapter(model), {})
    twin, data = peft_twin(learner.adapter, folder), random_batch(0)
    (expected := reference_loss(twin, data)).backward()
    assert run(learner, data).metrics["loss:sum"] == pytest.approx(expected.item(), rel=0.01)
    theirs = {name.replace(".default", ""): p.grad for name, p in twin.named_parameters() if p.requires_grad}
    ours = learner.adapter.named(learner.optimizer.gradients.cpu())
    difference = torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs])
    assert difference.norm() < 0.1 * learner.optimizer.gradients.norm().cpu()
    assert learner.adapter.values.dtype == learner.optimizer.gradients.dtype == torch.float32


def assert_samples_as_peft(engine, weights):
    prompts = [[7], *(example.tokens.tolist() for example in random_batch(0))]
    asked = []
    for index, prompt in enumerate(prompts):
        settings = {"temperature": 1, "max_tokens": 2 + index % 4, "seed": index if index % 2 else None}
        asked.append(ask(engine, weights, prompt, samples=1 + index % 2, **settings))
        if index % 4 == 3:
            engine.sampling.advance()
    twin, errors = load_with_peft(weights.base_model, weights.adapter_dir), []
    for prompt, future in zip(prompts, asked, strict=True):
        for sequence in answer(engine, future).sequences:
            expected = reference_logprobs(twin, datum([*prompt, *sequence.tokens]))[len(prompt) - 1 :]
            errors += np.abs(expected.detach().numpy() - sequence.logprobs).tolist()
    assert np.mean(errors) < 0.05 and max(errors) < 0.4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_fast_path_passes_its_trial_and_gives_pefts_results(engine, small_models, tmp_path, family):
    decoders = engine.decoders(small_models(family))
    model = decoders.model
    assert (model.dtype, model.packs, model.flash, model.deterministic) == (torch.bfloat16, True, True, True)
    assert (decoders._layout, decoders._steps) == (FlashStepLayout, steps.GraphSteps)
    assert (decoders._extend, decoders._seeded_rows) == (draws.extend_on_device, 64)
    assert "forward" in vars(model.network.model.layers[0].mlp)
    assert_learns_as_peft(model, tmp_path)
    assert_samples_as_peft(engine, saved_adapter(engine, model.name, tmp_path))


def test_another_adapter_needs_no_new_capture(engine, small_models, tmp_path, monkeypatch):
    first, second = (saved_adapter(engine, small_models("qwen3"), tmp_path / str(x), x) for x in (1, -2))
    assert_samples_as_peft(engine, first)
    monkeypatch.setattr(steps, "capture", lambda *_: pytest.fail("It captured again."))
    assert_samples_as_peft(engine, second)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seeded_answer_does_not_depend_on_its_batch(engine, small_models, tmp_path, family):
    weights, prompts = saved_adapter(engine, small_models(family), tmp_path), [x.tokens for x in random_batch(0)]

    def ask_for(index):
        top_p = 0.9 if index == 4 else 1
        return ask(engine, weights, prompts[index], seed=index, temperature=1, top_p=top_p, max_tokens=3)

    alone = {index: finish(engine, ask_for(index)) for index in (0, 4, 8)}
    ask(engine, weights, prompts[0], samples=3, max_tokens=4)
    crowd = [(index, ask_for(index)) for index in 8 * [*range(len(prompts))]]
    results = [(index, finish(engine, future)) for index, future in crowd]
    assert all(result == alone[index] for index, result in results if index in alone)


def test_a_resumed_run_equals_an_unbroken_one(engine, small_models, tmp_path):
    def train(learner, batches):
        for seed in batches:
            run(learner, random_batch(seed))
            learner.optim_step(AdamParams(0.01))
        return learner.adapter.values

    model = engine.base_model(small_models("qwen3"))
    unbroken = Learner(random_adapter(model), {})
    train(unbroken, [0])
    unbroken.save(tmp_path, with_optimizer=True)
    resumed = Learner(Adapter.load(model, tmp_path), {})
    resumed.optimizer.load(tmp_path)
    assert torch.equal(train(resumed, [1, 2]), train(unbroken, [1, 2]))


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1), (5, 1), (-1, 0.8), (9, 0.7), (500, 1)])
def test_draws_on_the_device_follow_the_distribution_that_transformers_defines(card, top_k, top_p):
    logits = expected = torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0))
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k if top_k > 0 else 64), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    settings = [(0.7, top_k, top_p, share / 2000) for share in range(2000)]
    *drawn, greedy = draws.draw(logits.expand(2001, -1).to(card._device), [*settings, (0, top_k, top_p, 0.99)])
    counts = Counter(token for token, _ in drawn)
    shares = expected.softmax(-1)[0]
    assert [counts[token] for token in range(VOCABULARY)] == pytest.approx((2000 * shares).tolist(), abs=1.01)
    assert all(shares[token] > 0 for token in counts) and greedy[0] == logits.argmax()
    assert dict(drawn) == pytest.approx({token: logits.log_softmax(-1)[0, token].item() for token in counts}, abs=1e-5)


@NEEDS_CARD
def test_a_card_that_really_runs_out_of_memory_halves_its_packs(small_models):
    model = Engine("cuda").base_model(small_models("qwen3"))
    data = [datum(row) for row in np.random.default_rng(0).integers(VOCABULARY, size=(400, 90))]
    roomy, cramped = (Learner(random_adapter(model), {}) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    expected = run(roomy, data).metrics
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert run(cramped, data).metrics == pytest.approx(expected, rel=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.halvings > 0


def test_without_cudas_kernels_each_part_falls_back_aloud(small_models, tmp_path, monkeypatch, capsys):
    simulated_card.use_cuda_profile(monkeypatch)
    simulated_card.use_swiglu(monkeypatch, None)
    monkeypatch.setattr(steps, "capture", None)
    monkeypatch.setattr(draws, "draw", None)
    engine = Engine("cpu", "bfloat16")
    model = engine.base_model(small_models("qwen3"))
    said = capsys.readouterr().out
    assert all(x in said for x in ("Liger", "one sequence at a time", "without CUDA graphs", "tokens on the CPU"))
    assert_learns_as_peft(model, tmp_path)
    assert_samples_as_peft(engine, saved_adapter(engine, model.name, tmp_path))


def test_kernels_that_compute_something_else_are_found_out(small_models, monkeypatch, capsys):
    def not_causal(*given, **options):
        return simulated_card.flash_attention(*given[:8], False, False, **options)

    simulated_card.simulate(monkeypatch)
    simulated_card.use_swiglu(monkeypatch, lambda gate, up: torch.nn.functional.silu(gate) * up.detach() + 0 * up)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", not_causal)
    use = steps.GraphSteps.use
    monkeypatch.setattr(steps.GraphSteps, "use", lambda self, x: len(self._by_shape) > 1 or use(self, x))
    decoders = Engine("cpu", "bfloat16").decoders(small_models("qwen3"))
    model = decoders.model
    assert not model.flash and decoders._steps is steps.Steps
    assert capsys.readouterr().out.count("its results were off by") == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_trains_packed_but_fails_to_decode_so_is_sampled_by_its_own_code(
    small_models, tmp_path, monkeypatch, capsys, family
):
    monkeypatch.setattr(FixedCache, "write", None)
    engine = Engine("cpu", "bfloat16")
    model = engine.base_model(small_models(family))
    assert_samples_as_peft(engine, saved_adapter(engine, model.name, tmp_path))
    said = capsys.readouterr().out
    assert model.packs and "sampled by its own code" in said and "prompts of one length" not in said
    assert_learns_as_peft(model, tmp_path)


def test_a_new_base_model_gets_the_memory_that_idle_samplers_kept(engine, small_models, tmp_path):
    finish(engine, ask(engine, SamplerWeights(small_models("qwen3"), None), [5, 6], max_tokens=1))
    cache = weakref.ref(engine.decoders(small_models("qwen3"))._kept[1.0].cache)
    with pytest.raises(RefusedError, match="no such folder"):
        engine.base_model(str(tmp_path / "absent"))
    assert cache() is None


def test_a_trial_in_bfloat16_allows_a_trained_models_rounding_and_finds_a_fault_under_a_large_mean():
    logits, noise = torch.randn(2, 3, 1000, generator=torch.Generator().manual_seed(0))
    require_close_logits(logits + 0.07 * noise + 11.5, logits + 10, torch.bfloat16)
    with pytest.raises(MismatchError):
        require_close_logits(logits + 0.18 * noise + 10, logits + 10, torch.bfloat16)


def test_the_setting_gives_up_the_fixed_order_of_sums(small_models, monkeypatch):
    simulated_card.simulate(monkeypatch)
    monkeypatch.setenv(hardware.DETERMINISTIC_VARIABLE, "0")
    decoders = Engine("cpu", "bfloat16").decoders(small_models("qwen3"))
    model = decoders.model
    assert (model.deterministic, decoders._seeded_rows) == (False, 0)


def test_torchs_own_operator_takes_our_arguments_and_has_a_gradient():
    (pack,) = pack_sequences([example.tokens for example in random_batch(0)], 1000)
    shapes = [(len(pack.tokens), heads, 8) for heads in (4, 2, 2)]
    states = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    output = attention.PackLayout(pack, torch.device("meta"), flash=True).attend(0, *states, 0.5)
    assert output.shape == shapes[0] and "FlashAttentionBackward" in output.grad_fn.name()


@pytest.mark.parametrize(
    ("device", "has_it", "chosen"), [("cuda", 1, "bfloat16"), ("cuda", 0, "float32"), ("cpu", 1, "float32")]
)
def test_bfloat16_is_the_default_only_on_a_card_that_has_it(monkeypatch, device, has_it, chosen):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_it)
    assert hardware.choose_dtype("auto", torch.device(device)) == getattr(torch, chosen)


def test_an_8b_download_is_found_to_fit_a_card_of_24_gb(tmp_path, monkeypatch):
    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(tmp_path)
    monkeypatch.setattr(memory, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=24 * 10**9))
    assert 16e9 < memory.bytes_to_load(str(tmp_path)) < memory.available_bytes() == 24e9


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bfloat16_also_runs_on_the_cpus_own_paths(small_models, tmp_path, family):
    engine = Engine("cpu", "bfloat16")
    assert_learns_as_peft(engine.base_model(small_models(family)), tmp_path)
    assert_samples_as_peft(engine, saved_adapter(engine, small_models(family), tmp_path))


def run_out_of_memory(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_halves_the_packs_and_gives_the_same_update(small_models, monkeypatch, capsys):
    model = loading.BaseModel(small_models("llama"), "cpu")
    roomy, cramped = (Learner(random_adapter(model), {}) for _ in range(2))
    expected = [run(roomy, random_batch(seed)).metrics for seed in (0, 1)]
    run(cramped, random_batch(0))

    def at_the_first_layer(module, given):  # By then the later layers have added to their gradients.
        if given[0].shape[1] > 40 and given[0].requires_grad:
            given[0].register_hook(run_out_of_memory)

    model.network.model.layers[0].mlp.register_forward_pre_hook(at_the_first_layer)
    assert run(cramped, random_batch(1)).metrics == pytest.approx(expected[1], abs=1e-5)
    torch.testing.assert_close(cramped.optimizer.gradients, roomy.optimizer.gradients, atol=2e-5, rtol=1e-4)
    assert f"micro-batches of {passes.micro_batch_tokens(model)} tokens" in capsys.readouterr().out
    assert passes.micro_batch_tokens(model) <= 32


def test_sampling_that_ran_out_of_memory_keeps_no_tensor_in_its_error(small_models):
    engine, weights, held = Engine("cpu"), SamplerWeights(small_models("gpt2"), None), []
    finish(engine, ask(engine, weights, [5, 6]))

    def fail(_, given):
        held.append(weakref.ref(given[0]))
        run_out_of_memory()

    engine.base_model(weights.base_model).network.transformer.h[1].mlp.register_forward_pre_hook(fail)
    failed = ask(engine, weights, [5, 6])
    engine.sampling.advance()
    assert "Sampling 1 rows of up to 2 tokens does not fit" in str(failed.exception())
    assert [tensor() for tensor in held] == [None]


def test_what_can_never_fit_is_refused_with_its_size_and_the_way_out(small_models, monkeypatch):
    engine, name = Engine("cpu"), small_models("gpt2")
    with monkeypatch.context() as patch:
        patch.setattr(loading.AutoModelForCausalLM, "from_pretrained", run_out_of_memory)
        with pytest.raises(RefusedError, match=r"GB of weights, does not fit.*service\.dtype=bfloat16"):
            engine.base_model(name)
    model = engine.base_model(name)
    with monkeypatch.context() as patch:
        patch.setattr(model, "logits", run_out_of_memory)
        with pytest.raises(RefusedError, match=r"sequence of 59 tokens does not fit.*model\.max_length"):
            run(Learner(random_adapter(model), {}), [datum(range(60))])
    assert model.halvings == 0

    finish(engine, ask(engine, SamplerWeights(name, None), [5, 6]))
    cache = choice.FixedCache
    monkeypatch.setattr(choice, "FixedCache", lambda *given: run_out_of_memory() if given[0] > 50 else cache(*given))
    large, small = (ask(engine, SamplerWeights(name, None), [5, 6], max_tokens=count) for count in (60, 20))
    with pytest.raises(RefusedError, match=r"for 62 tokens does not fit.*max_tokens"):
        finish(engine, large)
    assert len(answer(engine, small).sequences[0].tokens) == 20
