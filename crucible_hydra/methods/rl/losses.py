"""The policy losses: what to send for each, and its value from the log-probabilities that come back."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.methods.datums import logprobs_of
from crucible_hydra.methods.rl.traces import Trace
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import transform
from crucible_hydra.tinker.values import Datum, LossOutput

Floats = NDArray[np.float32]

BOUNDS = {"importance_sampling": (0.0, np.inf), "ppo": (0.8, 1.2), "cispo": (0.0, 4.0), "gspo": (0.8, 1.2)}
"""By loss, where the ratio of the trainer's to the sampler's probability is clipped."""


@dataclass(frozen=True)
class PolicyLoss:
    name: str = "importance_sampling"
    low: float = 0.0
    high: float = np.inf

    def usage(self, tokens: int) -> Usage:
        return Usage(train=tokens, forward=tokens if self.name == "gspo" else 0)

    def queue(self, session: Session, budget: Budget, traces: Sequence[Trace]) -> Future[list[Floats]]:
        """Leaves the gradient on the service. Returns the sampled tokens' log-probabilities."""
        budget.charge(self.usage(sum(len(trace.tokens) - 1 for trace in traces)))
        if self.name == "gspo":
            return self._queue_by_weights(session, traces)
        data = [trace.datum(logprobs=trace.logprobs, advantages=trace.advantages) for trace in traces]
        # The bounds are always sent, since the hosted service's own are not documented for every loss.
        bounds = {"clip_low_threshold": self.low, "clip_high_threshold": self.high} if self.high < np.inf else {}
        return _at_sampled(traces, data, session.forward_backward(data, self.name, bounds))

    def figures(self, traces: Sequence[Trace], trained: Sequence[Floats]) -> dict[str, float]:
        """Means over the sampled tokens. The loss of `gspo` is a mean over the sequences."""
        sums = np.zeros(3)
        for trace, found in zip(traces, trained, strict=True):
            terms, clipped = self._terms(trace, found)
            sums += terms.sum(), (trace.logprobs - found).sum(), clipped.sum()
        tokens = sum(map(len, trained))
        figures = {"loss": sums[0] / (len(traces) if self.name == "gspo" else tokens), "sampler_kl": sums[1] / tokens}
        if self.high < np.inf:
            figures["clipped"] = sums[2] / tokens
        return {name: float(value) for name, value in figures.items()}

    def _terms(self, trace: Trace, trained: Floats) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Each sampled token's share of the loss, and whether its ratio was clipped."""
        shifts, advantages = trained.astype(np.float64) - trace.logprobs, trace.advantages.astype(np.float64)
        if self.name == "gspo":
            shifts, advantages = np.full_like(shifts, shifts.mean()), advantages / len(shifts)
        with np.errstate(over="ignore", invalid="ignore"):
            ratios = np.exp(shifts)
            bounded = np.clip(ratios, self.low, self.high)
            if self.name == "cispo":
                return -bounded * advantages * trained, bounded != ratios
            return -np.minimum(ratios * advantages, bounded * advantages), bounded * advantages < ratios * advantages

    def _queue_by_weights(self, session: Session, traces: Sequence[Trace]) -> Future[list[Floats]]:
        """Not every service has this loss, so a forward pass tells which cross-entropy has the same gradient."""
        data = [trace.datum(weights=1.0) for trace in traces]
        trained = _at_sampled(traces, data, session.forward(data)).result()
        data = []
        for trace, found in zip(traces, trained, strict=True):
            terms, clipped = self._terms(trace, found)
            data.append(trace.datum(weights=-terms[~clipped].sum() / len(terms)))
        return transform(session.forward_backward(data), lambda _: trained)


class TopTokensLoss(PolicyLoss):
    """Cross-entropy against a teacher's likeliest tokens, in the places that the student sampled."""

    def queue(self, session: Session, budget: Budget, traces: Sequence[Trace]) -> Future[list[Floats]]:
        data = [trace.top_tokens_datum() for trace in traces]
        budget.charge(self.usage(sum(len(trace.tokens) - 1 for trace in traces)))
        return _at_sampled(traces, data, session.forward_backward(data))

    def figures(self, traces: Sequence[Trace], trained: Sequence[Floats]) -> dict[str, float]:
        total = sum(float((trace.top_weights * found).sum()) for trace, found in zip(traces, trained, strict=True))
        return {"loss": -total / sum(map(len, trained))}


def _at_sampled(traces: Sequence[Trace], data: Sequence[Datum], output: Future[LossOutput]) -> Future[list[Floats]]:
    """Reads the output as it arrives, so that a finished step does not keep its data in memory."""
    return transform(output, lambda found: list(map(Trace.at_sampled, traces, logprobs_of(data, found))))
