"""One run from top to bottom: check, start or resume, train, record."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from crucible_hydra.checkpoints.saving import Saver
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import BudgetError, StalledError
from crucible_hydra.events import Subscriber
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.methods.method import Method
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.checks import NO_ADDITIONS, Additions, check, prepare, warnings_of
from crucible_hydra.run.context import require_fit
from crucible_hydra.run.labels import run_name
from crucible_hydra.run.ownership import UNFINISHED, Owner, owned
from crucible_hydra.run.record import RunRecord, TrainResult, first_tags, store_for
from crucible_hydra.run.resumption import changed_data, continued_config, ended_run, restore
from crucible_hydra.run.sizing import choice, choice_notes
from crucible_hydra.run.start import Start, models_of, new_start, pinned, resumed_start
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, chat_metadata
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.gradient_hooks import GradientHooks
from crucible_hydra.training.inspections import Inspections
from crucible_hydra.training.loop import TrainingLoop
from crucible_hydra.training.steering import Outcome, Requests, Steering, StoppingRule
from crucible_hydra.training.updates import Updates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run as it is asked for."""

    config: Config
    resumes: str | None = None
    """The id of a run to continue."""
    repeats: Run | None = None
    additions: Additions = NO_ADDITIONS
    subscribers: Sequence[Subscriber] = ()
    rules: Sequence[StoppingRule] = ()
    name: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def nested(self) -> bool:
        """A sweep or a pipeline gives the warnings of its runs, takes their signals, and reports how they end."""
        return Tag.PARENT_RUN in self.tags


def run_experiment(job: Job, services: Services, requests: Requests) -> TrainResult:
    """A run that is left unfinished raises, unless it is nested."""
    with (_resumed if job.resumes else _started)(job, services, requests) as (record, steering):
        record.owner.on_stop, method = requests.interrupt, record.method
        models = models_of(method.config, method.setup.weights)
        with record.kept(job.subscribers), services.connect(method.config, record.events, *models) as client:
            outcome = _train(client, record, steering)
            if outcome not in UNFINISHED and not record.score_test_data(client):
                outcome = "budget"
        result = record.finish(outcome)
    if not job.nested:
        _raise_if_unfinished(result, job.config, record.owner)
    return result


@contextmanager
def _started(job: Job, services: Services, requests: Requests) -> Iterator[tuple[RunRecord, Steering]]:
    """A rerun keeps its stored evaluation settings, and a trial those of its sweep."""
    start, sizes = new_start(pinned(job.config), services), not job.repeats and Tag.TRIAL not in job.tags
    method, steering, hooks = _prepared(job, start, services, requests, size_evaluation=sizes)
    if not job.nested:
        warnings = [*warnings_of(method), *(changed_data(job.repeats, method) if job.repeats else ())]
        _tell([*start.notes, *choice_notes(choice(start.config, method.config))], warnings)
    require_fit(method, services)
    store, tags = store_for(method.config), {**first_tags(method, job.config, job.repeats), **job.tags}
    run = store.runs.create(method.config.name, job.name or run_name(job.config, job.repeats), tags)
    with owned(store, run, job.config, nested=job.nested) as owner:
        yield RunRecord(owner, method, services, hooks), steering


@contextmanager
def _resumed(job: Job, services: Services, requests: Requests) -> Iterator[tuple[RunRecord, Steering]]:
    """The run is claimed first, so that it cannot change while it is checked."""
    store = Store(job.config.output_dir, job.config.tracking.uri, patient=True)
    with owned(store, ended_run(store, str(job.resumes)), job.config, nested=job.nested) as owner:
        start = resumed_start(continued_config(job.config, owner.run, store.runs.config(owner.run)), services)
        method, steering, hooks = _prepared(job, start, services, requests, size_evaluation=False)
        if not job.nested:
            _tell([], warnings_of(method, resumed=True))
        require_fit(method, services)
        record = RunRecord(owner, method, services, hooks)
        restore(record, steering)
        yield record, steering


def _prepared(
    job: Job, start: Start, services: Services, requests: Requests, *, size_evaluation: bool
) -> tuple[Method, Steering, GradientHooks]:
    scorers, callbacks, hooks = check(start.config, job.additions)
    method = prepare(start, scorers, job.additions, services, size_evaluation=size_evaluation)
    immediate = method.held_out.pass_metrics if method.held_out else ()
    steering = Steering(method.schedule, criterion_of(method.config), immediate, requests, callbacks, job.rules)
    return method, steering, hooks


def _tell(notes: Sequence[str], warnings: Sequence[str]) -> None:
    for note in notes:
        log.info("%s", note)
    for warning in warnings:
        log.warning("%s", warning)


def _train(client: Client, record: RunRecord, steering: Steering) -> Outcome:
    method, latest, budget, hooks = record.method, record.latest, record.budget, record.hooks
    config = method.config
    metadata = {TRAINED_LOGPROBS_ONLY: "1"} | ({GRADIENT_STATISTICS: "1"} if hooks else {})
    with Session(
        client,
        config.model.name,
        config.lora,
        seed=config.seed,
        state_path=(latest or method.setup.start).state_path,
        with_optimizer=latest is not None,
        user_metadata=metadata | chat_metadata(config.model),
        events=record.events,
    ) as session:
        state = record.store.runs.learner_state(record.run.id, latest.step) if latest else None
        learner = method.open(session, budget, state)
        updates = Updates(session, learner, method.schedule, budget, hooks, steering, record.events, record.totals)
        saver = Saver(session, record.recorder, config, record.run.id)
        inspections = Inspections(updates, method.held_out, saver, record.recorder, record.offered)
        afterwards = method.test_usage if record.scores_test_data else Usage()
        try:
            with steering.requests.being_served():
                inspections.score_again(record.store.runs)
                return TrainingLoop(updates, inspections, afterwards).run()
        except Exception as error:
            if not isinstance(error, StalledError):
                record.discard(inspections.abandon())
            raise


def _raise_if_unfinished(result: TrainResult, config: Config, owner: Owner) -> None:
    if result.outcome == "interrupted":
        raise owner.interruption(f"Interrupted at step {result.steps}. {owner.advice}")
    if result.outcome == "budget":
        budgets = {"trainer.budget_usd": config.trainer.budget_usd, "sweep.budget_usd": config.sweep.budget_usd}
        doubled = [f"{key}={2 * usd:g}" for key, usd in budgets.items() if usd]
        raise BudgetError(
            f"Stopped by the budget at step {result.steps}, after an estimated ${result.cost_usd or 0:.4f}. "
            f"Continue with a higher one, such as: {command_for(config, 'resume', result.run_id, *doubled)}"
        )
