"""One sequence being generated: how its next token is chosen, and when it ends."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.vision import EncodedImage
from crucible_hydra.local.values import SampleJob

LEAST_TEMPERATURE = float(np.finfo(np.float32).tiny)
"""Below this, the likeliest token is taken."""
_LIKELY_TOKENS = 512
"""Most often the top-p nucleus lies within this many tokens, which spares sorting the vocabulary."""
_DRAW_BLOCK = 256


class Continuation:
    def __init__(self, model: BaseModel, job: SampleJob, index: int, on_end: Callable[[], None]) -> None:
        if (job.prompt < 0).sum() != sum(map(len, job.images)):
            raise RefusedError("The prompt has the positions of a picture, but not the picture. Send it as a chunk.")
        self.job, self.prompt, self.params = job, job.prompt, job.params
        self.images: list[EncodedImage] = []
        """Set when it is admitted."""
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.stop_reason: Literal["stop", "length"] | None = None
        self.scores_prompt = (job.prompt_logprobs or job.top_logprobs > 0) and index == 0
        self.prompt_logprobs: NDArray[np.float32] | None = None
        self.top_prompt_logprobs: tuple[NDArray[np.int32], NDArray[np.float32]] | None = None
        self._index, self._on_end = index, on_end
        # Its own stream of random numbers, so that what else is in the batch does not matter.
        self.random = np.random.default_rng(None if job.params.seed is None else [job.params.seed % 2**64, index])
        stops = model.end_tokens if job.params.stop is None else job.params.stop
        self._stop_tokens = {stop for stop in stops if isinstance(stop, int)}
        self._stop_texts = [stop for stop in stops if isinstance(stop, str)]
        self._tokenizer: Any = model.tokenizer if self._stop_texts else None

    @property
    def ended(self) -> bool:
        return self.stop_reason is not None or self.job.future.done()

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt[-1])

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def last_position(self) -> int:
        return self.length - 1 + sum(image.shift for image in self.images)

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.params.max_tokens

    def draw(self, logprobs: NDArray[np.float32], likeliest: int) -> int:
        params = self.params
        if params.temperature < LEAST_TEMPERATURE:
            return likeliest
        with np.errstate(over="ignore"):
            weights = np.exp((logprobs - logprobs[likeliest]) / np.float32(params.temperature))
        if params.top_k <= 0 and params.top_p >= 1:
            return quantile(weights, self.random.random())
        kept, tokens = candidates(torch.from_numpy(weights).double(), params.top_k, params.top_p)
        return int(tokens[quantile(kept.numpy(), self.random.random())])

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.job.on_token:
            self.job.on_token(self._index, token)
        if token in self._stop_tokens or self._reached_stop_text():
            self.stop_reason = "stop"
        elif len(self.tokens) == self.params.max_tokens:
            self.stop_reason = "length"
        if self.stop_reason:
            self._on_end()

    def _reached_stop_text(self) -> bool:
        # A token holds at least one byte. One more is decoded, since tokenizers strip the first one's space.
        return any(text in self._tokenizer.decode(self.tokens[-len(text.encode()) - 1 :]) for text in self._stop_texts)


def quantile(weights: NDArray[Any], share: float) -> int:
    """Where the running sum passes that share of the total. Finding the block first spares most of that slow sum."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_BLOCK)).cumsum(dtype=np.float64)
    target = share * blocks[-1]
    block = int(blocks[:-1].searchsorted(target, "right"))
    within = weights[block * _DRAW_BLOCK :][:_DRAW_BLOCK].cumsum(dtype=np.float64)
    index = within.searchsorted(target - (blocks[block - 1] if block else 0), "right")
    # The two sums round differently, so the target may lie just past the block's last weight that is not 0.
    return block * _DRAW_BLOCK + int(min(index, within.argmax()))


def candidates(weights: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The weights and ids of the tokens that top-k and then top-p leave."""
    top, tokens = weights.topk(min(top_k if top_k > 0 else _LIKELY_TOKENS, len(weights)))
    nucleus = top_p * (top if top_k > 0 else weights).sum()
    if top.sum() < nucleus:
        top, tokens = weights.sort(descending=True)
    kept = int((top.cumsum(0) < nucleus).sum()) + 1
    return top[:kept], tokens[:kept]


def by_prompt(rows: Iterable[Continuation]) -> dict[bytes, list[Continuation]]:
    groups: dict[bytes, list[Continuation]] = {}
    for row in rows:
        groups.setdefault(row.prompt.tobytes(), []).append(row)
    return groups


Extend = Callable[[Sequence[Continuation], Tensor], None]


def extend(rows: Sequence[Continuation], logits: Tensor, sources: Sequence[int] | None = None) -> None:
    """Adds a token to each row that has not ended. Where rows share logits, `sources` says which are whose."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32).cpu().numpy()
    likeliest = logprobs.argmax(-1).tolist()
    for row, source in zip(rows, sources or range(len(rows)), strict=True):
        if not row.ended:
            token = row.draw(logprobs[source], likeliest[source])
            row.append(token, float(logprobs[source, token]))
