"""A pipeline's stages as plain configs, composed from files or read back from its parent run."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from crucible_hydra.commands.resume import StoredRun
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.data import absolute_path
from crucible_hydra.config.keys import Trait, differences, is_under
from crucible_hydra.config.overrides import as_override, key_of
from crucible_hydra.config.predict import PredictStage
from crucible_hydra.config.schema import Config, StageConfig, has_trait
from crucible_hydra.config.stages import from_command_line, from_pipeline_file
from crucible_hydra.config.stored import from_stored_form, stored_form
from crucible_hydra.errors import ConfigError, TrackingError, noting_problems, raise_problems
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.files import check_format
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.run.start import as_started

FORMAT = 2
"""Format 1 has no `predict`."""
DEFINITION_FILE = "pipeline.json"
SHARED_KEYS = ("output_dir", "tracking.uri", "service.kind", "service.base_url", "service.device", "service.dtype")


@dataclass(frozen=True)
class Stage:
    number: int
    experiment: str
    config: Config
    """After the first stage, `trainer.init_from` is still to be filled in."""
    overrides: Sequence[str] = ()
    """Those that it was composed from, or for a stored stage, amended with."""
    predict: PredictStage | None = None
    """What writes its training rows first."""

    def __str__(self) -> str:
        return f"Stage {self.number} ({self.experiment})"

    @property
    def name(self) -> str:
        """Of its run."""
        return f"{self.number} {self.experiment}"


@dataclass(frozen=True)
class Pipeline:
    stages: Sequence[Stage]
    budget_usd: float | None
    notes: Sequence[str] = ()

    @property
    def first(self) -> Config:
        """Stands for the name, the store and the service, which all stages share."""
        return self.stages[0].config

    def dump(self) -> str:
        stages = [
            {
                "experiment": stage.experiment,
                "config": stored_form(stage.config),
                "predict": stage.predict and stage.predict.model_dump(),
            }
            for stage in self.stages
        ]
        return json.dumps({"format": FORMAT, "budget_usd": self.budget_usd, "stages": stages}, indent=2)


class _Draft(NamedTuple):
    """A stage before the overrides that are meant for all stages have been shared out."""

    experiment: str
    overrides: list[str]
    shared: list[bool]
    """For each override, whether every stage is offered it."""
    compose: Callable[[Sequence[str]], tuple[Config, set[str]]]
    predict: PredictStage | None


def compose_pipeline(composer: Composer, overrides: Sequence[str], whole: Config) -> Pipeline:
    """`whole` is what the overrides load as.

    The command line beats a stage's `overrides`, which beat the pipeline's file, which beats the stage's file.
    """
    if not whole.pipeline.stages:
        raise ConfigError("There are no stages. Choose an experiment that sets pipeline.stages.")
    in_file, typed, drafts = from_pipeline_file(composer, overrides), from_command_line(overrides), list[_Draft]()
    entries, predict = whole.pipeline.stages, None
    for entry, after in zip(entries, [*entries[1:], None], strict=True):
        if isinstance(entry, PredictStage):
            named = f"predict: {entry.predict}"
            if after is None or isinstance(after, PredictStage):
                raise ConfigError(f"{named} writes the next stage's rows. Put an experiment after it.")
            if not (drafts or entry.checkpoint):
                raise ConfigError(f"{named} comes first, so it needs a checkpoint, such as base:MODEL.")
            predict = entry.model_copy(update={"predict": absolute_path(entry.predict)})
            continue
        own = StageConfig(experiment=entry) if isinstance(entry, str) else entry
        if taken := [word for word in own.overrides if word not in from_command_line(own.overrides)]:
            raise ConfigError(f"{taken[0]} cannot be set for the stage {own.experiment} alone. Remove it.")
        lead = [as_override("+experiment", own.experiment), as_override("name", whole.name)]
        parts = [(lead, False), (in_file, True), (own.overrides, False), (typed, True)]
        words, shared = zip(*((word, for_all) for part, for_all in parts for word in part), strict=True)
        drafts.append(_Draft(own.experiment, list(words), list(shared), composer.load_stage, predict))
        predict = None
    return _completed(drafts, whole.pipeline.budget_usd)


def stored_pipeline(parent: StoredRun) -> Pipeline:
    """The pipeline as its parent run last ran it, with the overrides on top."""
    store, what = parent.store, f"Pipeline {parent.run.id}"
    parent.refuse_sweep_keys()
    store.run_scope(parent.run)  # Refuses a deleted one.
    store.deliver_waiting(parent.run)
    if (text := store.runs.read_artifact(parent.run.id, DEFINITION_FILE)) is None:
        raise TrackingError(f"{what} ended before it had stored its stages. Repeat its command.")
    stored, typed = json.loads(text), from_command_line(parent.overrides)
    check_format(stored["format"], FORMAT, what)
    own = [word for word in parent.overrides if word not in typed]
    if fixed := [word for word in own if key_of(word) != "pipeline.budget_usd"]:
        raise ConfigError(f"{fixed[0]} cannot change in a stored pipeline. Run it from its experiment file.")
    whole = Config().with_values({"pipeline.budget_usd": stored["budget_usd"]})
    budget_usd = parent.composer.amend(whole, own, checked=False).pipeline.budget_usd

    def compose(config: Config, words: Sequence[str]) -> tuple[Config, set[str]]:
        amended = parent.amended(config, words, checked=False)
        return amended.model_copy(update={"overridden": amended.overridden | config.overridden}), set()

    drafts = []
    for stage in stored["stages"]:
        config = from_stored_form(stage["config"], what)
        predict = PredictStage(**stage["predict"]) if stage.get("predict") else None
        drafts.append(_Draft(stage["experiment"], typed, [True] * len(typed), partial(compose, config), predict))
    return _completed(drafts, budget_usd)


def reads(config: Config, key: str) -> bool:
    """Whether the stage's method has a use for the key."""
    section, _, setting = key.partition(".")
    return section != "method" or setting.partition(".")[0] in ("", *type(config.method).model_fields)


def _completed(drafts: Sequence[_Draft], budget_usd: float | None) -> Pipeline:
    problems: list[str] = []
    offered = []
    for number, draft in enumerate(drafts, 1):
        with noting_problems(problems, f"Stage {number} ({draft.experiment}): "):
            offered.append(draft.compose(draft.overrides))
            method_of(offered[-1][0])
    raise_problems(problems)
    keys = [key_of(word) for word, shared in zip(drafts[0].overrides, drafts[0].shared, strict=True) if shared]
    receivers = {key: _receivers(key, [config for config, _ in offered]) for key in keys}
    notes = [
        f"{key} applies only to stage {' and '.join(map(str, numbers))}."
        for key, numbers in receivers.items()
        if len(numbers) < len(drafts)
    ]
    stages: list[Stage] = []
    for number, (draft, (config, stated)) in enumerate(zip(drafts, offered, strict=True), 1):
        pairs = zip(draft.overrides, draft.shared, strict=True)
        words = [word for word, shared in pairs if not shared or number in receivers[key_of(word)]]
        if words != draft.overrides:
            config, stated = draft.compose(words)
        if draft.predict and config.data.train:
            notes.append(f"Stage {number} trains on what predict writes, in place of its own data.train.")
        stage = Stage(number, draft.experiment, config, words, draft.predict)
        if draft.predict and method_of(config).rows.label:
            problems.append(
                f"{stage}: predict writes answers without the labels that this method needs. Use method=sft."
            )
        if stages:
            conflicts = _conflicts(stage, stated, stages[-1])
            problems += [f"{stage}: {conflict}" for conflict in conflicts]
            stage = stage if conflicts else _inheriting(stage, stages[-1], notes)
        stages.append(stage)
    raise_problems(problems)
    return Pipeline(stages, budget_usd, notes)


def _receivers(key: str, configs: Sequence[Config]) -> list[int]:
    """The stages that get a shared override. If none has a use for it all do, so that their checks say why."""
    if key == INIT_FROM:
        return [1]
    everyone = dict(enumerate(configs, 1))
    readers = {number: config for number, config in everyone.items() if reads(config, key)} or everyone
    return [number for number, config in readers.items() if not _rejects(config, key)] or list(readers)


def _rejects(config: Config, key: str) -> bool:
    """Whether this value is what the method objects to, as with another method's `method.loss`."""
    defaults = config.defaults().flatten()
    if not is_under(key, "method") or key == "method.name" or key not in defaults:
        return False
    problems = method_of(config).setting_problems
    return not set(problems(config)) <= set(problems(config.with_values({key: defaults[key]})))


def _conflicts(stage: Stage, stated: set[str], before: Stage) -> list[str]:
    own, earlier = stage.config.flatten(), before.config.flatten()
    fix = "Set it once, in the pipeline's file or on the command line."
    problems = [
        f"{key} must be the same as in stage {before.number}, whose weights it continues, "
        f"but is {own[key]} and not {earlier[key]}. {fix}"
        for key in differences(earlier, own)
        if key in SHARED_KEYS or (has_trait(key, Trait.BOUND_TO_WEIGHTS) and is_under(key, *stated))
    ]
    if stage.config.trainer.init_from:
        problems.append(
            f"It starts from the best checkpoint of stage {before.number}, so {INIT_FROM} has no effect. Remove it."
        )
    return problems


def _inheriting(stage: Stage, before: Stage, notes: list[str]) -> Stage:
    """With what `trainer.init_from` will bring, so that the stage can be checked before that checkpoint exists."""
    config = as_started(stage.config, before.config.as_one_source()).with_values({INIT_FROM: None})
    values = config.flatten()
    if inherited := [f"{key}={values[key]}" for key in differences(stage.config.flatten(), values)]:
        notes.append(f"{stage} inherits from stage {before.number}: {', '.join(inherited)}.")
    return replace(stage, config=config)
