"""Adapters in the hosted service's layout, on tiny random models, against weights merged by hand."""

import copy
import json
import warnings
import weakref

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from crucible_hydra.checkpoints.export.adapter import finish_adapter
from crucible_hydra.checkpoints.export.tensor_names import KNOWN_FAMILIES
from crucible_hydra.errors import CheckpointError
from crucible_hydra.local import stored_model
from crucible_hydra.local.merge import merge_adapter
from tests.local.models import save_model

RANK, ALPHA, EXPERTS = 2, 3, 4
TOKENS = torch.arange(1, 25).reshape(2, 12)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
ROUTING = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
QWEN3_5 = {
    **SIZES,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
CONFIGS = {
    "llama": SIZES,
    "qwen3": {**SIZES, "head_dim": 8, "tie_word_embeddings": True},
    "qwen3_moe": {**SIZES, **ROUTING, "num_experts": EXPERTS},
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": VISION},
    "qwen3_5_moe": {
        "text_config": {**QWEN3_5, **ROUTING, "num_experts": EXPERTS, "shared_expert_intermediate_size": 8},
        "vision_config": VISION,
    },
    "gpt_oss": {**SIZES, "head_dim": 8, "num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **SIZES,
        **ROUTING,
        "n_routed_experts": EXPERTS,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


def save_base(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    auto = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in CONFIGS[model_type]
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def trained_matrices(model):
    """The service's name for each module that it trains, with a view of the (outputs, inputs) weights it adapts."""
    gpt_oss = model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        path = name.removesuffix(".weight").replace("language_model.", "")
        path = path.replace(".self_attn.", ".attn.") if gpt_oss else path
        weight = parameter.data.mT if gpt_oss and parameter.ndim == 3 else parameter.data
        parent, _, leaf = path.rpartition(".")
        if leaf == "in_proj_qkv":
            yield from zip((f"{parent}.in_proj_{part}" for part in "qkv"), weight.split([8, 8, 24]), strict=True)
        elif path.endswith("experts.gate_up_proj"):
            halves = (weight[:, 0::2], weight[:, 1::2]) if gpt_oss else weight.chunk(2, dim=1)
            yield from zip((f"{parent}.w1", f"{parent}.w3"), halves, strict=True)
        elif path.endswith(".experts.down_proj"):
            yield f"{parent}.w2", weight
        elif leaf == "lm_head":
            yield "model.unembed_tokens", weight
        elif "proj" in leaf and weight.ndim == 2 and name.endswith(".weight") and "visual" not in path:
            yield path, weight


def save_hosted_adapter(model, folder, wanted=lambda module: True, dtype=torch.float32):
    """Writes a random adapter, and returns a copy of the model with that adapter added to its weights."""
    merged = copy.deepcopy(model)
    merged.lm_head.weight = torch.nn.Parameter(merged.lm_head.weight.data.clone())  # Unties it.
    tensors = {}
    for module, weight in trained_matrices(merged):
        if not wanted(module):
            continue
        a = torch.randn(*weight.shape[:-2], RANK, weight.shape[-1]).mul(0.2).to(dtype)
        b = torch.randn(*weight.shape[:-1], RANK).mul(0.2).to(dtype)
        if weight.ndim == 3:  # Experts share the factor that faces the residual stream.
            a, b = (a, b[:1]) if module.endswith("w2") else (a[:1], b)
        weight += ALPHA / RANK * b.float() @ a.float()
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    write_adapter(folder, tensors)
    return merged


def write_adapter(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def logprobs(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits.log_softmax(-1)


def assert_loads_as(merged, model, folder, **options):
    assert (logprobs(model) - logprobs(merged)).abs().max() > 0.05
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = PeftModel.from_pretrained(model, folder, **options)
    torch.testing.assert_close(logprobs(adapted), logprobs(merged), atol=1e-4, rtol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model_type", "expected_notes"),
    [
        ("llama", ["embedding-modules"]),
        ("qwen3", ["embedding-modules"]),
        ("qwen3_moe", ["cannot load this model's experts"]),
        ("qwen3_5", ["embedding-modules", "--max-lora-rank of at least 6", "AutoModelForImageTextToText"]),
        ("qwen3_5_moe", ["embedding-modules", "--max-lora-rank of at least 6", "AutoModelForImageTextToText"]),
        ("gpt_oss", ["cannot load an adapter on this model's unembedding."]),
        ("deepseek_v3", ["cannot load an adapter on this model's unembedding or this model's experts"]),
    ],
)
def test_a_hosted_adapter_gives_the_logprobs_of_merged_weights(model_type, expected_notes, tmp_path):
    model, folder = save_base(model_type, tmp_path / "base"), tmp_path / "adapter"
    merged = save_hosted_adapter(model, folder)

    notes, _, loads_in_vllm = finish_adapter(folder, base_model=str(tmp_path / "base"))

    assert_loads_as(merged, model, folder)
    assert set(CONFIGS) == set(KNOWN_FAMILIES) and loads_in_vllm == ("cannot" not in expected_notes[0])
    for note, expected in zip(notes, expected_notes, strict=True):
        assert expected in note
    finished = contents(folder)
    assert set(finished) == {"adapter_config.json", "adapter_model.safetensors"}
    finish_adapter(folder, base_model=str(tmp_path / "base"))
    assert contents(folder) == finished


def test_qwen3_5_loads_on_the_text_only_model_as_its_note_says(tmp_path):
    merged = save_hosted_adapter(save_base("qwen3_5_moe", tmp_path / "base"), tmp_path / "adapter")
    notes = finish_adapter(tmp_path / "adapter", base_model=str(tmp_path / "base")).notes
    key_mapping = json.loads(" ".join(notes).partition("key_mapping=")[2].partition("}")[0] + "}")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_loads_as(merged, text_only, tmp_path / "adapter", key_mapping=key_mapping)


def test_skyrl_names_no_targets_splits_experts_and_adapts_the_embedding(tmp_path):
    model, folder = save_base("qwen3_moe", tmp_path / "base"), tmp_path / "adapter"
    merged = save_hosted_adapter(model, folder)
    a, b = torch.randn(SIZES["vocab_size"], RANK) / 5, torch.randn(RANK, SIZES["hidden_size"]) / 5
    merged.model.embed_tokens.weight.data += ALPHA / RANK * a @ b
    embedding = "base_model.model.model.embed_tokens"
    tensors = {f"{embedding}.lora_A.weight": a, f"{embedding}.lora_B.weight": b}
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        if tensor.ndim == 2:
            tensors[name.replace("model.unembed_tokens", "lm_head")] = tensor
            continue
        for expert, factor in enumerate(tensor.expand(EXPERTS, -1, -1)):
            own = name.replace("w1", "N.gate_proj").replace("w2", "N.down_proj").replace("w3", "N.up_proj")
            tensors[own.replace("N", str(expert))] = factor.clone()
    write_adapter(folder, tensors)
    LoraConfig(base_model_name_or_path="base", r=RANK, lora_alpha=ALPHA).save_pretrained(folder)

    finish_adapter(folder, base_model=str(tmp_path / "base"))

    assert_loads_as(merged, model, folder)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("part", ["attn", "mlp"])
def test_an_adapter_on_attention_or_mlp_alone(model_type, part, tmp_path):
    model, folder = save_base(model_type, tmp_path / "base"), tmp_path / "adapter"
    merged = save_hosted_adapter(model, folder, lambda module: part in module)
    notes = finish_adapter(folder, base_model=str(tmp_path / "base")).notes
    assert_loads_as(merged, model, folder)
    assert not any("unembedding" in note for note in notes)


@pytest.fixture
def merge(tmp_path, small_tokenizer):
    """Merges `adapter` into `base`, and loads the result."""

    def merged(**options):
        base = str(tmp_path / "base")
        finish_adapter(tmp_path / "adapter", base_model=base)
        merge_adapter(base, tmp_path / "adapter", tmp_path / "merged", tokenizer=small_tokenizer, **options)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")

    return merged


@pytest.fixture(scope="module")
def small_tokenizer(tmp_path_factory):
    folder = save_model("llama", tmp_path_factory.mktemp("tokenizer"))
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<2>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_hosted_adapter_merges_into_every_architecture(model_type, merge, tmp_path):
    expected = save_hosted_adapter(save_base(model_type, tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(logprobs(merge()), logprobs(expected), atol=1e-4, rtol=0)


def test_bfloat16_shards_are_merged_in_bfloat16_and_held_one_at_a_time(merge, tmp_path, monkeypatch):
    model = save_base("qwen3", tmp_path / "float32").bfloat16()
    model.save_pretrained(tmp_path / "base", max_shard_size=3000)
    expected = save_hosted_adapter(model.float(), tmp_path / "adapter").bfloat16().state_dict()
    alive, most_bytes, read = weakref.WeakValueDictionary(), [], stored_model._read

    def watched(file, name):
        alive[len(most_bytes)] = tensor = read(file, name)
        most_bytes.append(sum(each.nbytes for each in alive.values()))
        return tensor

    monkeypatch.setattr(stored_model, "_read", watched)
    monkeypatch.setattr("crucible_hydra.local.merge.SHARD_BYTES", 2000)
    monkeypatch.setattr("crucible_hydra.local.weight_updates._BLOCK_ELEMENTS", 80)

    torch.testing.assert_close(merge().state_dict(), expected)

    shards = list((tmp_path / "merged").glob("*.safetensors"))
    assert len(shards) > 3
    assert {shard.stat().st_mode for shard in shards} == {(tmp_path / "merged/config.json").stat().st_mode}
    assert {tensor.dtype for shard in shards for tensor in load_file(shard).values()} == {torch.bfloat16}
    assert max(most_bytes) <= 2000 + max(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_gpt2_as_published_merges_though_its_files_lack_the_outer_name(file, merge, tmp_path):
    base = save_model("gpt2", tmp_path / "base")
    lora = LoraConfig(r=RANK, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    tensors = {
        name.removeprefix("transformer."): t.clone() for name, t in load_file(base / "model.safetensors").items()
    }
    (base / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(tensors, base / file)
    torch.testing.assert_close(logprobs(merge()), logprobs(adapted), atol=1e-4, rtol=0)


def quantize(folder, settings, change):
    """Replaces each stored tensor by those that `change` gives for it."""
    stored = load_file(folder / "model.safetensors")
    tensors = {new: part.clone() for name, tensor in stored.items() for new, part in change(name, tensor).items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_mxfp4_experts_are_merged_as_bfloat16(merge, tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gpt_oss", CONFIGS["gpt_oss"] | {"hidden_size": 32, "intermediate_size": 32})
    model = save_base("gpt_oss", tmp_path / "base")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def packed(name, tensor):
        if not name.endswith("_proj"):
            return {name: tensor}
        codes = torch.randint(16, tensor.mT.shape)
        model.get_parameter(name).data = values[codes].mT / 16
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(blocks.shape[:-1], 127 - 4).byte()}

    quantize(tmp_path / "base", {"quant_method": "mxfp4"}, packed)
    expected = save_hosted_adapter(model, tmp_path / "adapter")
    torch.testing.assert_close(merge().state_dict(), expected.state_dict(), atol=1e-6, rtol=2**-8)


def test_fp8_blocks_are_merged_as_bfloat16(merge, tmp_path):
    model = save_base("qwen3", tmp_path / "base")

    def packed(name, tensor):
        if "_proj" not in name:
            return {name: tensor}
        values, scales = tensor.to(torch.float8_e4m3fn), 2.0 ** torch.randint(3, [-(-n // 16) for n in tensor.shape])
        spread = torch.kron(scales, torch.ones(16, 16))[: len(tensor), : tensor.shape[1]]
        model.get_parameter(name).data = values.float() * spread
        return {name: values, f"{name}_scale_inv": scales}

    quantize(tmp_path / "base", {"quant_method": "fp8", "weight_block_size": [16, 16]}, packed)
    expected = save_hosted_adapter(model, tmp_path / "adapter")
    torch.testing.assert_close(merge().state_dict(), expected.state_dict(), atol=1e-6, rtol=2**-8)

    quantize(tmp_path / "base", {"quant_method": "awq"}, lambda name, tensor: {name: tensor})
    with pytest.raises(CheckpointError, match=r"awq.*without --merge"):
        merge()


@pytest.mark.parametrize(("template", "is_the_tokenizers_eos"), [("{{ 1 }}", True), ("{{ eos_token }}", False)])
def test_a_merged_model_stops_at_the_end_of_a_turn(template, is_the_tokenizers_eos, merge, tmp_path):
    save_hosted_adapter(save_base("qwen3", tmp_path / "base"), tmp_path / "adapter")
    unstopped = merge().generate(TOKENS[:1], max_new_tokens=4, do_sample=False)[0, 12:].tolist()
    assert len(unstopped) == 4
    end_of_turn = unstopped[0]

    merged = merge(template=template, stop_tokens=[end_of_turn, 2])

    assert merged.generate(TOKENS[:1], max_new_tokens=4, do_sample=False)[0, 12:].tolist() == [end_of_turn]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (end_of_turn if is_the_tokenizers_eos else 2, template)


def test_bfloat16_is_kept_and_the_scale_needs_no_patterns(tmp_path):
    model, folder = save_base("qwen3_5", tmp_path / "base"), tmp_path / "adapter"
    merged = save_hosted_adapter(model, folder, dtype=torch.bfloat16)
    finish_adapter(folder, base_model=str(tmp_path / "base"))

    tensors = load_file(folder / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert tensors["base_model.model.model.language_model.layers.0.linear_attn.in_proj_qkv.lora_B.weight"].shape == (
        40,
        6,
    )
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3 * RANK, 3 * ALPHA)
    assert_loads_as(merged, model, folder)


@pytest.mark.parametrize(("targets", "notes"), [(["q_proj"], 0), (["q_proj", "lm_head"], 1)])
def test_a_plain_peft_folder_is_unchanged(targets, notes, tmp_path):
    save_base("qwen3_moe", tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    get_peft_model(model, LoraConfig(r=RANK, target_modules=targets)).save_pretrained(tmp_path / "adapter")
    before = contents(tmp_path / "adapter")
    assert len(finish_adapter(tmp_path / "adapter", base_model=str(tmp_path / "gone")).notes) == notes
    assert contents(tmp_path / "adapter") == before


def pair(module, rank_of_b=RANK):
    return {f"{module}.lora_A.weight": torch.ones(RANK, 4), f"{module}.lora_B.weight": torch.ones(4, rank_of_b)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.norm.weight": torch.ones(4)}, "no LoRA weights"),
        ({"model.norm.weight": torch.ones(4), **pair("lm_head")}, "not a LoRA factor"),
        ({"lm_head.lora_A.weight": torch.ones(RANK, 4)}, "lacks its A or its B"),
        (pair("lm_head", rank_of_b=5), "shapes"),
        (pair("model.layers.0.linear_attn.in_proj_q"), "1 of its 3 parts"),
        (pair("lm_head") | pair("model.unembed_tokens"), "two modules"),
        (pair("model.layers.0.mixer.x_proj"), "do not know the module"),
        (pair("model.visual.blocks.0.attn.proj"), "do not know the module"),
    ],
)
def test_an_unknown_layout_is_refused_and_left_alone(tensors, message, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5"}')
    write_adapter(tmp_path / "adapter", tensors)
    before = contents(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=message):
        finish_adapter(tmp_path / "adapter", base_model=str(tmp_path))
    assert contents(tmp_path / "adapter") == before


@pytest.mark.parametrize("family", ["nemotron_h", "glm_moe_dsa", "qwen3_vl", "not_yet_invented"])
def test_an_unknown_family_is_left_alone_with_a_note(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    write_adapter(tmp_path / "adapter", pair("model.layers.0.self_attn.q_proj") | pair("model.unembed_tokens"))
    before = contents(tmp_path / "adapter")
    [note], *loads = finish_adapter(tmp_path / "adapter", base_model=str(tmp_path))
    assert family in note and loads == [False, False]
    assert contents(tmp_path / "adapter") == before


@pytest.mark.parametrize("file", ["adapter/adapter_config.json", "adapter/adapter_model.safetensors", "config.json"])
def test_a_cut_off_file_is_named(file, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    write_adapter(tmp_path / "adapter", pair("lm_head"))
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-3])
    with pytest.raises(CheckpointError, match=file.removeprefix("adapter/")):
        finish_adapter(tmp_path / "adapter", base_model=str(tmp_path))
