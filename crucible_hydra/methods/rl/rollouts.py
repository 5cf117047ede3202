"""Samples episodes: one answer each, or turns with an environment's tools."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, DataError, ServiceError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.evaluation.tool_calls import parse_tool_calls
from crucible_hydra.methods.rl.environment import Environment, describe_row, error_text
from crucible_hydra.methods.rl.episodes import Episode, Turn
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.threads import Workers
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

EPISODES_AT_ONCE = 512


class Rollouts:
    """With no top-k or top-p, a token's log-probability at temperature 1 is the policy's own."""

    def __init__(self, setup: Setup, group_size: int, max_tokens: int, temperature: float = 1.0) -> None:
        self._config, self._chat, self.group_size = setup.config, setup.chat, group_size
        self._params = SamplingParams(max_tokens, temperature, top_p=1.0, stop=list(self._chat.stop_tokens))
        self.environment = Environment(self._config) if self._config.method.environment else None

    def longest(self, prompt_lengths: Sequence[int]) -> tuple[Usage, int]:
        """The most that sampling these prompts can use, and the most sequences that it can give."""
        if self.environment:  # Nothing but model.max_length bounds what the tools return.
            prompt_lengths = [self._config.model.max_length - 1] * (len(prompt_lengths) * self._config.method.max_turns)
        answers = len(prompt_lengths) * self._params.max_tokens
        return Usage(prefill=sum(prompt_lengths), sample=answers) * self.group_size, len(
            prompt_lengths
        ) * self.group_size

    def sample(self, session: Session, sampler: Sampler, cases: Sequence[Case], step: int) -> list[list[Episode]]:
        """A group for each case. Each request's seed follows from the run's, the step and its place in the batch."""
        if self.environment:
            workers, play = Workers("episode", EPISODES_AT_ONCE), partial(self._play, session, sampler)
            playing = [
                [workers.submit(partial(play, case, (step, place, member))) for member in range(self.group_size)]
                for place, case in enumerate(cases)
            ]
            return [[episode.result() for episode in group] for group in playing]
        asked = [
            self._ask(session, sampler, case.prompt_tokens, (step, place), self.group_size)
            for place, case in enumerate(cases)
        ]
        return [[self._single(case, answer) for answer in _checked(f)] for case, f in zip(cases, asked, strict=True)]

    def rehearsal(self, case: Case) -> Episode:
        """An episode that no model wrote, to try the environment, the template and the rewards for free."""
        text = case.reference or "An answer."
        tokens = self._chat.prompt_tokens([{"role": "user", "content": text}])
        episode = self._single(case, SampledSequence(tokens, [0.0] * len(tokens), "stop"))
        episode = replace(episode, text=text, completion=[{"role": "assistant", "content": text}])
        if not self.environment:
            return episode
        instance, messages = self.environment.begin(case)
        self._require_tools(messages, self.environment.schemas)
        return replace(episode, prompt=messages, environment=instance)

    def _require_tools(self, messages: list[Message], tools: Sequence[Any]) -> None:
        for name in (tool["function"]["name"] for tool in tools):
            exchange = [_calling([(name, {})]), {"role": "tool", "name": name, "content": "a result"}]
            try:
                opening = self._chat.decode(self._chat.prompt_tokens(messages, tools))
                shown = name in opening and "a result" in self._chat.decode(
                    self._chat.prompt_tokens(messages + exchange, tools)
                )
            except DataError:
                shown = False
            if not shown:
                raise ConfigError(
                    f"method.environment has the tool {name}, but this chat template cannot show tools and their "
                    "results. Choose a model that has them, or give model.chat_template=FILE."
                )

    def _ask(
        self, session: Session, sampler: Sampler, prompt: Sequence[int], place: tuple[int, ...], count: int = 1
    ) -> Future[list[SampledSequence]]:
        seed = int.from_bytes(hashlib.sha256(repr((self._config.seed, *place)).encode()).digest()[:4]) >> 1
        return session.sample(prompt, replace(self._params, seed=seed), num_samples=count, sampler=sampler)

    def _single(self, case: Case, answer: SampledSequence) -> Episode:
        text = self._chat.decode_answer(answer.tokens)
        turn = Turn(case.prompt_tokens, answer)
        return Episode(case, [turn], text, case.messages, [{"role": "assistant", "content": text}])

    def _play(self, session: Session, sampler: Sampler, case: Case, place: tuple[int, ...]) -> Episode:
        assert self.environment
        instance, opening = self.environment.begin(case)
        tools, limit = self.environment.schemas or case.tools, self._config.model.max_length
        prompt = rendered = self._chat.prompt_tokens(opening, tools)
        if len(prompt) >= limit:
            raise DataError(
                f"With its tools and the text of `reset`, the prompt has {len(prompt):,} tokens {describe_row(case)}. "
                f"Raise model.max_length, which is {limit:,}."
            )
        turns: list[Turn] = []
        completion: list[Message] = []
        while True:
            [answer] = _checked(self._ask(session, sampler, prompt, (*place, len(turns))))
            turns.append(Turn(prompt, answer))
            text = self._chat.decode_answer(answer.tokens)
            exchange = self._exchange(instance, text, case) if answer.stop_reason == "stop" else []
            completion += exchange or [{"role": "assistant", "content": text}]
            if not exchange or len(turns) == self._config.method.max_turns:
                break
            try:
                earlier, rendered = rendered, self._chat.prompt_tokens(opening + completion, tools)
            except DataError:  # The model wrote a call that the template cannot write back.
                break
            if len(prompt := self._continued(turns[-1], earlier, rendered)) >= limit:
                break
        return Episode(case, turns, text, opening, completion, instance)

    def _exchange(self, instance: Any, text: str, case: Case) -> list[Message]:
        """The answer's calls and their results, or nothing if it calls no tool."""
        assert self.environment
        try:
            calls = parse_tool_calls(text)
        except ValueError as error:
            complaint = error_text(f"The tool call cannot be read: {error}")
            return [{"role": "assistant", "content": text}, {"role": "tool", "content": complaint}]
        results = [
            {"role": "tool", "name": call.name, "content": self.environment.use(instance, call, case)} for call in calls
        ]
        return [_calling([(call.name, self.environment.arguments(call)) for call in calls]), *results] if calls else []

    def _continued(self, last: Turn, earlier: list[int], rendered: list[int]) -> list[int]:
        """The sampled tokens themselves and then the tools' results, unless the template has rewritten the history."""
        ends = (at for at in range(len(earlier), len(rendered)) if rendered[at] in self._chat.stop_tokens)
        if rendered[: len(earlier)] != earlier or (end := next(ends, None)) is None:
            return rendered
        return [*last.prompt, *last.answer.tokens, *rendered[end + 1 :]]


def _calling(calls: Sequence[tuple[str, dict[str, Any]]]) -> Message:
    functions = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": functions}


def _checked(asked: Future[list[SampledSequence]]) -> list[SampledSequence]:
    answers = asked.result()
    if any(answer.logprobs is None or len(answer.logprobs) != len(answer.tokens) for answer in answers):
        raise ServiceError("The service sampled tokens without their log-probabilities, which training needs.")
    return answers
