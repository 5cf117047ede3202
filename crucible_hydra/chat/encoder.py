"""Text to tokens, with control tokens in users' text kept as text.

Tokens travel as int32 bytes: joining and comparing prefixes is then done in C, and they are stored as they are.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

TOKEN_BYTES = 4
_ESCAPE = "\ufdd0"  # A noncharacter: Unicode reserves these for a program's own use.
_ESCAPED = re.compile(f"{_ESCAPE}(.)", re.DOTALL)
# DeepSeek does not flag its role markers as special, so they are recognised by their bars.
_MARKER = re.compile("<[|\uff5c].*[|\uff5c]>")
# A space after a visible character: no byte-level tokenizer lets a token span one.
_WORD_BREAK = re.compile(r" (?<=\S )")
_WORD_PROBE = "It's  a test: 12345 678, of the (x) 'y' ...\n\n  z\t w \n\u00e9t\u00e9 \u4f60\u597d \u3002 -1 !? A B  "


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(tokens: bytes) -> list[int]:
    return array("i", tokens).tolist()


def escape_token(token: str) -> str:
    """A spelling that neither a template nor the tokenizer takes for the token, and that is encoded as its text."""
    return token[0] + _ESCAPE + token[1:]


class _Memo(dict[str, bytes]):
    """A cache of encoded texts. It is emptied after `capacity` characters, and threads at worst repeat some work."""

    def __init__(self, compute: Callable[[str], bytes], capacity: int) -> None:
        self._compute = compute
        self._capacity = capacity
        self._size = 0

    def __missing__(self, text: str) -> bytes:
        if self._size > self._capacity:
            self.clear()
            self._size = 0
        self._size += len(text)
        tokens = self[text] = self._compute(text)
        return tokens


class Encoder:
    def __init__(self, tokenizer: Tokenizer, named_tokens: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        named = set(named_tokens)
        self._added = {token.content: pack([index]) for index, token in added.items()}
        self.control_ids: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if len(token.content) > 1 and (token.special or token.content in named or _MARKER.fullmatch(token.content))
        }
        self.control_pattern = _any_of(self.control_ids)
        self._added_pattern = _any_of(self._added)
        # The same vocabulary without its added tokens reads everything as ordinary text.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._words = _Memo(lambda word: self._encode_plain(" " + word), capacity=8_000_000)
        self._first_words = _Memo(self._encode_plain, capacity=1_500_000)
        self._passages = _Memo(self._encode_passage, capacity=200_000)
        self.by_word = self._words_are_independent()

    def encode(self, text: str) -> bytes:
        if self.by_word:
            # Words repeat, and so do the passages of a chat as it grows: looking them up is many times faster.
            return b"".join(map(self._passages.__getitem__, self._added_pattern.split(text)))
        # Cutting inside each escaped token keeps it text even where the vocabulary has it as an ordinary piece.
        first, *rest = _ESCAPED.split(text)
        pieces = [escaped + following for escaped, following in zip(rest[::2], rest[1::2], strict=True)]
        return self._encode_whole(first) + b"".join(_after_anchor(self._encode_whole, piece) for piece in pieces)

    def encode_continuation(self, text: str) -> bytes:
        """Text that follows other tokens, without the space that SentencePiece puts at the start of a text."""
        return _after_anchor(self.encode, text)

    def decode(self, tokens: Sequence[int]) -> str:
        """A picture's ids, which are negative, give no text."""
        return str(self._tokenizer.decode([int(token) for token in tokens if token >= 0], skip_special_tokens=False))

    def needs_escape(self, text: str) -> bool:
        return _ESCAPE in text or bool(self.control_pattern.search(text))

    def escape(self, value: Any, found: list[str]) -> Any:
        """A copy of a JSON value in which no control token is spelt any more. `encode` restores the text."""
        if isinstance(value, str):
            if not self.needs_escape(value):
                return value
            found += self.control_pattern.findall(value)[:1]
            value = value.replace(_ESCAPE, _ESCAPE * 2)
            while self.control_pattern.search(value):  # One pass can miss tokens that overlap.
                value = self.control_pattern.sub(lambda token: escape_token(token[0]), value)
            return value
        if isinstance(value, dict):
            return {self.escape(key, found): self.escape(item, found) for key, item in value.items()}
        return [self.escape(item, found) for item in value] if isinstance(value, list | tuple) else value

    def _encode_passage(self, passage: str) -> bytes:
        if added := self._added.get(passage):
            return added
        first, *others = _WORD_BREAK.split(_unescape(passage))
        return self._first_words[first] + b"".join(map(self._words.__getitem__, others))

    def _encode_whole(self, text: str) -> bytes:
        return pack(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _encode_plain(self, text: str) -> bytes:
        return pack(self._plain.encode(text, add_special_tokens=False).ids)

    def _words_are_independent(self) -> bool:
        """Whether encoding word by word gives exactly the tokens of the whole text, as in byte-level BPE."""
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        added = self._tokenizer.get_added_tokens_decoder().values()
        if splitter is None or any(token.lstrip or token.rstrip or token.single_word for token in added):
            return False
        if normalizer is not None and _steps(normalizer) - {"NFC"}:
            return False
        steps = _steps(splitter)
        if "ByteLevel" not in steps or steps - {"ByteLevel", "Split", "Digits"}:
            return False

        def pieces(text: str) -> list[str]:
            return [piece for piece, _ in splitter.pre_tokenize_str(text)]

        first, *others = _WORD_BREAK.split(_WORD_PROBE)
        return pieces(_WORD_PROBE) == pieces(first) + [piece for word in others for piece in pieces(" " + word)]


def _after_anchor(encode: Callable[[str], bytes], text: str) -> bytes:
    anchor, anchored = encode("0"), encode("0" + text)
    return anchored[len(anchor) :] if anchored.startswith(anchor) else encode(text)


def _unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", text) if _ESCAPE in text else text


def _steps(component: Any) -> set[str]:
    steps = component if type(component).__name__ == "Sequence" else [component]
    return {type(step).__name__ for step in steps}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
