"""One sequence being generated: how its next token is chosen, and when it ends."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.values import SampleJob

_LIKELY_TOKENS = 512
"""Most often the top-p nucleus lies within this many tokens, which spares sorting the vocabulary."""


class Continuation:
    def __init__(self, model: BaseModel, job: SampleJob, index: int, on_end: Callable[[], None]) -> None:
        self.prompt, self.params = job.prompt, job.params
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.stop_reason: Literal["stop", "length"] | None = None
        self._future, self._on_end = job.future, on_end
        # Its own stream of random numbers, so that what else is in the batch does not matter.
        self._random = np.random.default_rng(None if job.params.seed is None else [job.params.seed % 2**64, index])
        stops = model.end_tokens if job.params.stop is None else job.params.stop
        self._stop_tokens = {stop for stop in stops if isinstance(stop, int)}
        self._stop_texts = [stop for stop in stops if isinstance(stop, str)]
        self._tokenizer: Any = model.tokenizer if self._stop_texts else None

    @property
    def ended(self) -> bool:
        return self.stop_reason is not None or self._future.done()

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.params.max_tokens

    def draw(self, logprobs: Tensor) -> int:
        shifted = logprobs.cpu().double() - float(logprobs.max())
        weights, tokens = _candidates((shifted / self.params.temperature).exp(), self.params.top_k, self.params.top_p)
        cumulative = weights.cumsum(0)
        chosen = int(torch.searchsorted(cumulative, self._random.random() * cumulative[-1], right=True))
        return int(tokens[min(chosen, len(tokens) - 1)])

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self._stop_tokens or self._reached_stop_text():
            self.stop_reason = "stop"
        elif len(self.tokens) == self.params.max_tokens:
            self.stop_reason = "length"
        if self.stop_reason:
            self._on_end()

    def _reached_stop_text(self) -> bool:
        # A token holds at least one byte. One more is decoded, since tokenizers strip the first one's space.
        return any(text in self._tokenizer.decode(self.tokens[-len(text.encode()) - 1 :]) for text in self._stop_texts)


def _candidates(weights: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The weights and ids of the tokens that top-k and then top-p leave."""
    if top_k <= 0 and top_p >= 1:
        return weights, torch.arange(len(weights))
    top, tokens = weights.topk(min(top_k if top_k > 0 else _LIKELY_TOKENS, len(weights)))
    nucleus = top_p * (top if top_k > 0 else weights).sum()
    if top.sum() < nucleus:
        top, tokens = weights.sort(descending=True)
    kept = int((top.cumsum(0) < nucleus).sum()) + 1
    return top[:kept], tokens[:kept]


def extend(rows: Sequence[Continuation], logits: Tensor) -> None:
    """Adds a token to each row that has not ended."""
    logprobs = logits.log_softmax(-1)
    likeliest = logprobs.cpu().numpy().argmax(-1)
    for row, own, best in zip(rows, logprobs, likeliest, strict=True):
        if not row.ended:
            token = int(best) if row.params.temperature == 0 else row.draw(own)
            row.append(token, float(own[token]))
