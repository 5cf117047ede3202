"""A set of tokenized rows, read from the cache as they are asked for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.chat.encoder import TOKEN_BYTES, unpack
from crucible_hydra.chat.messages import Message
from crucible_hydra.data.files.pictures import EmbeddedPictures, Picture, file_content
from crucible_hydra.data.shapes.messages import with_pictures
from crucible_hydra.data.tokens.cache import Entry
from crucible_hydra.errors import ConfigError
from crucible_hydra.tinker.images import ImageChunk, with_images


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence to train on, not shifted: `weights[i]` is for predicting `tokens[i]`, and `weights[0]` is 0."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    images: Sequence[ImageChunk] = ()
    """Those whose positions hold negative ids in `tokens`."""


@dataclass(frozen=True)
class Case:
    """What to sample and score: a row's last trained answer, a pair's chosen one, or a prompt."""

    row: int
    prompt_tokens: Sequence[int]
    prompt: str
    """The last user text."""
    reference: str
    """The answer's text, without reasoning."""
    tool_calls: Sequence[Mapping[str, Any]]
    has_reference: bool = True
    """False for a prompt without an answer, or with a bad one. `reference` is then empty."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's JSON values by their names as written, but for the prompt or chat. A template's columns are here."""
    messages: Sequence[Message] = ()
    """For rows of prompts only, as is `conversational`. A last assistant message is begun, and is continued."""
    tools: Sequence[Any] | None = None
    conversational: bool = False
    """The file gave the prompt as messages, not as a string."""
    references: Sequence[str] = ()
    """Where the answer is a list, its items, any of which may be right. `reference` is then the list as JSON."""
    pictures: Sequence[Picture] = ()


class Pool:
    """The cache entries of several sources, with their rows numbered through."""

    def __init__(
        self, entries: Sequence[Entry], names: Sequence[str | None], embedded: Sequence[EmbeddedPictures]
    ) -> None:
        self._entries = entries
        self._embedded = embedded
        self.names = names
        self.index = np.concatenate([entry.index for entry in entries])
        self._starts = np.cumsum([0, *(len(entry.index) for entry in entries)])

    def sources_of(self, rows: Any) -> Any:
        return np.searchsorted(self._starts, rows, side="right") - 1

    def rows_of(self, source: int) -> NDArray[np.intp]:
        return np.arange(self._starts[source], self._starts[source + 1])

    def find(self, row: int) -> tuple[Entry, Any, int]:
        """A row's entry, its layout, and where its tokens start."""
        source = self.sources_of(row)
        entry = self._entries[source]
        return entry, *entry.layout(row - self._starts[source])

    def pictures(self, row: int, layout: Any) -> list[Picture]:
        found = []
        for written_hash, size, path, _ in layout.get("images", ()):
            file_hash, file = bytes.fromhex(written_hash), path and Path(path)
            content = partial(file_content, file) if file else self._embedded[self.sources_of(row)].content(file_hash)
            found.append(Picture(file_hash, tuple(size), content, file))
        return found


def case_of(row: int, layout: Any, tokens: bytes, pictures: Sequence[Picture]) -> Case:
    """`tokens` are those of the row's sequences, one after another."""
    case = dict(layout["case"])
    start, length = case.pop("prompt_tokens")
    prompt = with_images(
        unpack(tokens[start * TOKEN_BYTES : (start + length) * TOKEN_BYTES]), _chunks(layout, pictures)
    )
    if pictures:
        case |= {"pictures": pictures, "messages": with_pictures(case["messages"], pictures.__getitem__)}
    return Case(int(row), prompt, **case)


def _chunks(layout: Any, pictures: Sequence[Picture]) -> list[ImageChunk]:
    lengths = [length for *_, length in layout.get("images", ())]
    return [ImageChunk(one.digest, length, one.read) for one, length in zip(pictures, lengths, strict=True)]


class Split:
    def __init__(self, pool: Pool, rows: NDArray[np.intp], warnings: Sequence[str] = (), mixing: str = "") -> None:
        """`mixing` is whatever else decides the order of training, and so belongs in the fingerprint."""
        self.pool = pool
        self.pool_rows = rows
        self.warnings = warnings
        index = pool.index[rows]
        self.sent_tokens: NDArray[np.int64] = index["sent"].copy()
        self.trained_tokens: NDArray[np.int64] = index["trained"].copy()
        self.prompt_hashes: NDArray[np.uint64] = index["prompt_hash"].copy()
        self.question_hashes: NDArray[np.uint64] = index["question_hash"].copy()
        self.class_hashes: NDArray[np.uint64] = index["class_hash"].copy()
        self.labels: NDArray[np.float64] = index["label"].copy()
        """What the row kind's `label` read from each row; NaN if it has none."""
        self.fingerprint = hashlib.sha256(index["digest"].tobytes() + mixing.encode()).hexdigest()
        self.source_numbers: NDArray[np.intp] = pool.sources_of(rows)
        self.sets: Mapping[str, NDArray[np.intp]] = {
            name: found
            for number, name in enumerate(pool.names)
            if name and len(found := np.flatnonzero(self.source_numbers == number))
        }
        """The rows of each named source that has any here."""

    def __len__(self) -> int:
        return len(self.pool_rows)

    def at_most(self, limit: int) -> "Split":
        """The rows with the lowest prompt hashes. Named sets get equal shares, as far as they have the rows."""
        if limit >= len(self):
            return self
        unnamed = np.setdiff1d(np.arange(len(self)), np.concatenate([[], *self.sets.values()]))
        groups = sorted((rows for rows in (*self.sets.values(), unnamed) if len(rows)), key=len)
        if limit < len(groups):
            raise ConfigError(f"eval.max_rows={limit} leaves a held-out set no row. Raise it to {len(groups)} or more.")
        kept = []
        for number, rows in enumerate(groups):
            kept.append(rows[np.argsort(self.prompt_hashes[rows], kind="stable")[: limit // (len(groups) - number)]])
            limit -= len(kept[-1])
        return Split(self.pool, self.pool_rows[np.sort(np.concatenate(kept))], self.warnings)

    def examples(self, row: int) -> list[Example]:
        """For a pair, the chosen and the rejected. For a prompt, its tokens with no weight."""
        entry, layout, offset = self.pool.find(self.pool_rows[row])
        examples, images = [], _chunks(layout, self.pool.pictures(self.pool_rows[row], layout))
        for length, spans in layout["sequences"]:
            tokens = np.frombuffer(entry.read(offset, length * TOKEN_BYTES), np.int32)
            weights = np.zeros(length, np.float32)
            for start, end in spans:
                weights[start:end] = 1
            examples.append(Example(tokens, weights, images))
            offset += length * TOKEN_BYTES
        return examples

    def case(self, row: int) -> Case | None:
        """None for a document."""
        entry, layout, offset = self.pool.find(self.pool_rows[row])
        if not layout["case"]:
            return None
        tokens = entry.read(offset, sum(length for length, _ in layout["sequences"]) * TOKEN_BYTES)
        return case_of(row, layout, tokens, self.pool.pictures(self.pool_rows[row], layout))

    def cases(self) -> list[Case]:
        return [case for row in range(len(self)) if (case := self.case(row))]
