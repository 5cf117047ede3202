"""The model that `sample`, `chat` and `predict` talk to, and the account of what they spend."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.checkpoints.foreign import foreign_weights, is_foreign
from crucible_hydra.checkpoints.sampling import LoadedModel, check_sampling, load_checkpoint, on_service
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.targets import Target, find_target
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import raise_problems
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage, price_of, price_source
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import SamplingParams
from crucible_hydra.tracking.spending import SpendingEntry
from crucible_hydra.tracking.store import Selection, Store

ADJUSTABLE = (
    *(f"data.{key}" for key in ("system", "prompt_field", "prompt_template", "encoding", "delimiter", "ignore_fields")),
    *(f"model.{key}" for key in ("tokenizer", "chat_template", "template_args", "price")),
)

log = logging.getLogger(__name__)


class Responder:
    """Free to make: only `open` loads the weights."""

    def __init__(
        self,
        name: str,
        config: Config,
        load: Callable[[Config], AbstractContextManager[LoadedModel]],
        entry: SpendingEntry | None,
    ) -> None:
        """Weights that belong to no run have no `entry`, so what they cost is shown but not recorded."""
        self.name, self.config, self._load, self._entry = name, config, load, entry
        self.chat = load_chat_format(config.model)
        self.price, self.price_source = price_of(config), price_source(config)
        self.budget = Budget()

    def params(self, temperature: float, top_p: float, max_tokens: int | None) -> SamplingParams:
        """With no `max_tokens`, answers are as long as the run's evaluation allowed."""
        max_tokens = self.config.eval.max_tokens if max_tokens is None else max_tokens
        check_sampling(temperature, top_p, max_tokens)
        return SamplingParams(max_tokens, temperature, top_p, stop=list(self.chat.stop_tokens))

    @contextmanager
    def open(self) -> Iterator[Session]:
        with self._load(self.config) as model:
            try:
                yield model.session
            finally:
                self.record()

    def spending(self, usage: Usage | None = None) -> dict[str, float | None]:
        """So far, or what `usage` would come to."""
        used = self.budget.used if usage is None else usage
        return {"prefill_tokens": used.prefill, "sample_tokens": used.sample, "cost_usd": used.cost(self.price)}

    def record(self) -> None:
        """Free answers leave no record, so that serving a local model does not fill the store."""
        used = self.budget.used
        if self._entry and (cost := used.cost(self.price)) != 0:
            self._entry.update({"prefill": used.prefill, "sample": used.sample}, cost)


def most_usage(prompt: Sequence[int], params: SamplingParams) -> Usage:
    return Usage(prefill=len(prompt), sample=params.max_tokens)


def find_responder(
    output_dir: str | Path,
    tracking_uri: str | None,
    base_url: str | None,
    services: Services,
    selection: Selection,
    name: str,
    command: str,
    overrides: Sequence[str] = (),
) -> Responder:
    if is_foreign(output_dir, tracking_uri, services, name):
        parse_path(name, "sampler_weights")
        config, client = foreign_weights(output_dir, base_url, services, name)
        return Responder(name, _amended(config, overrides), lambda given: on_service(client, given, name), None)
    store = Store(output_dir, tracking_uri)
    target = find_target(store, services, selection, name)
    of_one_file = {"data.encoding": None, "data.delimiter": None}
    config = _amended(target.config.as_one_source().with_values(of_one_file), overrides)
    if config.method.environment:
        log.warning(
            "%s was trained with method.environment, whose tools are neither offered nor run here. "
            "`evaluate` plays whole episodes.",
            target.name,
        )
    entry = store.spending(target.run, command, target.name)
    return Responder(target.name, config, partial(_load, services, target), entry)


def _load(services: Services, target: Target, config: Config) -> AbstractContextManager[LoadedModel]:
    if target.checkpoint:
        return load_checkpoint(services, target.checkpoint, config)
    return on_service(target.client(services), config, None)


def _amended(config: Config, overrides: Sequence[str]) -> Config:
    if not overrides:
        return config
    from crucible_hydra.config.compose import Composer
    from crucible_hydra.config.overrides import key_of, normalize

    keys = [key_of(override) for override in normalize(overrides, sweeping=False)]
    allowed = ", ".join(ADJUSTABLE)
    raise_problems(
        [f"{key} has no effect on answers. These do: {allowed}." for key in keys if not is_under(key, *ADJUSTABLE)]
    )
    if {"data.prompt_field", "data.prompt_template"} & set(keys):
        config = config.with_values({"data.prompt_field": None, "data.prompt_template": None})
    return Composer().amend(config, overrides)
