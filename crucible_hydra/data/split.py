"""A set of tokenized rows, read from the cache as they are asked for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.data.cache import Entry
from crucible_hydra.data.chat.encoder import TOKEN_BYTES, unpack
from crucible_hydra.data.chat.messages import Message

RowKind = Literal["answers", "pairs", "prompts"]
"""What a method trains on: answers to imitate, a chosen and a rejected answer, or prompts to sample from."""


@dataclass(frozen=True, eq=False)
class Example:
    """Not shifted: `weights[i]` is for predicting `tokens[i]`, and `weights[0]` is 0."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]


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
    """False for a prompt without an answer, whose `reference` is empty."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's JSON values by their names as written, but for the prompt or chat. A template's columns are here."""
    messages: Sequence[Message] = ()
    """For rows of prompts only, as are `tools` and `conversational`."""
    tools: Sequence[Any] | None = None
    conversational: bool = False
    """The file gave the prompt as messages, not as a string."""


class Split:
    def __init__(self, entry: Entry, rows: NDArray[np.intp], warnings: Sequence[str] = ()) -> None:
        self._entry = entry
        self._rows = rows
        self.warnings = warnings
        self.sets: Mapping[str, NDArray[np.intp]] = {}
        """The rows of each named source."""
        index = entry.index[rows]
        self.sent_tokens: NDArray[np.int64] = index["sent"].copy()
        self.trained_tokens: NDArray[np.int64] = index["trained"].copy()
        self.prompt_hashes: NDArray[np.uint64] = index["prompt_hash"].copy()
        self.fingerprint = hashlib.sha256(index["digest"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def examples(self, row: int) -> list[Example]:
        """For a pair, the chosen and the rejected. For a prompt, its tokens with no weight."""
        layout, offset = self._entry.layout(self._rows[row])
        examples = []
        for length, spans in layout["sequences"]:
            tokens = np.frombuffer(self._entry.read(offset, length * TOKEN_BYTES), np.int32)
            weights = np.zeros(length, np.float32)
            for start, end in spans:
                weights[start:end] = 1
            examples.append(Example(tokens, weights))
            offset += length * TOKEN_BYTES
        return examples

    def case(self, row: int) -> Case | None:
        """None for a document."""
        layout, offset = self._entry.layout(self._rows[row])
        if not (case := layout["case"]):
            return None
        start, length = case.pop("prompt_tokens")
        return Case(int(row), unpack(self._entry.read(offset + start * TOKEN_BYTES, length * TOKEN_BYTES)), **case)

    def cases(self) -> list[Case]:
        return [case for row in range(len(self)) if (case := self.case(row))]
