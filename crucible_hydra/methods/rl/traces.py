"""The training data that episodes become. Nothing here calls a service."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.methods.datums import shifted
from crucible_hydra.methods.rl.episodes import Episode, Turn
from crucible_hydra.tinker.images import ImageChunk, images_in, with_images
from crucible_hydra.tinker.values import Datum

LEAST_DEVIATION = 1e-4
"""Added to a group's standard deviation, as in TRL."""


@dataclass
class Trace:
    """One sequence to train on. Only the tokens that the model sampled have a log-probability and an advantage."""

    tokens: NDArray[np.int32]
    sampled: NDArray[np.int32]
    """Their positions."""
    logprobs: NDArray[np.float32]
    advantages: NDArray[np.float32]
    top_tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """A row for each sampled token, if a teacher's likeliest tokens are to be trained in its place."""
    top_weights: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    images: Sequence[ImageChunk] = ()

    @property
    def ids(self) -> Sequence[int] | NDArray[np.int32]:
        """The tokens as they are sent, with their images."""
        return with_images(self.tokens.tolist(), self.images) if self.images else self.tokens

    def at_sampled(self, predictions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Picks from values in which position i is about token i + 1."""
        return predictions[self.sampled - 1]

    def datum(self, **inputs: NDArray[np.floating] | float) -> Datum:
        """Each input has a value for the sampled tokens, and is 0 at the others."""
        spread = {name: np.zeros(len(self.tokens) - 1, np.float32) for name in inputs}
        for name, values in inputs.items():
            spread[name][self.sampled - 1] = values
        model_input, targets = shifted(self.ids)
        return Datum(model_input, {"target_tokens": targets, **spread})

    def top_tokens_datum(self) -> Datum:
        shape = len(self.tokens) - 1, self.top_tokens.shape[1]
        targets, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        targets[self.sampled - 1], weights[self.sampled - 1] = self.top_tokens, self.top_weights
        return Datum(self.ids[:-1], {"target_tokens": targets, "weights": weights})


def advantages_of(rewards: Sequence[float | None], *, standardized: bool = False) -> list[float | None]:
    """Each reward less its group's mean, or None where there is no reward. All are 0 if no two differ."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, scale = fmean(given), stdev(given) + LEAST_DEVIATION if standardized else 1
    return [None if reward is None else (reward - mean) / scale for reward in rewards]


def traces_of(episode: Episode, advantage: float = 0.0) -> list[Trace]:
    """A turn joins the longest sequence that its prompt begins with, or else starts one."""
    traces: list[Trace] = []
    for turn in sorted(episode.turns, key=_shortest_first):
        tokens = np.concatenate([turn.prompt, turn.answer.tokens]).astype(np.int32)
        sampled = _positions(len(tokens).bit_length())[len(turn.prompt) : len(tokens)]
        logprobs = np.asarray(turn.answer.logprobs, np.float32)
        leading = [
            at for at, trace in enumerate(traces) if np.array_equal(turn.prompt[: len(trace.tokens)], trace.tokens)
        ]
        if leading:
            earlier = traces.pop(max(leading, key=lambda at: len(traces[at].tokens)))
            sampled, logprobs = np.append(earlier.sampled, sampled), np.append(earlier.logprobs, logprobs)
        advantages = np.broadcast_to(np.float32(advantage), len(sampled))
        traces.append(Trace(tokens, sampled, logprobs, advantages, images=images_in(turn.prompt)))
    return [trace for trace in traces if len(trace.sampled)]


@cache
def _positions(bits: int) -> NDArray[np.int32]:
    """Traces share views of this, since a batch may have millions of positions."""
    return np.arange(2**bits, dtype=np.int32)


def _shortest_first(turn: Turn) -> tuple[int, bytes]:
    """Not in the order that they were asked for, which is a matter of timing where an agent asks side by side."""
    return len(turn.prompt), np.concatenate([turn.prompt, turn.answer.tokens]).tobytes()


def penalize_drift(traces: Sequence[Trace], drifts: Sequence[NDArray[np.float32]], coefficient: float) -> float:
    """A drift is the sampler's log-probability less the reference's. Returns their mean."""
    mean = float(sum(drift.sum(dtype=np.float64) for drift in drifts) / sum(map(len, drifts)))
    for trace, drift in zip(traces, drifts, strict=True):
        trace.advantages = (trace.advantages + coefficient * (mean - drift)).astype(np.float32)
    return mean
