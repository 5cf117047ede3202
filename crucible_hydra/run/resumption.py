"""Where a run stands, and whether a config may continue it."""

import json
import logging

from crucible_hydra.config.keys import Trait, differences, is_under
from crucible_hydra.config.schema import TEMPLATE_DATE, Config, has_trait
from crucible_hydra.config.stored import with_kept_defaults
from crucible_hydra.errors import ConfigError, TrackingError, raise_problems
from crucible_hydra.methods.method import Method
from crucible_hydra.run.checks import METHOD_TAG, fingerprints
from crucible_hydra.run.record import RunRecord
from crucible_hydra.run.scoring import stored_metrics
from crucible_hydra.run.sizing import cost_warnings, with_chosen
from crucible_hydra.run.start import as_started, pinned
from crucible_hydra.tracking.claim import StillRunningError, still_running
from crucible_hydra.tracking.recorder import now_ms
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Runs, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import Steering
from crucible_hydra.training.updates import Totals

FINGERPRINTED = {
    Tag.TRAIN_DATA: "The training data",
    Tag.HELD_OUT: "The held-out data or the tokenizer",
    Tag.CHAT_FORMAT: "The chat template",
}

log = logging.getLogger(__name__)


def ended_run(store: Store, run_id: str) -> Run:
    """A run that can be resumed, with everything that it left on disk delivered. `run_id` may be a prefix."""
    run = store.runs.get(run_id)
    if Tag.SWEEP_NAME in run.tags:
        raise ConfigError(f"Run {run.id} is a sweep. Repeat its command with sweep.name={run.tags[Tag.SWEEP_NAME]}.")
    if run.deleted:
        raise TrackingError(f"Run {run.id} is deleted. Restore it in the MLflow UI first.")
    if is_alive(run):
        raise StillRunningError(still_running(run))
    return store.runs.get(run.id) if store.deliver_waiting(run) else run


def continued_config(config: Config, run: Run, stored: Config) -> Config:
    """The config, completed as it was when the run began. Raises if it would change what the run computes."""
    if config.trainer.init_from and config.trainer.init_from == run.tags.get(Tag.INIT_FROM):
        config = as_started(config, stored)
    config = as_begun(config, run, stored)
    changed = differences(stored.flatten(), config.flatten())
    if fixed := [line for key, line in changed.items() if not has_trait(key, Trait.RUN_MAY_CHANGE)]:
        raise ConfigError(
            f"A run cannot be resumed with other settings: {'; '.join(fixed)}. "
            "Use `rerun` for a new run, or trainer.init_from to build on its weights."
        )
    return config


def as_begun(config: Config, run: Run, stored: Config) -> Config:
    """With the defaults, evaluation settings and date that the run began with, where the config leaves them open."""
    config = with_chosen(with_kept_defaults(config, stored), json.loads(run.tags.get(Tag.CHOSEN, "{}")))
    return pinned(config.with_values({TEMPLATE_DATE: config.model.template_date or stored.model.template_date}))


def changed_data(run: Run, method: Method) -> list[str]:
    now = fingerprints(method)
    own = {METHOD_TAG + name: f"The {name}" for name in method.fingerprints()}
    return [
        f"{what} has changed since run {run.id}: {run.tags.get(tag)} -> {now.get(tag)}."
        for tag, what in (FINGERPRINTED | own).items()
        if run.tags.get(tag) != now.get(tag)
    ]


def restore(record: RunRecord, steering: Steering) -> None:
    """Moves the record and the stopping rules to the latest checkpoint."""
    store, run, method = record.store, record.run, record.method
    if run.finished and run.tags.get(Tag.OUTCOME) == "pruned":
        raise ConfigError(
            f"Run {run.id} is a pruned trial, whose weights are deleted. Use `rerun` to train it in full."
        )
    ways_on = f"Restore it, use `rerun` to start again, or build on its weights with trainer.init_from={run.id}."
    raise_problems([f"{line} {ways_on}" for line in changed_data(run, method)])
    records = list(store.records_in(store.run_scope(run)))
    live = [checkpoint for checkpoint in records if checkpoint.state == "offered" and not checkpoint.expired]
    record.leftovers = [checkpoint for checkpoint in records if checkpoint not in live]
    record.offered |= {checkpoint.name: checkpoint for checkpoint in record.retention.without_lost(live)}
    step = record.latest.step if record.latest else 0
    if step > method.schedule.total_steps:
        raise ConfigError(f"Run {run.id} is already at step {step}. Raise trainer.epochs or trainer.max_steps.")
    record.totals = stored_totals(store.runs, run, method.batches.steps_per_epoch, step)
    for part in filter(None, (steering.criterion.tie_break, steering.criterion)):
        for evaluated, value in store.runs.history(run, part.metric).items():
            if evaluated <= step:
                steering.observe(evaluated, {part.metric: value})
    if run.finished and (outcome := steering.outcome_at(step)) in ("completed", "early_stopped"):
        fix = "trainer.patience" if outcome == "early_stopped" else "trainer.epochs or trainer.max_steps"
        raise ConfigError(f"Run {run.id} has finished, at step {step}. To extend it, raise {fix}.")
    steering.requests.reserve_labels(name.partition("-")[2] for name in record.offered)
    record.baseline = stored_metrics(store.runs, run, "eval/", 0)
    record.tags |= _record_of_changes(run, store.runs.config(run), method, step)


def stored_totals(runs: Runs, run: Run, steps_per_epoch: int, steps: int | None = None) -> Totals:
    """Of the run's first `steps` steps, or else of all that MLflow has."""
    losses, tokens = runs.history(run, "train/loss"), runs.history(run, "tokens/train")
    done = range(1, (len(tokens) if steps is None else steps) + 1)
    if missing := [step for step in done if step not in tokens]:
        raise TrackingError(f"Run {run.id} has no record of step {missing[0]}. Use trainer.init_from on it instead.")
    return Totals(steps_per_epoch, [losses.get(step) for step in done], int(tokens.get(len(done), 0)))


def _record_of_changes(run: Run, stored: Config, method: Method, step: int) -> dict[str, str]:
    resumes = [*json.loads(run.tags.get(Tag.RESUMES, "[]")), [step, now_ms()]]
    # A later resume from an earlier or equal step discards all that an earlier one did, which keeps the tag short.
    tags = {Tag.RESUMES: json.dumps([entry for entry in resumes[:-1] if entry[0] < step][-150:] + resumes[-1:])}
    changed = differences(stored.flatten(), method.config.flatten())
    lines = [line for key, line in changed.items() if not is_under(key, "output_dir", "tracking.uri")]
    log.info("Resuming run %s from step %d.%s", run.id, step, "".join(f" {line}." for line in lines))
    if lines:
        tags[f"crucible.changed.{resumes[-1][1]}"] = f"at step {step}: {'; '.join(lines)}"
    before, after = Schedule(stored, method.batches.steps_per_epoch), method.schedule
    if after.total_steps > before.total_steps:
        for warning in cost_warnings(method, f"start a new run with trainer.init_from={run.id}"):
            log.warning("%s", warning)
    if before.total_steps != after.total_steps and 0 < step < after.total_steps:
        log.info(
            "The %s schedule now spans %d steps, not %d: the learning rate goes from %.3g to %.3g at the next step.",
            *(stored.optimizer.schedule, after.total_steps, before.total_steps),
            *(before.learning_rate(min(step, before.total_steps)), after.learning_rate(step + 1)),
        )
    return tags
