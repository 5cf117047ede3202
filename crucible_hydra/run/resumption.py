"""Where a run stands, and whether a config may continue it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from crucible_hydra.config.hosted import with_started_rate
from crucible_hydra.config.keys import Trait, differences, is_under
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.errors import ConfigError, DataError, TrackingError, raise_problems
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.methods.method import Method
from crucible_hydra.run.checks import METHOD_TAG, fingerprints
from crucible_hydra.run.record import CHOSEN_TAG, RunRecord
from crucible_hydra.run.sizing import cost_warnings, with_chosen
from crucible_hydra.run.start import as_started, pinned
from crucible_hydra.tracking.claim import StillRunningError, still_running
from crucible_hydra.tracking.recorder import now_ms
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import Steering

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
    config = with_chosen(with_started_rate(config, stored.flatten()), json.loads(run.tags.get(CHOSEN_TAG, "{}")))
    config = pinned(
        config.with_values({"model.template_date": config.model.template_date or stored.model.template_date})
    )
    changed = differences(stored.flatten(), config.flatten())
    if fixed := [line for key, line in changed.items() if not has_trait(key, Trait.RUN_MAY_CHANGE)]:
        raise ConfigError(
            f"A run cannot be resumed with other settings: {'; '.join(fixed)}. "
            "Use `rerun` for a new run, or trainer.init_from to build on its weights."
        )
    return config


def changed_data(run: Run, method: Method) -> list[str]:
    now = fingerprints(method)
    own = {METHOD_TAG + name: f"The {name}" for name in method.fingerprints()}
    return [
        f"{what} has changed since run {run.id}: {run.tags.get(tag)} -> {now.get(tag)}."
        for tag, what in (FINGERPRINTED | own).items()
        if run.tags.get(tag) != now.get(tag)
    ]


def restore(record: RunRecord, method: Method, steering: Steering) -> dict[str, str]:
    """Moves the record and the stopping rules to the latest checkpoint. Returns the tags that note the resume."""
    store, run = record.store, record.run
    if run.finished and run.tags.get(Tag.OUTCOME) == "pruned":
        raise ConfigError(
            f"Run {run.id} is a pruned trial, whose weights are deleted. Use `rerun` to train it in full."
        )
    _require_same_data(store, run, method)
    records = list(store.records_in(store.run_scope(run)))
    live = [checkpoint for checkpoint in records if checkpoint.state == "offered" and not checkpoint.expired]
    record.leftovers = [checkpoint for checkpoint in records if checkpoint not in live]
    record.offered |= {checkpoint.name: checkpoint for checkpoint in record.retention.without_lost(live)}
    step = record.latest.step if record.latest else 0
    if step > method.schedule.total_steps:
        raise ConfigError(f"Run {run.id} is already at step {step}. Raise trainer.epochs or trainer.max_steps.")
    losses, tokens = store.runs.history(run, "train/loss"), store.runs.history(run, "tokens/train")
    for done in range(1, step + 1):
        if done not in tokens:
            raise TrackingError(f"Run {run.id} has no record of step {done}. Use trainer.init_from on it instead.")
        record.totals.add(losses.get(done), int(tokens[done]) - record.totals.tokens)
    metric = method.config.checkpoint.metric
    for evaluated, value in store.runs.history(run, metric).items():
        if evaluated <= step:
            steering.observe(evaluated, {metric: value})
    if run.finished and (outcome := steering.outcome_at(step)) in ("completed", "early_stopped"):
        fix = "trainer.patience" if outcome == "early_stopped" else "trainer.epochs or trainer.max_steps"
        raise ConfigError(f"Run {run.id} has finished, at step {step}. To extend it, raise {fix}.")
    steering.requests.reserve_labels(name.partition("-")[2] for name in record.offered)
    histories = {name: store.runs.history(run, name) for name in run.metrics if name.startswith("eval/")}
    record.baseline = {name: values[0] for name, values in histories.items() if 0 in values}
    return _record_of_changes(run, store.runs.config(run), method, step)


@contextmanager
def explaining_refusals(run: Run | None) -> Iterator[None]:
    """Around reading a resumed run's data, which release 1 may have accepted and this version may not."""
    try:
        yield
    except DataError as error:
        if run and _is_from_release_one(run):
            error.add_note(f"Run {run.id} was begun by an earlier version, which checked data less. {_ways_on(run)}")
        raise


def _is_from_release_one(run: Run) -> bool:
    return Tag.DIRECTIONS not in run.tags


def _ways_on(run: Run) -> str:
    return f"Use `rerun` to start again, or train with trainer.init_from={run.id} to build on its weights."


def _require_same_data(store: Store, run: Run, method: Method) -> None:
    if not (changed := changed_data(run, method)):
        return
    if not _is_from_release_one(run):
        raise_problems([f"{line} Restore it, or use `rerun`." for line in changed])
    cause = "If no file has changed, this version reads them differently from the one that began the run."
    seen = [f"  - {line}" for line in (*_differences_in_rows(store, run, method), *method.data.report.warnings)]
    raise ConfigError("\n".join([*changed, cause, *seen, f"Restore any file that has changed. {_ways_on(run)}"]))


def _differences_in_rows(store: Store, run: Run, method: Method) -> Iterator[str]:
    """The first of each kind that the run's records show: it kept token counts and held-out texts, but no rows."""
    totals = store.runs.history(run, "tokens/train")
    for step in range(1, min(max(totals, default=0), method.schedule.total_steps) + 1):
        then, now = int(totals.get(step, 0) - totals.get(step - 1, 0)), method.usage(step).train
        if then != now:
            yield f"Step {step} had {then:,} tokens, and now has {now:,}."
            break
    stored = stored_examples(store.runs, run.id, 0) or []
    for old, new in zip(stored, method.held_out.blanks if method.held_out else [], strict=False):
        for part in ("prompt", "reference"):
            if (was := getattr(old, part)) != (text := getattr(new, part)):
                yield f"The {part} of held-out row {new.row} was {was!r:.200}, and is now {text!r:.200}."
                return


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
