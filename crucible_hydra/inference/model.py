"""Sampling from weights with their run's prompt settings, through a budget."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.chat.messages import Message
from crucible_hydra.checkpoints.export.download import downloaded_copy, read_manifest
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.weights import Resolver, Weights
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.schema import Config
from crucible_hydra.data.shapes.messages import read_chat
from crucible_hydra.data.shapes.prompts import messages_for_prompt
from crucible_hydra.data.split import Case
from crucible_hydra.errors import (
    BudgetError,
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    NotDownloadedError,
    ServiceError,
    raise_problems,
)
from crucible_hydra.inference.episodes import Episodes
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Turn, with_stop_texts
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage, price_of, price_source
from crucible_hydra.tinker.adapter_files import published_name
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.failures import is_refusal
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import transform, when_done
from crucible_hydra.tinker.values import SampledSequence, SamplingParams, TopLogprobs

T = TypeVar("T")

ADJUSTABLE = (
    *(f"data.{key}" for key in ("system", "prompt_field", "prompt_template", "encoding", "delimiter", "ignore_fields")),
    *("data.shots", "data.train"),
    *(f"model.{key}" for key in ("tokenizer", "chat_template", "template_args", "price")),
)
_EPISODE_KEYS = ("model.max_length", "method.max_turns", "trainer.plugin_timeout_s")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    text: str
    stop_reason: str
    tokens: int
    reasoning: str = ""
    prompt_ids: Sequence[int] = field(default=(), repr=False)
    token_ids: Sequence[int] = field(default=(), repr=False)
    """The final turn, as sampled after `prompt_ids`."""
    messages: Sequence[Message] = field(default=(), repr=False)
    """All that it adds to the chat, with any calls and their results."""

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("text", "stop_reason", "tokens", "reasoning")}


class Model:
    """Weights to sample from. Making one is free, entering it loads them, and leaving it records the spending."""

    session: Session
    _client: Client

    def __init__(
        self,
        resolver: Resolver,
        name: str,
        command: str,
        overrides: Sequence[str] = (),
        limit: float | None = None,
        like: Weights | None = None,
    ) -> None:
        """`limit` is the budget in USD. What is spent is recorded under the name of the `command`."""
        weights = resolver.resolve(name, like)
        if weights.state_path and not weights.sampler_path:
            parse_path(weights.state_path, "sampler_weights")
        of_one_file = {"data.encoding": None, "data.delimiter": None}
        self.config = config = _amended(weights.config.as_one_source().with_values(of_one_file), overrides)
        self.weights, self.name, self._services = replace(weights, config=config), weights.name, resolver.services
        self.chat, self.price_source = load_chat_format(config.model), price_source(config)
        self._new_entry = partial(resolver.spending_entry, weights, command)
        self.trained_config = config if config.data.train != weights.config.data.train else weights.config
        self.budget = Budget(price_of(config), limit=limit, entry=self._new_entry())
        if limit is not None and not limit > 0:
            raise ConfigError(f"A budget of {limit} allows nothing. Give a positive number of dollars.")
        if limit and Usage(prefill=1, sample=1).cost(self.budget.price) is None:
            raise ConfigError(
                f"A budget needs prices, and those of {config.model.name} are not known. "
                "Add model.price.prefill=USD model.price.sample=USD, per million tokens."
            )

    @cached_property
    def episodes(self) -> Episodes | None:
        """How it answers if its run had tools or an agent. Their code is loaded only when this is first read."""
        return Episodes(self.config, self.chat) if _has_player(self.config) else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self.budget.release)
            self._client, self.session = self._load(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def params(self, temperature: float, top_p: float, max_tokens: int | None) -> SamplingParams:
        """With no `max_tokens`, answers are as long as the run's evaluation allowed."""
        max_tokens = self.chat.max_tokens(self.config.eval.max_tokens) if max_tokens is None else max_tokens
        if not (0 <= temperature < float("inf") and 0 < top_p <= 1 and max_tokens >= 1):
            raise ConfigError(
                "Sampling needs a temperature of 0 or more, a top-p above 0 and up to 1, and 1 token or more."
            )
        return self.with_stops(SamplingParams(max_tokens, temperature, top_p, stop=list(self.chat.stop_tokens)))

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        """Also those at which its run's answers ended."""
        method = self.config.method
        return with_stop_texts(params, self.chat, method.stop_texts) if isinstance(method, RlConfig) else params

    def submit(self, prompt: Sequence[int], params: SamplingParams) -> Future[SampledSequence]:
        """Safe on any thread. Raises `BudgetError`, having sent nothing, if the longest answer is not covered."""
        return self._paid(
            Usage(prefill=len(prompt), sample=params.max_tokens),
            lambda: transform(self.session.sample(prompt, params), lambda answers: answers[0]),
            partial(Usage.of_sample, len(prompt)),
        )

    def score(self, tokens: Sequence[int], alternatives: int = 0) -> Future[TopLogprobs]:
        """Each token's log-probability, and those of the likeliest others. The service also samples one token."""
        most = Usage(prefill=len(tokens), sample=1)
        return self._paid(most, lambda: self.session.top_logprobs(tokens, alternatives), lambda _: most)

    def context_length(self) -> int | None:
        """None if the service does not say. The local one says only after loading, which a free request waits for."""
        ask = partial(self._client.context_length, self.session.base_model)
        if ask() is None and Usage(prefill=1, sample=1).cost(self.budget.price) == 0:
            self.submit(self.chat.stop_tokens[:1], SamplingParams(max_tokens=1)).result()
        return ask()

    def sample(
        self,
        prompt: str | Sequence[dict[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        temperature: float = 0.7,
        top_p: float = 0.95,
        max_tokens: int = 512,
    ) -> Answer:
        """`prompt` is the user's text, which gets the run's system prompt and template, or a list of messages."""
        messages = messages_for_prompt(prompt, self.config.data) if isinstance(prompt, str) else prompt
        params = self.params(temperature, top_p, max_tokens)
        return self.answer(self.case_of(*read_chat(messages, tools, self.config.data.max_image_side)), params)

    def case_of(self, messages: Sequence[Message], tools: Sequence[Any] | None = None) -> Case:
        asked = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
        tokens = self.chat.prompt_tokens(messages, tools)
        return Case(0, tokens, asked, "", (), False, messages=messages, tools=tools, conversational=True)

    def answer(self, case: Case, params: SamplingParams) -> Answer:
        if self.episodes:
            turns, transcript = self.episodes.play(case, self.submit, params)
            said, last = transcript.completion, turns[-1]
        else:
            sequence = self.submit(case.prompt_tokens, params).result()
            turns = [last := Turn(case.prompt_tokens, sequence, self.chat.reply(case.prompt_tokens, sequence.tokens))]
            said = [{"role": "assistant", "content": last.reply.content}]
        self.budget.record()
        reply, written = last.reply, sum(len(turn.answer.tokens) for turn in turns)
        ending = "length" if reply.calls else last.answer.stop_reason  # It had no turn left for its answer.
        ids = [*last.prompt], [*map(int, last.answer.tokens)]
        return Answer(reply.content, ending, written, reply.reasoning, *ids, said)

    def most(self, prompt: Sequence[int], params: SamplingParams) -> Usage:
        """The most that `answer` can use."""
        return self.episodes.most(params) if self.episodes else Usage(prefill=len(prompt), sample=params.max_tokens)

    def counted_apart(self) -> Self:
        """The same loaded model with a budget that only counts, for work whose cost the caller has reserved."""
        apart = copy.copy(self)
        apart.budget = Budget(self.budget.price)
        return apart

    def record_earlier(self, usage: Usage) -> None:
        """What a killed command had paid for, but not yet recorded."""
        Budget(self.budget.price, entry=self._new_entry()).charge(usage)

    def spending(self, usage: Usage | None = None) -> dict[str, float | None]:
        """So far, or what `usage` would come to."""
        used = self.budget.used if usage is None else usage
        read = used.prefill + used.cached
        return {"prefill_tokens": read, "sample_tokens": used.sample, "cost_usd": used.cost(self.budget.price)}

    def _paid(self, most: Usage, send: Callable[[], Future[T]], used: Callable[[T], Usage]) -> Future[T]:
        def settle(sent: Future[T]) -> T:
            if (error := sent.exception()) is None:
                self.budget.settle(most, used(sent.result()))
            elif is_refusal(error):  # After any other failure, it may have been generated and billed.
                self.budget.settle(most, Usage())
            return sent.result()

        if not self.budget.hold_within_limit(most):
            raise BudgetError("The budget does not cover this request. Give a higher one.")
        return when_done(send(), settle)

    def _load(self, stack: ExitStack) -> tuple[Client, Session]:
        """On its service or, if that fails, from a checkpoint's downloaded copy on this machine."""
        weights, checkpoint = self.weights, self.weights.checkpoint
        try:
            if checkpoint and checkpoint.expired:
                raise CheckpointNotFoundError("Its weights have expired.")
            client = weights.client(self._services)
            return stack.enter_context(_sampling(client, weights.base_model, weights.sampler_path))
        except (ServiceError, CheckpointNotFoundError, ConfigError) as error:
            folder = checkpoint and downloaded_copy(checkpoint)
            if not folder and (not checkpoint or isinstance(error, ConfigError)):
                raise
            if not folder:
                raise NotDownloadedError(
                    f"{self.name} cannot be loaded on its service, and has no downloaded copy. {error}"
                ) from error
            log.warning("%s Turning to the copy in %s.", error, folder)
            self.budget, self.price_source = Budget(), "the local service is free"
            return stack.enter_context(_from_copy(folder, weights.base_model))


@contextmanager
def _sampling(client: Client, base_model: str, sampler_path: str | None) -> Iterator[tuple[Client, Session]]:
    with Session(client, base_model, lora=None) as session:
        session.create_sampler(sampler_path).result()
        yield client, session


@contextmanager
def _from_copy(folder: Path, base_model: str) -> Iterator[tuple[Client, Session]]:
    require_local_extra()
    from crucible_hydra.local.memory import available_bytes, bytes_to_load
    from crucible_hydra.local.weights import import_adapter

    manifest = read_manifest(folder)
    model = str(folder) if manifest["merged"] else published_name(base_model)
    needed, available = bytes_to_load(model), available_bytes()
    memory = f"about {needed / 1e9:.1f} GB of memory on this machine, which has {available / 1e9:.1f} GB available"
    if needed > available:
        raise CheckpointError(
            f"The copy in {folder} would need {memory}. Serve it on a machine with room:\n  {manifest['vllm']}"
        )
    log.warning("Loading %s, which takes %s.", model, memory)
    with TemporaryDirectory() as scratch, Services(Path(scratch)) as services:
        client = services.local_client(Path(scratch), model)
        path = None if manifest["merged"] else import_adapter(folder, model, Path(scratch))
        with _sampling(client, model, path) as opened:
            yield opened


def _has_player(config: Config) -> bool:
    return isinstance(config.method, RlConfig) and config.method.has_player


def _amended(config: Config, overrides: Sequence[str]) -> Config:
    if not overrides:
        return config
    from crucible_hydra.config.compose import Composer  # Hydra is slow to import.
    from crucible_hydra.config.overrides import key_of, normalize

    keys = [key_of(override) for override in normalize(overrides, sweeping=False)]
    adjustable = (*ADJUSTABLE, *(_EPISODE_KEYS if _has_player(config) else ()))
    allowed = ", ".join(adjustable)
    raise_problems(
        [f"{key} has no effect on answers. These do: {allowed}." for key in keys if not is_under(key, *adjustable)]
    )
    if {"data.prompt_field", "data.prompt_template"} & set(keys):
        config = config.with_values({"data.prompt_field": None, "data.prompt_template": None})
    return Composer().amend(config, overrides)
