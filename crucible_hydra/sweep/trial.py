"""One trial, in this process or as a launcher's job."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from omegaconf import DictConfig

from crucible_hydra.checkpoints.ranking import best_of
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.fields import Section
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError, DivergedError
from crucible_hydra.events import EventStream
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.run.ownership import UNFINISHED
from crucible_hydra.run.procedure import Job, run_experiment
from crucible_hydra.run.record import sweep_folder
from crucible_hydra.run.resumption import ended_run
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.sweep.state import Halving, SweepState
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.steering import Outcome, Requests

LOCAL_SERVERS_VARIABLE = "CRUCIBLE_SWEEP_SERVERS"
"""How launched jobs find the sweep's local service; its key must stay out of files."""


class Trial(Section):
    number: int
    name: str
    parent_run_id: str
    config: Config
    overridden: frozenset[str]
    """`config.overridden`, which the config's JSON leaves out."""
    ranked: bool
    """Whether it has held-out data, and so must end with a value."""


@dataclass(frozen=True)
class Ending:
    outcome: Outcome | Literal["unusable", "failed"]
    """Another attempt can mend a failed trial, but not an unusable one."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Of its best checkpoint."""
    cost_usd: float | None = None
    error: str | None = None


def run_trial(trial: Trial, services: Services, requests: Requests) -> Ending:
    """Starts the trial, or continues its run. A failure is an ending, so that the other trials go on."""
    try:
        return _run(trial, services, requests)
    except DivergedError as error:
        return Ending("unusable", error=str(error))
    except Exception as error:
        return Ending("failed", error=f"{type(error).__name__}: {error}")


def run_launched_trial(job: DictConfig) -> Ending:
    """The task function that a launcher runs in another process."""
    file = Path(job.trial_file)
    if not file.is_file():
        raise ConfigError(f"This host cannot see {file}. Put output_dir on a file system that all hosts share.")
    trial, requests = Trial.model_validate_json(file.read_bytes()), Requests()
    running = {model: (url, key) for model, (url, key) in json.loads(os.getenv(LOCAL_SERVERS_VARIABLE, "{}")).items()}
    config = trial.config
    if stop_file(config).exists():
        return Ending("interrupted")
    with (
        handling_signals(requests.interrupt),
        _watching(stop_file(config), requests.interrupt),
        Services(config.weights_dir, config.service, running) as services,
    ):
        return run_trial(trial, services, requests)


def stop_file(config: Config) -> Path:
    """The file that an interrupted sweep creates to stop its jobs, on whatever host they are."""
    return sweep_folder(config) / "stop"


@contextmanager
def _watching(file: Path, on_appearance: Callable[[], object]) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(1.0):
            if file.exists():
                on_appearance()

    threading.Thread(target=watch, name="stop-file", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def trial_runs(store: Store, parent: Run) -> dict[int, Run]:
    """Each trial's newest run."""
    children = store.runs.listed([parent.experiment_id], parent.id)
    return {int(run.tags[Tag.TRIAL]): run for run in reversed(children) if Tag.TRIAL in run.tags}


def _run(trial: Trial, services: Services, requests: Requests) -> Ending:
    config = trial.config.model_copy(update={"overridden": trial.overridden})
    store = Store(config.output_dir, config.tracking.uri, patient=True)
    earlier = trial_runs(store, store.runs.get(trial.parent_run_id)).get(trial.number)
    earlier = earlier and ended_run(store, earlier.id)
    if earlier and earlier.finished:  # The sweep died just before it could note that.
        outcome: Outcome = "pruned" if earlier.tags[Tag.OUTCOME] == "pruned" else "completed"
        checkpoints, cost_usd = store.offered(earlier), None
    else:
        rules = []
        if config.sweep.method == "asha":
            rules.append(Halving(SweepState(sweep_folder(config), config), trial.number, config.eval.every))
        tags = {Tag.PARENT_RUN: trial.parent_run_id, Tag.TRIAL: str(trial.number)}
        job = Job(config, earlier.id if earlier and earlier.params else None, rules=rules, name=trial.name, tags=tags)
        result = run_experiment(job, services, requests)
        outcome, checkpoints, cost_usd = result.outcome, result.checkpoints, result.cost_usd
    objective = criterion_of(config)
    best = best_of(checkpoints, objective)
    if outcome == "pruned":
        retention = Retention(store.records, services, EventStream())
        for checkpoint in checkpoints:
            if checkpoint.record_id and not checkpoint.pinned:  # With MLflow away there is no record to withdraw yet.
                retention.remove(checkpoint, "pruned")
        retention.replace_best([checkpoint for checkpoint in checkpoints if checkpoint.record_id])
        return Ending(outcome)
    if trial.ranked and best is None and outcome not in UNFINISHED:
        return Ending(
            "unusable", error=f"None of its checkpoints has a finite {objective.metric}, so it cannot be ranked."
        )
    return Ending(outcome, best.metrics if best else {}, cost_usd)
