"""Every template that TRL ships, on a vocabulary of single bytes and the template's own control tokens."""

import re
from datetime import date
from functools import cache
from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.encoder import unpack
from crucible_hydra.chat.model_files import ModelFiles

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?(?:INST|TOOL_\w+|ARGS|THINK)\]"
)
# The end tokens that the models' own settings declare.
ENDS = (
    "<|content_model_end_sampling|>",
    "<|return|>",
    "<|eot|>",
    "</assistant>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(template):
    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(CONTROL.findall(template)))])
    return tokenizer


def format_of(template, list_tools=True, **arguments):
    tokenizer, end = tokenizer_for(template), next((token for token in ENDS if token in template), "</s>")
    files = ModelFiles(tokenizer, "", template, {"bos_token": "<s>", "eos_token": end}, [tokenizer.token_to_id(end)])
    return ChatFormat(files, template, arguments, date(2030, 1, 2), list_tools)


@cache
def load(name, **arguments):
    return format_of(source(name), **arguments)


def ids(chat, text):
    return unpack(chat.encoder.encode(text))


def turn_ids(chat, messages, tools=None):
    """The prompt before the last message, and the tokens that a model trained on that message would sample."""
    return [ids(chat, text) for text in chat.turn(chat.prepare(messages, tools), len(messages) - 1)]
