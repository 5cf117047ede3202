"""How many words two texts share: ROUGE-L and token F1."""

import unicodedata
from collections.abc import Sequence

# These scripts put no space between words, so each character counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SPACED = rf"[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]"
_WORD = rf"(?V1){_UNSPACED}\p{{M}}*|(?!\p{{M}}){_SPACED}+"


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words."""
    return _common_share(_words(answer), _words(reference))


def token_f1(answer: str, reference: str) -> float:
    """The F1 of the shared words. Once both lists are sorted, those are their longest common subsequence."""
    return _common_share(sorted(_words(answer)), sorted(_words(reference)))


def _words(text: str) -> list[str]:
    """A text with no word, such as "+", counts as one, so that it does not equal every other such text."""
    import regex  # Most runs need neither this nor rapidfuzz.

    text = unicodedata.normalize("NFKC", text).casefold()
    return regex.findall(_WORD, text) or [text]


def _common_share(first: Sequence[str], second: Sequence[str]) -> float:
    from rapidfuzz.distance import Indel

    return Indel.normalized_similarity(first, second)  # Twice the subsequence's length, over the sum of theirs.
