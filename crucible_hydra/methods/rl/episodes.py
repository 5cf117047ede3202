"""An episode, the model as an episode sees it, and what plays one."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import Reply
from crucible_hydra.data.split import Case
from crucible_hydra.errors import PluginError
from crucible_hydra.methods.rl.recovery import Instance
from crucible_hydra.tinker.threads import Workers, then
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

Send = Callable[[Sequence[int], SamplingParams], Future[list[SampledSequence]]]
"""Pays for one sample and asks for it."""

# Not on the thread that delivers a session's results, where all others would wait as lists meanwhile.
_parser = Workers("reply", 1)


class OutOfTurnsError(PluginError):
    """The episode may ask the model no more."""


@dataclass(frozen=True)
class Turn:
    prompt: Sequence[int]
    answer: SampledSequence
    """With arrays in place of lists, which take ten times the memory."""
    reply: Reply


@dataclass(frozen=True)
class Transcript:
    prompt: Sequence[Message]
    completion: Sequence[Message]
    """The model's messages, and the tools' and the user's answers to them."""
    reward: float | None = None
    """The player's own."""
    environment: Instance | None = None


@dataclass(frozen=True)
class Episode:
    case: Case
    turns: Sequence[Turn]
    transcript: Transcript
    cut_off: bool = False

    @property
    def reply(self) -> Reply:
        return self.turns[-1].reply

    @property
    def answer_tokens(self) -> int:
        return sum(len(turn.answer.tokens) for turn in self.turns)


class Policy:
    """Samples the turns of one episode, from any thread, and remembers them."""

    def __init__(
        self,
        chat: ChatFormat,
        send: Send,
        params: SamplingParams,
        max_turns: int = 1,
        max_length: int | None = None,
        seed: tuple[int, ...] | None = None,
    ) -> None:
        """Each request's seed follows from `seed` and the turn. Without one, that of `params` stands."""
        self._chat, self._send, self._params = chat, send, params
        self._max_turns, self._max_length, self._seed = max_turns, max_length, seed
        self._lock = threading.Lock()
        self.asked: list[Future[Turn]] = []
        self.ran_out = self.closed = False

    def has_room(self, prompt: Sequence[int]) -> bool:
        return len(self.asked) < self._max_turns and (self._max_length is None or len(prompt) < self._max_length)

    def sample(
        self,
        prompt: Sequence[int],
        tools: Sequence[Any] | None = None,
        *,
        key: Hashable = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Future[Turn]:
        """`key` stands in for the turn's number in the seed. `max_tokens` can only lower the limit."""
        params = with_stop_texts(self._params, self._chat, stop)
        params = replace(params, max_tokens=min(params.max_tokens, max_tokens or params.max_tokens))

        def parse(answer: SampledSequence) -> Turn:
            tokens = np.asarray(answer.tokens).tolist()
            return Turn(prompt, answer, self._chat.reply(prompt, tokens, tools, finished=answer.stop_reason == "stop"))

        def read(found: list[SampledSequence]) -> Future[Turn]:
            [answer] = found
            logprobs = None if answer.logprobs is None else _array(answer.logprobs, np.float32)
            answer = replace(answer, tokens=_array(answer.tokens, np.int32), logprobs=logprobs)
            return _parser.submit(partial(parse, answer))

        with self._lock:
            if self.closed or not self.has_room(prompt):
                self.ran_out = True
                if self._max_length and len(prompt) >= self._max_length:
                    raise OutOfTurnsError(f"The prompt has {len(prompt):,} tokens. Raise model.max_length.")
                raise OutOfTurnsError("The episode has had its method.max_turns turns.")
            if self._seed is not None:
                place = repr((*self._seed, len(self.asked) if key is None else key))
                params = replace(params, seed=int.from_bytes(hashlib.sha256(place.encode()).digest()[:4]) >> 1)
            self.asked.append(then(self._send(prompt, params), read))
            return self.asked[-1]

    def close(self) -> list[Future[Turn]]:
        """Refuses further requests, and returns all that were sent."""
        with self._lock:
            self.closed = True
            return self.asked


class Player(ABC):
    """Plays episodes of several turns."""

    rewards_itself: str | None = None
    """The name that `Transcript.reward` is logged under, if it gives one."""
    schemas: Sequence[Any] = ()
    """The tools that it shows the model."""
    extends_sampled_ids = False
    """Whether every episode is sure to be one sequence."""

    @abstractmethod
    def play(self, case: Case, policy: Policy) -> Transcript:
        """Runs on a thread of its own. With a PluginError, only this episode has failed."""

    @abstractmethod
    def rehearse(self, case: Case, reply: Reply) -> Transcript:
        """An episode with a made-up answer, to try the player and the rewards for free."""


def with_stop_texts(params: SamplingParams, chat: ChatFormat, texts: Sequence[str]) -> SamplingParams:
    """A request stops at ids or at texts, not both, so any ids are then given as their texts."""
    if not texts:
        return params
    earlier = [stop if isinstance(stop, str) else chat.decode([stop]) for stop in params.stop or ()]
    return replace(params, stop=list(dict.fromkeys([*texts, *earlier])))


def describe_row(case: Case) -> str:
    return f"on row {case.row} ({case.prompt[:60]!r})"


def _array(values: Sequence[Any], dtype: type) -> Any:
    return np.asarray(values, dtype)
