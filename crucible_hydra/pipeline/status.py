"""Which stages are done, which can go on and which must be trained. Each is checked here, before any is paid for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from crucible_hydra.checkpoints.ranking import rank
from crucible_hydra.config.keys import Trait, differences, is_under
from crucible_hydra.config.schema import TEMPLATE_DATE, Config, has_trait
from crucible_hydra.errors import ConfigError, noting_problems, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.methods.method import Method
from crucible_hydra.pipeline.definition import Pipeline, Stage
from crucible_hydra.pipeline.labelling import Labels, labels_of
from crucible_hydra.plugins.sources import code_fingerprint
from crucible_hydra.run.checks import check, least_cost
from crucible_hydra.run.plan import Plan, make_plan
from crucible_hydra.run.resumption import as_begun, changed_data
from crucible_hydra.run.start import as_started, new_start, pinned, require_fixed_weights
from crucible_hydra.spending.budget import Account, Ledger
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import SQLITE, tracking_uri
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

TEST_DATA_TAG = "crucible.stage_test_data"
CODE_TAG = "crucible.stage_code"
SUPERSEDED_TAG = "crucible.superseded"
"""`true` on a child that is no longer one of its pipeline's stages."""
NOT_YET_TRAINED = "tinker://not-yet-trained/weights/best"
"""Stands in for the starting weights of a stage whose predecessor has not finished."""

Action = Literal["reuse", "resume", "train"]


@dataclass(frozen=True)
class StageStatus:
    """Whether a stage is to be reused, resumed or trained, and its plan."""

    stage: Stage
    config: Config
    """To start or resume it with. The plan's also has what a run chooses for itself."""
    plan: Plan
    run: Run | None = None
    """The earlier run that is reused or resumed."""
    checkpoints: Sequence[Checkpoint] = ()
    spent_usd: float = 0.0
    reasons: Sequence[str] = ()
    """Why its last run cannot be used, if it has one."""

    @property
    def action(self) -> Action:
        return "train" if self.run is None else "reuse" if self.run.finished else "resume"

    @property
    def step(self) -> int:
        return max((checkpoint.step for checkpoint in self.checkpoints), default=0)

    @property
    def best(self) -> Checkpoint | None:
        """None until the stage has finished."""
        return next(iter(rank(self.checkpoints, self.run.objective)), None) if self.run and self.run.finished else None


@dataclass
class PipelineStatus:
    pipeline: Pipeline
    parent: Run | None
    """The parent run to go on with: that of the first stage's earlier run."""
    stages: list[StageStatus] = field(default_factory=list)
    """Up to the first stage whose rows are still to be written, since nothing can be said of its run until then."""
    labels: dict[int, Labels] = field(default_factory=dict)
    """By the number of the stage that trains on them."""

    @property
    def waiting(self) -> Sequence[Stage]:
        return self.pipeline.stages[len(self.stages) :]

    @property
    def written(self) -> dict[int, Labels]:
        return {number: labels for number, labels in self.labels.items() if labels.kept}


def status_of(
    pipeline: Pipeline,
    *,
    will_train: bool,
    within: Run | None = None,
    anew: bool = False,
    written: Mapping[int, Labels] | None = None,
) -> PipelineStatus:
    """Earlier runs count if they are this user's, or with `within` that parent's. With `anew` none do.

    `written` holds labels that are known to be complete, whose prompts then need not be read again.
    """
    history, found = _History(pipeline.first, within, anew), PipelineStatus(pipeline, None, labels=dict(written or {}))
    problems: list[str] = []
    before: StageStatus | None = None
    waits = False
    for stage in pipeline.stages:
        status, plan = None, None
        with noting_problems(problems, f"{stage}: "):
            config = _placed(stage, before)
            if stage.predict and stage.number not in found.labels and (before or stage.predict.checkpoint):
                earlier, best = (before.plan.method.config, before.best) if before else (None, None)
                found.labels[stage.number] = labels_of(stage, earlier, best.name if best else None, pipeline.budget_usd)
            if labels := found.written.get(stage.number):
                config = config.with_values({"data.train": labels.file})
            if stage.predict and not labels:
                waits = True  # The rows to be answered stand in for the answers.
                check(config.with_values({"data.train": stage.predict.predict}), will_train=will_train)
            elif waits:
                plan = make_plan(config, will_train=will_train)
            else:
                # Only the first stage's runs are looked for under every parent.
                status = history.status(stage, config, [found.parent] if found.parent else history.parents, will_train)
                found.stages.append(status)
                plan = status.plan
            if stage.number == 1:
                found.parent = history.parent_of(status)
            if pipeline.budget_usd and plan and least_cost(plan.method) is None:
                raise ConfigError(
                    "pipeline.budget_usd needs all of its prices. Set model.price.train, model.price.prefill and "
                    "model.price.sample, and for a teacher method.teacher_price, in USD per million tokens."
                )
        before = status
    raise_problems(problems)
    return found


def stage_fingerprints(method: Method) -> dict[str, str]:
    """What a stage's result depends on, though a resume does not compare it, as MLflow tags."""
    test_data = method.data.test.fingerprint if method.data.test else "none"
    return {TEST_DATA_TAG: test_data, CODE_TAG: code_fingerprint(method.config.flatten())}


def _placed(stage: Stage, before: StageStatus | None) -> Config:
    """The stage's config with its starting weights, and with the date of the stage before."""
    require_fixed_weights(config := stage.config, "stages")
    if stage.number == 1:
        return config
    if before:
        earlier = before.plan.method.config
        config = as_started(config, earlier.as_one_source()).with_values(
            {TEMPLATE_DATE: config.model.template_date or earlier.model.template_date}
        )
    return config.with_values({INIT_FROM: before.best.name if before and before.best else NOT_YET_TRAINED})


def _decisive(config: Config) -> dict[str, Any]:
    """The settings that decide what a stage learns. Files count by their content, which is compared apart."""

    def counts(key: str) -> bool:
        if key == "trainer.lookahead":  # It moves only the step at which an early stop lands.
            return config.trainer.patience is not None
        if has_trait(key, Trait.SWEEP_MAY_CHANGE) or is_under(key, "vars"):
            return key == TEMPLATE_DATE
        return is_under(key, "trainer") or not has_trait(key, Trait.RUN_MAY_CHANGE)

    return {key: value for key, value in config.flatten().items() if counts(key)}


class _History:
    """The pipelines that have run in one experiment, newest first."""

    def __init__(self, config: Config, within: Run | None, anew: bool) -> None:
        self.parents: list[Run] = []
        self._children = cache(self._delivered_children)
        uri = tracking_uri(config.tracking.uri, Path(config.output_dir))
        if anew or (uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE)).exists()):
            return
        self._store = Store(config.output_dir, uri)
        if within:
            self.parents = [within]
        elif ids := [key for key, name in self._store.runs.experiments().items() if name == config.name]:
            self.parents = [run for run in self._store.runs.own(ids) if Tag.PIPELINE in run.tags]

    def status(self, stage: Stage, config: Config, parents: Sequence[Run], will_train: bool) -> StageStatus:
        """From the first of those parents' runs that has the same settings, data and starting weights."""
        number = str(stage.number)
        runs = [run for parent in parents for run in self._children(parent.id) if run.tags.get(Tag.STAGE) == number]
        resolved = new_start(config).config if runs else config
        reasons: list[str] = []
        for run in sorted(runs, key=lambda run: run.tags.get(SUPERSEDED_TAG) == "true"):
            as_then = as_begun(resolved, run, stored := self._store.runs.config(run))
            if not (changes := _changed_settings(stage, stored, as_then)):
                plan = make_plan(as_then, will_train=will_train, size_evaluation=False)
                live = [checkpoint for checkpoint in self._store.offered(run) if not checkpoint.expired]
                lost = [f"run {run.id} has no checkpoint left"] * (run.finished and not rank(live, run.objective))
                if not (changes := _changed_data(run, plan.method) or lost):
                    return StageStatus(stage, as_then, plan, run, live, self._spent(run, plan.method))
            reasons = reasons or changes
        plan = make_plan(config := pinned(config), will_train=will_train)
        return StageStatus(stage, config, plan, reasons=reasons)

    def parent_of(self, first: StageStatus | None) -> Run | None:
        if first and first.run:
            return next(parent for parent in self.parents if parent.id == first.run.tags[Tag.PARENT_RUN])
        # One that was killed before its first stage had begun.
        return next((one for one in self.parents[:1] if not (self._children(one.id) or is_alive(one))), None)

    def _delivered_children(self, parent_id: str) -> list[Run]:
        """Without those that were killed before they had stored their settings, and so had done nothing."""
        runs, parent = self._store.runs, next(parent for parent in self.parents if parent.id == parent_id)
        found = [runs.get(run.id) if self._store.deliver_waiting(run) else run for run in runs.children(parent)]
        return [run for run in found if run.params]

    def _spent(self, run: Run, method: Method) -> float:
        """The ledger also knows what a killed run had not yet recorded, and what was sent before prices were set."""
        account = Ledger(self._store.run_folder(run.id)).read().get(run.id, Account())
        account.apply(method.price(method.config, method.setup.weights))
        return max(account.spent + account.held, run.metrics.get("cost/usd", 0.0))


def _changed_settings(stage: Stage, stored: Config, config: Config) -> list[str]:
    changed = differences(_decisive(stored), _decisive(config))
    if stage.number > 1 and INIT_FROM in changed:
        changed[INIT_FROM] = f"it starts from other weights of stage {stage.number - 1}"
        changed.pop(TEMPLATE_DATE, None)
    return list(changed.values())


def _changed_data(run: Run, method: Method) -> list[str]:
    # Without the fingerprints that follow the colon, which tell a reader nothing.
    lines = [line.partition(" since run ")[0] for line in changed_data(run, method)]
    now = stage_fingerprints(method)
    lines += ["The test data has changed"] * (run.tags.get(TEST_DATA_TAG) != now[TEST_DATA_TAG])
    # A run that failed goes on with the mended code. One of an earlier release did not record its code.
    if run.status != "FAILED" and run.tags.get(CODE_TAG, now[CODE_TAG]) != now[CODE_TAG]:
        lines.append("The code of a reward, environment, scorer or callback has changed")
    return [line[0].lower() + line[1:] for line in lines]
