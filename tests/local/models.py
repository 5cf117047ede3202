"""Small random models of several architectures, data for them, and references that share no code with the engine."""

import warnings

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from crucible_hydra.tinker.values import Datum

VOCABULARY, CONTEXT, END = 64, 96, 2

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
_LLAMA_LIKE = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_DELTA_RULE = _LLAMA_LIKE | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
_DELTA_RULE |= {"linear_value_head_dim": 8}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
PACKED = {
    "llama": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "gpt2": _SHAPE,
    "qwen3": _LLAMA_LIKE,
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": _DELTA_RULE | _EXPERTS,
}
PLAIN = {
    "mistral": _LLAMA_LIKE | {"sliding_window": 6},
    "granite": _LLAMA_LIKE | {"logits_scaling": 4.0},
    "bloom": _SHAPE,
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "attention_hidden_size": 32, "intermediate_size": 48},
}


def save_model(architecture, folder):
    settings = (PACKED | PLAIN)[architecture]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, initializer_range=0.2, **ids, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(VOCABULARY)}, unk_token="<0>"))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def datum(tokens, weights=None):
    tokens = np.array(tokens, np.int64)
    weights = np.ones(len(tokens) - 1) if weights is None else np.array(weights)
    return Datum(tokens[:-1].astype(np.int32), {"target_tokens": tokens[1:], "weights": weights.astype(np.float32)})


def random_batch(seed, rows=6):
    """Sequences with nested shared prefixes, a repeat, a prefix of another, and zero weights everywhere they can be."""
    generator = np.random.default_rng(seed)
    sequences = [generator.integers(VOCABULARY, size=20)]
    for _ in range(rows):
        parent = sequences[generator.integers(len(sequences))]
        own = generator.integers(VOCABULARY, size=generator.integers(2, 12))
        sequences.append(np.concatenate([parent[: generator.integers(len(parent))], own]))
    sequences += [sequences[0], sequences[0][:7]]
    weights = [generator.random(len(each) - 1) * (generator.random(len(each) - 1) < 0.6) / 40 for each in sequences]
    weights[1][:] = 0
    return [datum(tokens, own) for tokens, own in zip(sequences, weights, strict=True)]


def load_with_peft(base_model, adapter_dir, **options):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base_model), adapter_dir, **options
        ).eval()


def reference_logprobs(model, example):
    logits = model(input_ids=torch.tensor(example.tokens).long()[None]).logits[0]
    return logits.log_softmax(-1).gather(1, torch.tensor(example.loss_inputs["target_tokens"])[:, None])[:, 0]


def reference_loss(model, data):
    return sum(-(reference_logprobs(model, each) * torch.tensor(each.loss_inputs["weights"])).sum() for each in data)


def random_adapter(model, *, train_unembed=True):
    """With B away from zero, so that the adapter matters and A has a gradient."""
    from crucible_hydra.local.engine.adapter import Adapter
    from crucible_hydra.local.values import LoraShape

    adapter = Adapter.create(model, LoraShape(4, True, True, train_unembed), seed=0)
    adapter.values.copy_(torch.empty(len(adapter.values)).normal_(std=0.05, generator=torch.Generator().manual_seed(1)))
    return adapter
