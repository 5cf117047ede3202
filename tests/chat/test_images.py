"""A picture's positions, against the processors of transformers."""

import hashlib
import json
import random

import pytest
from PIL import Image

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.chat.encoder import unpack
from crucible_hydra.chat.images import image_layout
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import BrokenRowError, ConfigError
from crucible_hydra.tinker.images import images_in
from tests.chat.templates import ids, source, tokenizer_for

QWEN3 = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
QWEN2 = {"patch_size": 14, "merge_size": 2, "min_pixels": 3136, "max_pixels": 200704}
# Tiles of 32 pixels in place of 512, which is quicker to cut.
SMOL = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 128}}
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


class Picture:
    def __init__(self, *size):
        self.size, self.digest = size, hashlib.sha256(repr(size).encode()).digest()

    def read(self):
        return b""


def save(folder, template, settings, processor):
    tokenizer = tokenizer_for(source(template))
    tokenizer.add_special_tokens(SMOL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source(template))
    for name, values in {"config": settings, "tokenizer_config": {"eos_token": "</s>"}, **processor}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return load_chat_format(ModelConfig(name=str(folder)))


@pytest.fixture
def qwen(tmp_path):
    return save(tmp_path, "qwen3_5_nothink", {"model_type": "qwen3_5"}, {"preprocessor_config": QWEN3})


def asking(text, *pictures, role="user"):
    return {"role": role, "content": text, "images": list(pictures)}


def sizes(longest, count):
    chance = random.Random(0)
    return [tuple(round(longest ** chance.random()) for _ in range(2)) for _ in range(count)]


@pytest.mark.parametrize("settings", [QWEN2, QWEN3])
def test_qwens_counts_are_those_of_its_processor(tmp_path, settings):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    chat = save(tmp_path, "qwen3_vl", {"model_type": "qwen3_vl"}, {"processor_config": {"image_processor": settings}})
    theirs = Qwen2VLImageProcessorPil(**settings)
    for width, height in [*sizes(9000, 3000), *((16 * n, 14 * n) for n in range(1, 99))]:
        if max(width, height) / min(width, height) > 200:
            with pytest.raises(BrokenRowError, match="200 times"):
                chat.image_chunk(Picture(width, height))
        else:
            assert (
                len(chat.image_chunk(Picture(width, height)))
                == theirs.get_number_of_image_patches(height, width, {}) // 4
            )
    for size in ((5, 9), (300, 211), (700, 500)):
        assert len(chat.image_chunk(Picture(*size))) == theirs(Image.new("RGB", size))["image_grid_thw"].prod() // 4


def test_smolvlms_prompts_are_those_of_its_processor(tmp_path):
    from transformers import Idefics3Processor, PreTrainedTokenizerFast
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    processor = {"preprocessor_config": SMOL, "processor_config": {"image_seq_len": 4}}
    chat = save(tmp_path, "smolvlm", {"model_type": "idefics3"}, processor)
    layout, tokenizer = image_layout(load_model_files(str(tmp_path))), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    theirs = Idefics3Processor(Idefics3ImageProcessorPil(**SMOL), tokenizer, 4, source("smolvlm"))
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = theirs.apply_chat_template(parts, add_generation_prompt=True)
    chance = random.Random(0)
    for size in [
        (32, 32),
        (33, 32),
        (64, 33),
        (33, 64),
        *((chance.randint(4, 200), chance.randint(4, 200)) for _ in range(80)),
    ]:
        [expected] = theirs(text=text, images=[Image.new("RGB", size)], **layout.options(size))["input_ids"]
        prompt = chat.prompt_tokens([asking("\ufffcWhat?", Picture(*size))])
        expansion = iter(ids(chat, layout.text(size)))
        assert [token if token >= 0 else next(expansion) for token in prompt] == list(expected), size


def test_pictures_stand_where_the_template_puts_them(qwen):
    first, second = Picture(480, 480), Picture(640, 320)
    messages = [asking("Is \ufffc like \ufffc? <|image_pad|>", first, second)]
    prompt = qwen.prompt_tokens(messages)
    assert [(chunk.digest, len(chunk)) for chunk in images_in(prompt)] == [(first.digest, 225), (second.digest, 200)]
    frame = "<|vision_start|><|vision_end|>"
    assert f"Is {frame} like {frame}? <|image_pad|>" in qwen.decode(prompt)
    assert qwen.reply(prompt, ids(qwen, "No.<|im_end|>")).content == "No."

    chat = qwen.prepare([*messages, {"role": "assistant", "content": "No."}, asking("\ufffc", first)], None)
    assert unpack(qwen.with_images(qwen.encoder.encode(qwen.turn(chat, 1)[0]), chat)) == prompt


def test_a_tool_may_return_a_picture(qwen):
    prompt = qwen.prompt_tokens([asking("\ufffc", Picture(480, 480))])
    tokens = ids(qwen, "<tool_call>\n<function=zoom>\n</function>\n</tool_call><|im_end|>")
    extended = qwen.extend(prompt, tokens, [asking("Here: \ufffc", Picture(640, 320), role="tool")], [])
    assert [len(chunk) for chunk in images_in(extended)] == [225, 200]


@pytest.mark.parametrize(("role", "message"), [("system", "refuses this chat"), ("assistant", "cannot write")])
def test_a_picture_that_has_no_place_is_refused(qwen, role, message):
    with pytest.raises(BrokenRowError, match=message):
        qwen.prompt_tokens([asking("\ufffc", Picture(64, 64), role=role), {"role": "user", "content": "Well?"}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "qwen3"}, "reads no images. Choose"),
        ({"model_type": "kimi_k25", "vision_config": {}}, "its family, kimi_k25"),
        ({"model_type": "qwen3_5"}, "no preprocessor_config.json"),
    ],
)
def test_a_model_whose_pictures_cannot_be_counted_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        save(tmp_path, "qwen3_5_think", settings, {}).prompt_tokens([asking("\ufffc", Picture(64, 64))])
