"""`method=distill`. The student samples, and each token's advantage is how much likelier the teacher finds it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.fields import Incidental, Mode, NonNegative, Text
from crucible_hydra.config.rates import Rates
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prepare import PreparedData
from crucible_hydra.data.split import Case, Split
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.config import OnPolicyConfig
from crucible_hydra.methods.rl.episodes import Episode, Trace, traces_of
from crucible_hydra.methods.rl.on_policy import GROUPS_SHOWN, Batch, OnPolicy, drifts_from, reading_tokens, shown_row
from crucible_hydra.methods.rl.rollouts import Rollouts
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import HOSTED_PRICES, Price, Usage, price_of
from crucible_hydra.tinker.session import Sampler, Session

TEACHER = "method.teacher"


class DistillConfig(OnPolicyConfig):
    rates = Rates(large=1e-4, small=3e-4)

    teacher: Text[str | None] = None
    """A model's name, or a checkpoint on the same service."""
    teacher_price: Incidental[NonNegative | None] = None
    """USD per million tokens that the teacher reads. Null is its prefill price."""


class Distillation(OnPolicy):
    config_class = DistillConfig
    directions: ClassVar[Mapping[str, Mode]] = {"kl": "min"}

    def __init__(self, setup: Setup, data: PreparedData) -> None:
        super().__init__(setup, data)
        self.rollouts = Rollouts(
            setup, DistillConfig.of(self.config).group_size, DistillConfig.of(self.config).max_tokens
        )

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        missing = "method=distill needs a teacher. Add method.teacher=NAME, with a model's name or a checkpoint."
        return [] if DistillConfig.of(config).teacher else [missing]

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [TEACHER] if DistillConfig.of(config).teacher else []

    @classmethod
    def measuring_keys(cls, config: Config) -> list[str]:
        return [TEACHER]

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return {"kl": [TEACHER]}

    @classmethod
    def price(cls, config: Config, weights: Mapping[str, Weights]) -> Price:
        given, listed = DistillConfig.of(config).teacher_price, price_of(config, weights[TEACHER].base_model).prefill
        return price_of(config).model_copy(update={"teacher": listed if given is None else given})

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutDivergence(setup, split)

    def problems(self) -> list[str]:
        config, teacher = self.config, self.setup.weights[TEACHER]
        problems = [] if teacher.base_model == config.model.name else _tokenizer_problems(config, teacher.base_model)
        if teacher.is_untuned and teacher.base_model == config.model.name and not config.trainer.init_from:
            problems.append(f"{TEACHER} is the student itself. Name a stronger model, or a checkpoint.")
        if (
            config.service.kind == "local"
            and teacher.base_model in HOSTED_PRICES
            and not config.service.allow_large_model
        ):
            problems.append(
                f"The teacher {teacher.base_model} has billions of parameters. Add service=tinker, or force the local "
                "service to load it with service.allow_large_model=true."
            )
        if (config.trainer.budget_usd or config.sweep.budget_usd) and self.price(
            config, {TEACHER: teacher}
        ).teacher is None:
            problems.append("A budget needs the teacher's price. Set method.teacher_price, in USD per million tokens.")
        return problems

    def scoring_usage(self, cases: Sequence[Case], tokens: int) -> Usage:
        return Usage(teacher=tokens)

    def score(self, session: Session, groups: Sequence[Sequence[Episode]], step: int, budget: Budget) -> Batch:
        episodes = [episode for group in groups for episode in group if episode.answer_tokens]
        traces = _teacher_advantages(self.setup, session, episodes, budget)
        shown = zip(episodes[: GROUPS_SHOWN * self.rollouts.group_size], traces, strict=False)
        return Batch(traces, _kl(traces), [shown_row(step, episode, _kl([trace])) for episode, trace in shown])


class HeldOutDivergence(Evaluator):
    """One sample for each row, with the same seeds every time. The scorers get greedy answers of their own."""

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._setup, self._rollouts = setup, Rollouts(setup, 1, self.config.eval.max_tokens)

    @cached_property
    def generation_usage(self) -> Usage:
        sampling, sequences = self._rollouts.longest(self.cases)
        return super().generation_usage + sampling + Usage(teacher=sampling.prefill + sampling.sample + sequences)

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        examples = list(self.blanks)
        groups = self._rollouts.sample(session, sampler, self.cases, 0, tally)
        episodes = [episode for [episode] in groups if episode.answer_tokens]
        traces = _teacher_advantages(self._setup, session, episodes, tally)
        for episode, trace in zip(episodes, traces, strict=True):
            blank = replace(examples[episode.case.row], answer=episode.reply.text, cut_off=episode.cut_off)
            examples[episode.case.row] = replace(blank, tokens=len(trace.sampled), scores=_kl([trace]))
        evaluation = Evaluation(_kl(traces), examples)
        return evaluation.joined(super().generate(session, sampler, tally, step)) if self.scorers else evaluation


def _teacher_advantages(setup: Setup, session: Session, episodes: Sequence[Episode], budget: Budget) -> list[Trace]:
    traces = [trace for episode in episodes for trace in traces_of(episode)]
    budget.charge(Usage(teacher=reading_tokens(traces)))
    for trace, drift in zip(traces, drifts_from(setup.weights[TEACHER], setup, session, traces), strict=True):
        trace.advantages = (-drift).tolist()
    return traces


def _kl(traces: Sequence[Trace]) -> dict[str, float]:
    return {"kl": -float(np.concatenate([trace.advantages for trace in traces]).mean())} if traces else {}


def _tokenizer_problems(config: Config, teacher: str) -> list[str]:
    """The teacher reads the student's token ids, so each must mean the same to both."""
    theirs = load_model_files(teacher, TEACHER).tokenizer.get_vocab()
    own = load_model_files(config.model.tokenizer or config.model.name).tokenizer.get_vocab()
    if differing := sorted((index, token) for token, index in own.items() if theirs.get(token) != index):
        return [
            f"The teacher {teacher} has another tokenizer than {config.model.name}: {len(differing):,} tokens differ, "
            f"such as {differing[0][1]!r}. Choose a teacher of the student's family."
        ]
    return []
