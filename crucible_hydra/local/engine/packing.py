"""Lays sequences out in one row without padding, holding each prefix that they share only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    """A prefix tree of tokens, flattened so that each sequence's own tokens follow those of the one before."""

    members: list[int]
    """Which of the given sequences it holds."""
    tokens: TokenIds
    positions: Indices
    paths: list[Indices]
    """For each member, where each of its tokens is in `tokens`."""
    own_lengths: list[int]
    """For each member, how many tokens at its end are not shared with the member before."""


def pack_sequences(sequences: Sequence[TokenIds], max_tokens: int, *, count_shared: bool = False) -> Iterator[Pack]:
    """Packs of at most `max_tokens`, except that a longer sequence gets a pack to itself.

    A sequence may pass the limit by as much as it shares. Else a long prompt would fill its pack, and be computed again
    for each answer. With `count_shared` each counts whole, for layers that take the sequences apart again.
    """
    members: list[int] = []
    shared: list[int] = []
    size = 0
    # In sorted order, no earlier sequence shares more with a sequence than its neighbour does.
    for index in sorted(range(len(sequences)), key=lambda each: sequences[each].tobytes()):
        common = _common_prefix(sequences[members[-1]], sequences[index]) if members else 0
        free = 0 if count_shared else common
        if members and size + len(sequences[index]) - free > max_tokens + free:
            yield _build(sequences, members, shared)
            members, shared, size, common, free = [], [], 0, 0, 0
        members.append(index)
        shared.append(common)
        size += len(sequences[index]) - free
    if members:
        yield _build(sequences, members, shared)


def _common_prefix(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _build(sequences: Sequence[TokenIds], members: list[int], shared: list[int]) -> Pack:
    tokens, positions, paths = [], [], []
    path, size = np.empty(0, np.int64), 0
    for index, common in zip(members, shared, strict=True):
        own = sequences[index][common:]
        tokens.append(own)
        positions.append(np.arange(common, common + len(own)))
        path = np.concatenate([path[:common], np.arange(size, size + len(own))])
        paths.append(path)
        size += len(own)
    return Pack(members, np.concatenate(tokens), np.concatenate(positions), paths, [len(own) for own in tokens])
