"""Forward and backward passes over a batch, in micro-batches that bound the memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crucible_hydra.local.engine.losses import Loss
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.packing import Indices, Pack, pack_sequences
from crucible_hydra.local.values import images_of
from crucible_hydra.tinker.values import Datum

_BYTES_PER_HIDDEN_UNIT = 80
"""What one layer keeps for the backward pass, per token."""


def micro_batch_tokens(model: BaseModel) -> int:
    bytes_per_token: int = _BYTES_PER_HIDDEN_UNIT * model.config.hidden_size * model.config.num_hidden_layers
    budget = min(model.profile.max_pack_tokens, model.profile.activation_bytes // bytes_per_token)
    return max(1, max(256, budget) >> model.halvings)


def logits_rows(model: BaseModel) -> int:
    return max(16, max(64, model.profile.logits_bytes // (4 * model.limits.vocabulary)) >> model.halvings)


class KeptPasses:
    """The activations of recent forward passes, for a client that sends the same tokens again with a gradient.

    DPO and the SDK's custom losses do. Nothing is kept until that has been seen once, and no result depends on it.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[int, Tensor | None]] = {}
        self._pays = False

    def clear(self) -> None:
        """Call when the weights change."""
        self._kept.clear()

    def states(self, key: Hashable, tokens: int, room: int, compute: Callable[[], Tensor]) -> Tensor:
        """`room` is the most tokens to keep, and 0 for a request whose activations would not all fit."""
        if torch.is_grad_enabled():
            self._pays |= key in self._kept
            _, kept = self._kept.pop(key, (0, None))
            return compute() if kept is None else kept
        if tokens > room:
            return compute()
        while tokens + sum(size for size, _ in self._kept.values()) > room:
            del self._kept[next(iter(self._kept))]
        with torch.set_grad_enabled(self._pays):
            states = compute()
        self._kept[key] = tokens, states if self._pays else None
        return states.detach()


def run_passes(
    model: BaseModel, data: Sequence[Datum], loss: Loss, kept: KeptPasses, *, trained_only: bool
) -> tuple[list[NDArray[np.float32]], float]:
    """Each datum's log-probabilities, and the summed loss. Gradients accumulate unless torch has them turned off.

    With `trained_only`, a position whose loss inputs are all 0 is not computed, and its log-probability is given as 0.
    """
    scored = [_trained_positions(datum) if trained_only else np.arange(len(datum.tokens)) for datum in data]
    logprobs = [np.zeros(datum.loss_inputs["target_tokens"].shape, np.float32) for datum in data]
    total = 0.0
    parts = _packed_states(model, data, scored, kept) if model.packs else _plain_logits(model, data, scored)
    for members, states in parts:
        inputs = {
            name: model.tensor(np.concatenate([data[index].loss_inputs[name][scored[index]] for index in members]))
            for name in data[0].loss_inputs
        }
        values, part = _score(model, states, inputs, loss)
        total += part
        ends = np.cumsum([len(scored[index]) for index in members])
        for index, own in zip(members, np.split(values, ends[:-1]), strict=True):
            logprobs[index][scored[index]] = own
    return logprobs, total


def _trained_positions(datum: Datum) -> Indices:
    """A sampled token counts even where its advantage is 0, since the caller compares its two log-probabilities."""
    inputs = [values for name, values in datum.loss_inputs.items() if name != "target_tokens"]
    return np.flatnonzero(np.any(inputs, axis=0).reshape(len(datum.tokens), -1).any(axis=1))


def _packed_states(
    model: BaseModel, data: Sequence[Datum], scored: Sequence[Indices], kept: KeptPasses
) -> Iterator[tuple[list[int], Tensor]]:
    """The data of each micro-batch, and the hidden states at their scored positions."""
    needed = [index for index, positions in enumerate(scored) if len(positions)]
    # Tokens after the last scored position cannot affect it.
    sequences = [data[index].tokens[: scored[index][-1] + 1] for index in needed]
    packs = list(pack_sequences(sequences, micro_batch_tokens(model), count_shared=bool(model.mixers)))
    room = micro_batch_tokens(model) if len(packs) == 1 else 0
    for pack in packs:
        members = [needed[member] for member in pack.members]
        wanted = np.concatenate([path[scored[index]] for index, path in zip(members, pack.paths, strict=True)])
        compute = partial(_wanted_states, model, pack, [data[index] for index in members], wanted)
        key = tuple(part.tobytes() for part in (pack.tokens, wanted, *pack.paths))
        with _within_memory(model, len(pack.tokens)):
            states = kept.states(key, len(pack.tokens), room, compute)
        yield members, states


def _wanted_states(model: BaseModel, pack: Pack, members: list[Datum], wanted: Indices) -> Tensor:
    chosen = model.tensor(wanted)  # First, since a copy to a card waits for all that is queued there.
    images = [model.encoded(images_of(datum.model_input)) for datum in members]
    return model.hidden_states(pack, model.layout(pack), images).index_select(0, chosen)


def _plain_logits(
    model: BaseModel, data: Sequence[Datum], scored: Sequence[Indices]
) -> Iterator[tuple[list[int], Tensor]]:
    """One sequence at a time needs neither padding nor a mask, so it is right for every architecture."""
    for index, positions in enumerate(scored):
        if len(positions):
            with _within_memory(model, len(data[index].tokens)):
                logits = model.plain_logits(data[index].tokens).index_select(0, model.tensor(positions))
            yield [index], logits


def _within_memory(model: BaseModel, tokens: int) -> AbstractContextManager[None]:
    """A sequence cannot be cut, so one far over the budget pays for its memory with a second forward pass."""
    return model.recomputing() if torch.is_grad_enabled() and tokens > 2 * micro_batch_tokens(model) else nullcontext()


def _score(
    model: BaseModel, states: Tensor, inputs: dict[str, Tensor], loss: Loss
) -> tuple[NDArray[np.float32], float]:
    """Takes a few tokens at a time to the loss and back, so that the logits of all never exist at once."""
    rows = logits_rows(model)
    chunks = [chunk.requires_grad_(states.requires_grad) for chunk in states.detach().split(rows)]
    values, terms = [], []
    for number, chunk in enumerate(chunks):
        own = {name: tensor[number * rows : (number + 1) * rows] for name, tensor in inputs.items()}
        targets = own["target_tokens"].long()
        logits = model.logits(chunk) if model.packs else chunk
        logprobs = _target_logprobs(logits, targets.view(len(chunk), -1)).view(targets.shape)
        if (own_terms := loss(logprobs, own)).requires_grad:
            own_terms.sum().backward()
        values.append(logprobs.detach())
        terms.append(own_terms.detach())
    if states.requires_grad:
        states.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))
    return torch.cat(values).cpu().numpy(), float(torch.cat(terms).cpu().double().sum())


class _TargetLogprobs(torch.autograd.Function):
    """Turns the saved log-probabilities into the gradient in place, which spares two vocabulary-wide tensors."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        context.save_for_backward(logprobs, targets)
        return logprobs.gather(1, targets)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        logprobs, targets = context.saved_tensors
        (gradient,) = gradients
        return logprobs.exp_().mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, targets, gradient), None


_target_logprobs: Callable[[Tensor, Tensor], Tensor] = _TargetLogprobs.apply
