"""What users implement to watch and steer a run."""

from concurrent.futures import Future
from typing import Protocol

from crucible_hydra.events import CheckpointChanged, EpochEnded, Evaluated, StepEnded
from crucible_hydra.tracking.checkpoint_records import Checkpoint


class Control(Protocol):
    """A request made from step N's result lands at step N + `trainer.lookahead`."""

    def stop(self) -> None: ...

    def save_checkpoint(self, name: str | None = None) -> Future[Checkpoint]:
        """Do not wait for the future in a callback: the callback's own thread completes it."""


class Callback:
    """Override what you need. Methods run on the training thread, and an exception in one fails the run."""

    def on_step_end(self, event: StepEnded, control: Control) -> None:
        pass

    def on_epoch_end(self, event: EpochEnded, control: Control) -> None:
        pass

    def on_evaluation(self, event: Evaluated, control: Control) -> None:
        """With scorers this comes at the next evaluation, so that generation does not hold up training."""

    def on_checkpoint(self, event: CheckpointChanged, control: Control) -> None:
        pass
