"""Samples episodes: one answer each, or turns with an environment's tools."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import Reply, parse_text
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, DataError, ServiceError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import Environment, describe_row, error_text
from crucible_hydra.methods.rl.episodes import Episode, Turn
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.threads import Workers, gather, when_done
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

EPISODES_AT_ONCE = 512

Request = Callable[[Sequence[int], tuple[int, ...], int], Future[list[Turn]]]


class Rollouts:
    """With no top-k or top-p, a token's log-probability at temperature 1 is the policy's own."""

    def __init__(
        self,
        setup: Setup,
        group_size: int,
        max_tokens: int,
        environment: Environment | None = None,
        temperature: float = 1.0,
    ) -> None:
        self._config, self._chat, self.group_size, self.environment = setup.config, setup.chat, group_size, environment
        self._params = SamplingParams(max_tokens, temperature, top_p=1.0, stop=list(self._chat.stop_tokens))

    def longest(self, cases: Sequence[Case]) -> tuple[Usage, int]:
        """The most that sampling these rows can use, and the most sequences that it can give."""
        lengths = [len(case.prompt_tokens) for case in cases]
        if self.environment:  # Nothing but model.max_length bounds what the tools return.
            lengths = [self._config.model.max_length - 1] * (len(cases) * RlConfig.of(self._config).max_turns)
        usage = Usage(prefill=sum(lengths), sample=len(lengths) * self._params.max_tokens)
        return usage * self.group_size, len(lengths) * self.group_size

    def sample(
        self, session: Session, sampler: Sampler, cases: Sequence[Case], step: int, budget: Budget
    ) -> list[list[Episode]]:
        """A group for each case. Even when it raises, the budget has been charged for all that was sent."""
        request = partial(self._request, session, sampler, budget)
        if not self.environment:
            asked = [request(case.prompt_tokens, (step, place), self.group_size) for place, case in enumerate(cases)]
            groups = zip(cases, gather(asked).result(), strict=True)
            return [[_single(case, turn, self._reply(turn, case.tools)) for turn in turns] for case, turns in groups]
        workers, play = Workers("episode", EPISODES_AT_ONCE), partial(self._play, self.environment, request)
        playing = [
            gather([workers.submit(partial(play, case, (step, place, member))) for member in range(self.group_size)])
            for place, case in enumerate(cases)
        ]
        return gather(playing).result()

    def rehearsal(self, case: Case) -> Episode:
        """An episode that no model wrote, to try the environment, the template and the rewards for free."""
        text = case.reference or "An answer."
        tokens = self._chat.prompt_tokens([{"role": "user", "content": text}])
        turn = Turn(case.prompt_tokens, SampledSequence(tokens, [0.0] * len(tokens), "stop"))
        episode = _single(case, turn, parse_text(text))
        if not self.environment:
            return episode
        instance, messages = self.environment.begin(case)
        self._require_tools(messages, self.environment)
        return replace(episode, prompt=messages, environment=instance)

    def _require_tools(self, messages: list[Message], environment: Environment) -> None:
        for name in (tool["function"]["name"] for tool in environment.schemas):
            try:
                prompt = self._chat.prompt_tokens(messages, environment.schemas)
                self._chat.extend(
                    prompt, [], [{"role": "tool", "name": name, "content": "a result"}], environment.schemas
                )
            except DataError:
                prompt = []
            if name not in self._chat.decode(prompt):
                raise ConfigError(
                    f"method.environment has the tool {name}, but this chat template cannot show tools and their "
                    "results. Choose a model that has them, or give model.chat_template=FILE."
                )

    def _request(
        self,
        session: Session,
        sampler: Sampler,
        budget: Budget,
        prompt: Sequence[int],
        place: tuple[int, ...],
        count: int,
    ) -> Future[list[Turn]]:
        """The seed follows from the run's, and from the request's step and place in the batch."""
        seed = int.from_bytes(hashlib.sha256(repr((self._config.seed, *place)).encode()).digest()[:4]) >> 1

        def read(done: Future[list[SampledSequence]]) -> list[Turn]:
            # A request that failed may have been generated in full. Each answer pays for its prompt, to be cautious.
            tokens = count * self._params.max_tokens if done.exception() else sum(len(x.tokens) for x in done.result())
            budget.charge(Usage(prefill=count * len(prompt), sample=tokens))
            if any(x.logprobs is None or len(x.logprobs) != len(x.tokens) for x in done.result()):
                raise ServiceError("The service sampled tokens without their log-probabilities, which training needs.")
            return [Turn(prompt, answer) for answer in done.result()]

        params = replace(self._params, seed=seed)
        return when_done(session.sample(prompt, params, num_samples=count, sampler=sampler), read)

    def _reply(self, turn: Turn, tools: Sequence[object] | None) -> Reply:
        return self._chat.reply(turn.prompt, turn.answer.tokens, tools, finished=turn.answer.stop_reason == "stop")

    def _play(self, environment: Environment, request: Request, case: Case, place: tuple[int, ...]) -> Episode:
        instance, opening = environment.begin(case)
        tools, limit = environment.schemas or case.tools, self._config.model.max_length
        if len(prompt := self._chat.prompt_tokens(opening, tools)) >= limit:
            raise DataError(
                f"With its tools and the text of `reset`, the prompt has {len(prompt):,} tokens {describe_row(case)}. "
                f"Raise model.max_length, which is {limit:,}."
            )
        turns: list[Turn] = []
        completion: list[Message] = []
        while len(prompt) < limit and len(turns) < RlConfig.of(self._config).max_turns:
            turns += request(prompt, (*place, len(turns)), 1).result()
            completion.append((reply := self._reply(turns[-1], tools)).message)
            if not (reply.finished and (reply.calls or reply.errors)):
                break
            results = [
                {"role": "tool", "name": c.name, "content": environment.use(instance, c, case)} for c in reply.calls
            ]
            results += [{"role": "tool", "content": error_text(error)} for error in reply.errors]
            completion += results
            prompt = self._chat.extend(prompt, turns[-1].answer.tokens, results, tools)
        return Episode(case, turns, reply, opening, completion, instance)


def _single(case: Case, turn: Turn, reply: Reply) -> Episode:
    return Episode(case, [turn], reply, case.messages, [reply.message])
