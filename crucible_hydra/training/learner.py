"""What the loop needs from a training method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crucible_hydra.spending.prices import Usage

Table = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class StepResult:
    loss: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """By bare name; they are logged under `train/`."""


@dataclass(frozen=True)
class QueuedStep:
    usage: Usage
    """What the step really sent. With no training tokens there was nothing to learn, and no update follows."""
    result: Callable[[], StepResult]
    """Waits for the service."""


class Learner(ABC):
    """A method opened on a session. It notes each paid call on its budget before sending it."""

    @abstractmethod
    def usage(self, step: int) -> Usage:
        """The most that `queue(step)` can cost."""

    @abstractmethod
    def queue(self, step: int) -> QueuedStep:
        """Queues the work that leaves this step's gradient on the service."""

    def tables(self) -> Mapping[str, Table]:
        """What people may want to read about the step that was queued last. Recorded at each evaluation."""
        return {}

    def state(self) -> Callable[[], str | bytes | None]:
        """What a resume from the step that was queued last needs beside the weights. The function may wait.

        Text is stored as a .json file, and bytes as an .npz file.
        """
        return lambda: None
