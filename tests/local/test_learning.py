"""The engine's losses, gradients and updates, against PEFT, autograd and torch's AdamW."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch

from crucible_hydra import load_config
from crucible_hydra.errors import ConfigError, RefusedError
from crucible_hydra.local.engine import passes, products
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.engine import Engine
from crucible_hydra.local.engine.hardware import choose_device
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.values import LoraShape, SampleJob, SamplerWeights
from crucible_hydra.tinker.codec import LossRequest
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, AdamParams, Datum, SamplingParams
from tests.local.models import (
    PACKED,
    PLAIN,
    datum,
    load_with_peft,
    random_adapter,
    random_batch,
    reference_logprobs,
    reference_loss,
)


@pytest.fixture(scope="module")
def llama(small_models):
    return BaseModel(small_models("llama"))


def run(learner, data, loss_fn="cross_entropy", config=None, forward_only=False):
    return learner.forward_backward(LossRequest("model", 1, data, loss_fn, config or {}, forward_only))


def peft_twin(adapter, folder):
    adapter.save(folder)
    return load_with_peft(adapter.model.name, folder, is_trainable=True)


def assert_same_gradients(learner, twin):
    expected = {name.replace(".default", ""): p.grad for name, p in twin.named_parameters() if p.requires_grad}
    assert all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(learner.adapter.named(learner.optimizer.gradients), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("trained_only", [False, True])
@pytest.mark.parametrize("architecture", [name for name in PACKED | PLAIN if name != "rwkv"])
def test_losses_and_gradients_match_peft(small_models, tmp_path, architecture, trained_only):
    model = BaseModel(small_models(architecture))
    assert model.packs == (architecture in PACKED)
    learner = Learner(random_adapter(model), {TRAINED_LOGPROBS_ONLY: "1"} if trained_only else {})
    twin, data = peft_twin(learner.adapter, tmp_path), random_batch(0)
    output, expected = run(learner, data), reference_loss(twin, data)
    expected.backward()
    assert output.metrics["loss:sum"] == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(learner, twin)
    for example, own in zip(data, output.outputs, strict=True):
        kept = example.loss_inputs["weights"] != 0 if trained_only else 1
        np.testing.assert_allclose(
            own["logprobs"], reference_logprobs(twin, example).detach().numpy() * kept, atol=1e-4
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("budget", [None, 30, 8])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_packed_path_matches_the_plain_one_under_any_memory_budget(
    small_models, monkeypatch, architecture, budget, seed
):
    data = random_batch(seed)
    with monkeypatch.context() as patch:
        patch.setattr(BaseModel, "_unpackable", lambda model: ["a test"])
        plain = Learner(random_adapter(BaseModel(small_models(architecture))), {})
    expected = run(plain, data)
    if budget:
        monkeypatch.setattr(passes, "micro_batch_tokens", lambda model: budget)
        monkeypatch.setattr(passes, "logits_rows", lambda model: 5)
    packed = Learner(random_adapter(BaseModel(small_models(architecture))), {TRAINED_LOGPROBS_ONLY: "1"})
    assert run(packed, data).metrics == pytest.approx(expected.metrics, abs=1e-5)
    torch.testing.assert_close(packed.optimizer.gradients, plain.optimizer.gradients, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("groups", [(True, False, False), (False, True, False), (False, False, True)])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_each_group_of_layers_trains_alone(small_models, tmp_path, architecture, groups):
    adapter = Adapter.create(BaseModel(small_models(architecture)), LoraShape(2, *groups), seed=0)
    adapter.values.add_(0.05)
    assert all(["attn", "mlp", "lm_head"][groups.index(True)] in path for path in adapter.factors)
    learner, twin = Learner(adapter, {}), peft_twin(adapter, tmp_path)
    run(learner, random_batch(0))
    reference_loss(twin, random_batch(0)).backward()
    assert_same_gradients(learner, twin)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral"])
def test_a_sequence_far_over_the_budget_keeps_less_for_the_same_gradients(small_models, monkeypatch, architecture):
    model = BaseModel(small_models(architecture))

    def kept_and_gradients(budget):
        monkeypatch.setattr(passes, "micro_batch_tokens", lambda model: budget)
        learner, sizes = Learner(random_adapter(model), {}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda x: x):
            run(learner, [datum(range(60))])
        return sum(sizes), learner.optimizer.gradients

    (little, recomputed), (much, usual) = kept_and_gradients(10), kept_and_gradients(100)
    assert little < much / 3
    assert torch.equal(recomputed, usual)


def test_gradients_accumulate_and_a_forward_pass_adds_none(llama):
    data = random_batch(0)
    whole, parts = Learner(random_adapter(llama), {}), Learner(random_adapter(llama), {})
    run(whole, data)
    run(parts, data[:4])
    run(parts, data, forward_only=True)
    run(parts, data[4:])
    torch.testing.assert_close(parts.optimizer.gradients, whole.optimizer.gradients, atol=2e-5, rtol=1e-4)


def test_a_pass_has_the_same_bits_whatever_ran_before_it(small_models, tmp_path):
    engine, name = Engine(), small_models("llama")
    first, other, again = (Learner(random_adapter(engine.base_model(name)), {}) for _ in range(3))
    expected = run(first, random_batch(0))
    run(other, random_batch(1))
    other.optim_step(AdamParams(0.1))
    other.save(tmp_path, with_optimizer=False)
    engine.sampling.add(SampleJob(SamplerWeights(name, tmp_path), np.arange(5), SamplingParams(), 2, True, Future()))
    engine.sampling.advance()
    np.testing.assert_equal(run(again, random_batch(0)).outputs, expected.outputs)
    assert torch.equal(again.optimizer.gradients, first.optimizer.gradients)


def test_a_batch_without_any_weight_has_no_loss_and_no_gradient(llama):
    learner = Learner(random_adapter(llama), {TRAINED_LOGPROBS_ONLY: "1"})
    assert run(learner, [datum([3, 4, 5], [0, 0])]).metrics == {"loss:sum": 0}
    assert learner.optim_step(AdamParams()) == {"unclipped_grad_l2:mean": 0}
    assert torch.equal(learner.adapter.values, random_adapter(llama).values)


@pytest.mark.parametrize(
    ("loss_fn", "config", "term"),
    [
        ("importance_sampling", {}, lambda p, r, a: -r * a),
        ("ppo", {}, lambda p, r, a: -torch.minimum(r * a, r.clip(0.8, 1.2) * a)),
        ("ppo", {"clip_high_threshold": 1.05}, lambda p, r, a: -torch.minimum(r * a, r.clip(0.8, 1.05) * a)),
        ("cispo", {}, lambda p, r, a: -r.detach().clip(0, 4) * a * p),
        (
            "cispo",
            {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1},
            lambda p, r, a: -r.detach().clip(0.9, 1.1) * a * p,
        ),
    ],
)
def test_policy_gradient_losses_match_autograd(llama, tmp_path, loss_fn, config, term):
    learner = Learner(random_adapter(llama), {TRAINED_LOGPROBS_ONLY: "1"})
    twin, generator = peft_twin(learner.adapter, tmp_path), torch.Generator().manual_seed(0)
    data, reported, expected = [], [], 0
    for example in random_batch(0):
        logprobs = reference_logprobs(twin, example)
        noise, advantages = torch.randn(2, len(logprobs), generator=generator) * torch.tensor([[0.3], [0.02]])
        has_old, has_advantage = torch.rand(2, len(logprobs), generator=generator) < 0.6
        old, advantages = (logprobs.detach() + noise) * has_old, advantages * has_advantage
        expected += term(logprobs, (logprobs - old).exp(), advantages).sum()
        reported.append(logprobs.detach() * (has_old | has_advantage))
        inputs = {"logprobs": old.numpy(), "advantages": advantages.numpy()}
        data.append(Datum(example.tokens, inputs | {"target_tokens": example.loss_inputs["target_tokens"]}))
    expected.backward()
    output = run(learner, data, loss_fn, config)
    assert output.metrics["loss:sum"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(learner, twin)
    np.testing.assert_allclose(
        np.concatenate([own["logprobs"] for own in output.outputs]), torch.cat(reported), atol=1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_products_for_wide_layers_match_peft(small_models, tmp_path, monkeypatch, architecture):
    model, data = BaseModel(small_models(architecture)), random_batch(0)
    signed = Learner(random_adapter(model, train_unembed=False), {})
    monkeypatch.setattr(products, "_WIDE", 0)
    data[0].loss_inputs["weights"][:] *= -1
    twin = peft_twin(signed.adapter, tmp_path)
    expected = reference_loss(twin, data)
    expected.backward()
    for forward_only in (True, False):
        assert run(signed, data, forward_only=forward_only).metrics["loss:sum"] == pytest.approx(
            expected.item(), abs=1e-4
        )
    assert_same_gradients(signed, twin)


def test_several_targets_for_a_token_match_autograd(llama, tmp_path):
    learner = Learner(random_adapter(llama), {TRAINED_LOGPROBS_ONLY: "1"})
    twin, random, data, expected = peft_twin(learner.adapter, tmp_path), np.random.default_rng(0), [], []
    for example in random_batch(0):
        targets = random.integers(8, size=(len(example.tokens), 3))
        weights = (random.random(targets.shape) * example.loss_inputs["weights"][:, None]).astype(np.float32)
        data.append(Datum(example.tokens, {"target_tokens": targets, "weights": weights}))
        logprobs = twin(input_ids=torch.tensor(example.tokens).long()[None]).logits[0].log_softmax(-1)
        chosen = logprobs.gather(1, torch.tensor(targets))
        (-chosen * torch.tensor(weights)).sum().backward()
        expected.append(chosen.detach().numpy() * (weights != 0))
    output = run(learner, data)
    assert_same_gradients(learner, twin)
    np.testing.assert_allclose(np.vstack([own["logprobs"] for own in output.outputs]), np.vstack(expected), atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "granite", "mistral"])
def test_a_model_on_the_slow_path_says_so_and_why(small_models, capsys, architecture):
    BaseModel(small_models(architecture))
    reason = {"llama": None, "granite": "off by", "mistral": "sliding_window"}[architecture]
    said = capsys.readouterr().out
    assert ("slow path" in said and reason in said) if reason else not said


def test_negative_weights_reverse_the_gradient(llama):
    data = random_batch(0)
    negated = [Datum(each.tokens, {**each.loss_inputs, "weights": -each.loss_inputs["weights"]}) for each in data]
    up, down = (Learner(random_adapter(llama), {TRAINED_LOGPROBS_ONLY: "1"}) for _ in range(2))
    assert run(up, data).metrics["loss:sum"] == -run(down, negated).metrics["loss:sum"] > 0
    assert torch.equal(up.optimizer.gradients, -down.optimizer.gradients)


def test_updates_match_torch_adamw_with_decay_and_clipping(llama):
    learner = Learner(random_adapter(llama), {})
    values = learner.adapter.values.clone().requires_grad_()
    optimizer = torch.optim.AdamW([values], lr=0.01, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1)
    for step in range(4):
        run(learner, random_batch(step))
        values.grad = learner.optimizer.gradients.clone()
        norm = torch.nn.utils.clip_grad_norm_([values], 0.5).item()
        optimizer.step()
        metrics = learner.optim_step(AdamParams(0.01, 0.8, 0.9, 1e-6, 0.1, grad_clip_norm=0.5))
        assert norm > 0.5
        assert metrics == {"unclipped_grad_l2:mean": pytest.approx(norm, rel=1e-5)}
    torch.testing.assert_close(learner.adapter.values, values.detach(), atol=1e-6, rtol=0)


def test_a_huge_clip_norm_and_statistics_leave_the_update_bit_equal(llama):
    def train(metadata, clip_norm):
        learner = Learner(random_adapter(llama), metadata)
        for step in range(3):
            run(learner, random_batch(step))
            learner.optim_step(AdamParams(0.01, grad_clip_norm=clip_norm))
        return learner.adapter.values

    assert torch.equal(train({GRADIENT_STATISTICS: "1"}, 1e12), train({}, 0))


def test_gradient_statistics_match_autograd_before_clipping(llama, tmp_path):
    learner = Learner(Adapter.create(llama, LoraShape(4, True, True, True), seed=0), {GRADIENT_STATISTICS: "1"})
    twin = peft_twin(learner.adapter, tmp_path)
    reference_loss(twin, random_batch(0)).backward()
    run(learner, random_batch(0))
    metrics = learner.optim_step(AdamParams(grad_clip_norm=1e-3))
    expected = {}
    for path, module in twin.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            both = np.concatenate([each.default.weight.grad.flatten() for each in (module.lora_A, module.lora_B)])
            figures = {"norm": np.linalg.norm(both), "mean": both.mean(), "std": both.std(), "min": both.min()}
            figures |= {"max": both.max(), "sparsity": np.mean(both == 0)}
            expected |= {f"layer/{path}/{name}": value for name, value in figures.items()}
    expected["unclipped_grad_l2:mean"] = np.linalg.norm([v for key, v in expected.items() if key.endswith("/norm")])
    assert len(expected) == 6 * 15 + 1
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_the_gradients_of_a_pass_that_failed_part_way_are_never_applied(llama, monkeypatch):
    learner = Learner(random_adapter(llama), {})
    run(learner, random_batch(0))
    with monkeypatch.context() as patch:
        patch.setattr(llama, "logits", lambda states: torch.empty(-1))
        with pytest.raises(RuntimeError):
            run(learner, random_batch(1))
    with pytest.raises(RefusedError, match="failed part way"):
        learner.optim_step(AdamParams())
    assert torch.equal(learner.adapter.values, random_adapter(llama).values)
    assert not learner.optimizer.gradients.any()


def test_the_seed_alone_decides_the_first_weights(llama):
    first, again, other, unseeded = (
        Adapter.create(llama, LoraShape(4, True, True, False), seed).values for seed in (0, 0, 1, None)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first, unseeded)


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_an_accelerator_is_chosen_where_present(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto").type == chosen
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_that_is_not_there_is_refused(small_models, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(RefusedError, match=f"finds no {device} device"):
        Engine(device).base_model(small_models("llama"))


def test_an_unknown_device_is_refused_before_the_service_starts():
    with pytest.raises(ConfigError, match=r"auto\W+cpu\W+cuda\W+(or\W+)?mps"):
        load_config("service.device=gpu")


def test_a_models_own_code_is_never_run(small_models, tmp_path):
    config = '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.C", "AutoModelForCausalLM": "mine.M"}}'
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(RefusedError, match="needs no remote code"):
        BaseModel(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_forward_pass_is_reused_for_its_gradient_and_changes_no_bit(llama, monkeypatch):
    data = random_batch(0)
    signed = [Datum(one.tokens, {**one.loss_inputs, "weights": -one.loss_inputs["weights"]}) for one in data]
    computed, compute = [], llama.hidden_states
    monkeypatch.setattr(llama, "hidden_states", lambda *given: computed.append(1) or compute(*given))

    def three_steps(*, scores_first):
        learner, scores = Learner(random_adapter(llama), {}), []
        for _ in range(3):
            early = run(learner, data, forward_only=True) if scores_first else None
            late = run(learner, signed)
            scores += [own["logprobs"].tolist() for own in (early or late).outputs]
            run(learner, data, forward_only=True)  # The update makes this one stale.
            learner.optim_step(AdamParams(0.01))
        return scores, [each.b.tolist() for each in learner.adapter.factors.values()]

    plain, passes_made = three_steps(scores_first=False), len(computed)
    assert three_steps(scores_first=True) == plain
    assert len(computed) - passes_made == passes_made + 1
