"""Samples a group of episodes for each row, and charges for every request that was sent."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from dataclasses import dataclass
from functools import partial

from crucible_hydra.chat.reply import parse_text
from crucible_hydra.data.split import Case
from crucible_hydra.errors import PluginError, ServiceError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.episodes import (
    Episode,
    Player,
    Policy,
    Transcript,
    Turn,
    describe_row,
    with_stop_texts,
)
from crucible_hydra.plugins.host import PluginInterruptedError
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session
from crucible_hydra.tinker.threads import Workers, when_done
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

EPISODES_AT_ONCE = 512
MOST_FAILED = 0.25
"""The share of a batch's episodes that may fail. One whole group always may."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampled:
    groups: list[list[Episode]]
    """One for each row, without the episodes that failed."""
    failures: list[str]

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]


class Rollouts:
    """Samples groups of episodes, with no top-k or top-p, so log-probabilities at temperature 1 are the policy's."""

    def __init__(
        self,
        setup: Setup,
        group_size: int,
        max_tokens: int | None,
        *,
        temperature: float = 1.0,
        stop: Sequence[str] = (),
        player: Player | None = None,
        max_turns: int = 1,
    ) -> None:
        """Without a player, an episode is one answer."""
        self._config, self._chat, self.group_size, self.player = setup.config, setup.chat, group_size, player
        self.max_tokens = self._chat.max_tokens(max_tokens)
        params = SamplingParams(self.max_tokens, temperature, top_p=1.0, stop=list(self._chat.stop_tokens))
        self._params, self._max_turns = with_stop_texts(params, self._chat, stop), max_turns if player else 1
        self._warned = False

    def longest(self, cases: Sequence[Case]) -> tuple[Usage, list[int]]:
        """The most that sampling these rows can use, and the longest sequences that it can give."""
        prompts, answer = [len(case.prompt_tokens) for case in cases] * self.group_size, self._params.max_tokens
        if self.player:  # Nothing but model.max_length bounds what the tools return.
            prompts = [self._config.model.max_length - 1] * (len(prompts) * self._max_turns)
        usage = Usage(prefill=sum(prompts), sample=len(prompts) * answer)
        turns_joined = self._max_turns if self.player and self.player.extends_sampled_ids else 1
        return usage, [length + answer for length in prompts[::turns_joined]]

    def sample(
        self, session: Session, sampler: Sampler, cases: Sequence[Case], step: int, budget: Budget, first_place: int = 0
    ) -> Sampled:
        """An episode's seeds follow from the run's, the step and its place in the batch.

        Each answer has a request of its own, since the hosted service is reported to repeat itself within one.
        """
        send, length = partial(_send, session, sampler, budget), self._config.model.max_length if self.player else None
        new_policy = partial(Policy, self._chat, send, self._params, self._max_turns, length)
        episodes = [
            (case, new_policy((self._config.seed, step, place, member)))
            for place, case in enumerate(cases, first_place)
            for member in range(self.group_size)
        ]
        try:
            outcomes = self._play(self.player, episodes) if self.player else _answer(episodes)
        finally:
            wait([asked for _, policy in episodes for asked in policy.close()])
        found = [_finished(*episode, outcome) for episode, outcome in zip(episodes, outcomes, strict=True)]
        groups = [found[start : start + self.group_size] for start in range(0, len(found), self.group_size)]
        failures = [one for one in found if isinstance(one, str)]
        self._tolerate(failures, len(found))
        if failures and not self._warned:
            self._warned = True
            log.warning("%s Such episodes are left out, and counted as failed_episodes.", failures[0])
        return Sampled([[one for one in group if isinstance(one, Episode)] for group in groups], failures)

    def rehearsal(self, case: Case) -> Episode:
        """An episode that no model wrote, to try the player, the template and the rewards for free."""
        reply = parse_text(case.reference or "An answer.")
        tokens = self._chat.prompt_tokens([{"role": "user", "content": reply.text}])
        turn = Turn(case.prompt_tokens, SampledSequence(tokens, [0.0] * len(tokens), "stop"), reply)
        transcript = self.player.rehearse(case, reply) if self.player else Transcript(case.messages, [reply.message])
        return Episode(case, [turn], transcript)

    def _play(self, player: Player, episodes: Sequence[tuple[Case, Policy]]) -> Sequence[Transcript | str]:
        """For each episode its transcript, or why it failed."""

        def play(case: Case, policy: Policy) -> Transcript | str:
            try:
                return "The batch was given up." if policy.closed else player.play(case, policy)
            except PluginInterruptedError:
                raise
            except PluginError as error:
                return str(error)

        workers, failures = Workers("episode", EPISODES_AT_ONCE), []
        playing = [workers.submit(partial(play, *episode)) for episode in episodes]
        for done in as_completed(playing):
            if isinstance(outcome := done.result(), str):
                failures.append(outcome)
                self._tolerate(failures, len(episodes))
        return [done.result() for done in playing]

    def _tolerate(self, failures: Sequence[str], episodes: int) -> None:
        if len(failures) > max(self.group_size, MOST_FAILED * episodes):
            raise PluginError(
                f"Too many episodes failed: at least {len(failures)} of {episodes}. The first: {failures[0]}"
            )


def _answer(episodes: Sequence[tuple[Case, Policy]]) -> Sequence[Transcript | str]:
    asked = [policy.sample(case.prompt_tokens, case.tools) for case, policy in episodes]
    replies = zip(episodes, (turn.result().reply for turn in asked), strict=True)
    return [Transcript(case.messages, [reply.message]) for (case, _), reply in replies]


def _finished(case: Case, policy: Policy, outcome: Transcript | str) -> Episode | str:
    turns = [asked.result() for asked in policy.asked]  # Raises a failure of the service that a player has swallowed.
    if isinstance(outcome, str):
        return outcome
    if not turns:
        return f"The model was never asked {describe_row(case)}."
    return Episode(case, turns, outcome, policy.ran_out or not turns[-1].reply.finished)


def _send(
    session: Session, sampler: Sampler, budget: Budget, prompt: Sequence[int], params: SamplingParams
) -> Future[list[SampledSequence]]:
    def read(done: Future[list[SampledSequence]]) -> list[SampledSequence]:
        if done.exception():  # It may have been generated in full.
            budget.charge(Usage(prefill=len(prompt), sample=params.max_tokens))
        [answer] = done.result()
        budget.charge(Usage.of_sample(len(prompt), answer))
        if answer.logprobs is None or len(answer.logprobs) != len(answer.tokens):
            raise ServiceError("The service sampled tokens without their log-probabilities, which training needs.")
        return [answer]

    return when_done(session.sample(prompt, params, sampler=sampler), read)
