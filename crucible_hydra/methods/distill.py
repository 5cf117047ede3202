"""`method=distill`. The student samples, and each token's advantage is how much likelier the teacher finds it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from crucible_hydra.chat.images import image_layout
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prepare import PreparedData
from crucible_hydra.data.split import Split
from crucible_hydra.errors import ConfigError
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.batches import GROUPS_SHOWN, Batch, sampling_figures, shown_row
from crucible_hydra.methods.rl.losses import TopTokensLoss
from crucible_hydra.methods.rl.on_policy import OnPolicy
from crucible_hydra.methods.rl.rollouts import Rollouts
from crucible_hydra.methods.rl.teacher import TEACHER, TEMPLATE, DistillConfig, Teacher
from crucible_hydra.methods.rl.traces import Trace
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import HOSTED_PRICES, Price, Usage, price_of
from crucible_hydra.tinker.session import Sampler, Session


class Distillation(OnPolicy):
    config_class = DistillConfig
    directions: ClassVar[Mapping[str, Mode]] = {"kl": "min"}

    def __init__(self, setup: Setup, data: PreparedData) -> None:
        super().__init__(setup, data)
        self.settings = DistillConfig.of(self.config)
        self.rollouts = Rollouts(setup, self.settings.group_size, self.settings.max_tokens)
        self.teacher = Teacher(setup)
        if self.settings.top_k:
            self.loss = TopTokensLoss()

    @classmethod
    def setting_problems(cls, config: Config) -> list[str]:
        missing = "method=distill needs a teacher. Add method.teacher=NAME, with a model's name or a checkpoint."
        return [] if DistillConfig.of(config).teacher else [missing]

    @classmethod
    def weight_keys(cls, config: Config) -> list[str]:
        return [TEACHER] if DistillConfig.of(config).teacher else []

    @classmethod
    def measuring_keys(cls, config: Config) -> list[str]:
        return [TEACHER, "method.teacher_system", TEMPLATE]

    @classmethod
    def scale_keys(cls, config: Config) -> Mapping[str, Sequence[str]]:
        return {"kl": cls.measuring_keys(config) if DistillConfig.of(config).has_own_prompt else [TEACHER]}

    @classmethod
    def price(cls, config: Config, weights: Mapping[str, Weights]) -> Price:
        given, listed = DistillConfig.of(config).teacher_price, price_of(config, weights[TEACHER].base_model).prefill
        return price_of(config).model_copy(update={"teacher": listed if given is None else given})

    @classmethod
    def evaluator(cls, setup: Setup, split: Split) -> Evaluator:
        return HeldOutDivergence(setup, split)

    def problems(self) -> list[str]:
        config, teacher = self.config, self.setup.weights[TEACHER]
        problems = []
        if teacher.base_model != config.model.name:
            problems += _tokenizer_problems(config, teacher.base_model) or self._picture_problems(teacher.base_model)
        problems += self.teacher.problems(self.data.train.cases()) if self.settings.has_own_prompt else []
        is_the_student = teacher.is_untuned and teacher.base_model == config.model.name and not config.trainer.init_from
        if is_the_student and not self.settings.has_own_prompt:
            problems.append(
                f"{TEACHER} is the student itself. Name a stronger model or a checkpoint, or give it a prompt of its "
                f"own with method.teacher_system or {TEMPLATE}."
            )
        if (
            config.service.kind == "local"
            and teacher.base_model in HOSTED_PRICES
            and not config.service.allow_large_model
        ):
            problems.append(
                f"The teacher {teacher.base_model} has billions of parameters. Add service=tinker, or force the local "
                "service to load it with service.allow_large_model=true."
            )
        if (config.trainer.budget_usd or config.sweep.budget_usd) and self.cost(Usage(teacher=1)) is None:
            problems.append("A budget needs the teacher's price. Set method.teacher_price, in USD per million tokens.")
        return problems

    def _picture_problems(self, teacher: str) -> list[str]:
        """The teacher reads the student's positions, so it must give a picture as many."""
        sizes = {picture.size for case in self.data.train.cases() for picture in case.pictures}
        try:
            layout = image_layout(load_model_files(teacher, TEACHER)) if sizes else None
        except ConfigError as error:
            return [f"{TEACHER}: {error}"]
        own = layout and image_layout(load_model_files(self.config.model.tokenizer or self.config.model.name))
        if layout and own and any(layout.length(size) != own.length(size) for size in sizes):
            return [f"The teacher {teacher} gives a picture other tokens than the student. Choose one of its family."]
        return []

    def warnings(self) -> list[str]:
        teacher, found = self.setup.weights[TEACHER], super().warnings()
        system = teacher.config.as_one_source().data.system if teacher.checkpoint else None
        if system and self.settings.teacher_system is None and system != self.config.as_one_source().data.system:
            found.append(
                f"The teacher was trained with the system prompt {system!r:.80}. method.teacher_system gives it that."
            )
        return found

    def usages(self, step: int) -> tuple[Usage, Usage]:
        sampling, lengths = self.rollouts.longest(cases := self.cases(self.batches.rows(step)))
        reading = self.teacher.usage(cases, self.rollouts.max_tokens) * self.settings.group_size
        return sampling + reading, Usage(train=sum(lengths) - len(lengths))

    def batch(self, session: Session, sampler: Sampler, step: int, tally: Budget) -> Batch:
        sampled = self.rollouts.sample(session, sampler, self.cases(self.batches.rows(step)), step, tally).episodes
        episodes = [episode for episode in sampled if episode.answer_tokens]
        traces = self.teacher.traces(session, episodes, tally, self.settings.top_k or 0)
        shown = zip(episodes[: GROUPS_SHOWN * self.rollouts.group_size], traces, strict=False)
        rows = [shown_row(step, episode, _kl([trace])) for episode, trace in shown]
        return Batch(
            traces, _kl(traces) | sampling_figures(sampled), rows, None if traces else "every answer was empty."
        )


class HeldOutDivergence(Evaluator):
    """One sample for each row, with the same seeds every time. The scorers get answers of their own."""

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._teacher, self._rollouts = Teacher(setup), Rollouts(setup, 1, self.config.eval.max_tokens)

    @cached_property
    def generation_usage(self) -> Usage:
        reading = self._teacher.usage(self.cases, self._rollouts.max_tokens)
        return super().generation_usage + self._rollouts.longest(self.cases)[0] + reading

    def problems(self) -> list[str]:
        return super().problems() + self._teacher.problems(self.cases)

    def generate(self, session: Session, sampler: Sampler, tally: Budget, step: int) -> Evaluation:
        examples = list(self.blanks)
        sampled = self._rollouts.sample(session, sampler, self.cases, 0, tally).episodes
        episodes = [episode for episode in sampled if episode.answer_tokens]
        traces = self._teacher.traces(session, episodes, tally)
        for episode, trace in zip(episodes, traces, strict=True):
            blank = replace(examples[episode.case.row], answer=episode.reply.text, cut_off=episode.cut_off)
            examples[episode.case.row] = replace(blank, tokens=len(trace.sampled), scores=_kl([trace]))
        evaluation = Evaluation(_kl(traces), examples)
        return evaluation.joined(super().generate(session, sampler, tally, step)) if self.scorers else evaluation


def _kl(traces: Sequence[Trace]) -> dict[str, float]:
    return (
        {"kl": -float(np.concatenate([trace.advantages for trace in traces]).mean(dtype=np.float64))} if traces else {}
    )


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
