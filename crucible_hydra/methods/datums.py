"""Cross-entropy on weighted tokens: what to send, and the loss that the reply means."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.data.split import Example
from crucible_hydra.errors import ServiceError
from crucible_hydra.tinker.values import Datum, LossOutput


def to_datum(example: Example, divisor: float = 1.0) -> Datum:
    """Each position predicts the next token."""
    targets, weights = example.tokens[1:].astype(np.int64), example.weights[1:] / np.float32(divisor)
    return Datum(example.tokens[:-1], {"target_tokens": targets, "weights": weights})


def logprobs_of(data: Sequence[Datum], output: LossOutput) -> list[NDArray[np.float32]]:
    if [len(result.get("logprobs", ())) for result in output.outputs] != [len(datum.tokens) for datum in data]:
        raise ServiceError("The service's reply lacks a log-probability for some token. Check its version.")
    return [result["logprobs"] for result in output.outputs]


def weighted_losses(data: Sequence[Datum], output: LossOutput) -> list[float]:
    """Each datum's summed loss. It comes from the log-probabilities, because not every server reports a loss."""
    losses = []
    for datum, logprobs in zip(data, logprobs_of(data, output), strict=True):
        weights = datum.loss_inputs["weights"]
        losses.append(-float(np.sum(weights * logprobs, where=weights != 0, dtype=np.float64)))
    return losses
