"""Everything about a run that can be checked and computed for free, before any service is called."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

from crucible_hydra.checkpoints.ranking import Criterion, objective_of
from crucible_hydra.checkpoints.services import address_of
from crucible_hydra.config.schema import CheckpointConfig, Config
from crucible_hydra.data.batches import Batches
from crucible_hydra.data.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.data.prepare import PreparedData, prepare_data
from crucible_hydra.data.split import Split
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.scorers import Scorer, load_scorers
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.plugins import build_plugin
from crucible_hydra.prices import HOSTED_PRICES, Usage, price_of
from crucible_hydra.tinker.client import require_client
from crucible_hydra.tinker.credentials import HOSTED_URL, find_api_key
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.training.callbacks import Callback
from crucible_hydra.training.checks import config_problems
from crucible_hydra.training.gradient_hooks import GradientHook, GradientHooks
from crucible_hydra.training.objective import Supervised
from crucible_hydra.training.schedule import Schedule
from crucible_hydra.training.steering import UNSCORED_METRICS

Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Additions:
    """What a Python caller gives beside the config."""

    rows: Rows | None = None
    eval_rows: Rows | None = None
    callbacks: Sequence[Callback] = ()
    scorers: Sequence[Callable[[str, str], float]] = ()
    gradient_hooks: Sequence[GradientHook] = ()


@dataclass(frozen=True)
class Plugins:
    scorers: Sequence[Scorer]
    callbacks: Sequence[Callback]
    hooks: GradientHooks


@dataclass(frozen=True)
class Prepared:
    config: Config
    plugins: Plugins
    chat: ChatFormat
    data: PreparedData
    batches: Batches
    schedule: Schedule
    objective: Supervised
    evaluator: Evaluator | None
    tester: Evaluator | None

    @property
    def ranking(self) -> Criterion | None:
        return objective_of(self.config.checkpoint) if self.evaluator else None

    @property
    def test_usage(self) -> Usage:
        """`data.test` is scored on the winner and on the base model."""
        return self.tester.usage * 2 if self.tester else Usage()

    def step_usage(self, step: int) -> Usage:
        return self.objective.usage(self.batches.rows(step).tolist())

    def fingerprints(self) -> dict[str, str]:
        tags = {Tag.TRAIN_DATA: _identity(self.data.train), Tag.CHAT_FORMAT: self.chat.fingerprint}
        if self.data.eval:
            tags[Tag.HELD_OUT] = held_out_identity(self.data.eval, self.chat)
        return tags


def held_out_identity(split: Split, chat: ChatFormat) -> str:
    return f"{_identity(split)}/{chat.tokenizer_fingerprint}"


def pinned(config: Config) -> Config:
    """With the date and the address written in, so that the stored config means the same on any later day."""
    values: dict[str, Any] = {"model.template_date": config.model.template_date or date.today()}
    if config.service.kind == "tinker":
        values["service.base_url"] = address_of(config.service)
    return config.with_values(values)


def check(config: Config, additions: Additions, *, will_train: bool = True) -> Plugins:
    """The checks that read no data. Reports all of their problems together."""
    problems = config_problems(config)
    if config.data.train is None and additions.rows is None:
        problems.append("There is no training data. Give data.train=FILE, or choose +experiment=NAME.")
    for key, rows in (("train", additions.rows), ("eval", additions.eval_rows)):
        if rows is not None and getattr(config.data, key) is not None:
            problems.append(f"Both data.{key} and rows in memory are given. Leave one out, or set data.{key}=null.")
    scorers, callbacks, hooks = [], [], GradientHooks([], per_layer_available=True)
    with _noting(problems):
        scorers = load_scorers([*config.eval.scorers, *additions.scorers])
        problems += _metric_problems(config, scorers)
    with _noting(problems):
        callbacks = _callbacks(config, additions)
    with _noting(problems):
        specs = [*config.trainer.gradient_hooks, *additions.gradient_hooks]
        hooks = GradientHooks(specs, per_layer_available=address_of(config.service) != HOSTED_URL)
    budgets = config.trainer.budget_usd or config.sweep.budget_usd
    if budgets and Usage(train=1, prefill=len(scorers), sample=len(scorers)).cost(price_of(config)) is None:
        problems.append(
            f"A budget needs prices, and those of {config.model.name} are not known. "
            "Set model.price.train, model.price.prefill and model.price.sample, in USD per million tokens."
        )
    if will_train:
        problems += service_problems(config)
    raise_problems(problems)
    return Plugins(scorers, callbacks, hooks)


def service_problems(config: Config) -> list[str]:
    problems: list[str] = []
    with _noting(problems):
        require_local_extra() if config.service.kind == "local" else find_api_key()
    with _noting(problems):
        require_client(config.service)
    if config.service.kind == "local" and config.model.name in HOSTED_PRICES and not config.service.allow_large_model:
        problems.append(
            f"{config.model.name} has billions of parameters, and the local service would load them all. "
            "Add service=tinker, or rehearse with model=smollm2-135m, or force it with service.allow_large_model=true."
        )
    return problems


def prepare(config: Config, additions: Additions, plugins: Plugins) -> Prepared:
    chat = load_chat_format(config.model)
    data = prepare_data(
        config.data, chat, config.model.max_length, config.cache_dir, rows=additions.rows, eval_rows=additions.eval_rows
    )
    batches = Batches(len(data.train), config.trainer.batch_size, config.seed, config.data.shuffle)
    evaluator, tester = (
        Evaluator(split, chat, plugins.scorers, config.eval.max_tokens) if split else None
        for split in (data.eval, data.test)
    )
    schedule = Schedule(config, batches.steps_per_epoch)
    prepared = Prepared(config, plugins, chat, data, batches, schedule, Supervised(data.train), evaluator, tester)
    problems = [problem for judge in (evaluator, tester) if judge for problem in judge.problems()]
    raise_problems(problems + _held_out_problems(prepared) + _budget_problems(prepared))
    return prepared


def warnings_of(prepared: Prepared) -> list[str]:
    warnings, warmup = list(prepared.data.report.warnings), prepared.config.optimizer.warmup_steps
    if warmup > prepared.schedule.total_steps:
        warnings.append(f"The run ends after {prepared.schedule.total_steps} of its {warmup} warm-up steps.")
    return warnings


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problems.append(str(error))


def _identity(split: Split) -> str:
    return f"{len(split)}-rows-{split.fingerprint}"


def _callbacks(config: Config, additions: Additions) -> list[Callback]:
    built = [build_plugin(spec, "trainer.callbacks", {}) for spec in config.trainer.callbacks]
    for callback in (*built, *additions.callbacks):
        if not isinstance(callback, Callback):
            raise ConfigError(f"trainer.callbacks: {callback!r} is not an instance of a crucible_hydra.Callback class.")
    return [*built, *additions.callbacks]


def _metric_problems(config: Config, scorers: Sequence[Scorer]) -> list[str]:
    available = [*UNSCORED_METRICS, *(f"eval/{scorer.name}" for scorer in scorers)]
    if config.checkpoint.metric in available:
        return []
    return [
        f"checkpoint.metric={config.checkpoint.metric} is not measured by this run. "
        f"Add its scorer to eval.scorers, or choose from: {', '.join(available)}."
    ]


def _held_out_problems(prepared: Prepared) -> list[str]:
    config = prepared.config
    needs = {
        "trainer.patience": config.trainer.patience,
        "checkpoint.metric": config.checkpoint.metric != CheckpointConfig().metric,
        "eval.scorers": prepared.plugins.scorers and not prepared.tester,
    }
    return [
        f"{key} needs held-out data, and there is none. Give data.eval=FILE, raise data.eval_fraction, or unset it."
        for key, is_set in needs.items()
        if is_set and not prepared.evaluator
    ]


def _budget_problems(prepared: Prepared) -> list[str]:
    evaluations = prepared.evaluator.usage * 2 if prepared.evaluator else Usage()
    least = (prepared.step_usage(1) + evaluations + prepared.test_usage).cost(price_of(prepared.config)) or 0.0
    budgets = {"trainer": prepared.config.trainer.budget_usd, "sweep": prepared.config.sweep.budget_usd}
    return [
        f"{section}.budget_usd={budget} does not cover one step with its evaluations (${least:.6f}). Raise it."
        for section, budget in budgets.items()
        if budget is not None and budget < least
    ]
