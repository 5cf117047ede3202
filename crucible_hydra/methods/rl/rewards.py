"""Rewards: our scorers, functions written for TRL, verl or verifiers, and the player's own."""

import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np

from crucible_hydra.chat.messages import Message
from crucible_hydra.config.fields import Plugin
from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case, Split
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.evaluation.scorers import BUILT_IN_SCORERS, FAULTS, UNREADABLE, Answer, Scorer, load_scorers
from crucible_hydra.evaluation.sets import AppliedScorer
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.evaluation.user_functions import keeps_thoughts
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import method_host
from crucible_hydra.methods.rl.episodes import Episode, describe_row
from crucible_hydra.methods.rl.instances import call_with_instances
from crucible_hydra.methods.rl.recovery import Instance, retry
from crucible_hydra.methods.rl.rollouts import Rollouts
from crucible_hydra.plugins.calls import GroupScores
from crucible_hydra.plugins.functions import UserFunction
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session

KEY = "method.rewards"
GROUPS_AT_ONCE = 64
OUR_NAMES = {
    *("loss", "perplexity", "grad_norm", "learning_rate", "tokens_per_second", "reward", "advantage", "entropy"),
    *("sampler_kl", "reference_kl", "constant_groups", "refilled_groups", "clipped", "failed_episodes"),
    *("answer_tokens", "cut_off", "step", "row", "prompt", "answer", "tokens"),
    *FAULTS,
    *BUILT_IN_SCORERS,
}
"""Metrics and table columns. What a reward logs under one of these names goes to `logged/<name>`."""

Groups = Sequence[Sequence[Episode]]


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float = 1.0
    source: Scorer | UserFunction | None = None
    """None for the player's own."""


@dataclass
class RewardScores:
    """What the rewards made of some groups. Each list has an entry per episode, None where nothing applied."""

    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)
    logged: dict[str, list[float]] = field(default_factory=dict)
    """What the functions gave to `log_metric`."""
    extras: dict[str, dict[int, str]] = field(default_factory=dict)
    """What they gave to `log_extra`: by column, then by the episode's number."""

    @property
    def columns(self) -> dict[str, list[float | None]]:
        return {"reward": self.totals, **{f"reward/{name}": values for name, values in self.by_name.items()}}

    def row(self, number: int) -> dict[str, Any]:
        figures = {name: values[number] for name, values in self.columns.items()}
        return figures | {name: cells.get(number) for name, cells in sorted(self.extras.items())}

    def means(self) -> dict[str, float]:
        found: dict[str, Sequence[float | None]] = {**self.logged, **self.columns}
        given = {name: [value for value in values if value is not None] for name, values in found.items()}
        return {name: fmean(values) for name, values in given.items() if values}


def load_rewards(config: Config, players_own: str | None) -> list[Reward]:
    parts = [_load(spec, config) for spec in RlConfig.of(config).rewards]
    parts += [Reward(players_own)] if players_own else []
    names = [part.name for part in parts]
    if not names:
        raise ConfigError("method=rl needs a reward. Add 'method.rewards=[exact_match]', or your own module.function.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{KEY}: two rewards are named {twice[0]}. Remove or rename one.")
    return parts


class Rewards:
    """The rewards on one split, for the episodes that `rollouts` samples."""

    def __init__(self, setup: Setup, rollouts: Rollouts, split: Split) -> None:
        config, players_own = setup.config, rollouts.player.rewards_itself if rollouts.player else None
        self._timeout_s, self.parts = config.trainer.plugin_timeout_s, load_rewards(config, players_own)
        self._several_turns = RlConfig.of(config).has_player
        self._says_thinking = bool(re.search(r"""\.thinking\b|['"]thinking['"]""", setup.chat.template))
        cases = split.cases()
        self._taken = {*OUR_NAMES, *split.sets, *(name.rpartition(".")[2] for name in config.eval.scorers)}
        self.columns = list(dict.fromkeys(name for case in cases for name in case.columns))
        """Every function is given all of these, as None for a row that lacks one."""
        self.scorers = {
            part.name: AppliedScorer(part.source.configured(config, rollouts.max_tokens), split, cases, KEY)
            for part in self.parts
            if isinstance(part.source, Scorer)
        }

    def problems(self) -> list[str]:
        return [problem for scorer in self.scorers.values() for problem in scorer.problems()]

    def judging(self, set_name: str) -> list[str]:
        """The names of the rewards that apply to a set."""
        names = [part.name for part in self.parts]
        return [name for name in names if name not in self.scorers or self.scorers[name].judges(set_name)]

    def warnings(self) -> list[str]:
        return [warning for scorer in self.scorers.values() for warning in scorer.warnings()]

    def usage(self, cases: Sequence[Case]) -> Usage:
        """The most that scoring one episode for each case can use."""
        return sum((scorer.usage(cases) for scorer in self.scorers.values()), Usage())

    def score(
        self, groups: Groups, steps_done: int, total_steps: int, session: Session | None, budget: Budget | None
    ) -> RewardScores:
        """With no session, the judge is not asked."""
        scored, episodes = RewardScores(), [episode for group in groups for episode in group]
        state = SimpleNamespace(global_step=steps_done, max_steps=total_steps)
        unjudged: set[int] = set()
        for part in self.parts:
            if scorer := self.scorers.get(part.name):
                scores = scorer.score([*map(_answer_of, episodes)], session, budget)
                scored.by_name[part.name] = list(scores.per_example)
                if UNREADABLE in scores.faults:
                    scored.logged[UNREADABLE] = [len(unjudged := set(scores.faults[UNREADABLE]))]
            elif isinstance(part.source, UserFunction):
                self._call_by_group(part.source, [group for group in groups if group], state, scored)
            elif part.name == "agent":
                scored.by_name[part.name] = _agents_rewards(episodes, alone=len(self.parts) == 1)
            else:
                scored.by_name[part.name] = [episode.transcript.reward for episode in episodes]
        for number in range(len(episodes)):
            weighted = [part.weight * x for part in self.parts if (x := scored.by_name[part.name][number]) is not None]
            # The sum of the other rewards would count an unreadable verdict as 0.
            scored.totals.append(math.fsum(weighted) if weighted and number not in unjudged else None)
        return scored

    def _call_by_group(self, function: UserFunction, groups: Groups, state: object, scored: RewardScores) -> None:
        """One call for each prompt, so that a failure has a row."""
        values = scored.by_name[function.name] = []
        for group, found in zip(groups, self._calls(function, groups, state), strict=True):
            if isinstance(found.values, str) or len(found.values) != len(group):
                raise PluginError(
                    f"The reward {function.name} returned {found.values!s:.120} {describe_row(group[0].case)}. It must "
                    f"return a list with a finite number or None for each of the {len(group)} completions."
                )
            for name, value in found.metrics:
                scored.logged.setdefault(self._free(name), []).append(value)
            for name, cells in found.columns.items():
                scored.extras.setdefault(self._free(name), {}).update(enumerate(cells, len(values)))
            values += found.values

    def _calls(self, function: UserFunction, groups: Groups, state: object) -> Iterator[GroupScores]:
        """Only an async function is called for several groups at once."""

        def call(group: Sequence[Episode]) -> Future[GroupScores]:
            arguments = self._arguments(function, group) | {"trainer_state": state}
            keys = [instance.key for instance in _instances(group)]
            what, where = f"The reward {function.name}", describe_row(group[0].case)
            return function.submit(
                call_with_instances, arguments, keys, what=what, where=where, timeout_s=self._timeout_s
            )

        def result(group: Sequence[Episode], called: Future[GroupScores]) -> GroupScores:
            try:
                return called.result()
            except PluginError as error:
                return retry(lambda: call(group).result(), error, _instances(group))

        at_once = GROUPS_AT_ONCE if function.is_async else 1
        for start in range(0, len(groups), at_once):
            some = groups[start : start + at_once]
            yield from map(result, some, list(map(call, some)))

    def _arguments(self, function: UserFunction, group: Sequence[Episode]) -> dict[str, Any]:
        case = group[0].case
        as_messages = case.conversational or self._several_turns
        completions: list[Any] = [list(map(self._as_in_trl, episode.transcript.completion)) for episode in group]
        for at, reply in enumerate(() if self._several_turns else [episode.reply for episode in group]):
            own = completions[at][0] | {"content": reply.content.removeprefix(reply.begun)}
            completions[at] = [{"role": "assistant", "content": reply.text} if keeps_thoughts(function, reply) else own]
        return {name: [case.columns.get(name)] * len(group) for name in (*self.columns, *case.columns)} | {
            "prompts": [list(episode.transcript.prompt) if as_messages else case.prompt for episode in group],
            "completions": completions if as_messages else [message["content"] for [message] in completions],
            "completion_ids": [_completion_ids(episode) for episode in group],
        }

    def _as_in_trl(self, message: Message) -> Message:
        """TRL gives the reasoning as `thinking` where the template calls it so, as that of gpt-oss does."""
        renamed = self._says_thinking and "reasoning_content" in message
        return message | {"thinking": message["reasoning_content"]} if renamed else message

    def _free(self, name: str) -> str:
        return f"logged/{name}" if name.partition("/")[0] in self._taken else name


def _instances(group: Sequence[Episode]) -> list[Instance]:
    return [episode.transcript.environment for episode in group if episode.transcript.environment]


def _answer_of(episode: Episode) -> Answer:
    turns = episode.transcript.completion
    return replace(Answer.of(episode.case, episode.reply), turns=turns if len(turns) > 1 else ())


def _agents_rewards(episodes: Sequence[Episode], *, alone: bool) -> list[float | None]:
    """An episode that ran out before it gave its reward gets the least, or never ending would go unpunished."""
    given = [episode.transcript.reward for episode in episodes]
    known = [reward for reward in given if reward is not None]
    least = min([0.0, *known]) if known or alone else None
    return [least if reward is None and one.cut_off else reward for one, reward in zip(episodes, given, strict=True)]


def _completion_ids(episode: Episode) -> list[int]:
    """As in TRL, all that follows the first prompt, with the tools' results but for their images."""
    first, last = episode.turns[0], episode.turns[-1]
    return [
        *(token for token in last.prompt[len(first.prompt) :] if token >= 0),
        *np.asarray(last.answer.tokens).tolist(),
    ]


def _load(spec: Plugin, config: Config) -> Reward:
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    weight, name = arguments.pop("weight", 1.0), arguments.get("name")
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
        raise ConfigError(f"{KEY}: the weight of {name} must be a number, not {weight!r}.")
    source: str | UserFunction
    if isinstance(name, str) and "." not in name:
        if len(arguments) > 1:
            raise ConfigError(f"{KEY}: {name} takes only a weight. Write {{name: {name}, weight: 1}}.")
        source = name
    elif _is_for_trl(source := UserFunction.load(arguments, KEY, config.trainer.plugin_timeout_s, method_host(config))):
        return Reward(source.name, weight, source)
    try:
        [scorer] = load_scorers([source])
    except ConfigError as error:
        also = "" if isinstance(source, str) else " A function of (completions, **kwargs) will do too."
        raise ConfigError(str(error).replace("eval.scorers", KEY) + also) from None
    return Reward(scorer.name, weight, scorer)


def _is_for_trl(function: UserFunction) -> bool:
    if function.signature is None:
        return False
    parameters = function.signature.parameters
    only_keywords = all(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return only_keywords or not {"completions", "completion_ids", "environments", "prompts"}.isdisjoint(parameters)
