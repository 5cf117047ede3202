"""Pairs as the service scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from crucible_hydra.data.split import Split
from crucible_hydra.methods.datums import to_datum, weighted_losses
from crucible_hydra.methods.dpo.losses import Floats
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import Datum


@dataclass(frozen=True)
class Pairs:
    data: Sequence[Datum]
    """Each pair's chosen answer and then its rejected one, with a weight of 1 on the answer's tokens."""

    @classmethod
    def of(cls, split: Split, rows: Sequence[int]) -> "Pairs":
        return cls([to_datum(example) for row in rows for example in split.examples(row)])

    @property
    def lengths(self) -> Floats:
        return np.array([datum.loss_inputs["weights"].sum() for datum in self.data], np.float64).reshape(-1, 2)

    def queue_scores(self, session: Session) -> Callable[[], Floats]:
        """Returns a function that waits for each answer's summed log-probability."""
        output = session.forward(self.data)
        return lambda: -np.array(weighted_losses(self.data, output.result())).reshape(-1, 2)

    def with_gradients(self, gradients: Floats) -> list[Datum]:
        """Data whose cross-entropy has these gradients by the answers' summed log-probabilities."""
        return [
            Datum(datum.tokens, {**datum.loss_inputs, "weights": datum.loss_inputs["weights"] * np.float32(-gradient)})
            for datum, gradient in zip(self.data, gradients.ravel(), strict=True)
        ]
