"""Training, as Python callers and the command line start it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.compose import with_absolute_paths
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError
from crucible_hydra.events import Evaluated, Event, StepEnded, Subscriber
from crucible_hydra.run.checks import Additions, Rows
from crucible_hydra.run.procedure import Job, run_experiment
from crucible_hydra.run.record import TrainResult
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.collector import MetricsCollector
from crucible_hydra.training.callbacks import Callback
from crucible_hydra.training.gradient_hooks import GradientHook
from crucible_hydra.training.steering import Requests


class Trainer:
    """One run. `rows` and `eval_rows` stand in for files; `resume` is the id of a run to continue."""

    def __init__(
        self,
        config: Config,
        *,
        rows: Rows | None = None,
        eval_rows: Rows | None = None,
        callbacks: Sequence[Callback] = (),
        scorers: Sequence[Callable[[str, str], float]] = (),
        gradient_hooks: Sequence[GradientHook] = (),
        subscribers: Sequence[Subscriber] = (),
        resume: str | None = None,
    ) -> None:
        self.collector = MetricsCollector()
        self._metrics: dict[str, float] = {}
        self._used = False
        additions = Additions(rows, eval_rows, callbacks, scorers, gradient_hooks)
        subscribers = [self.collector, self._note_metrics, *subscribers]
        self._job = Job(with_absolute_paths(config), resume, additions=additions, subscribers=subscribers)
        self._requests = Requests()

    def train(self) -> TrainResult:
        """Raises `BudgetError` or `KeyboardInterrupt` after saving, if the budget or a signal stopped the run."""
        if self._used:
            raise ConfigError("A Trainer runs once. Make a new one; give it resume=RUN_ID to continue this run.")
        self._used = True
        return run_to_end(self._job, self._requests)

    def stop(self) -> None:
        """Finish the queued steps, evaluate, save and end the run. Safe on any thread."""
        self._requests.stop()

    def save_checkpoint(self, name: str | None = None) -> Future[Checkpoint]:
        """Save the last step that is queued; a name also pins the checkpoint. Safe on any thread."""
        return self._requests.save_checkpoint(name)

    def metrics(self) -> dict[str, float]:
        """The latest value of each metric, with `step` and `epoch`."""
        return dict(self._metrics)

    def _note_metrics(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self._metrics = {**self._metrics, **event.metrics, "step": event.step, "epoch": event.epoch}
        elif isinstance(event, Evaluated):
            self._metrics = {**self._metrics, **event.metrics}


def train(config: Config, **options: Any) -> TrainResult:
    """`Trainer(config, **options).train()`."""
    return Trainer(config, **options).train()


def run_to_end(job: Job, requests: Requests) -> TrainResult:
    with closing(requests), Services(job.config.weights_dir, job.config.service) as services:
        return run_experiment(job, services, requests)
