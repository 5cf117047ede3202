"""Everything about a run that can be checked and computed for free, before any service is called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.config.data import source_list
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.split import Split
from crucible_hydra.errors import ConfigError, noting_problems, raise_problems
from crucible_hydra.evaluation.judge import judge_problems
from crucible_hydra.evaluation.results import pass_names
from crucible_hydra.evaluation.scorers import Scorer, load_scorers
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.methods.criteria import AUTO
from crucible_hydra.methods.method import Method
from crucible_hydra.plugins import build_plugin
from crucible_hydra.run.settings import config_problems
from crucible_hydra.run.sizing import cost_warnings, sized
from crucible_hydra.run.start import Start, models_of
from crucible_hydra.spending.prices import HOSTED_PRICES, Usage, price_of
from crucible_hydra.tinker.client import require_client
from crucible_hydra.tinker.credentials import HOSTED_URL, find_api_key
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.training.callbacks import Callback
from crucible_hydra.training.gradient_hooks import GradientHook, GradientHooks
from crucible_hydra.training.schedule import MOST_LOOKAHEAD

Rows = Sequence[Mapping[str, Any]]
METHOD_TAG = "crucible.method."
_SET_PRICES = "Set model.price.train, model.price.prefill and model.price.sample, in USD per million tokens."


@dataclass(frozen=True)
class Additions:
    """What a Python caller gives beside the config."""

    rows: Rows | None = None
    eval_rows: Rows | None = None
    callbacks: Sequence[Callback] = ()
    scorers: Sequence[Callable[[str, str], float]] = ()
    gradient_hooks: Sequence[GradientHook] = ()


NO_ADDITIONS = Additions()


def check(
    config: Config, additions: Additions = NO_ADDITIONS, *, will_train: bool = True
) -> tuple[list[Scorer], list[Callback], GradientHooks]:
    """The checks that read no data. Reports all of their problems together, or returns the plugins."""
    if config.pipeline.stages:
        raise ConfigError(
            "This config is a pipeline of several runs. Give its overrides to crucible_hydra.run_pipeline, "
            "or train one of its stages."
        )
    problems = config_problems(config) + judge_problems(config)
    if config.data.train is None and additions.rows is None:
        problems.append("There is no training data. Give data.train=FILE, or choose +experiment=NAME.")
    for key, rows in (("train", additions.rows), ("eval", additions.eval_rows)):
        if rows is not None and getattr(config.data, key) is not None:
            problems.append(f"Both data.{key} and rows in memory are given. Leave one out, or set data.{key}=null.")
    scorers, callbacks, hooks = [], [], GradientHooks([], per_layer_available=True)
    with noting_problems(problems):
        scorers = load_scorers([*config.eval.scorers, *additions.scorers])
        problems += _metric_problems(config, scorers)
    with noting_problems(problems):
        problems += method_of(config).setting_problems(config)
    with noting_problems(problems):
        callbacks = _callbacks(config, additions)
    with noting_problems(problems):
        specs = [*config.trainer.gradient_hooks, *additions.gradient_hooks]
        hooks = GradientHooks(specs, per_layer_available=address_of(config.service) != HOSTED_URL)
    if _budgets(config) and price_of(config).train is None:
        problems.append(f"A budget needs prices, and those of {config.model.name} are not known. {_SET_PRICES}")
    if will_train:
        problems += service_problems(config)
    raise_problems(list(dict.fromkeys(problems)))
    return scorers, callbacks, hooks


def prepare(
    start: Start,
    scorers: Sequence[Scorer],
    additions: Additions = NO_ADDITIONS,
    services: Services | None = None,
    *,
    size_evaluation: bool = False,
) -> Method:
    """The run's method on its data, after the checks that need both. With no services, nothing is called.

    With `size_evaluation`, the method's config may have another `eval.every` and `eval.max_rows` than this one.
    """
    config, weights, kind = start.config, start.weights, method_of(start.config)
    if services:
        services.endpoint(config, *models_of(config, weights))  # A local service loads them while the data is read.
    chat = load_chat_format(config.model)
    given = {"rows": additions.rows, "eval_rows": additions.eval_rows}
    data = prepare_data(config.data, chat, config.model.max_length, config.cache_dir, kind=kind.rows, **given)
    method = kind(Setup(config, chat, scorers, weights), data.with_held_out_at_most(config.eval.max_rows))
    method = sized(method) if size_evaluation else method
    problems = method.problems() + [problem for evaluator in method.evaluators for problem in evaluator.problems()]
    raise_problems(list(dict.fromkeys(problems + _held_out_problems(method) + _budget_problems(method))))
    return method


def service_problems(config: Config) -> list[str]:
    problems: list[str] = []
    with noting_problems(problems):
        require_local_extra() if config.service.kind == "local" else find_api_key()
    with noting_problems(problems):
        require_client(config.service)
    if config.service.kind == "local" and config.model.name in HOSTED_PRICES and not config.service.allow_large_model:
        problems.append(
            f"{config.model.name} has billions of parameters, and the local service would load them all. "
            "Add service=tinker, or rehearse with model=smollm2-135m, or force it with service.allow_large_model=true."
        )
    return problems


def warnings_of(method: Method, *, resumed: bool = False) -> list[str]:
    warnings, warmup = [*method.data.report.warnings, *method.warnings()], method.config.optimizer.warmup_steps
    if warmup > method.schedule.total_steps:
        warnings.append(f"The run ends after {method.schedule.total_steps} of its {warmup} warm-up steps.")
    if (lookahead := method.config.trainer.lookahead) > MOST_LOOKAHEAD:
        warnings.append(f"trainer.lookahead={lookahead} counts as {MOST_LOOKAHEAD}, so that checkpoints come in time.")
    return warnings if resumed else warnings + cost_warnings(method)  # A resume cannot change how it is evaluated.


def least_cost(method: Method) -> float | None:
    """The cost of one step with its evaluations and the test scores. None if a price is unknown."""
    evaluations = method.held_out.next_usage + method.held_out.usage if method.held_out else Usage()
    return method.cost(sum(method.once(1).values(), method.usage(1) + evaluations + method.test_usage))


def fingerprints(method: Method) -> dict[str, str]:
    """What the run's results depend on beside its config, as MLflow tags."""
    tags = {Tag.TRAIN_DATA: _identity(method.data.train), Tag.CHAT_FORMAT: method.chat.fingerprint}
    if method.data.eval:
        tags[Tag.HELD_OUT] = held_out_identity(method.data.eval, method.chat)
    return tags | {METHOD_TAG + name: value for name, value in method.fingerprints().items()}


def held_out_identity(split: Split, chat: ChatFormat) -> str:
    return f"{_identity(split)}/{chat.tokenizer_fingerprint}"


def _identity(split: Split) -> str:
    return f"{len(split)}-rows-{split.fingerprint}"


def _callbacks(config: Config, additions: Additions) -> list[Callback]:
    built = [build_plugin(spec, "trainer.callbacks", {}) for spec in config.trainer.callbacks]
    for callback in (*built, *additions.callbacks):
        if not isinstance(callback, Callback):
            raise ConfigError(f"trainer.callbacks: {callback!r} is not an instance of a crucible_hydra.Callback class.")
    return [*built, *additions.callbacks]


def _metric_problems(config: Config, scorers: Sequence[Scorer]) -> list[str]:
    own, metric = method_of(config).metrics(config), config.checkpoint.metric
    problems = [
        f"eval.scorers: the name {scorer.name} is taken by a metric of method={config.method.name}. Rename it."
        for scorer in scorers
        if scorer.name in own
    ]
    names = [*own, *(scorer.name for scorer in scorers)]
    names += [at_k for scorer in scorers for at_k in pass_names(scorer.name, config.eval.samples).values()]
    prefixes = ["eval", *(f"eval/{name}" for name in _set_names(config))]
    available = [f"{prefix}/{name}" for prefix in prefixes for name in names]
    available += ["train/loss"] * ("loss" in own)
    if metric not in (AUTO, *available):
        problems.append(
            f"checkpoint.metric={metric} is not measured by this run. "
            f"Add its scorer to eval.scorers, or choose from: {', '.join(available)}."
        )
    return problems


def _set_names(config: Config) -> list[str]:
    """Rows that are split off a named training source form a held-out set of that name."""
    return [source.name for source in source_list(config.data.eval or config.data.train or []) if source.name]


def _held_out_problems(method: Method) -> list[str]:
    config = method.config
    ranked_set = config.checkpoint.metric.removeprefix("eval/").rpartition("/")[0].partition("/")[0]
    if method.data.eval and ranked_set in _set_names(config) and ranked_set not in method.data.eval.sets:
        return [f"checkpoint.metric: no row of {ranked_set} is held out. Raise data.eval_fraction, or give data.eval."]
    if method.held_out:
        return method.held_out.ranking_problems()
    needs = {
        "trainer.patience": config.trainer.patience,
        "checkpoint.metric": config.checkpoint.metric not in (AUTO, f"eval/{next(iter(method.directions))}"),
        "eval.scorers": method.setup.scorers and not method.test,
    }
    return [
        f"{key} needs held-out data, and there is none. Give data.eval=FILE, raise data.eval_fraction, or unset it."
        for key, is_set in needs.items()
        if is_set
    ]


def _budgets(config: Config) -> dict[str, float]:
    given = {"trainer": config.trainer.budget_usd, "sweep": config.sweep.budget_usd}
    return {section: budget for section, budget in given.items() if budget is not None}


def _budget_problems(method: Method) -> list[str]:
    if not (budgets := _budgets(method.config)):
        return []
    least = least_cost(method)
    if least is None:
        return [f"A budget needs prices, and not all those of {method.config.model.name} are known. {_SET_PRICES}"]
    return [
        f"{section}.budget_usd={budget} does not cover one step with its evaluations (${least:.6f}). Raise it."
        for section, budget in budgets.items()
        if budget < least
    ]
