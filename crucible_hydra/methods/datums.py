"""Cross-entropy on weighted tokens: what to send, and the loss that the reply means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.data.split import Example
from crucible_hydra.errors import ServiceError
from crucible_hydra.tinker.images import with_images
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import Datum, LossOutput, ModelInput


def shifted(tokens: Sequence[int] | NDArray[np.int32]) -> tuple[ModelInput, NDArray[np.int64]]:
    """The input and its targets: each position predicts the next token. An image's positions have the target 0."""
    return ModelInput.of(tokens[:-1]), np.maximum(tokens[1:], 0, dtype=np.int64)


def to_datum(example: Example, divisor: float = 1.0) -> Datum:
    tokens = with_images(example.tokens.tolist(), example.images) if example.images else example.tokens
    model_input, targets = shifted(tokens)
    return Datum(model_input, {"target_tokens": targets, "weights": example.weights[1:] / np.float32(divisor)})


def logprobs_of(data: Sequence[Datum], output: LossOutput) -> list[NDArray[np.float32]]:
    if [len(result.get("logprobs", ())) for result in output.outputs] != [len(datum.model_input) for datum in data]:
        raise ServiceError("The service's reply lacks a log-probability for some token. Check its version.")
    return [result["logprobs"] for result in output.outputs]


def weighted_losses(data: Sequence[Datum], output: LossOutput) -> list[float]:
    """Each datum's summed loss. It comes from the log-probabilities, because not every server reports a loss."""
    losses = []
    for datum, logprobs in zip(data, logprobs_of(data, output), strict=True):
        weights = datum.loss_inputs["weights"]
        losses.append(-float(np.sum(weights * logprobs, where=weights != 0, dtype=np.float64)))
    return losses


class PairedRows(Protocol):
    """Rows of two sequences each, such as a `Split` of chosen and rejected answers."""

    @property
    def sent_tokens(self) -> NDArray[np.int64]: ...

    def examples(self, row: int) -> list[Example]: ...


@dataclass(frozen=True)
class Pairs:
    data: Sequence[Datum]
    """Each row's first sequence and then its second, with a weight of 1 on the answer's tokens."""

    @classmethod
    def of(cls, paired: PairedRows, rows: Sequence[int]) -> "Pairs":
        return cls([to_datum(example) for row in rows for example in paired.examples(row)])

    @property
    def lengths(self) -> NDArray[np.float64]:
        return np.array([datum.loss_inputs["weights"].sum() for datum in self.data], np.float64).reshape(-1, 2)

    def queue_scores(self, session: Session) -> Callable[[], NDArray[np.float64]]:
        """Returns a function that waits for each answer's summed log-probability."""
        output = session.forward(self.data)
        return lambda: -np.array(weighted_losses(self.data, output.result())).reshape(-1, 2)

    def with_gradients(self, gradients: NDArray[np.float64]) -> list[Datum]:
        """Data whose cross-entropy has these gradients by the summed log-probabilities. One column trains the first."""
        trained = self.data if gradients.shape[1] == 2 else self.data[::2]
        return [
            Datum(datum.model_input, {**datum.loss_inputs, "weights": datum.loss_inputs["weights"] * factor})
            for datum, factor in zip(trained, -gradients.ravel().astype(np.float32), strict=True)
        ]
