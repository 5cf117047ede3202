"""A set of tokenized rows, read from the cache as they are asked for."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.data.cache import Entry
from crucible_hydra.data.chat.encoder import TOKEN_BYTES, unpack
from crucible_hydra.data.chat.masking import MaskedRow
from crucible_hydra.data.chat.messages import Message, split_reasoning


@dataclass(frozen=True, eq=False)
class Example:
    """Not shifted: `weights[i]` is for predicting `tokens[i]`, and `weights[0]` is 0."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class Case:
    """A row's last trained assistant turn, to sample and score."""

    row: int
    prompt_tokens: Sequence[int]
    prompt: str
    """The last user text."""
    reference: str
    """The answer's text, without reasoning."""
    tool_calls: Sequence[Mapping[str, Any]]


def layout_of(row: MaskedRow, messages: list[Message]) -> bytes:
    """What `Split` needs beside a row's tokens."""
    case = None
    if row.last_turn is not None:
        questions = [message["content"] for message in messages[: row.last_turn] if message["role"] == "user"]
        answer = messages[row.last_turn]
        case = {
            "prompt": questions[-1] if questions else "",
            "reference": split_reasoning(answer)[1],
            "tool_calls": [call["function"] for call in answer.get("tool_calls", ())],
        }
    sequences = [(len(sequence), sequence.spans) for sequence in row.sequences]
    return json.dumps({"sequences": sequences, "case": case}).encode()


class Split:
    def __init__(self, entry: Entry, rows: NDArray[np.intp], warnings: Sequence[str] = ()) -> None:
        self._entry = entry
        self._rows = rows
        self.warnings = warnings
        index = entry.index[rows]
        self.sent_tokens: NDArray[np.int64] = index["sent"].copy()
        self.trained_tokens: NDArray[np.int64] = index["trained"].copy()
        self.prompt_hashes: NDArray[np.uint64] = index["prompt_hash"].copy()
        self.fingerprint = hashlib.sha256(index["digest"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def examples(self, row: int) -> list[Example]:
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

    def cases(self) -> list[Case]:
        cases = []
        for row, stored in enumerate(self._rows):
            layout, offset = self._entry.layout(stored)
            if layout["case"]:
                *earlier, (_, spans) = layout["sequences"]
                offset += sum(length for length, _ in earlier) * TOKEN_BYTES
                prompt = self._entry.read(offset, spans[-1][0] * TOKEN_BYTES)
                cases.append(Case(row, unpack(prompt), **layout["case"]))
        return cases
