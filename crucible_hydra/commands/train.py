"""Training, as Python callers and the command line start it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.commands.execution import TrainResult
from crucible_hydra.commands.job import Job
from crucible_hydra.commands.preparation import Additions, Rows
from crucible_hydra.commands.signals import handling_signals
from crucible_hydra.commands.workspace import command_for
from crucible_hydra.config.compose import with_absolute_paths
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import BudgetError, ConfigError, Interrupted
from crucible_hydra.events import Evaluated, Event, StepEnded, Subscriber
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.collector import MetricsCollector
from crucible_hydra.training.callbacks import Callback
from crucible_hydra.training.gradient_hooks import GradientHook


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
        self._job = Job(
            config=with_absolute_paths(config, Path.cwd()),
            additions=Additions(rows, eval_rows, callbacks, scorers, gradient_hooks),
            subscribers=[self.collector, self._note_metrics, *subscribers],
            resumes=resume,
        )

    def train(self) -> TrainResult:
        """Raises `BudgetError` or `KeyboardInterrupt` after saving, if the budget or a signal stopped the run."""
        if self._used:
            raise ConfigError("A Trainer runs once. Make a new one; give it resume=RUN_ID to continue this run.")
        self._used = True
        return run_job(self._job)

    def stop(self) -> None:
        """Finish the queued steps, evaluate, save and end the run. Safe on any thread."""
        self._job.requests.stop()

    def save_checkpoint(self, name: str | None = None) -> Future[Checkpoint]:
        """Save the last step that is queued; a name also pins the checkpoint. Safe on any thread."""
        return self._job.requests.save_checkpoint(name)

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


def run_job(job: Job) -> TrainResult:
    config = job.config
    try:
        with (
            handling_signals(job.requests.interrupt) as signals,
            Services(config.weights_dir, config.service) as services,
        ):
            result = job.run(services)
    finally:
        job.requests.close()
    if result.outcome == "interrupted":
        resume = command_for(config, "resume", result.run_id)
        raise Interrupted(signals[0], f"Interrupted at step {result.steps}. Continue with: {resume}")
    if result.outcome == "budget":
        raise BudgetError(
            f"Stopped by the budget at step {result.steps}, after an estimated ${result.cost_usd or 0:.4f}. "
            f"Continue with: {command_for(config, 'resume', result.run_id, 'trainer.budget_usd=MORE')}"
        )
    return result
