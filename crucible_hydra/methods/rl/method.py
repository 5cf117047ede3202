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
from crucible_hydra.errors import ConfigError, DataError, PluginError
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import PASS_AT, Evaluation, pass_names, row_scores, score_means
from crucible_hydra.evaluation.setup import INIT_FROM, Setup
from crucible_hydra.methods.method import loss_problems
from crucible_hydra.methods.rl.batches import GROUPS_SHOWN, Batch, sampling_figures
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import environments_reward
from crucible_hydra.methods.rl.groups import Group, groups_of, idle_cause
from crucible_hydra.methods.rl.losses import BOUNDS, PolicyLoss
from crucible_hydra.methods.rl.on_policy import OnPolicy, frozen_sampler
from crucible_hydra.methods.rl.players import player_of
from crucible_hydra.methods.rl.rewards import Rewards, RewardScores, load_rewards
from crucible_hydra.methods.rl.rollouts import Rollouts, Sampled
from crucible_hydra.methods.rl.traces import Trace, penalize_drift
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Sampler, Session

_REFILL_SEEDS = 2**31
"""Added to the run's seed, which is lower, to draw the rows that refill a batch."""


class Reinforcement(OnPolicy):
    config_class = RlConfig
    directions: ClassVar[Mapping[str, Mode]] = {"reward": "max", "answer_tokens": "min", "cut_off": "min"}

    def __init__(self, setup: Setup, data: PreparedData) -> None:
        super().__init__(setup, data)
        self.settings = settings = RlConfig.of(self.config)
        low, high = BOUNDS[settings.loss]
        self.loss = PolicyLoss(
            settings.loss, low if settings.clip_low is None else settings.clip_low, settings.clip_high or high
        )
        self.updates = settings.updates
        self.rollouts = rollouts_of(setup, settings.group_size, settings.max_tokens, settings.temperature)
        self._spare_batches = data.batches(self.config.trainer.batch_size, self.config.seed + _REFILL_SEEDS, True)
        for evaluator in self.evaluators:
            evaluator.total_steps = self.schedule.total_steps

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        return loss_problems(config, list(BOUNDS)) + RlConfig.of(config).problems(config.trainer.batch_size)

    @classmethod
    def metrics(cls, config: Config) -> list[str]:
        rewards = load_rewards(config, "agent" if RlConfig.of(config).agent else environments_reward(config))
        names = ["reward", *(f"reward/{part.name}" for part in rewards)]
        passes = [metric for name in names for metric in pass_names(name, config.eval.samples).values()]
        return [*cls.directions, *names[1:], *passes]

    @classmethod
    def measuring_keys(cls, config: Config) -> list[str]:
        return [f"method.{key}" for key in ("rewards", "environment", "tools", "agent", "max_turns", "stop")]

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return {"reward": ["method.rewards", *["method.agent"] * bool(RlConfig.of(config).agent)]}

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [INIT_FROM] if config.trainer.init_from and RlConfig.of(config).kl_coef else []

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutRewards(setup, split)

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.setup, self.rollouts, self.data.train)

    def problems(self) -> list[str]:
        return _trial_problems(self.rollouts, self.rewards, self.data.train, self.schedule.total_steps) or [
            f"No reward applies to the set {name}, so its answers would be paid for and teach nothing. Add one to "
            "method.rewards, or take the set out of data.train."
            for name in self.data.train.sets
            if not self.rewards.judging(name)
        ]

    def warnings(self) -> list[str]:
        return self.rewards.warnings() + super().warnings()

    def fingerprints(self) -> dict[str, str]:
        """Not the rewards' code: mending a reward that has stopped the run must not bar its resume."""
        player = self.rollouts.player
        return {"tools": hashlib.sha256(json.dumps(player.schemas).encode()).hexdigest()} if player else {}

    def usages(self, step: int) -> tuple[Usage, Usage]:
        own, *spare = self._rounds(step)
        cases = [*own, *(case for rows in spare for case in rows[: len(own)])]
        sampling, lengths = self.rollouts.longest(cases)
        # Refilling may replace any group, but adds none.
        lengths = sorted(lengths, reverse=True)[: len(lengths) * len(own) // len(cases)]
        reference = Usage(prefill=sum(lengths) + len(lengths) if self.settings.kl_coef else 0)
        scoring = self.rewards.usage(cases) * self.settings.group_size
        return sampling + scoring + reference, self.loss.usage(sum(lengths) - len(lengths))

    def batch(self, session: Session, sampler: Sampler, step: int, tally: Budget) -> Batch:
        """The figures are those of the step's own rows, whatever takes their place."""

        def play(cases: Sequence[Case], first_place: int) -> tuple[Sampled, RewardScores, list[Group]]:
            sampled = self.rollouts.sample(session, sampler, cases, step, tally, first_place)
            scored = self.rewards.score(sampled.groups, step - 1, self.schedule.total_steps, session, tally)
            return sampled, scored, groups_of(sampled, scored, self.settings)

        own, *spare = self._rounds(step)
        sampled, scored, groups = play(own, 0)
        varied, constant = ([group for group in groups if group.is_constant == kind] for kind in (False, True))
        metrics = scored.means() | sampling_figures(sampled.episodes) | {"constant_groups": len(constant) / len(own)}
        metrics |= {"failed_episodes": len(sampled.failures)} if self.rollouts.player else {}
        for number, cases in enumerate(spare, 1):
            if missing := len(own) - len(varied):
                varied += [group for group in play(cases[:missing], number * len(own))[2] if not group.is_constant]
            metrics["refilled_groups"] = len(varied) + len(constant) - len(own)
        kept = [*varied, *constant][: len(own)]
        # The penalty pulls a constant group to the reference too.
        traces = [trace for group in (kept if self.settings.kl_coef else varied) for trace in group.traces()]
        if traces and self.settings.kl_coef:
            metrics["reference_kl"] = self._penalize_drift(session, traces, tally)
        shown = [row for group in kept[:GROUPS_SHOWN] for row in group.rows(step)]
        return Batch(traces, metrics, shown, None if varied else idle_cause(groups, sampled.failures))

    def _penalize_drift(self, session: Session, traces: Sequence[Trace], tally: Budget) -> float:
        # Asking for a sequence's log-probabilities also generates one token.
        tally.charge(Usage(prefill=sum(len(trace.tokens) + 1 for trace in traces)))
        other, sampler = frozen_sampler(self.setup.start, self.setup, session)
        asked = [other.logprobs(trace.ids, sampler=sampler) for trace in traces]
        drifts = [t.logprobs - t.at_sampled(found.result()[1:]) for t, found in zip(traces, asked, strict=True)]
        return penalize_drift(traces, drifts, self.settings.kl_coef)

    def _rounds(self, step: int) -> list[list[Case]]:
        """The step's own rows, and those that each round of refilling draws from."""
        rounds = self.settings.refill_rounds
        spare = [self._spare_batches.rows((step - 1) * rounds + number + 1) for number in range(rounds)]
        return [self.cases(rows) for rows in (self.batches.rows(step), *spare)]


class HeldOutRewards(Evaluator):
    """The rewards of `eval.samples` episodes for each row. The scorers judge the same answers."""

    samples_unscored = True

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._rollouts = rollouts_of(setup, self.samples, self.sampling.max_tokens, self.sampling.temperature)
        self._rewards = Rewards(setup, self._rollouts, split)

    @cached_property
    def generation_usage(self) -> Usage:
        return (
            self._rollouts.longest(self.cases)[0] + self._rewards.usage(self.cases) * self.samples + self.scoring_usage
        )

    def problems(self) -> list[str]:
        return super().problems() + _trial_problems(self._rollouts, self._rewards, self.split, self.total_steps)

    def warnings(self) -> list[str]:
        return super().warnings() + self._rewards.warnings()

    def measures(self, set_name: str, metric: str) -> bool:
        bare = metric.partition(f"/{PASS_AT}")[0]
        parts = [part.name for part in self._rewards.parts if bare in ("reward", f"reward/{part.name}")]
        if not parts:
            return super().measures(set_name, metric)
        return any(name in parts for name in self._rewards.judging(set_name))

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        sampled = self._rollouts.sample(session, sampler, self.cases, 0, tally)
        scored = self._rewards.score(sampled.groups, step, self.total_steps, session, tally)
        columns = scored.columns | {"answer_tokens": [episode.answer_tokens for episode in sampled.episodes]}
        examples, ends = list(self.blanks), accumulate(map(len, sampled.groups))
        for case, group, end in zip(self.cases, sampled.groups, ends, strict=True):
            scores: dict[str, float] = {}
            for name, values in columns.items():
                scores |= row_scores(
                    name, values[end - len(group) : end], 1 if name == "answer_tokens" else self.samples
                )
            examples[case.row] = replace(examples[case.row], scores=scores)
        metrics = scored.means() | score_means(examples)
        metrics |= {"failed_episodes": len(sampled.failures)} if self._rollouts.player else {}
        padded = (
            [episode.reply for episode in group] + [None] * (self.samples - len(group)) for group in sampled.groups
        )
        replies = [reply for group in padded for reply in group]
        return Evaluation(metrics, examples).joined(self.score(session, replies, tally))


def rollouts_of(setup: Setup, group_size: int, max_tokens: int | None, temperature: float) -> Rollouts:
    settings, player = RlConfig.of(setup.config), player_of(setup.config, setup.chat)
    return Rollouts(
        setup,
        group_size,
        max_tokens,
        temperature=temperature,
        stop=settings.stop_texts,
        player=player,
        max_turns=settings.max_turns,
    )


def _trial_problems(rollouts: Rollouts, rewards: Rewards, split: Split, total_steps: int) -> list[str]:
    """Tries the player and each reward on the first row."""
    if (problems := rewards.problems()) or (case := split.case(0)) is None:
        return problems
    try:
        rewards.score([[rollouts.rehearsal(case) for _ in range(2)]], 0, total_steps, None, None)
    except PluginError as error:
        return [f"{error} This was a free trial; the row's columns are: {', '.join(rewards.columns) or 'none'}."]
    except (ConfigError, DataError) as error:
        return [str(error)]
    return []
