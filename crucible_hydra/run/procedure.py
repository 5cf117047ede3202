"""One run from top to bottom: check, start or resume, train, record."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from crucible_hydra.checkpoints.saving import Saver
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import StalledError
from crucible_hydra.events import Subscriber
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.methods.method import Method
from crucible_hydra.run.checks import NO_ADDITIONS, Additions, check, prepare, warnings_of
from crucible_hydra.run.context import require_fit
from crucible_hydra.run.labels import run_name
from crucible_hydra.run.record import UNFINISHED, RunRecord, TrainResult, first_tags, store_for
from crucible_hydra.run.resumption import changed_data, continued_config, ended_run, explaining_refusals, restore
from crucible_hydra.run.sizing import choice, choice_notes
from crucible_hydra.run.start import models_of, pinned, resolve_start
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import GRADIENT_STATISTICS, TRAINED_LOGPROBS_ONLY, chat_metadata
from crucible_hydra.tracking.runs import Run
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.gradient_hooks import GradientHooks
from crucible_hydra.training.inspections import Inspections, stored_state
from crucible_hydra.training.loop import TrainingLoop
from crucible_hydra.training.steering import Outcome, Requests, Steering, StoppingRule
from crucible_hydra.training.updates import Updates

log = logging.getLogger(__name__)


def run_experiment(
    given: Config,
    services: Services,
    requests: Requests,
    *,
    resumes: str | None = None,
    repeats: Run | None = None,
    additions: Additions = NO_ADDITIONS,
    subscribers: Sequence[Subscriber] = (),
    rules: Sequence[StoppingRule] = (),
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    quiet: bool = False,
    size_evaluation: bool = True,
) -> TrainResult:
    """`resumes` is the id of a run to continue. `quiet` leaves out the notes that a sweep gives once for all trials.

    `size_evaluation` lets a new run choose the evaluation settings that are open. A rerun keeps the stored ones.
    """
    with ExitStack() as stack:
        notes: Sequence[str] = ()
        if resumes:
            store = Store(given.output_dir, given.tracking.uri, patient=True)
            claim = stack.enter_context(store.claim(ended_run(store, resumes)))
            config = continued_config(given, claim.run, store.runs.config(claim.run))
        else:
            config, _, notes = resolve_start(pinned(given), services)

        scorers, callbacks, hooks = check(config, additions)
        with explaining_refusals(claim.run if resumes else None):
            sizes = size_evaluation and not (resumes or repeats)
            method = prepare(config, scorers, additions, services, size_evaluation=sizes)
        if not quiet:
            _tell([*notes, *choice_notes(choice(config, method.config))], method, repeats, resumed=bool(resumes))
        config, immediate = method.config, method.held_out.pass_metrics if method.held_out else ()
        steering = Steering(method.schedule, criterion_of(config), immediate, requests, callbacks, rules)

        if not resumes:
            require_fit(method, services)
            store = store_for(config)
            all_tags = {**first_tags(method, given, repeats), **(tags or {})}
            run = store.runs.create(config.name, name or run_name(given, repeats), all_tags)
            claim = stack.enter_context(store.claim(run))
        record = RunRecord(store, claim, method, services, hooks)
        record.recorder.on_stop_requested = requests.interrupt
        changes = restore(record, method, steering) if resumes else {}

        models = models_of(config, method.setup.weights)
        with record.kept(changes, subscribers), services.connect(config, record.events, *models) as client:
            outcome = _train(method, client, services, record, steering, hooks)
            if outcome not in UNFINISHED and not record.score_test_data(client):
                outcome = "budget"
        return record.finish(outcome)


def _tell(notes: Sequence[str], method: Method, repeats: Run | None, *, resumed: bool) -> None:
    for note in notes:
        log.info("%s", note)
    for warning in [*warnings_of(method, resumed=resumed), *(changed_data(repeats, method) if repeats else ())]:
        log.warning("%s", warning)


def _train(
    method: Method, client: Client, services: Services, record: RunRecord, steering: Steering, hooks: GradientHooks
) -> Outcome:
    config, latest, budget, totals = method.config, record.latest, record.budget, record.totals
    metadata = {TRAINED_LOGPROBS_ONLY: "1"} | ({GRADIENT_STATISTICS: "1"} if hooks else {})
    with Session(
        client,
        config.model.name,
        config.lora,
        seed=config.seed,
        state_path=latest.state_path if latest else resolve_start(config, services).weights.state_path,
        with_optimizer=latest is not None,
        user_metadata=metadata | chat_metadata(config.model),
        events=record.events,
    ) as session:
        state = stored_state(record.store.runs, record.run.id, latest.step) if latest else None
        learner = method.open(session, budget, state)
        updates = Updates(session, learner, method.schedule, budget, hooks, steering, record.events, totals)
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
