"""How a batch of rows becomes requests and a loss. Another kind of training is another `Objective`."""

from collections.abc import Callable, Sequence
from typing import Protocol

from crucible_hydra.data.split import Split
from crucible_hydra.evaluation.loss import to_datum, weighted_losses
from crucible_hydra.prices import Usage
from crucible_hydra.tinker.session import Session


class Objective(Protocol):
    def usage(self, rows: Sequence[int]) -> Usage:
        """Exactly what `queue` will send."""

    def queue(self, session: Session, rows: Sequence[int]) -> Callable[[], float]:
        """Queue the work that leaves this batch's gradient on the service. Returns a function that awaits the loss."""


class Supervised:
    """The mean cross-entropy per trained token."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def usage(self, rows: Sequence[int]) -> Usage:
        return Usage(train=int(self._split.sent_tokens[list(rows)].sum()))

    def queue(self, session: Session, rows: Sequence[int]) -> Callable[[], float]:
        examples = [example for row in rows for example in self._split.examples(row)]
        trained_tokens = sum(float(example.weights.sum()) for example in examples)
        data = [to_datum(example, trained_tokens) for example in examples]
        output = session.forward_backward(data)
        return lambda: sum(weighted_losses(data, output.result()))
