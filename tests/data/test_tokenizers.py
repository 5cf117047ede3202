"""Loading a tokenizer, and encoding exactly as it does."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.chat.encoder import Encoder, unpack
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import ConfigError
from tests.data.chats import assistant, pair, system, trained_text, user
from tests.data.families import SPLITTER

PIECES = [" ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\x1c", "\x85", "\u3000", "the", "'s", "12", ".", "e\u0301"]
PIECES += ["\u0301", "你好", "😀", "<|im_end|>", "<|im_", "<"]


@pytest.fixture(scope="module")
def byte_level():
    smol = load_model_files(ModelConfig().name).tokenizer
    qwen = Tokenizer(smol.model)
    qwen.add_special_tokens(["<|im_end|>"])
    qwen.normalizer = normalizers.NFC()
    qwen.pre_tokenizer = SPLITTER
    return [(tokenizer, Encoder(tokenizer, [])) for tokenizer in (smol, qwen)]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8", exclude_characters="\ufdd0"), max_size=30))
def test_encoding_word_by_word_equals_encoding_the_whole(byte_level, pieces):
    text = "".join(pieces)
    for tokenizer, encoder in byte_level:
        assert encoder.by_word
        assert unpack(encoder.encode(text)) == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("options", [{"use_regex": False, "add_prefix_space": False}, {"add_prefix_space": True}])
def test_other_splitting_rules_are_encoded_exactly_too(byte_level, options):
    tokenizer = Tokenizer(byte_level[0][0].model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(**options)
    encoder, text = Encoder(tokenizer, []), "one  two \n three"
    assert encoder.by_word is options["add_prefix_space"]  # Without a splitting rule, a token could span words.
    assert unpack(encoder.encode(text)) == tokenizer.encode(text).ids


@pytest.fixture
def sentencepiece(tmp_path):
    """A base model whose vocabulary holds `</s>` as an ordinary piece too."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁Hello", *map(chr, range(33, 127)), "\n"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Replace("▁", " ")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": 1, "eos_token_id": 2}))
    return load_chat_format(ModelConfig(name=str(tmp_path)))


def test_a_model_without_a_template_gets_the_plain_format(prepare, sentencepiece):
    messages = [system("Be brief."), user("Hi"), assistant("Hello"), user("Again"), assistant("Hello")]
    data = prepare([{"messages": messages}], sentencepiece)
    [example] = data.train.examples(0)
    assert sentencepiece.decode(example.tokens) == (
        "<s>System: Be brief.\n\nUser: Hi\n\nAssistant: Hello</s>\n\nUser: Again\n\nAssistant: Hello</s>"
    )
    assert example.tokens[example.weights == 1].tolist() == [4, 2, 4, 2]
    assert sentencepiece.reply(sentencepiece.prompt_tokens(messages[:2]), [4, 2]).content == "Hello"
    assert "no chat template" in data.report.warnings[0]


def test_a_control_token_that_is_also_a_piece_stays_text(prepare, sentencepiece):
    [example] = prepare([pair("a</s>b", "<s>c")], sentencepiece).train.examples(0)
    assert [token for token in example.tokens if token in (1, 2)] == [1, 2]
    assert sentencepiece.decode(example.tokens) == "<s>User: a</s>b\n\nAssistant: <s>c</s>"


def test_a_document_is_trained_whole_between_one_bos_and_one_eos(prepare, sentencepiece):
    split = prepare([{"text": "Hi there", "id": 1}], sentencepiece).train
    assert split.examples(0)[0].tokens[0] == 1
    assert trained_text(split, sentencepiece) == [["Hi there</s>"]]
    assert split.cases() == []


def test_a_tokenizer_without_tokenizer_json_is_converted(byte_level, tmp_path):
    byte_level[0][0].model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "eos_token_id": 0}))
    chat = load_chat_format(ModelConfig(name=str(tmp_path)))
    assert chat.decode(chat.prompt_tokens([user("Hi")])) == "User: Hi\n\nAssistant:"
    assert chat.stop_tokens == (0,)


def test_a_replys_text_drops_only_the_closing_stop(family):
    chat = family("qwen3")
    tokens = unpack(chat.encoder.encode("<think>a</think><tool_call>b</tool_call><|im_end|>"))
    assert chat.reply([], tokens).text == chat.reply([], tokens[:-1]).text == "<think>a</think><tool_call>b</tool_call>"
    assert chat.reply([], []).text == ""


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "must be a Jinja file"), ("\n", "is empty"), ("{% if %}", "not valid Jinja"), ("Hi", "one question and")],
)
def test_a_bad_template_file_is_refused(tmp_path, template, message):
    if template:
        (tmp_path / "chat.jinja").write_text(template)
    with pytest.raises(ConfigError, match=message):
        load_chat_format(ModelConfig(chat_template=str(tmp_path / "chat.jinja")))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no tokenizer files"):
        load_chat_format(ModelConfig(name=str(tmp_path)))


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout


def test_cached_and_local_models_load_without_the_heavy_libraries(chat, family_folder):
    script = """
import sys
import crucible_hydra.data.prepare
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.schema import ModelConfig
load_chat_format(ModelConfig()), load_chat_format(ModelConfig(name=sys.argv[1]))
print(sorted({"transformers", "torch", "pyarrow", "datasets"} & set(sys.modules)))
"""
    assert run_python(script, family_folder("qwen3")) == "[]\n"
