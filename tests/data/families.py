"""Real chat templates, from the trl package, on SmolLM2's vocabulary with each family's control tokens."""

import copy
import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.config.schema import ModelConfig

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# How these families split text. Unlike SmolLM2's rule, it keeps "\n\n" whole before a word.
SPLITTER = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(
            Regex(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
                r"\s*[\r\n]+|\s+(?!\S)|\s+"
            ),
            "isolated",
        ),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
)


class Family(NamedTuple):
    bos: str | None
    eos: str
    special: list[str]
    ordinary: list[str]


def deepseek(*names):
    return [f"<\uff5c{name.replace(' ', '▁')}\uff5c>" for name in names]


DEEPSEEK_BOS, DEEPSEEK_EOS, DEEPSEEK_USER = deepseek("begin of sentence", "end of sentence", "User")
TOOL_MARKS = [f"tool {part} {edge}" for part in ("calls", "call", "outputs", "output") for edge in ("begin", "end")]
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
QWEN = Family(None, "<|im_end|>", [], QWEN_TAGS)
LLAMA = Family("<|begin_of_text|>", "<|end_of_text|>", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], [])
GPT_OSS = Family(None, "<|return|>", ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"], [])
# DeepSeek's own tokenizer does not flag its role markers as special.
DEEPSEEK = Family(
    DEEPSEEK_BOS, DEEPSEEK_EOS, [], [*deepseek("User", "Assistant", "tool sep", *TOOL_MARKS), "<think>", "</think>"]
)
GLM = Family(None, "<|endoftext|>", ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"], QWEN_TAGS)
FAMILIES = {
    "qwen3": QWEN,
    "qwen3_5_think": QWEN,
    "llama3_2": LLAMA,
    "gptoss": GPT_OSS,
    "deepseekv3_v5": DEEPSEEK,
    "deepseekv3": DEEPSEEK,
    "glm4moe": GLM,
}


def save_family(name, folder):
    family = FAMILIES[name]
    tokenizer = copy.copy(load_model_files(ModelConfig().name).tokenizer)  # The loaded one is shared.
    tokenizer.pre_tokenizer = SPLITTER
    tokenizer.add_special_tokens([token for token in (family.bos, family.eos, *family.special) if token])
    tokenizer.add_tokens(family.ordinary)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": family.bos, "eos_token": family.eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_bytes((TEMPLATES / f"{name}.jinja").read_bytes())
    return folder
