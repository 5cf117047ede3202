"""Draws a batch's tokens where its logits are, so that only a token and its log-probability leave the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.continuation import LEAST_TEMPERATURE, Continuation, candidates, quantile
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.trials import MismatchError, require_close

Settings = tuple[float, int, float, float]
"""The temperature, top-k, top-p, and a random number from 0 to 1."""
_SCALE = 2.0**34
"""Weights are whole numbers up to this. Their sums are exact in float64, so the order of addition cannot matter."""
_GREEDY = (0.0, -1, 1.0, 0.0)


def extend_on_device(rows: Sequence[Continuation], logits: Tensor) -> None:
    """As `extend`. Logits past the rows are padding, and are drawn from too so that no shape depends on the rows."""
    settings = [(row.params.temperature, row.params.top_k, row.params.top_p, row.random.random()) for row in rows]
    drawn = draw(logits, settings + [_GREEDY] * (len(logits) - len(rows)))
    for row, (token, logprob) in zip(rows, drawn, strict=False):
        if not row.ended:
            row.append(token, logprob)


def draw(logits: Tensor, settings: Sequence[Settings]) -> list[tuple[int, float]]:
    """Each row's token and its log-probability. Tokens that tie with the last of the top-k or top-p are kept too."""
    vocabulary = logits.shape[1]
    table = [(heat, min(k, vocabulary) if k > 0 else vocabulary, p, share) for heat, k, p, share in settings]
    temperature, top_k, top_p, share = torch.tensor(table, dtype=torch.float64, device=logits.device).split(1, dim=1)
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    best, tokens = logprobs.max(-1, keepdim=True)
    if drawn := [(k, p) for heat, k, p, _ in table if heat >= LEAST_TEMPERATURE]:
        weights = (logprobs - best).div_(temperature.float().clamp(min=LEAST_TEMPERATURE)).exp_().mul_(_SCALE).floor_()
        if any(k < vocabulary or p < 1 for k, p in drawn):
            ranked = weights.sort(descending=True).values
            sums = ranked.cumsum(-1, dtype=torch.float64)
            last = torch.searchsorted(sums, top_p * sums.gather(1, top_k.long() - 1)).clamp_(max=vocabulary - 1)
            weights.mul_(weights >= ranked.gather(1, last))
        sums = weights.cumsum(-1, dtype=torch.float64)
        chosen = torch.searchsorted(sums, share * sums[:, -1:], right=True).clamp_(max=vocabulary - 1)
        tokens = torch.where(temperature < LEAST_TEMPERATURE, tokens, chosen)
    results = torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], 1).tolist()
    return [(int(token), logprob) for token, logprob in results]


def try_drawing_on_device(model: BaseModel) -> None:
    """The same random numbers must give the tokens that the host draws from the same candidates."""
    logits = 5 * torch.randn(12, model.limits.vocabulary, generator=torch.Generator().manual_seed(0))
    settings = [
        (heat, k, p, share)
        for heat, k, p in ((1, -1, 1.0), (0.7, 5, 1), (1, -1, 0.8))
        for share in (0.1, 0.4, 0.7, 0.9)
    ]
    drawn = draw(logits.to(model.device), settings)
    for logprobs, (heat, k, p, share), (token, logprob) in zip(logits.log_softmax(-1), settings, drawn, strict=True):
        weights, ids = candidates(((logprobs - logprobs.max()) / heat).exp().double(), k, p)
        order = np.argsort(ids.numpy())
        if token != ids[order[quantile(weights.numpy()[order], share)]]:
            raise MismatchError("in a trial it drew other tokens")
        require_close(torch.tensor(logprob - 1), logprobs[token] - 1, torch.float32)
