"""Which stages are done, which can go on and which must be trained. Each is checked here, before any is paid for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from crucible_hydra.checkpoints.ranking import rank
from crucible_hydra.config.keys import Trait, differences, is_under
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.config.stored import with_kept_defaults
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.methods.method import Method
from crucible_hydra.pipeline.definition import Pipeline, Stage, noting_problems
from crucible_hydra.pipeline.labelling import Labels, labels_of
from crucible_hydra.plugins.sources import code_fingerprint
from crucible_hydra.run.checks import check, least_cost
from crucible_hydra.run.plan import Plan, make_plan
from crucible_hydra.run.record import CHOSEN_TAG
from crucible_hydra.run.resumption import changed_data
from crucible_hydra.run.sizing import with_chosen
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
DATE = "model.template_date"

Action = Literal["reuse", "resume", "train"]


@dataclass(frozen=True)
class Standing:
    """Where one stage stands."""

    stage: Stage
    config: Config
    """To start or resume it with. The plan's also has what a run chooses for itself."""
    plan: Plan
    run: Run | None = None
    """The earlier run that serves it."""
    checkpoints: Sequence[Checkpoint] = ()
    spent_usd: float = 0.0
    reasons: Sequence[str] = ()
    """Why the run that served it last time no longer does."""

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
class Survey:
    pipeline: Pipeline
    parent: Run | None
    """The parent run to go on with: that of the run which serves the first stage."""
    standings: list[Standing] = field(default_factory=list)
    """Up to the first stage whose rows are still to be written, since nothing can be said of its run until then."""
    labels: dict[int, Labels] = field(default_factory=dict)
    """By the number of the stage that trains on them."""

    @property
    def waiting(self) -> Sequence[Stage]:
        return self.pipeline.stages[len(self.standings) :]

    @property
    def labels_cost(self) -> list[float | None]:
        return [labels.cost_usd for labels in self.labels.values() if labels.kept]


def survey_of(pipeline: Pipeline, *, will_train: bool, within: Run | None = None, anew: bool = False) -> Survey:
    """Earlier runs count if they are this user's, or with `within` that parent's. With `anew` none do."""
    history, survey = _History(pipeline.first, within, anew), Survey(pipeline, None)
    problems: list[str] = []
    before: Standing | None = None
    waits = False
    for stage in pipeline.stages:
        standing = None
        with noting_problems(stage, problems):
            config = _placed(stage, before)
            if stage.predict and (before or stage.predict.checkpoint):
                earlier, best = (before.plan.method.config, before.best) if before else (None, None)
                labels = labels_of(stage, earlier, best.name if best else None, pipeline.budget_usd)
                survey.labels[stage.number] = labels
                config = config.with_values({"data.train": labels.file}) if labels.kept else config
            if stage.predict and config.data.train == stage.config.data.train:
                # The rows to be answered stand in for the answers.
                config, waits = config.with_values({"data.train": stage.predict.predict}), True
            if waits:
                check(config, will_train=will_train)
            else:
                # Only the first stage's runs are looked for under every parent.
                standing = history.standing(
                    stage, config, [survey.parent] if survey.parent else history.parents, will_train
                )
                survey.standings.append(standing)
            if stage.number == 1:
                survey.parent = history.parent_of(standing)
            if pipeline.budget_usd and standing and least_cost(standing.plan.method) is None:
                raise ConfigError(
                    "pipeline.budget_usd needs all of its prices. Set model.price.train, model.price.prefill and "
                    "model.price.sample, and for a teacher method.teacher_price, in USD per million tokens."
                )
        before = standing
    raise_problems(problems)
    return survey


def stage_fingerprints(method: Method) -> dict[str, str]:
    """What a stage's result depends on, though a resume does not compare it, as MLflow tags."""
    test_data = method.data.test.fingerprint if method.data.test else "none"
    return {TEST_DATA_TAG: test_data, CODE_TAG: code_fingerprint(method.config.flatten())}


def _placed(stage: Stage, before: Standing | None) -> Config:
    """The stage's config with its starting weights, and with the date of the stage before."""
    require_fixed_weights(config := stage.config, "stages")
    if stage.number == 1:
        return config
    if before:
        earlier = before.plan.method.config
        config = as_started(config, earlier.as_one_source()).with_values(
            {DATE: config.model.template_date or earlier.model.template_date}
        )
    return config.with_values({INIT_FROM: before.best.name if before and before.best else NOT_YET_TRAINED})


def _decisive(config: Config) -> dict[str, Any]:
    """The settings that decide what a stage learns. Files count by their content, which is compared apart."""

    def counts(key: str) -> bool:
        if key == "trainer.lookahead":  # It moves only the step at which an early stop lands.
            return config.trainer.patience is not None
        if has_trait(key, Trait.SWEEP_MAY_CHANGE) or is_under(key, "vars"):
            return key == DATE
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

    def standing(self, stage: Stage, config: Config, parents: Sequence[Run], will_train: bool) -> Standing:
        """From the first of those parents' runs that has the same settings, data and starting weights."""
        runs = [run for parent in parents for run in self._children(parent.id) if _is_stage(run, stage.number)]
        resolved = new_start(config).config if runs else config
        reasons: list[str] = []
        for run in sorted(runs, key=lambda run: run.tags.get(SUPERSEDED_TAG) == "true"):
            stored, chosen = self._store.runs.config(run), json.loads(run.tags.get(CHOSEN_TAG, "{}"))
            day = config.model.template_date or stored.model.template_date  # A new day is no change.
            as_then = pinned(with_chosen(with_kept_defaults(resolved, stored), chosen).with_values({DATE: day}))
            if not (changes := _changed_settings(stage, stored, as_then)):
                plan = make_plan(as_then, will_train=will_train, size_evaluation=False)
                live = [checkpoint for checkpoint in self._store.offered(run) if not checkpoint.expired]
                lost = [f"run {run.id} has no checkpoint left"] * (run.finished and not rank(live, run.objective))
                if not (changes := _changed_data(run, plan.method) or lost):
                    return Standing(stage, as_then, plan, run, live, self._spent(run, plan.method))
            reasons = reasons or changes
        plan = make_plan(config := pinned(config), will_train=will_train)
        return Standing(stage, config, plan, reasons=reasons)

    def parent_of(self, first: Standing | None) -> Run | None:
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


def _is_stage(run: Run, number: int) -> bool:
    return run.tags.get(Tag.STAGE) == str(number)


def _changed_settings(stage: Stage, stored: Config, config: Config) -> list[str]:
    changed = differences(_decisive(stored), _decisive(config))
    if stage.number > 1 and INIT_FROM in changed:
        changed[INIT_FROM] = f"it starts from other weights of stage {stage.number - 1}"
        changed.pop(DATE, None)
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
