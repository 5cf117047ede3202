"""What the gateway needs of a model, and how it turns a request into that model's samples."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from crucible_hydra.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.chat.encoder import unpack
from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.template import THINKING_SWITCHES
from crucible_hydra.config.data import MAX_IMAGE_SIDE
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.data.shapes.messages import pictures_in, read_chat
from crucible_hydra.errors import ConfigError, RefusedError
from crucible_hydra.gateway.choices import Choice, Generation
from crucible_hydra.gateway.failures import TooLongError
from crucible_hydra.gateway.requests import ChatCompletion, Completion, NamedTool, TextCompletion
from crucible_hydra.tinker.values import SampledSequence, SamplingParams, TopLogprobs

T = TypeVar("T")
OnToken = Callable[[int, int], None]
"""Takes an answer's index and its next token."""

BYTES_PER_TOKEN = 256
"""More than any token takes in JSON. A longer prompt is refused without the seconds that tokenizing it would take."""


class Completer(ABC):
    """What answers the requests for one model."""

    max_image_side = MAX_IMAGE_SIDE

    def __init__(self, name: str, config: ModelConfig, context: int) -> None:
        self.name, self.config, self.context = name, config, context

    @abstractmethod
    async def complete_chat(self, body: ChatCompletion, generation: Generation) -> None:
        """Puts the answers into `generation`. It is cancelled if the client leaves."""

    @abstractmethod
    async def complete_text(self, body: TextCompletion, generation: Generation) -> None: ...

    def chat_of(self, body: ChatCompletion) -> tuple[list[Message], list[Any] | None]:
        """Sampling cannot be constrained, so `tool_choice: none` keeps the tools out of the prompt."""
        offered = None if body.tool_choice == "none" else body.tools
        messages, tools = read_chat(body.messages, offered, self.max_image_side)
        if body.return_token_ids and pictures_in(messages):
            raise RefusedError("A picture has no token ids. Remove return_token_ids.")
        return messages, tools

    def chat_format(self, body: ChatCompletion) -> ChatFormat:
        """The run's, with the request's template arguments on top."""
        arguments = dict(body.chat_template_kwargs)
        if body.reasoning_effort is not None:
            arguments |= _effort_arguments(cached_format(self.config), body.reasoning_effort)
        try:
            changed = {"template_args": self.config.template_args | arguments}
            return cached_format(self.config.model_copy(update=changed) if arguments else self.config)
        except ConfigError as error:
            raise RefusedError(str(error).replace("model.template_args", "chat_template_kwargs")) from error

    def check_size(self, size: int) -> None:
        if size > self.context * BYTES_PER_TOKEN:
            raise TooLongError(f"The prompt is far longer than the context of {self.context} tokens. Shorten it.")


class ServedModel(Completer):
    """Answers each request by itself, from a sampler."""

    def __init__(self, name: str, config: ModelConfig, context: int, longest_answer: int | None = None) -> None:
        """`longest_answer` is for a chat that sets no `max_tokens`. Without it, an answer may fill the context."""
        super().__init__(name, config, context)
        self.longest_answer = longest_answer

    @abstractmethod
    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, count: int, on_token: OnToken | None
    ) -> Sequence[SampledSequence]:
        """A sampler that cannot stream never calls `on_token`."""

    @abstractmethod
    async def score(self, tokens: Sequence[int], alternatives: int) -> TopLogprobs: ...

    def prepared(self, messages: list[Message]) -> list[Message]:
        """The messages as this model's run would have written them."""
        return messages

    async def complete_chat(self, body: ChatCompletion, generation: Generation) -> None:
        def write() -> Choice:
            chat, (messages, tools) = self.chat_format(body), self.chat_of(body)
            prompt = chat.prompt_tokens(self.prepared(messages), tools, continue_last=body.continue_final_message)
            return blank_choice(body, chat, prompt, tools)

        blank = await asyncio.to_thread(write)  # Loading and tokenizing would hold up other requests.
        await self._generate(body, [blank], generation, body.top_logprobs or None)

    async def complete_text(self, body: TextCompletion, generation: Generation) -> None:
        def write() -> list[Choice]:
            chat = cached_format(self.config)
            prompts = [_text_tokens(chat, one) if isinstance(one, str) else one for one in body.prompts]
            return [Choice(chat, prompt, body.stop_texts) for prompt in prompts]

        self.check_size(max(map(len, body.prompts)))
        await self._generate(
            body, await asyncio.to_thread(write), generation, body.logprobs if body.echo else body.logprobs or None
        )

    async def _generate(
        self, body: Completion, blanks: Sequence[Choice], generation: Generation, alternatives: int | None
    ) -> None:
        """With `alternatives`, each finished sequence is also scored. Nothing is sent unless every prompt fits."""
        rooms = [self._room(blank, scored=alternatives is not None) for blank in blanks]
        groups = [[replace(blank, tokens=[]) for _ in range(body.n)] for blank in blanks]

        async def fill(choices: list[Choice], room: int) -> None:
            first, asked = choices[0], self.longest_answer if body.longest is None else body.longest
            longest, stops = room if asked is None else min(asked, room), stops_of(first)
            params = SamplingParams(longest, body.temperature, body.top_p, body.top_k, body.seed, stops)
            on_token = partial(generation.note, choices) if body.stream else None
            nothing = [SampledSequence([], [], "length")] * body.n
            answers = await self.sample(first.prompt, params, body.n, on_token) if longest else nothing
            await _together(map(finish, choices, answers))

        async def finish(choice: Choice, answer: SampledSequence) -> None:
            if alternatives is not None:
                choice.scores = await self.score([*choice.prompt, *answer.tokens], alternatives)
            choice.finish(answer)
            generation.changed.set()

        for choices in groups:
            generation.add(choices)
        await _together(map(fill, groups, rooms))

    def _room(self, blank: Choice, *, scored: bool) -> int:
        longest = self.context - 1 - scored  # Scoring a sequence samples one more token.
        if not blank.prompt:
            raise RefusedError("The prompt is empty. Send at least one token.")
        if len(blank.prompt) > longest:
            raise TooLongError(
                f"The prompt has {len(blank.prompt)} tokens, but the model's context has room for {longest}. "
                "Shorten it."
            )
        return longest + 1 - len(blank.prompt)


class Models(ABC):
    """The models at one address. `key` is the request's API key."""

    @abstractmethod
    def listing(self, key: str) -> Mapping[str, float]:
        """When each was created, by its name."""

    @abstractmethod
    async def find(self, name: str, key: str) -> Completer: ...


def blank_choice(body: ChatCompletion, chat: ChatFormat, prompt: list[int], tools: list[Any] | None) -> Choice:
    """Where `tool_choice` demands a call, the prompt goes on with the start of one."""
    if body.tool_choice not in ("auto", "none"):
        names = [tool["function"]["name"] for tool in tools or ()]
        wanted = [body.tool_choice.function.name] if isinstance(body.tool_choice, NamedTool) else names
        if not set(wanted) & set(names):
            raise RefusedError(f"tool_choice demands a tool that is not in tools, which has: {names}.")
        prompt = chat.begin_call(prompt, wanted[0] if len(wanted) == 1 else None)
    return Choice(chat, prompt, body.stop_texts, tools, None if body.parallel_tool_calls else 1)


def stops_of(choice: Choice) -> list[int] | list[str]:
    """Tinker takes stop tokens or stop texts, but not both."""
    if not choice.stop_texts:
        return list(choice.chat.stop_tokens)
    return [*choice.stop_texts, *(choice.chat.decode([token]) for token in choice.chat.stop_tokens)]


def cached_format(config: ModelConfig) -> ChatFormat:
    return _format_of(config.model_dump_json())


async def result_of(future: Future[T]) -> T:
    """A request that was sent runs to its end and is paid for, even if nobody waits for it any more."""
    return await asyncio.shield(asyncio.wrap_future(future))


@lru_cache(maxsize=16)
def _format_of(config: str) -> ChatFormat:
    return load_chat_format(ModelConfig.model_validate_json(config))


def _effort_arguments(chat: ChatFormat, effort: str) -> dict[str, Any]:
    if effort == "none" and (switches := [name for name in THINKING_SWITCHES if name in chat.variables]):
        return dict.fromkeys(switches, False)
    if "reasoning_effort" not in chat.variables:
        raise RefusedError(f"This model's chat template has no reasoning_effort of {effort!r:.40}. Remove it.")
    return {"reasoning_effort": effort}


def _text_tokens(chat: ChatFormat, text: str) -> list[int]:
    """As training writes the start of a text row: control tokens that the text spells stay text."""
    return unpack(chat.encoder.encode(chat.start_of_text + chat.encoder.escape(text, [])))


async def _together(work: Iterable[Awaitable[None]]) -> None:
    """The first failure ends the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
