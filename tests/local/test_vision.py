"""Vision-language models, against PEFT on the inputs that transformers' own processors make."""

import io
import warnings
from concurrent.futures import Future
from functools import cache

import numpy as np
import pytest
import tinker
import torch
from peft import PeftModel
from PIL import Image
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine import vision
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.decoders.cache import FixedCache
from crucible_hydra.local.engine.engine import Engine
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.merge import merge_adapter
from crucible_hydra.local.values import SampleJob, SamplerWeights
from crucible_hydra.tinker.images import ImageChunk, images_in
from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY, Datum, SamplingParams
from tests.local import simulated_card
from tests.local.models import PACKED, datum, load_with_peft, random_adapter, reference_logprobs
from tests.local.test_learning import assert_same_gradients, run
from tests.local.test_sampling import answer

PAD, START, END = 60, 61, 62
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_ENCODER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
}
QWENS = {
    "qwen2_5_vl": (PACKED["qwen3"] | _ROPE, _ENCODER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (PACKED["qwen3"] | _ROPE, _ENCODER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    "qwen3_5": (PACKED["qwen3_5_text"] | _ROPE | {"head_dim": 32}, _ENCODER | {"num_position_embeddings": 16}),
}
FAMILIES = ["smolvlm", *QWENS]


def save_qwen(family, folder):
    text, encoder = QWENS[family]
    text = text | {"vocab_size": 64, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    ids = {"image_token_id": PAD, "vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": 63}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=encoder | {"initializer_range": 0.2}, **ids)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    words = {f"<{token}>" if token != PAD else "<|image_pad|>": token for token in range(64)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<0>"))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vlm(tiny_vlm, tmp_path_factory):
    return cache(lambda name: tiny_vlm if name == "smolvlm" else str(save_qwen(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="module")
def engine():
    return Engine()


def png(seed, width, height):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)).save(
        file, "png"
    )
    return file.getvalue()


# For SmolVLM, WIDE is cut into tiles. Its sides are what we scale them to, so the processor's default does the same.
WIDE, OTHER, TALL = png(0, 64, 24), png(1, 64, 24), png(2, 16, 64)
ROWS = [[3, WIDE, 5, 6, 7], [3, WIDE, 5, 8], [3, OTHER, 5, 6, 7], [TALL, 9, WIDE, 4, 5, 6], [3, 4, 5]]
_smol_processor = cache(AutoProcessor.from_pretrained)


@cache
def processed(name, *files):
    """The ids that stand for each picture, and the encoder's inputs."""
    pictures = [Image.open(io.BytesIO(file)) for file in files]
    if "qwen" in AutoConfig.from_pretrained(name).model_type:
        inputs = Qwen2VLImageProcessorPil.from_pretrained(name)(images=pictures, return_tensors="pt")
        return [[PAD] * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]], inputs
    processor = _smol_processor(name)
    ids = [processor(text="<image>", images=[each], add_special_tokens=False)["input_ids"][0] for each in pictures]
    return ids, processor.image_processor(images=[pictures], return_tensors="pt")


def both_ways(name, row):
    """Our ids, which carry the pictures, and the inputs of transformers."""
    files = [part for part in row if isinstance(part, bytes)]
    runs, inputs = processed(name, *files) if files else ([], {})
    ours, theirs, runs = [], [], iter(runs)
    for part in row:
        ids = next(runs) if isinstance(part, bytes) else [part]
        ours += ImageChunk.of(part, len(ids)).ids() if isinstance(part, bytes) else ids
        theirs += ids
    inputs = {**inputs, "input_ids": torch.tensor([theirs])}
    return ours, inputs | (
        {"mm_token_type_ids": (inputs["input_ids"] == PAD).int()} if "image_grid_thw" in inputs else {}
    )


def example(tokens):
    targets = np.array(tokens[1:])
    return Datum(tokens[:-1], {"target_tokens": targets.clip(min=0), "weights": (targets > 0).astype(np.float32) / 9})


def their_logprobs(model, name, row):
    inputs = both_ways(name, row)[1]
    return model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"].T[1:])[:, 0]


def peft_twin(name, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(name), folder, is_trainable=True)


def trained_on_a_picture(engine, name, folder):
    learner = Learner(random_adapter(engine.base_model(name), train_unembed=False), {})
    run(learner, [example(both_ways(name, ROWS[0])[0])])
    learner.save(folder, with_optimizer=True)
    return SamplerWeights(name, folder)


def ask(engine, weights, tokens):
    params = SamplingParams(4, temperature=1, seed=0, stop=[])
    job = SampleJob(weights, np.array(tokens, np.int32), params, 2, True, Future(), images=images_in(tokens))
    engine.sampling.add(job)
    return job.future


def assert_samples_as_peft(engine, weights, tolerance):
    name, twin = weights.base_model, peft_twin(weights.base_model, weights.adapter_dir).eval()
    prompts = [both_ways(name, row)[0] for row in ROWS]
    for row, prompt, future in zip(ROWS, prompts, [ask(engine, weights, each) for each in prompts], strict=True):
        output = answer(engine, future)
        for sequence in output.sequences:
            if not {PAD, 63} & set(sequence.tokens):  # transformers would take those for a picture.
                expected = their_logprobs(twin, name, [*row, *sequence.tokens]).detach().numpy()
                found, text = (
                    np.array([*output.prompt_logprobs[1:], *sequence.logprobs]),
                    np.array([*prompt[1:], 0, 0, 0, 0]) >= 0,
                )
                np.testing.assert_allclose(found[text], expected[text], atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_match_peft(engine, vlm, tmp_path, family):
    name = vlm(family)
    learner = Learner(random_adapter(engine.base_model(name)), {TRAINED_LOGPROBS_ONLY: "1"})
    data = [example(both_ways(name, row)[0]) for row in ROWS]
    loss = run(learner, data).metrics["loss:sum"]
    learner.adapter.save(tmp_path)
    twin = peft_twin(name, tmp_path)
    weights = [torch.tensor(each.loss_inputs["weights"]) for each in data]
    expected = -sum(their_logprobs(twin, name, row) @ own for row, own in zip(ROWS, weights, strict=True))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(learner, twin)
    assert not any("vis" in path or "connector" in path for path in learner.adapter.factors)


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_and_prompts_have_pefts_logprobs(engine, vlm, tmp_path, family):
    assert_samples_as_peft(engine, trained_on_a_picture(engine, vlm(family), tmp_path), 1e-4)
    assert engine.decoders(vlm(family))._native == (family == "smolvlm")


def test_pictures_on_a_simulated_card(vlm, tmp_path, monkeypatch):
    simulated_card.simulate(monkeypatch)
    engine = Engine("cpu", "bfloat16")
    assert_samples_as_peft(engine, trained_on_a_picture(engine, vlm("qwen3_vl"), tmp_path), 0.3)
    assert engine.base_model(vlm("qwen3_vl")).flash


def test_a_picture_is_encoded_once_until_the_cache_is_full(vlm, monkeypatch):
    engine, name, encoded = Engine(), vlm("qwen3_vl"), []
    model = engine.base_model(name)
    model.network.model.visual.register_forward_pre_hook(lambda *_: encoded.append(1))
    learner, data = Learner(random_adapter(model), {}), [example(both_ways(name, row)[0]) for row in ROWS]
    first = run(learner, data).metrics
    answer(engine, ask(engine, SamplerWeights(name, None), both_ways(name, ROWS[3])[0]))
    assert run(learner, data).metrics == first and len(encoded) == 3
    monkeypatch.setattr(vision, "KEPT_BYTES", 0)
    run(learner, [example(both_ways(name, [png(3, 16, 16), 4, 5])[0])])
    assert run(learner, data).metrics == first and len(encoded) > 6


def test_qwen3_5_keeps_the_text_models_names_until_it_is_trained_on_a_picture(engine, vlm, tmp_path):
    name, text = vlm("qwen3_5"), datum([3, 4, 5, 6])
    learner = Learner(random_adapter(engine.base_model(name)), {})
    (own,) = run(learner, [text]).outputs
    learner.save(tmp_path, with_optimizer=True)
    np.testing.assert_allclose(
        own["logprobs"], reference_logprobs(load_with_peft(name, tmp_path), text).detach(), atol=1e-4
    )
    for _ in range(2):
        resumed = Learner(Adapter.load(learner.adapter.model, tmp_path), {})
        resumed.optimizer.load(tmp_path)
        assert torch.equal(resumed.adapter.values, learner.adapter.values)
        run(resumed, [example(both_ways(name, ROWS[0])[0])])
        resumed.save(tmp_path, with_optimizer=True)
    assert b"language_model" in (tmp_path / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_a_merged_model_reads_pictures_as_the_adapter_does(engine, vlm, tmp_path, family):
    name = trained_on_a_picture(engine, vlm(family), tmp_path).base_model
    merge_adapter(name, tmp_path, tmp_path / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    expected = their_logprobs(peft_twin(name, tmp_path), name, ROWS[0])
    torch.testing.assert_close(their_logprobs(merged, name, ROWS[0]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        (WIDE, "takes 12 tokens"),
        (WIDE[:100], "cannot be read"),
        (b"GIF89a", "PNG or JPEG"),
        (TALL, "over 2,000 pixels"),
    ],
    ids=["count", "cut", "format", "size"],
)
def test_a_bad_picture_fails_only_its_own_request(engine, vlm, monkeypatch, content, explanation):
    monkeypatch.setattr(vision, "MOST_PIXELS", 2000)
    content = png(0, 50, 50) if content is TALL else content
    weights = SamplerWeights(vlm("qwen3_vl"), None)
    bad, fine = ask(engine, weights, [*ImageChunk.of(content, 5).ids(), 3]), ask(engine, weights, [3, 4])
    with pytest.raises(RefusedError, match=explanation):
        answer(engine, bad)
    assert len(answer(engine, fine).sequences) == 2


def test_a_model_that_is_sampled_by_its_own_code_refuses_pictures_and_answers_text(vlm, monkeypatch):
    monkeypatch.setattr(FixedCache, "write", None)
    engine, name = Engine(), vlm("qwen3_5")
    pictured, text = (ask(engine, SamplerWeights(name, None), both_ways(name, ROWS[at])[0]) for at in (0, 4))
    with pytest.raises(RefusedError, match="answers text only"):
        answer(engine, pictured)
    sequence = answer(engine, text).sequences[0]
    expected = their_logprobs(AutoModelForImageTextToText.from_pretrained(name), name, [*ROWS[4], *sequence.tokens])
    np.testing.assert_allclose(sequence.logprobs, expected[-4:].detach(), atol=1e-4)


def test_ids_that_have_lost_their_picture_are_refused(engine, vlm):
    with pytest.raises(RefusedError, match="but not the picture"):
        answer(engine, ask(engine, SamplerWeights(vlm("qwen3_vl"), None), [-7, 3]))


def test_the_official_sdk_sends_pictures(service, tiny_vlm, tiny_model):
    tokens = both_ways(tiny_vlm, ROWS[0])[0]
    picture = tinker.types.ImageChunk(data=WIDE, format="png", expected_tokens=len(tokens) - 4)
    text = tinker.types.EncodedTextChunk
    prompt, params = (
        tinker.ModelInput(chunks=[text(tokens=[3]), picture, text(tokens=[5, 6])]),
        tinker.SamplingParams(max_tokens=1),
    )
    expected = their_logprobs(AutoModelForImageTextToText.from_pretrained(tiny_vlm), tiny_vlm, ROWS[0]).tolist()
    with tinker.ServiceClient(base_url=service.base_url, api_key=service.api_key) as sdk:
        trainer = sdk.create_lora_training_client(tiny_vlm, rank=2).result()
        output = trainer.forward([tinker.Datum(prompt, dict(example(tokens).loss_inputs))], "cross_entropy").result()
        assert output.loss_fn_outputs[0]["logprobs"].tolist()[-3:] == pytest.approx(expected[-3:], abs=1e-4)
        sampler = sdk.create_sampling_client(base_model=tiny_vlm).result()
        assert sampler.compute_logprobs(prompt).result()[-2:] == pytest.approx(expected[-3:-1], abs=1e-4)
        with pytest.raises(Exception, match="end with text"):
            sampler.sample(tinker.ModelInput(chunks=[picture]), 1, params).result()
        with pytest.raises(Exception, match="reads no images"):
            sdk.create_sampling_client(base_model=tiny_model).result().sample(prompt, 1, params).result()
