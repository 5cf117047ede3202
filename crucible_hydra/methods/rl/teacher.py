"""The teacher of a distillation: the prompt that it reads, and what it makes of the student's tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crucible_hydra.chat.template import PICTURE
from crucible_hydra.config.fields import Count, Incidental, NonNegative, Text
from crucible_hydra.config.rates import Rates
from crucible_hydra.data.files.rows import plain_name
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.columns import PromptTemplate
from crucible_hydra.data.shapes.fields import as_text
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.config import OnPolicyConfig
from crucible_hydra.methods.rl.episodes import Episode, describe_row
from crucible_hydra.methods.rl.on_policy import frozen_sampler
from crucible_hydra.methods.rl.traces import Trace, traces_of
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session

TEACHER, TEMPLATE = "method.teacher", "method.teacher_prompt_template"


class DistillConfig(OnPolicyConfig):
    rates = Rates(large=1e-4, small=3e-4)

    teacher: Text[str | None] = None
    """A model's name, or a checkpoint on the same service."""
    teacher_price: Incidental[NonNegative | None] = None
    """USD per million tokens that the teacher reads. Null is its prefill price."""
    teacher_system: Text[str | None] = None
    """The system prompt that the teacher reads in place of the student's. Empty is none."""
    teacher_prompt_template: Text[str | None] = None
    """The last user message as the teacher reads it, from `{prompt}`, `{reference}` and the row's other columns."""
    top_k: Count | None = None
    """Trains on so many of the teacher's likeliest tokens in each place, and not on the sampled one alone."""

    @property
    def has_own_prompt(self) -> bool:
        return (self.teacher_system, self.teacher_prompt_template) != (None, None)


class Teacher:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings = setup, DistillConfig.of(setup.config)
        try:
            text = self._settings.teacher_prompt_template
            self._template = None if text is None else PromptTemplate(text)
        except ConfigError as error:
            raise ConfigError(str(error).replace("data.prompt_template", TEMPLATE)) from None

    def prompt(self, case: Case) -> Sequence[int]:
        if not self._settings.has_own_prompt:
            return case.prompt_tokens
        messages = [dict(message) for message in case.messages]
        if self._template:
            asked = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            pictures = PICTURE * len(asked.get("images", ()))
            asked["content"] = pictures + self._template.fill(self._values(case, self._template.fields))
        if (system := self._settings.teacher_system) is not None:
            messages = [message for message in messages if message["role"] != "system"]
            messages[:0] = [{"role": "system", "content": system}] if system else []
        return self._setup.chat.prompt_tokens(messages, case.tools, continue_last=self._setup.config.data.rules > 1)

    def problems(self, cases: Sequence[Case]) -> list[str]:
        try:
            longest = max(map(len, map(self.prompt, cases)), default=0) if self._settings.has_own_prompt else 0
        except (ConfigError, DataError) as error:
            return [str(error)]
        too_long = f"One of the teacher's prompts has {longest:,} tokens. Shorten it, or raise model.max_length."
        return [too_long] if longest > self._setup.config.model.max_length else []

    def usage(self, cases: Sequence[Case], max_tokens: int) -> Usage:
        """The most for one answer to each case. Asking for log-probabilities also generates one token."""
        return Usage(teacher=sum(len(self.prompt(case)) + max_tokens + 1 for case in cases))

    def traces(self, session: Session, episodes: Sequence[Episode], tally: Budget, top_k: int = 0) -> list[Trace]:
        """A token's advantage is the teacher's log-probability less the student's."""
        prompts = {row: self.prompt(case) for row, case in {one.case.row: one.case for one in episodes}.items()}
        read = [[*prompts[one.case.row], *np.asarray(one.turns[0].answer.tokens).tolist()] for one in episodes]
        tally.charge(Usage(teacher=sum(len(tokens) + 1 for tokens in read)))
        other, sampler = frozen_sampler(self._setup.weights[TEACHER], self._setup, session)
        traces = []
        for episode, asked in zip(episodes, [other.top_logprobs(x, top_k, sampler=sampler) for x in read], strict=True):
            [trace], found, answer = traces_of(episode), asked.result(), slice(-episode.answer_tokens, None)
            trace = replace(trace, advantages=found.logprobs[answer] - trace.logprobs)
            if top_k:
                weights = np.exp(found.top_logprobs[answer])
                trace.top_tokens, trace.top_weights = found.top_tokens[answer], weights / weights.sum(1, keepdims=True)
            traces.append(trace)
        return traces

    def _values(self, case: Case, names: Sequence[str]) -> dict[str, str]:
        """The prompt's own column is not among a case's, so each of its usual names stands for the prompt."""
        prompt_names = [*spellings.PROMPTS, plain_name(self._setup.config.data.prompt_field or "prompt")]
        values = dict.fromkeys(prompt_names, case.prompt) | (
            {"reference": case.reference} if case.has_reference else {}
        )
        values |= {plain_name(name): as_text(cell, name) for name, cell in case.columns.items() if cell is not None}
        if missing := [name for name in names if name not in values]:
            known = ", ".join(["prompt", *(name for name in values if name not in prompt_names)])
            raise ConfigError(
                f"{TEMPLATE} names {{{missing[0]}}}, which is missing {describe_row(case)}. It has: {known}."
            )
        return values
