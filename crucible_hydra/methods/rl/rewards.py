"""Rewards: our scorers, functions written for TRL's GRPOTrainer, and an environment's own `get_reward`."""

import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from crucible_hydra.config.fields import Plugin
from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case, Split
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.evaluation.scorers import BUILT_IN_SCORERS, UNREADABLE, Answer, Scorer, load_scorers
from crucible_hydra.evaluation.sets import AppliedScorer, sets_by_row
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import Environment, describe_row
from crucible_hydra.methods.rl.episodes import Episode
from crucible_hydra.plugins import build_plugin, call_plugin, plugin_name
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import Workers

KEY = "method.rewards"
GROUPS_AT_ONCE = 64
OUR_NAMES = {
    *("loss", "perplexity", "grad_norm", "learning_rate", "tokens_per_second", "reward", "advantage", "entropy"),
    *("sampler_kl", "reference_kl", "constant_groups", "answer_tokens", "cut_off", "step", "row", "prompt", "answer"),
    *("tokens", "invalid_json", "invalid_labels", "invalid_tool_calls", UNREADABLE, *BUILT_IN_SCORERS),
}
"""Metrics and table columns. What a reward logs under one of these names goes to `logged/<name>`."""

Groups = Sequence[Sequence[Episode]]


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    source: Scorer | Callable[..., Any]


@dataclass
class RewardScores:
    """What the rewards made of some groups. Each list has an entry per episode, None where nothing applied."""

    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)
    logged: dict[str, list[float]] = field(default_factory=dict)
    """What the functions gave to `log_metric`."""
    extras: dict[str, dict[int, Any]] = field(default_factory=dict)
    """What they gave to `log_extra`: by column, then by the episode's number."""

    @property
    def columns(self) -> dict[str, list[float | None]]:
        return {"reward": self.totals, **{f"reward/{name}": values for name, values in self.by_name.items()}}

    def means(self) -> dict[str, float]:
        found: dict[str, Sequence[float | None]] = {**self.logged, **self.columns}
        given = {name: [value for value in values if value is not None] for name, values in found.items()}
        return {name: fmean(values) for name, values in given.items() if values}


def load_rewards(config: Config, environment: Environment | None) -> list[Reward]:
    parts = [_load(spec, config) for spec in RlConfig.of(config).rewards]
    if environment and environment.has_reward:
        parts.append(Reward(environment.name, 1.0, _environments_own))
    names = [part.name for part in parts]
    if not names:
        raise ConfigError("method=rl needs a reward. Add 'method.rewards=[exact_match]', or your own module.function.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{KEY}: two rewards are named {twice[0]}. Remove or rename one.")
    return parts


class Rewards:
    """The rewards on one split, for answers of up to `max_tokens`."""

    def __init__(self, config: Config, environment: Environment | None, split: Split, max_tokens: int) -> None:
        self._timeout_s, self.parts = config.trainer.plugin_timeout_s, load_rewards(config, environment)
        cases, sets = split.cases(), sets_by_row(split)
        self._taken = {*OUR_NAMES, *split.sets, *(name.rpartition(".")[2] for name in config.eval.scorers)}
        self.columns = list(dict.fromkeys(name for case in cases for name in case.columns))
        """Every function is given all of these, as None for a row that lacks one."""
        self.scorers = {
            part.name: AppliedScorer(part.source.configured(config, max_tokens), cases, sets, KEY)
            for part in self.parts
            if isinstance(part.source, Scorer)
        }

    def problems(self) -> list[str]:
        return [problem for scorer in self.scorers.values() for problem in scorer.problems()]

    def judges(self, set_name: str) -> bool:
        return any(part.name not in self.scorers or self.scorers[part.name].judges(set_name) for part in self.parts)

    def warnings(self) -> list[str]:
        return [warning for scorer in self.scorers.values() for warning in scorer.warnings()]

    def usage(self, cases: Sequence[Case]) -> Usage:
        """The most that scoring one episode for each case can use."""
        return sum((scorer.usage(cases) for scorer in self.scorers.values()), Usage())

    def score(
        self, groups: Groups, step: int, total_steps: int, session: Session | None, budget: Budget
    ) -> RewardScores:
        """With no session, the judge is not asked."""
        scored, episodes = RewardScores(), [episode for group in groups for episode in group]
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=total_steps)
        unjudged: set[int] = set()
        for part in self.parts:
            if scorer := self.scorers.get(part.name):
                scores = scorer.score([Answer.of(found.case, found.reply) for found in episodes], session, budget)
                scored.by_name[part.name] = list(scores.per_example)
                if UNREADABLE in scores.faults:
                    scored.logged[UNREADABLE] = [len(unjudged := set(scores.faults[UNREADABLE]))]
            else:
                scored.by_name[part.name] = self._call_by_group(part, groups, state, scored)
        for number in range(len(episodes)):
            weighted = [part.weight * x for part in self.parts if (x := scored.by_name[part.name][number]) is not None]
            # The sum of the other rewards would count an unreadable verdict as 0.
            scored.totals.append(math.fsum(weighted) if weighted and number not in unjudged else None)
        return scored

    def _call_by_group(self, part: Reward, groups: Groups, state: object, scored: RewardScores) -> list[float | None]:
        """One call for each prompt, so that a failure has a row. Only async functions run side by side."""
        function: Any = part.source
        calls, first = [], 0
        for group in groups:
            arguments = _arguments(group, self.columns) | {
                "trainer_state": state,
                "log_metric": lambda name, value: scored.logged.setdefault(self._free(name), []).append(float(value)),
                "log_extra": lambda name, values, at=first: scored.extras.setdefault(self._free(name), {}).update(
                    enumerate(values, at)
                ),
            }
            calls.append(partial(self._call, part.name, partial(function, **_accepted(function, arguments)), group))
            first += len(group)
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            workers = Workers("reward", GROUPS_AT_ONCE)
            return [value for future in [workers.submit(call) for call in calls] for value in future.result()]
        with _one_at_a_time:
            return [value for call in calls for value in call()]

    def _free(self, name: object) -> str:
        return f"logged/{name}" if str(name).partition("/")[0] in self._taken else str(name)

    def _call(self, name: str, call: Callable[[], Any], group: Sequence[Episode]) -> list[float | None]:
        what, where = f"The reward {name}", describe_row(group[0].case)
        returned = call_plugin(call, self._timeout_s, what, where)
        try:
            values = [None if value is None else _number(value) for value in returned]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(group):
            raise PluginError(
                f"{what} returned {returned!r:.120} {where}. It must return a list with a finite number or None "
                f"for each of the {len(group)} completions."
            )
        return values


# Evaluation and sampling ahead have threads of their own, and a plain function need not be safe beside itself.
_one_at_a_time = threading.Lock()


async def _environments_own(environments: Sequence[Any]) -> list[Any]:
    import asyncio

    async def reward(environment: Any) -> Any:
        value = await asyncio.to_thread(environment.get_reward)
        return await value if inspect.isawaitable(value) else value

    return list(await asyncio.gather(*map(reward, environments)))


def _number(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def _arguments(group: Sequence[Episode], columns: Sequence[str]) -> dict[str, Any]:
    """Copies, since a function may change what it is given."""
    case = group[0].case
    as_messages = case.conversational or group[0].environment is not None
    arguments = {name: [case.columns.get(name)] * len(group) for name in (*columns, *case.columns)} | {
        "prompts": [list(episode.prompt) if as_messages else case.prompt for episode in group],
        "completions": [_completion(episode, as_messages) for episode in group],
        "completion_ids": [episode.answer_tokens for episode in group],
    }
    environments = {"environments": [episode.environment for episode in group]}
    return deepcopy(arguments) | (environments if group[0].environment is not None else {})


def _completion(episode: Episode, as_messages: bool) -> Any:
    if episode.environment is not None:
        return list(episode.completion)
    return [{"role": "assistant", "content": episode.reply.text}] if as_messages else episode.reply.text


def _accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _load(spec: Plugin, config: Config) -> Reward:
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    weight, name = arguments.pop("weight", 1.0), arguments.get("name")
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
        raise ConfigError(f"{KEY}: the weight of {name} must be a number, not {weight!r}.")
    if isinstance(name, str) and "." not in name and len(arguments) > 1:
        raise ConfigError(f"{KEY}: {name} takes only a weight. Write {{name: {name}, weight: 1}}.")
    function = name if isinstance(name, str) and "." not in name else build_plugin(arguments, KEY, {})
    if callable(function) and _is_for_trl(function):
        return Reward(plugin_name(function), weight, function)
    try:
        [scorer] = load_scorers([function])
    except ConfigError as error:
        also = "" if isinstance(function, str) else " A function of (completions, **kwargs) will do too."
        raise ConfigError(str(error).replace("eval.scorers", KEY) + also) from None
    return Reward(scorer.name, weight, scorer)


def _is_for_trl(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    only_keywords = all(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return only_keywords or not {"completions", "completion_ids", "environments", "prompts"}.isdisjoint(parameters)
