"""`evaluate`. It records only what it spends, so it cannot disturb a ranking."""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.checkpoints.weights import Resolver, Weights, open_resolver
from crucible_hydra.config.data import SourceConfig, absolute_path
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config, JudgeConfig
from crucible_hydra.data.kinds import RowKind
from crucible_hydra.data.prepare import prepare_data, prepare_split
from crucible_hydra.data.split import Split
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, DataError, raise_problems
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.judge import judge_problems, uses_judge
from crucible_hydra.evaluation.results import Evaluation, ExampleResult
from crucible_hydra.evaluation.scorers import load_scorers
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.run.checks import held_out_identity
from crucible_hydra.run.scoring import score_weights
from crucible_hydra.run.start import models_of, named_weights
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage, price_of, price_source, total_cost
from crucible_hydra.tracking.runs import Tag

ROW_KEYS = (
    "data",
    "eval.max_rows",
    "model.max_length",
    "model.tokenizer",
    "model.chat_template",
    "model.template_args",
    "model.list_tools",
)
SAMPLING_KEYS = ("eval.max_tokens", "eval.samples", "eval.temperature")
SCORING_KEYS = (
    *("eval.scorers", *SAMPLING_KEYS, "eval.judge", "model.price"),
    *("trainer.plugin_timeout_s", "service.allow_large_model"),
)
_IDLE_KEYS = ("data.test", "data.shuffle")

log = logging.getLogger(__name__)


class Measurement:
    """One evaluation of some weights. Making it reads the data and runs the free checks; only `take` is paid for."""

    def __init__(
        self,
        resolver: Resolver,
        command: str,
        weights: Weights,
        config: Config,
        data: Sequence[str],
        *,
        only_scorers: bool = False,
    ) -> None:
        """`config` says how to measure, which need not be as the weights' own run did."""
        if weights.checkpoint and weights.checkpoint.expired:
            raise CheckpointNotFoundError(f"{weights.name} has expired. Pin checkpoints that must last.")
        scorers, method, chat = load_scorers(config.eval.scorers), method_of(config), load_chat_format(config.model)
        split = _given_rows(config, chat, method.rows, data) if data else _held_out(config, chat, method.rows)
        run = weights.run if not data and _has_same_rows(config, weights.config) else None
        if run and held_out_identity(split, chat) != run.tags.get(Tag.HELD_OUT):
            log.warning("The held-out data has changed since run %s, so these figures differ from its own.", run.id)
        try:
            keys = set(method.weight_keys(config)) & set(method.measuring_keys(config))
            others = {} if only_scorers else named_weights(config, keys)
        except CheckpointNotFoundError as error:
            gone = f"The figures of method={config.method.name} need other weights, which are gone"
            if not scorers:
                raise CheckpointNotFoundError(f"{gone}. Add --scorers, such as --scorers token_f1.") from error
            log.warning("%s, so only the scorers are measured.", gone)
            others, only_scorers = {}, True
        self.evaluator = (Evaluator if only_scorers else method.evaluator)(Setup(config, chat, scorers, others), split)
        self.evaluator.total_steps = int(weights.run.tags.get(Tag.TOTAL_STEPS, 1)) if weights.run else 1
        raise_problems(self.evaluator.problems())
        self.metrics = [scorer.name for scorer in self.evaluator.scorers] + (
            [] if only_scorers else method.metrics(config)
        )
        price = price_of(config) if only_scorers else method.price(config, others)
        self.budget = Budget(price, entry=resolver.spending_entry(weights, command))
        self._weights, self._services, self._models = weights, resolver.services, models_of(config, others)

    def cost_of_1000(self, examples: Sequence[ExampleResult]) -> float | None:
        """Of answers like these, with no judge and no cache. None if there are none, or the price is unknown."""
        answers = sum(example.answer is not None for example in examples) * self.evaluator.samples
        used = self.budget.used
        cost = Usage(prefill=used.prefill + used.cached, sample=used.sample).cost(self.budget.price)
        return None if cost is None or not answers else 1000 * cost / answers

    def take(self) -> Evaluation:
        client = self._weights.client(self._services, *self._models)
        try:
            return score_weights(client, self.evaluator.config, self.evaluator, self._weights, self.budget)
        finally:
            self.budget.release()


def evaluate(
    checkpoint: str,
    *,
    data: str | Sequence[str] = (),
    overrides: Sequence[str] = (),
    output_dir: str | Path = "outputs",
    tracking_uri: str | None = None,
    base_url: str | None = None,
) -> dict[str, Any]:
    """What `evaluate --json` prints. `data` holds FILE or NAME=FILE; with none, the run's held-out rows are used."""
    with open_resolver(output_dir, tracking_uri, base_url) as resolver:
        return evaluate_weights(resolver, checkpoint, as_list(data), as_list(overrides))


def as_list(given: str | Path | Sequence[str]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else [*map(str, given)]


def evaluate_weights(resolver: Resolver, name: str, data: Sequence[str], overrides: Sequence[str]) -> dict[str, Any]:
    weights = resolver.resolve(name)
    config = adjusted(weights.config, overrides, data)
    if weights.only_samples and not config.eval.scorers:
        raise ConfigError(f"{name} only samples. Add --scorers exact_match, or give a weights/ path for the loss.")
    measurement = Measurement(resolver, "evaluate", weights, config, data, only_scorers=weights.only_samples)
    for warning in measurement.evaluator.warnings():
        log.warning("%s", warning)
    evaluation = measurement.take()
    return {
        "checkpoint": weights.name,
        "rows": len(evaluation.examples),
        "metrics": evaluation.named("eval"),
        "tables": evaluation.tables,
        "examples": [asdict(example) for example in evaluation.examples],
        **spending(config, [measurement.budget]),
    }


def adjusted(config: Config, overrides: Sequence[str], data: Sequence[str]) -> Config:
    """A run's config with a command's overrides. The run's budget, and a judge that is not used, no longer apply."""
    config = config.as_one_source() if data else config
    config = config.with_values({"trainer.budget_usd": None, "sweep.budget_usd": None})
    config = config.model_copy(update={"overridden": frozenset()})
    if overrides:
        from crucible_hydra.config.compose import Composer  # Hydra is slow to import.

        config = Composer().amend(config, overrides)
        own = [key for key in method_of(config).measuring_keys(config) if is_under(key, "method")]
        allowed, given = (*ROW_KEYS, *SCORING_KEYS, *own), sorted(config.overridden - {"method"})
        idle = [key for key in given if not is_under(key, *allowed) or is_under(key, *_IDLE_KEYS)]
        raise_problems(
            [f"{key} has no effect on an evaluation. These do: method, {', '.join(allowed)}." for key in idle]
        )
    if not uses_judge(config) and not any(is_under(key, "eval.judge") for key in config.overridden):
        config = config.with_values({"eval.judge": JudgeConfig()})
    raise_problems(judge_problems(config) + method_of(config).setting_problems(config))
    return config


def _has_same_rows(config: Config, other: Config) -> bool:
    first, second = config.flatten(), other.flatten()
    return all(first.get(key) == second.get(key) for key in first | second if is_under(key, *ROW_KEYS, "method.name"))


def spending(config: Config, budgets: Sequence[Budget]) -> dict[str, Any]:
    return {
        "tokens": sum((budget.used for budget in budgets), Usage()).counts(),
        "cost_usd": total_cost(budget.used.cost(budget.price) for budget in budgets),
        "price_source": price_source(config),
    }


def _given_rows(config: Config, chat: ChatFormat, kind: RowKind, data: Sequence[str]) -> Split:
    """All of them: the run's `eval.max_rows` was chosen for other rows."""
    if "data.eval" in config.overridden:
        raise ConfigError("Both --data and data.eval are given. Leave one out.")
    sources: list[str | SourceConfig] = [_source(text, needs_name=len(data) > 1) for text in data]
    names = [source.name for source in sources if isinstance(source, SourceConfig)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"--data: two sets would be named {twice[0]}. Name each one, as in --data NAME=FILE.")
    split = prepare_split(sources, config.data, chat, config.model.max_length, config.cache_dir, kind=kind)
    for warning in split.warnings:
        log.warning("%s", warning)
    return split.at_most(config.eval.max_rows or len(split)) if "eval.max_rows" in config.overridden else split


def _source(text: str, *, needs_name: bool) -> SourceConfig:
    named = None if Path(text).exists() else re.fullmatch(r"([^=/\\]+)=(.+)", text)
    name, path = named.groups() if named else (None, text)
    if name is None and needs_name:
        name = re.sub(r"[^\w-]+", "_", Path(path).name.partition(".")[0], flags=re.ASCII).strip("_-")[:64] or "data"
    return SourceConfig(path=absolute_path(path), name=name)


def _held_out(config: Config, chat: ChatFormat, kind: RowKind) -> Split:
    data, limit, split = config.data.model_copy(update={"test": None}), config.eval.max_rows, None
    if data.eval:
        split = prepare_split(data.eval, data, chat, config.model.max_length, config.cache_dir, kind=kind)
        split = split.at_most(limit or len(split))
    elif data.train:
        prepared = prepare_data(data, chat, config.model.max_length, config.cache_dir, kind=kind)
        split = prepared.with_held_out_at_most(limit).eval
    if split is None:
        raise DataError("There are no held-out rows to score on. Give --data FILE.")
    return split
