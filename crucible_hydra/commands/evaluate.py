"""`evaluate`. It records only what it spends, so it cannot disturb a ranking."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.checkpoints.foreign import foreign_weights
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.targets import Target
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.data import SourceConfig
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config, JudgeConfig
from crucible_hydra.data.prepare import prepare_data, prepare_split
from crucible_hydra.data.split import RowKind, Split
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, DataError, raise_problems
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.judge import judge_problems, uses_judge
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.scorers import load_scorers
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.run.checks import held_out_identity
from crucible_hydra.run.scoring import score_weights
from crucible_hydra.run.start import measuring_weights, models_of
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Price, Usage, price_of, price_source
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.spending import SpendingEntry
from crucible_hydra.tracking.store import Store

ROW_KEYS = (
    "data",
    "eval.max_rows",
    "model.max_length",
    "model.tokenizer",
    "model.chat_template",
    "model.template_args",
)
SCORING_KEYS = (
    *("eval.scorers", "eval.max_tokens", "eval.judge", "model.price"),
    *("trainer.plugin_timeout_s", "service.allow_large_model"),
)
_IDLE_KEYS = ("data.test", "data.shuffle")

log = logging.getLogger(__name__)


class RecordedMeter(Budget):
    """Tells MLflow before each paid call, so that a killed command is counted too. Free work leaves no record."""

    def __init__(self, price: Price, entry: SpendingEntry | None) -> None:
        super().__init__(price)
        self._entry = entry

    @property
    def cost(self) -> float | None:
        return self.used.cost(self._price)

    def charge(self, usage: Usage) -> None:
        super().charge(usage)
        if self._entry and self.cost != 0:
            self._entry.update(token_counts(self.used), self.cost)

    def hold(self, most: Usage) -> None:
        self.charge(most)

    def settle(self, most: Usage, used: Usage) -> None:
        self.charge(used + most * -1)


@dataclass(frozen=True)
class Examinee:
    """Weights to measure."""

    name: str
    weights: Weights
    client: Callable[..., Client]
    """Takes the base models that the service must hold."""
    entry: SpendingEntry | None = None
    """None for weights that belong to no run."""
    has_expired: bool = False

    @classmethod
    def of(cls, store: Store, services: Services, target: Target, command: str) -> "Examinee":
        found, model = target.checkpoint, target.config.model.name
        weights = Weights(model, found.state_path, found.sampler_path) if found else Weights(model)
        entry = store.spending(target.run, command, target.name)
        return cls(target.name, weights, partial(target.client, services), entry, bool(found and found.expired))


class Measurement:
    """Making one reads the data and runs the free checks. Only `take` costs anything."""

    def __init__(
        self, examinee: Examinee, config: Config, data: Sequence[str], run: Run | None, *, only_scorers: bool = False
    ) -> None:
        """`run` is the run whose held-out rows these should be, if they should."""
        if examinee.has_expired:
            raise CheckpointNotFoundError(f"{examinee.name} has expired. Pin checkpoints that must last.")
        scorers, method, chat = load_scorers(config.eval.scorers), method_of(config), load_chat_format(config.model)
        split = _given_rows(config, chat, method.rows, data) if data else _held_out(config, chat, method.rows)
        if run and not data and held_out_identity(split, chat) != run.tags.get(Tag.HELD_OUT):
            log.warning("The held-out data has changed since run %s, so these figures differ from its own.", run.id)
        try:
            others = {} if only_scorers else measuring_weights(config)
        except CheckpointNotFoundError as error:
            gone = f"The figures of method={config.method.name} need other weights, which are gone"
            if not scorers:
                raise CheckpointNotFoundError(f"{gone}. Add --scorers, such as --scorers token_f1.") from error
            log.warning("%s, so only the scorers are measured.", gone)
            others, only_scorers = {}, True
        self.evaluator = (Evaluator if only_scorers else method.evaluator)(Setup(config, chat, scorers, others), split)
        raise_problems(self.evaluator.problems())
        self.budget = RecordedMeter(price_of(config) if only_scorers else method.price(config, others), examinee.entry)
        self._examinee, self._config, self._models = examinee, config, models_of(config, others)

    def take(self) -> Evaluation:
        client = self._examinee.client(*self._models)
        return score_weights(client, self._config, self.evaluator, self._examinee.weights, self.budget)


def evaluate(
    store: Store, services: Services, target: Target, data: Sequence[str] = (), overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """`data` holds FILE or NAME=FILE. With none, the rows are the run's held-out ones."""
    config = adjusted(target.config.with_values({"tracking.uri": store.connection.uri}), overrides, data)
    run = target.run if has_same_rows(config, target.config) else None
    return _report(target.name, Measurement(Examinee.of(store, services, target, "evaluate"), config, data, run))


def evaluate_foreign(
    output_dir: str, base_url: str | None, services: Services, path: str, data: Sequence[str], overrides: Sequence[str]
) -> dict[str, Any]:
    """For a `tinker://` path that no run in the store saved."""
    if not data:
        raise DataError(f"No run here saved {path}, so it has no held-out rows. Give --data FILE.")
    config = adjusted(foreign_weights(output_dir, base_url, services, path)[0], overrides, data)
    only_samples = parse_path(path).kind != "weights"
    if only_samples and not config.eval.scorers:
        raise ConfigError(f"{path} only samples. Add --scorers exact_match, or give a weights/ path for the loss.")
    weights = Weights(config.model.name, *((None, path) if only_samples else (path, None)))
    examinee = Examinee(path, weights, partial(services.client_for_stored, config, path))
    return _report(path, Measurement(examinee, config, data, None, only_scorers=only_samples))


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


def has_same_rows(config: Config, other: Config) -> bool:
    first, second = config.flatten(), other.flatten()
    return all(first.get(key) == second.get(key) for key in first | second if is_under(key, *ROW_KEYS, "method.name"))


def token_counts(usage: Usage) -> dict[str, int]:
    return {kind: count for kind, count in vars(usage).items() if count}


def spending(config: Config, meters: Sequence[RecordedMeter]) -> dict[str, Any]:
    costs = [budget.cost for budget in meters]
    return {
        "tokens": token_counts(sum((budget.used for budget in meters), Usage())),
        "cost_usd": None if None in costs else sum(cost or 0.0 for cost in costs),
        "price_source": price_source(config),
    }


def _report(name: str, measurement: Measurement) -> dict[str, Any]:
    for warning in measurement.evaluator.warnings():
        log.warning("%s", warning)
    evaluation = measurement.take()
    return {
        "checkpoint": name,
        "rows": len(evaluation.examples),
        "metrics": evaluation.named("eval"),
        "tables": evaluation.tables,
        "examples": [asdict(example) for example in evaluation.examples],
        **spending(measurement.evaluator.config, [measurement.budget]),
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
    return SourceConfig(path=path if path.startswith("hf:") else str(Path(path).expanduser().absolute()), name=name)


def _held_out(config: Config, chat: ChatFormat, kind: RowKind) -> Split:
    data, limit, split = config.data.model_copy(update={"test": None}), config.eval.max_rows, None
    if data.eval:
        split = prepare_split(data.eval, data, chat, config.model.max_length, config.cache_dir, kind=kind)
        split = split.at_most(limit or len(split))
    elif data.train:
        prepared = prepare_data(data, chat, config.model.max_length, config.cache_dir, kind=kind)
        split = prepared.with_held_out_at_most(limit).eval
    if split is None:
        raise DataError("The run has no held-out file to score on. Give --data FILE.")
    return split
