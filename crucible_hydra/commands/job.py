"""Starting or continuing a run: the free checks, then its place in MLflow, then the execution."""

import logging
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.commands.execution import Execution, TrainResult
from crucible_hydra.commands.inheritance import Start, as_started, resolve_start
from crucible_hydra.commands.preparation import Additions, Prepared, check, pinned, prepare, warnings_of
from crucible_hydra.commands.resumption import Position, changed_data, ended_run, require_same_settings, restore
from crucible_hydra.commands.workspace import command_for
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import DivergedError, ServiceError
from crucible_hydra.events import EventStream, Subscriber
from crucible_hydra.tracking.inference import InferenceLog
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import EventLog, ownership_tags, owning
from crucible_hydra.tracking.runs import CONFIG_FILE, TEMPLATE_FILE, Run, Tag, dump_config
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.steering import Requests, Steering, StoppingRule
from crucible_hydra.training.updates import Totals

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Job:
    config: Config
    additions: Additions = field(default_factory=Additions)
    requests: Requests = field(default_factory=Requests)
    subscribers: Sequence[Subscriber] = ()
    rules: Sequence[StoppingRule] = ()
    resumes: str | None = None
    """The id of the run to continue."""
    repeats: Run | None = None
    run_name: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    quiet: bool = False
    """Leave out the notes and warnings, which a sweep gives once for all its trials."""

    def run(self, services: Services) -> TrainResult:
        return self._continue(services, self.resumes) if self.resumes else self._start(services)

    def _start(self, services: Services) -> TrainResult:
        start = resolve_start(pinned(self.config), services)
        for note in () if self.quiet else start.notes:
            log.info("%s", note)
        prepared = self._prepare(start.config, services)
        config = prepared.config
        for line in changed_data(self.repeats, prepared) if self.repeats else ():
            log.warning("%s", line)
        store = Store(config.output_dir, config.tracking.uri, create=True)
        run = store.runs.create(config.name, self.run_name, self._tags(prepared) | ownership_tags(store.output_dir))
        steering = Steering(prepared.schedule, self.requests, prepared.plugins.callbacks, self.rules)
        with owning(store.run_folder(run.id), f"Run {run.id}"):
            position = Position(Totals(prepared.batches.steps_per_epoch))
            return self._execute(prepared, store, services, run, steering, position, start.state_path)

    def _continue(self, services: Services, run_id: str) -> TrainResult:
        store = Store(self.config.output_dir, self.config.tracking.uri)
        run = ended_run(store, run_id)
        with owning(store.run_folder(run.id), f"Run {run.id}"):
            stored = store.runs.config(run)
            config = self.config
            if config.trainer.init_from and config.trainer.init_from == run.tags.get(Tag.INIT_FROM):
                config = as_started(config, stored)
            if config.model.template_date is None:
                config = config.with_values({"model.template_date": stored.model.template_date})
            config = pinned(config)
            require_same_settings(stored, config)
            prepared = self._prepare(config, services)
            steering = Steering(prepared.schedule, self.requests, prepared.plugins.callbacks, self.rules)
            position = restore(store, run, stored, prepared, steering)
            self.requests.reserve_labels(checkpoint.name.partition("-")[2] for checkpoint in position.checkpoints)
            start = Start(config) if position.latest else resolve_start(config, services)
            return self._execute(prepared, store, services, run, steering, position, start.state_path)

    def _prepare(self, config: Config, services: Services) -> Prepared:
        plugins = check(config, self.additions)
        services.endpoint(config)  # A local service loads its model while the data is read.
        prepared = prepare(config, self.additions, plugins)
        for warning in () if self.quiet else warnings_of(prepared):
            log.warning("%s", warning)
        return prepared

    def _tags(self, prepared: Prepared) -> dict[str, str]:
        optional = {
            Tag.OBJECTIVE: prepared.ranking and " ".join(reversed(prepared.ranking)),
            Tag.PARENT_CHECKPOINT: prepared.config.trainer.init_from,
            Tag.INIT_FROM: self.config.trainer.init_from,
            Tag.RERUN_OF: self.repeats and self.repeats.id,
            Tag.STEPS_PER_EPOCH: str(prepared.batches.steps_per_epoch),
            Tag.GIT_COMMIT: _git_commit(),
        }
        return {**prepared.fingerprints(), **{tag: value for tag, value in optional.items() if value}, **self.tags}

    def _execute(
        self,
        prepared: Prepared,
        store: Store,
        services: Services,
        run: Run,
        steering: Steering,
        position: Position,
        init_path: str | None,
    ) -> TrainResult:
        config, folder = prepared.config, store.run_folder(run.id)
        recorder = _begin_record(store, run, prepared, position.tags)
        events = EventStream(run.id)
        own: list[Subscriber] = [EventLog(folder), recorder, InferenceLog(recorder)]
        for subscriber in (*own, *self.subscribers):
            events.subscribe(subscriber)
        is_trial = Tag.TRIAL in run.tags and config.sweep.name
        try:
            return Execution(
                prepared=prepared,
                store=store,
                services=services,
                run=run,
                recorder=recorder,
                events=events,
                steering=steering,
                position=position,
                init_path=init_path,
                sweep_folder=sweep_folder(config) if is_trial else None,
            ).execute()
        except BaseException as error:
            if isinstance(error, ServiceError) and (failure := services.local_failure()):
                error.add_note(failure)
            if not isinstance(error, DivergedError):
                error.add_note(f"Continue with: {command_for(config, 'resume', run.id)}")
            raise


def sweep_folder(config: Config) -> Path:
    return Path(config.output_dir, "sweeps", config.sweep.name or "")


def _begin_record(store: Store, run: Run, prepared: Prepared, tags: Mapping[str, str]) -> Recorder:
    config, recorder = prepared.config, Recorder(store.connection, run, store.run_folder(run.id))
    recorder.artifact(CONFIG_FILE, dump_config(config))
    if config.model.chat_template:
        recorder.artifact(TEMPLATE_FILE, prepared.chat.template)
    # MLflow's params cannot change, so they keep the settings that the run began with.
    params = {key: value for key, value in config.flatten().items() if not key.startswith("tracking.")}
    users_tags = {name: str(value) for name, value in config.tracking.tags.items()}
    own_tags = {Tag.OUTCOME: "running", Tag.ERROR: "", **ownership_tags(store.output_dir)} if run.params else {}
    recorder.describe({**users_tags, **tags, **own_tags}, {} if run.params else params)
    recorder.status("RUNNING")
    if tags:
        recorder.flush()  # Other hosts must see at once that the run has an owner again.
    return recorder


def _git_commit() -> str | None:
    try:
        found = subprocess.run(["git", "rev-parse", "--verify", "--quiet", "HEAD"], capture_output=True, text=True)
    except OSError:
        return None
    return found.stdout.strip() or None
