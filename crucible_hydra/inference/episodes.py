"""Answers from a checkpoint that was trained with tools or an agent, which play a whole episode as in evaluation."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Policy, Transcript, Turn
from crucible_hydra.methods.rl.players import player_of
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.threads import transform
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

Submit = Callable[[Sequence[int], SamplingParams], Future[SampledSequence]]


class Episodes:
    def __init__(self, config: Config, chat: ChatFormat) -> None:
        self._chat, self.max_length, self._max_turns = chat, config.model.max_length, RlConfig.of(config).max_turns
        try:
            player = player_of(config, chat, in_use=True)
        except ConfigError as error:
            error.add_note("Its run was trained with that code, which answers need too. `serve` needs none of it.")
            raise
        assert player is not None
        self._player = player

    def most(self, params: SamplingParams) -> Usage:
        return Usage(prefill=self.max_length - 1, sample=params.max_tokens) * self._max_turns

    def play(self, case: Case, submit: Submit, params: SamplingParams) -> tuple[list[Turn], Transcript]:
        """Raises PluginError if the user's code fails."""

        def send(prompt: Sequence[int], settings: SamplingParams) -> Future[list[SampledSequence]]:
            return transform(submit(prompt, settings), lambda answer: [answer])

        seed = None if params.seed is None else (params.seed,)
        policy = Policy(self._chat, send, params, self._max_turns, self.max_length, seed)
        try:
            transcript = self._player.play(case, policy)
        except ConfigError as error:  # This prompt is too long, but the next may not be.
            raise PluginError(str(error)) from error
        finally:
            turns = [asked.result() for asked in policy.close()]
        if not turns:
            raise PluginError("The model was never asked.")
        return turns, transcript
