"""The sampling kernel, against PEFT and against itself in other batches."""

import ctypes

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.native import library, network
from crucible_hydra.local.engine.native.network import NativeNetwork, runs_natively
from tests.local.models import load_with_peft, random_adapter

pytestmark = pytest.mark.skipif(library.load_library() is None, reason="The kernel cannot be built here.")

# Longer than a chunk of rotations, with heads and a vocabulary that fill no whole vector.
TOKENS = np.random.default_rng(0).integers(67, size=300).astype(np.int32)
SHAPE = {"vocab_size": 67, "hidden_size": 48, "intermediate_size": 496, "num_hidden_layers": 2, "head_dim": 24}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
}


def random_model(architecture, folder):
    """Unlike a new model's, its biases are not 0 and its norms' weights are not 1."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SHAPE, **VARIANTS[architecture]))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    return BaseModel(str(folder), "cpu")


def native_logits(model, factors, tokens_a_step=300):
    native, logits = NativeNetwork(model, factors), []
    native.reset_cache(len(TOKENS))
    slots = np.random.default_rng(tokens_a_step).permutation(len(TOKENS))
    for start in range(0, len(TOKENS), tokens_a_step):
        tokens = TOKENS[start : start + tokens_a_step]
        logits.append(native.logits(native.hidden_states(tokens, [slots[: start + len(tokens)]], [len(tokens)])))
    return torch.cat(logits)


def assert_right_and_repeatable(model, folder, monkeypatch):
    adapter = random_adapter(model)
    adapter.save(folder)
    logits = native_logits(model, adapter.factors)
    expected = load_with_peft(model.name, folder)(input_ids=torch.tensor(TOKENS).long()[None]).logits[0]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    for tokens_a_step in (1, 2, 3, 4, 5, 67):
        assert torch.equal(native_logits(model, adapter.factors, tokens_a_step), logits)
    monkeypatch.setattr(network, "_SMALL_MODEL_WIDTH", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(native_logits(model, adapter.factors, 100), logits)


@pytest.mark.parametrize("architecture", VARIANTS)
def test_logits_are_pefts_with_the_same_bits_for_any_step_size_and_threads(architecture, tmp_path, monkeypatch):
    model = random_model(architecture, tmp_path / "model")
    assert runs_natively(model)
    assert_right_and_repeatable(model, tmp_path, monkeypatch)


def test_the_kernel_also_works_without_avx512(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "cc -mno-avx512f")
    built = library.load_library.__wrapped__()
    assert isinstance(built, ctypes.CDLL)
    monkeypatch.setattr(network, "load_library", lambda: built)
    assert_right_and_repeatable(random_model("llama", tmp_path / "model"), tmp_path, monkeypatch)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc --no-such-option"])
def test_without_a_compiler_torch_samples_and_the_user_is_told(small_models, monkeypatch, capsys, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(network, "load_library", library.load_library.__wrapped__)
    assert not runs_natively(BaseModel(small_models("llama")))
    assert "no-such" in capsys.readouterr().out


def test_a_model_that_computes_something_else_is_left_to_torch(small_models):
    model = BaseModel(small_models("llama"))
    model.network.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert not runs_natively(model)
