"""`method=rl`. A token's advantage is its episode's reward less the mean of the episode's group."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prepare import PreparedData
from crucible_hydra.data.split import Case, Split
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.setup import INIT_FROM, Setup
from crucible_hydra.methods.method import loss_problems
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import environment_of
from crucible_hydra.methods.rl.episodes import Episode, centred, penalize_drift, traces_of
from crucible_hydra.methods.rl.losses import CLIPPING
from crucible_hydra.methods.rl.on_policy import (
    GROUPS_SHOWN,
    Batch,
    OnPolicy,
    answer_figures,
    drifts_from,
    reading_tokens,
    shown_row,
)
from crucible_hydra.methods.rl.rewards import Rewards, load_rewards
from crucible_hydra.methods.rl.rollouts import Rollouts
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session


class Reinforcement(OnPolicy):
    config_class = RlConfig
    directions: ClassVar[Mapping[str, Mode]] = {"reward": "max", "answer_tokens": "min", "cut_off": "min"}

    def __init__(self, setup: Setup, data: PreparedData) -> None:
        super().__init__(setup, data)
        self.settings = settings = RlConfig.of(self.config)
        self.loss = settings.loss
        self.rollouts = Rollouts(setup, settings.group_size, settings.max_tokens, environment_of(self.config))

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        settings, problems = RlConfig.of(config), loss_problems(config, list(CLIPPING))
        if settings.group_size < 2:
            problems.append("A group of one has nothing to compare. Set method.group_size to 2 or more.")
        if settings.environment is None and settings.max_turns != RlConfig().max_turns:
            problems.append("method.max_turns has no effect without method.environment. Remove it.")
        return problems

    @classmethod
    def metrics(cls, config: Config) -> list[str]:
        rewards = load_rewards(config, environment_of(config))
        return [*cls.directions, *(f"reward/{part.name}" for part in rewards)]

    @classmethod
    def measuring_keys(cls, config: Config) -> list[str]:
        return ["method.rewards", "method.environment", "method.max_turns"]

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return {"reward": ["method.rewards"]}

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [INIT_FROM] if config.trainer.init_from and RlConfig.of(config).kl_coef else []

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutRewards(setup, split)

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.config, self.rollouts.environment, self.data.train, self.settings.max_tokens)

    def problems(self) -> list[str]:
        return _trial_problems(self.rollouts, self.rewards, self.data.train) or [
            f"No reward applies to the set {name}, so its answers would be paid for and teach nothing. Add one to "
            "method.rewards, or take the set out of data.train."
            for name in self.data.train.sets
            if not self.rewards.judges(name)
        ]

    def warnings(self) -> list[str]:
        return self.rewards.warnings() + super().warnings()

    def fingerprints(self) -> dict[str, str]:
        """Not the rewards' code: mending a reward that has stopped the run must not bar its resume."""
        environment = self.rollouts.environment
        return {"tools": hashlib.sha256(json.dumps(environment.schemas).encode()).hexdigest()} if environment else {}

    def scoring_usage(self, cases: Sequence[Case], tokens: int) -> Usage:
        scoring = self.rewards.usage(cases) * self.rollouts.group_size
        return scoring + Usage(prefill=tokens if self.settings.kl_coef else 0)

    def score(self, session: Session, groups: Sequence[Sequence[Episode]], step: int, budget: Budget) -> Batch:
        scored = self.rewards.score(groups, step, self.schedule.total_steps, session, budget)
        episodes = [episode for group in groups for episode in group]
        spans = [range(end - len(group), end) for group, end in zip(groups, accumulate(map(len, groups)), strict=True)]
        advantages = [advantage for span in spans for advantage in centred([scored.totals[at] for at in span])]
        traces = [t for e, x in zip(episodes, advantages, strict=True) if x is not None for t in traces_of(e, x)]
        constant = [all(advantages[at] is None for at in span) for span in spans]
        metrics = scored.means() | {"constant_groups": sum(constant) / len(spans)}
        if traces and (coefficient := self.settings.kl_coef):
            budget.charge(Usage(prefill=reading_tokens(traces)))
            drifts = drifts_from(self.setup.start, self.setup, session, traces)
            metrics["reference_kl"] = penalize_drift(traces, drifts, coefficient)
        telling_first = [spans[place] for place in sorted(range(len(spans)), key=constant.__getitem__)]
        shown = [
            shown_row(
                step,
                episodes[at],
                {name: values[at] for name, values in (scored.columns | {"advantage": advantages}).items()}
                | {name: None if at not in cells else str(cells[at]) for name, cells in sorted(scored.extras.items())},
            )
            for span in telling_first[:GROUPS_SHOWN]
            for at in span
        ]
        return Batch(traces, metrics, shown)


class HeldOutRewards(Evaluator):
    """One greedy episode for each row. The scorers judge the same answers."""

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._rollouts = Rollouts(setup, 1, self.config.eval.max_tokens, environment_of(self.config), temperature=0.0)
        self._rewards = Rewards(self.config, self._rollouts.environment, split, self.config.eval.max_tokens)

    @cached_property
    def generation_usage(self) -> Usage:
        sampling = self._rollouts.longest(self.cases)[0]
        return sampling + self._rewards.usage(self.cases) + self.scoring_usage

    def problems(self) -> list[str]:
        return super().problems() + _trial_problems(self._rollouts, self._rewards, self.split)

    def warnings(self) -> list[str]:
        return super().warnings() + self._rewards.warnings()

    def measures(self, set_name: str, metric: str) -> bool:
        parts = [part.name for part in self._rewards.parts if metric in ("reward", f"reward/{part.name}")]
        judging = (name not in self._rewards.scorers or self._rewards.scorers[name].judges(set_name) for name in parts)
        return any(judging) if parts else super().measures(set_name, metric)

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        groups = self._rollouts.sample(session, sampler, self.cases, 0, tally)
        episodes, scored = [episode for [episode] in groups], self._rewards.score(groups, 0, 1, session, tally)
        examples = []
        for at, (blank, episode) in enumerate(zip(self.blanks, episodes, strict=True)):
            scores = {name: value for name, values in scored.columns.items() if (value := values[at]) is not None}
            examples.append(replace(blank, scores=scores | {"answer_tokens": len(episode.answer_tokens)}))
        rewarded = Evaluation(scored.means() | answer_figures(episodes), examples)
        return rewarded.joined(self.score(session, [episode.reply for episode in episodes], tally))


def _trial_problems(rollouts: Rollouts, rewards: Rewards, split: Split) -> list[str]:
    """Tries the environment and each reward on the first row."""
    if (problems := rewards.problems()) or (case := split.case(0)) is None:
        return problems
    try:
        rewards.score([[rollouts.rehearsal(case) for _ in range(2)]], 0, 1, None, Budget())
    except PluginError as error:
        return [f"{error} This was a free trial; the row's columns are: {', '.join(rewards.columns) or 'none'}."]
    except ConfigError as error:
        return [str(error)]
    return []
