"""Sampled episodes, and the training data that they become. Nothing here calls a service."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import Reply
from crucible_hydra.data.split import Case
from crucible_hydra.tinker.values import Datum, SampledSequence


@dataclass(frozen=True)
class Turn:
    prompt: Sequence[int]
    answer: SampledSequence


@dataclass(frozen=True)
class Episode:
    case: Case
    turns: Sequence[Turn]
    reply: Reply
    """The last one."""
    prompt: Sequence[Message]
    completion: Sequence[Message]
    """The model's messages and the tools' results."""
    environment: Any = None

    @property
    def answer_tokens(self) -> list[int]:
        return [token for turn in self.turns for token in turn.answer.tokens]

    @property
    def cut_off(self) -> bool:
        return self.turns[-1].answer.stop_reason == "length"


@dataclass
class Trace:
    """One sequence to train on. Only the tokens that the model sampled have a log-probability and an advantage."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    """Their positions."""
    logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)

    def at_sampled(self, predictions: NDArray[np.float32]) -> NDArray[np.float64]:
        """Picks from values in which position i is about token i + 1."""
        return predictions[np.array(self.sampled, np.intp) - 1].astype(np.float64)

    def datum(self) -> Datum:
        tokens, spread = np.array(self.tokens, np.int32), np.zeros((2, len(self.tokens)), np.float32)
        spread[:, self.sampled] = self.logprobs, self.advantages
        targets, logprobs, advantages = tokens[1:].astype(np.int64), spread[0, 1:], spread[1, 1:]
        return Datum(tokens[:-1], {"target_tokens": targets, "logprobs": logprobs, "advantages": advantages})


def centred(rewards: Sequence[float | None]) -> list[float | None]:
    """Each reward less its group's mean. All are None if no two differ, and so is that of an episode with none."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [None] * len(rewards)
    mean = sum(given) / len(given)
    return [None if reward is None else reward - mean for reward in rewards]


def traces_of(episode: Episode, advantage: float = 0.0) -> list[Trace]:
    """Turns share a sequence for as long as each prompt begins with the last prompt and answer."""
    traces: list[Trace] = []
    for turn in episode.turns:
        if not traces or list(turn.prompt[: len(traces[-1].tokens)]) != traces[-1].tokens:
            traces.append(Trace())
        trace, answer = traces[-1], turn.answer
        trace.tokens = [*map(int, turn.prompt), *map(int, answer.tokens)]
        trace.sampled += range(len(turn.prompt), len(trace.tokens))
        trace.logprobs += map(float, answer.logprobs or ())
        trace.advantages += [advantage] * len(answer.tokens)
    return [trace for trace in traces if trace.sampled]


def penalize_drift(traces: Sequence[Trace], drifts: Sequence[NDArray[np.float64]], coefficient: float) -> float:
    """A drift is the sampler's log-probability less the reference's. Returns their mean."""
    mean = float(np.concatenate(drifts).mean())
    for trace, drift in zip(traces, drifts, strict=True):
        trace.advantages = (np.array(trace.advantages) + coefficient * (mean - drift)).tolist()
    return mean
