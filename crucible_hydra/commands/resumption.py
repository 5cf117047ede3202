"""Where a run stands, and whether a config may continue it."""

import json
import logging
from dataclasses import dataclass, field

from crucible_hydra.commands.preparation import Prepared
from crucible_hydra.config.keys import differences, is_under
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError, TrackingError, raise_problems
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import mlflow_key
from crucible_hydra.tracking.recorder import now_ms
from crucible_hydra.tracking.run_folder import StillRunningError, is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import Steering
from crucible_hydra.training.updates import Totals

# None of these changes what a finished step computed. Data files may move, since their content is compared.
ADJUSTABLE = (
    *("output_dir", "tracking", "sweep", "data.train", "data.eval", "data.test", "model.price", "model.chat_template"),
    *("service.client", "service.stall_timeout_s", "service.sdk_version", "service.allow_large_model"),
    *("trainer.epochs", "trainer.max_steps", "trainer.budget_usd", "trainer.patience", "trainer.lookahead"),
    *("trainer.callbacks", "trainer.gradient_hooks"),
    *("checkpoint.keep_best", "checkpoint.keep_last", "checkpoint.ttl_seconds"),
)
FINGERPRINTED = {
    Tag.TRAIN_DATA: "The training data",
    Tag.HELD_OUT: "The held-out data or the tokenizer",
    Tag.CHAT_FORMAT: "The chat template",
}

log = logging.getLogger(__name__)


@dataclass
class Position:
    totals: Totals
    checkpoints: list[Checkpoint] = field(default_factory=list)
    leftovers: list[Checkpoint] = field(default_factory=list)
    baseline: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def latest(self) -> Checkpoint | None:
        return max(self.checkpoints, key=lambda checkpoint: checkpoint.step, default=None)


def ended_run(store: Store, run_id: str) -> Run:
    """The run with everything that it left on disk delivered."""
    run = store.runs.get(run_id)
    if Tag.SWEEP_NAME in run.tags:
        raise ConfigError(f"Run {run_id} is a sweep. Repeat its command with sweep.name={run.tags[Tag.SWEEP_NAME]}.")
    if run.deleted:
        raise TrackingError(f"Run {run_id} is deleted. Restore it in the MLflow UI first.")
    if is_alive(run):
        raise StillRunningError(f"Run {run_id} is still running on {run.tags.get(Tag.HOST)}. Wait for it, or stop it.")
    return store.runs.get(run_id) if store.deliver_waiting(run) else run


def require_same_settings(stored: Config, config: Config) -> None:
    changed = differences(stored.flatten(), config.flatten())
    if fixed := [line for key, line in changed.items() if not is_under(key, *ADJUSTABLE)]:
        raise ConfigError(
            f"A run cannot be resumed with other settings: {'; '.join(fixed)}. "
            "Use `rerun` for a new run, or trainer.init_from to build on its weights."
        )


def changed_data(run: Run, prepared: Prepared) -> list[str]:
    now = prepared.fingerprints()
    return [
        f"{what} has changed since run {run.id}: {run.tags.get(tag)} -> {now.get(tag)}."
        for tag, what in FINGERPRINTED.items()
        if run.tags.get(tag) != now.get(tag)
    ]


def restore(store: Store, run: Run, stored: Config, prepared: Prepared, steering: Steering) -> Position:
    """The position at the latest checkpoint. It also replays the evaluations so far to the stopping rules."""
    if run.finished and run.tags.get(Tag.OUTCOME) == "pruned":
        raise ConfigError(
            f"Run {run.id} is a pruned trial, whose weights are deleted. Use `rerun` to train it in full."
        )
    raise_problems([f"{line} Restore it, or use `rerun`." for line in changed_data(run, prepared)])
    position = Position(Totals(prepared.batches.steps_per_epoch))
    for record in store.records_in(store.run_scope(run)):
        usable = record.state == "offered" and not record.expired
        (position.checkpoints if usable else position.leftovers).append(record)
    step = position.latest.step if position.latest else 0
    if step > prepared.schedule.total_steps:
        raise ConfigError(f"Run {run.id} is already at step {step}. Raise trainer.epochs or trainer.max_steps.")
    losses = store.runs.history(run, "train/loss")
    for done in range(1, step + 1):
        if done not in losses:
            raise TrackingError(f"Run {run.id} has no train/loss at step {done}. Use trainer.init_from on it instead.")
        position.totals.add(losses[done], prepared.step_usage(done).train)
    metric = prepared.config.checkpoint.metric
    for evaluated, value in store.runs.history(run, metric).items():
        if evaluated <= step:
            steering.observe(evaluated, {metric: value})
    if run.finished and (outcome := steering.outcome_at(step)) in ("completed", "early_stopped"):
        fix = "trainer.patience" if outcome == "early_stopped" else "trainer.epochs or trainer.max_steps"
        raise ConfigError(f"Run {run.id} has finished, at step {step}. To extend it, raise {fix}.")
    position.baseline = _baseline(store, run, prepared)
    position.tags = _record_of_changes(run, stored, prepared, step)
    return position


def _baseline(store: Store, run: Run, prepared: Prepared) -> dict[str, float]:
    names = ["eval/loss", "eval/perplexity", *(f"eval/{scorer.name}" for scorer in prepared.plugins.scorers)]
    return {mlflow_key(name): found[0] for name in names if 0 in (found := store.runs.history(run, name))}


def _record_of_changes(run: Run, stored: Config, prepared: Prepared, step: int) -> dict[str, str]:
    resumes = [*json.loads(run.tags.get(Tag.RESUMES, "[]")), [step, now_ms()]]
    # A later resume from an earlier or equal step discards all that an earlier one did, which keeps the tag short.
    tags = {Tag.RESUMES: json.dumps([entry for entry in resumes[:-1] if entry[0] < step][-150:] + resumes[-1:])}
    changed = differences(stored.flatten(), prepared.config.flatten())
    lines = [line for key, line in changed.items() if not is_under(key, "output_dir", "tracking.uri")]
    log.info("Resuming run %s from step %d.%s", run.id, step, "".join(f" {line}." for line in lines))
    if lines:
        tags[f"crucible.changed.{resumes[-1][1]}"] = f"at step {step}: {'; '.join(lines)}"
    before, after = Schedule(stored, prepared.batches.steps_per_epoch), prepared.schedule
    if before.total_steps != after.total_steps and 0 < step < after.total_steps:
        log.info(
            "The %s schedule now spans %d steps, not %d: the learning rate goes from %.3g to %.3g at the next step.",
            *(stored.optimizer.schedule, after.total_steps, before.total_steps),
            *(before.learning_rate(min(step, before.total_steps)), after.learning_rate(step + 1)),
        )
    return tags
