"""The log-probabilities of a prompt's own tokens, and of the likeliest tokens at each place."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.continuation import Continuation
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.packing import Pack, pack_sequences
from crucible_hydra.tinker.values import EMPTY_LOGPROB

_SCORED_ROWS = 96


def score_prompts(rows: Sequence[Continuation], pack: Pack, states: Tensor, logits: Callable[[Tensor], Tensor]) -> None:
    """For those of a pack's rows that ask for it. `logits` turns `states`, one for each token, into predictions."""
    scored = {row: path for row, path in zip(rows, pack.paths, strict=True) if row.scores_prompt}
    count, most = len(pack.tokens), max((row.job.top_logprobs for row in scored), default=0)
    # In a prefix tree each token has one parent, whose state predicts it. Nothing predicts the first.
    parents = np.full(count, -1)
    for path in scored.values():
        parents[path[1:]] = path[:-1]
    own = np.full(count, np.nan, np.float32)
    top_ids, top = np.zeros((count, most), np.int32), np.full((count, most), EMPTY_LOGPROB, np.float32)
    targets = np.flatnonzero(parents >= 0)
    for start in range(0, len(targets), _SCORED_ROWS):
        chunk = targets[start : start + _SCORED_ROWS]
        sources, tokens = torch.tensor(np.stack([parents[chunk], pack.tokens[chunk].clip(min=0)]), device=states.device)
        predicted = logits(states[sources]).log_softmax(-1, dtype=torch.float32)
        own[chunk] = predicted.gather(1, tokens[:, None]).squeeze(1).cpu().numpy()
        if k := min(most, predicted.shape[1]):
            top[chunk, :k], top_ids[chunk, :k] = (each.cpu().numpy() for each in predicted.topk(k))
    for row, path in scored.items():
        row.prompt_logprobs = own[path]
        if k := row.job.top_logprobs:
            row.top_prompt_logprobs = top_ids[path, :k], top[path, :k]


def score_alone(model: BaseModel, row: Continuation) -> None:
    """In a pass of its own, since torch's rounding would otherwise depend on the batch."""
    if row.scores_prompt:
        (pack,) = pack_sequences([row.prompt], len(row.prompt))
        score_prompts([row], pack, *model.read_alone(row.prompt, row.images))
