"""Kimi's tokenizer, which its repository gives as tiktoken's ranks and Python code that we do not run.

transformers would read those ranks with GPT-4's rule for splitting text, and so give other tokens.
"""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

RANKS_FILE = "tiktoken.model"
TOKENIZER_CLASS = "TikTokenTokenizer"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        *(r"\p{Han}+", _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*", r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
# Byte-level BPE spells the bytes that do not print as the characters from 256 on.
_SPELLING = {byte: 256 + place for place, byte in enumerate([*range(33), *range(127, 161), 173])}


def kimi_tokenizer(folder: Path, added: Mapping[str, Any]) -> Tokenizer:
    """`added` describes the tokens beyond the ranks, by id. The ids that it leaves out are reserved."""
    lines = map(bytes.split, (folder / RANKS_FILE).read_bytes().strip().splitlines())
    ranks = {b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
    # tiktoken joins any two pieces that make a token, the lowest rank first.
    splits = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    ids = range(len(ranks), max(map(int, added), default=0) + 1)
    tokens = [added.get(str(number), {"content": f"<|reserved_token_{number}|>"}) for number in ids]
    tokenizer.add_tokens([AddedToken(t["content"], normalized=False, special=t.get("special", True)) for t in tokens])
    return tokenizer
