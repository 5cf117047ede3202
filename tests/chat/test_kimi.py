"""A tokenizer that comes as Kimi's does, against tiktoken. Its ranks are SmolLM2's, and a few that span pieces."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.config.schema import ModelConfig
from tests.chat.templates import ids
from tests.chat.test_prompts import KIMI

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 9: "<|im_middle|>", 22: "<think>", 255: "[PAD]"}
PIECES = [
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "it",
    "'s",
    "Java",
    "Script",
    "HTML",
    "12",
    ".",
    "é",
    "你好",
    "🙂",
]
PIECES += ["interesting", "aaa", "ь", "<think>", "<|im_middle|>", "[PAD]"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder, byte_of = tmp_path_factory.mktemp("kimi"), {char: byte for byte, char in bytes_to_unicode().items()}
    vocabulary = load_model_files(ModelConfig().name).tokenizer.get_vocab()
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)[17:8000]]
    tokens = [*(bytes([byte]) for byte in range(256)), *tokens, b"it's", b"JavaScript", " 你好".encode()]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(token), ranks[token]) for token in ranks))
    added = {text: len(ranks) + place for place, text in ADDED.items()}
    listed = {number: {"content": text, "special": text != "<think>"} for text, number in added.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": KIMI}))
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
    return load_chat_format(ModelConfig(name=str(folder))), theirs


def test_text_gets_the_tokens_that_tiktoken_gives(tokenizers):
    (chat, theirs), chance = tokenizers, random.Random(0)
    for _ in range(1000):
        text = "".join(chance.choices(PIECES, k=12))
        assert ids(chat, text) == theirs.encode(text, allowed_special="all"), text
        assert chat.decode(ids(chat, text)) == text


def test_a_turn_ends_at_the_listed_ids(tokenizers):
    chat, theirs = tokenizers
    assert list(chat.stop_tokens) == theirs.encode("<|im_end|>[EOS]", allowed_special="all")
