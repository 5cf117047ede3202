"""The scorers, which give each generated answer a number. None of them sees the reasoning."""

import operator
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crucible_hydra.chat.json_values import parse_json, same_json
from crucible_hydra.chat.reply import Reply, ToolCall, parse_text, without_reasoning
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.schema import Config, TrainerConfig
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError
from crucible_hydra.evaluation.judge import JUDGE, JudgeModel
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.numbers import final_number, is_marked
from crucible_hydra.evaluation.overlap import rouge_l, token_f1
from crucible_hydra.evaluation.results import COLUMNS
from crucible_hydra.evaluation.user_functions import ScoringFunction
from crucible_hydra.plugins.functions import Spec, UserFunction
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session

UNREADABLE = "unreadable_verdicts"


@dataclass(frozen=True)
class Answer:
    """A reply, with what its row says about it. `text` and `reference` have no reasoning or space around them."""

    text: str
    reference: str
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """The expected calls, each with a `name` and `arguments`."""
    has_reference: bool = True
    row: int = 0
    prompt: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict)
    reply: Reply = field(default_factory=Reply)
    messages: Sequence[Mapping[str, Any]] = ()
    """The prompt, if the file gave it as messages."""
    references: Sequence[str] = ()
    """Where the reference is a list, its items."""
    has_pictures: bool = False
    turns: Sequence[Mapping[str, Any]] = ()
    """All that an episode of several turns added to the prompt."""

    @classmethod
    def of(cls, case: Case, reply: Reply | str = "") -> "Answer":
        reply = parse_text(reply, []) if isinstance(reply, str) else reply
        row = (case.tool_calls, case.has_reference, case.row, case.prompt, case.columns)
        text = reply.content.removeprefix(reply.begun).strip()
        messages, references = case.messages if case.conversational else (), [x.strip() for x in case.references]
        return cls(text, without_reasoning(case.reference), *row, reply, messages, references, bool(case.pictures))

    @property
    def whole_text(self) -> str:
        """With the start that the prompt gave, in a begun turn."""
        return self.reply.content.strip() if self.reply.begun else self.text

    @property
    def accepted(self) -> Sequence[str]:
        """The references of which it has to match one. An answer that is itself a list must match the whole list."""
        is_list = self.text.startswith(("[", "```")) and _is_json(self.text)
        return self.references if self.references and not is_list else [self.reference]

    @property
    def place(self) -> str:
        return f"row {self.row} ({self.prompt[:60]!r})"


@dataclass(frozen=True)
class Scores:
    per_example: Sequence[float | None]
    """None where the scorer does not apply, or gave no verdict."""
    faults: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each fault that is counted, such as `invalid_json`, the indices of the answers that have it."""


class Scorer(ABC):
    name: str
    mode: Mode | None = "max"
    """Whether it is better low or high; None where only the user knows."""
    needs_reference = True

    def configured(self, config: Config, max_tokens: int) -> "Scorer":
        """This scorer with a run's settings, for answers of up to `max_tokens`."""
        return self

    def usage(self, answers: Iterable[Answer]) -> Usage:
        """The most that scoring any texts for these rows can use."""
        return Usage()

    @abstractmethod
    def score(self, answers: Sequence[Answer]) -> Scores:
        """All that it can say for free."""

    def score_on(self, session: Session, budget: Budget, answers: Sequence[Answer]) -> Scores:
        """A scorer that asks a model sends its requests to `session`, and pays for them from `budget`."""
        return self.score(answers)

    def problem(self, references: Sequence[Answer]) -> str | None:
        """What it needs and these rows lack, as words that follow its name. No answer has to be generated for this."""
        if self.needs_reference and (bare := [answer for answer in references if not answer.has_reference]):
            return f"needs a reference (data.completion_field names its column), but {bare[0].place} has none"
        return self._problem(references) if references else None

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return None


class TextScorer(Scorer):
    """Measures the answer against each of its references, and takes the best."""

    def __init__(self, name: str, measure: Callable[[str, str], float]) -> None:
        self.name, self._measure = name, measure

    def score(self, answers: Sequence[Answer]) -> Scores:
        return _scores([max(self._measure(answer.text, text) for text in answer.accepted) for answer in answers])


class Numeric(Scorer):
    name = "numeric"

    def __init__(self, *, skips_formulas: bool = False) -> None:
        self._skips_formulas = skips_formulas

    def configured(self, config: Config, max_tokens: int) -> Scorer:
        # Runs were once allowed references such as 6+9i, and must still resume.
        return Numeric(skips_formulas=config.data.rules == 1)

    def score(self, answers: Sequence[Answer]) -> Scores:
        pairs = [(final_number(_mathematics(a)), set(map(final_number, a.accepted)) - {None}) for a in answers]
        skipped = [index for index, (_, expected) in enumerate(pairs) if not expected]
        scores = [found in expected if expected else None for found, expected in pairs]
        return _scores(scores, **({"formula_references": skipped} if skipped else {}))

    def _problem(self, references: Sequence[Answer]) -> str | None:
        def is_usable(text: str) -> bool:
            return final_number(text) is not None or (self._skips_formulas and any(map(str.isdigit, text)))

        lacking = _lacking("a number", references, lambda answer: any(map(is_usable, answer.accepted)))
        return lacking and f"{lacking}; the scorer math also reads formulas"


class Math(Scorer):
    name = "math"

    def score(self, answers: Sequence[Answer]) -> Scores:
        from crucible_hydra.evaluation.formulas import are_equal

        found = iter(are_equal([(_mathematics(answer), text) for answer in answers for text in answer.accepted]))
        verdicts = [[next(found) for _ in answer.accepted] for answer in answers]
        return _scores([*map(any, verdicts)], math_timeouts=[at for at, each in enumerate(verdicts) if None in each])

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return _lacking("an answer", references, lambda answer: any(answer.accepted))


class JsonMatch(Scorer):
    name = "json_match"

    def score(self, answers: Sequence[Answer]) -> Scores:
        valid = [_is_json(answer.whole_text) for answer in answers]
        matches = [
            parses
            and _is_json(answer.reference)
            and same_json(parse_json(answer.whole_text), parse_json(answer.reference))
            for answer, parses in zip(answers, valid, strict=True)
        ]
        return _scores(matches, invalid_json=[index for index, parses in enumerate(valid) if not parses])

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return _lacking("JSON", references, lambda answer: _is_json(answer.reference))


class MacroF1(Scorer):
    """Says whether each label is right. The metric is no mean of that, and `results.statistic` computes it."""

    name = "macro_f1"

    def score(self, answers: Sequence[Answer]) -> Scores:
        labels = Labels([answer.text for answer in answers], [answer.reference for answer in answers])
        return _scores(labels.correct.tolist(), invalid_labels=np.flatnonzero(labels.invalid).tolist())

    def _problem(self, references: Sequence[Answer]) -> str | None:
        lacking = _lacking("a single label", references, lambda answer: not answer.references)
        return lacking and f"{lacking}; exact_match accepts any of a list"


class ToolCallMatch(Scorer):
    name = "tool_call_match"

    def score(self, answers: Sequence[Answer]) -> Scores:
        matches = [not a.reply.errors and _same_calls(a.reply.calls, a.tool_calls) for a in answers]
        return _scores(matches, invalid_tool_calls=[index for index, a in enumerate(answers) if a.reply.errors])

    def _problem(self, references: Sequence[Answer]) -> str | None:
        if any(reference.tool_calls for reference in references):
            return None
        return "needs rows whose last assistant turn calls a tool, and there are none"


class Judge(Scorer):
    """Asks a model on the service. With no session, as in a free trial, it gives no verdict."""

    name = JUDGE
    needs_reference = False

    def __init__(self, model: JudgeModel | None = None) -> None:
        self._model = model

    def configured(self, config: Config, max_tokens: int) -> Scorer:
        return Judge(JudgeModel(config, max_tokens))

    def usage(self, answers: Iterable[Answer]) -> Usage:
        model = self._model
        assert model
        return sum((model.usage(model.rubric(a.columns), a.prompt, a.reference) for a in answers), Usage())

    def score_on(self, session: Session, budget: Budget, answers: Sequence[Answer]) -> Scores:
        assert self._model
        texts = [(self._model.rubric(a.columns), a.prompt, a.reference, a.whole_text) for a in answers]
        verdicts = self._model.grade(session, budget, texts)
        return _scores(verdicts, **{UNREADABLE: [index for index, found in enumerate(verdicts) if found is None]})

    def score(self, answers: Sequence[Answer]) -> Scores:
        return _scores([None] * len(answers))

    def _problem(self, references: Sequence[Answer]) -> str | None:
        for answer in references:
            if answer.has_pictures and not answer.has_reference:
                return f"sees no pictures, and {answer.place} has no reference to judge by"
            if self._model and (missing := self._model.missing_columns(answer.columns)):
                has, escaped = ", ".join(answer.columns) or "no other column", "{{" + missing[0] + "}}"
                return (
                    f"needs the column {missing[0]} that eval.judge.rubric names, but {answer.place} has no value for "
                    f"it (it has {has}; write {escaped} for plain braces)"
                )
        return None


class FunctionScorer(Scorer):
    """A user's function. Whatever goes wrong in it is an error that names the row."""

    mode = None

    def __init__(self, function: ScoringFunction, timeout_s: float = TrainerConfig().plugin_timeout_s) -> None:
        self.name, self.needs_reference = function.name, function.needs_reference
        self._function, self._timeout_s = function, timeout_s

    def configured(self, config: Config, max_tokens: int) -> Scorer:
        return FunctionScorer(self._function, config.trainer.plugin_timeout_s)

    def score(self, answers: Sequence[Answer]) -> Scores:
        return _scores([self._function.score(answer, self._timeout_s) for answer in answers])


def _contains(text: str, reference: str) -> bool:
    # Every text contains the empty one, which must not earn a point.
    return reference.casefold() in text.casefold() if reference else not text


_BUILT_IN = {
    scorer.name: scorer
    for scorer in (
        *(TextScorer("exact_match", operator.eq), TextScorer("contains", _contains)),
        *(Numeric(), Math(), JsonMatch(), MacroF1(), ToolCallMatch()),
        *(TextScorer("rouge_l", rouge_l), TextScorer("token_f1", token_f1), Judge()),
    )
}
BUILT_IN_SCORERS = tuple(_BUILT_IN)
SCORER_DIRECTIONS: dict[str, Mode] = {"cut_off": "min", **{name: s.mode for name, s in _BUILT_IN.items() if s.mode}}
FAULTS = ("invalid_labels", "invalid_json", "invalid_tool_calls", "math_timeouts", "formula_references", UNREADABLE)
# Other metrics and table columns have these names, and a comparison recomputes whatever is called macro_f1.
_RESERVED = {*COLUMNS, *FAULTS, "perplexity", "macro_f1"}


def load_scorers(specs: Sequence[Spec | UserFunction]) -> list[Scorer]:
    scorers = [_load_scorer(spec) for spec in specs]
    names = [scorer.name for scorer in scorers]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"eval.scorers: two scorers are named {name}. Remove or rename one.")
    return scorers


def _load_scorer(spec: Spec | UserFunction) -> Scorer:
    if isinstance(spec, str) and "." not in spec:
        if spec in _BUILT_IN:
            return _BUILT_IN[spec]
        if spec in ("loss", "perplexity"):
            raise ConfigError(f"eval.scorers: {spec} is always measured. Remove it from the list.")
        raise ConfigError(
            f"eval.scorers: {spec!r} is unknown. Use one of {', '.join(_BUILT_IN)}, or your own as module.function."
        )
    function = ScoringFunction.load(spec, "eval.scorers")
    if function is None:
        raise ConfigError(
            f"eval.scorers: {getattr(spec, 'name', spec)!r} is not a function that takes (answer, reference). Give "
            "one that does; it may leave out the reference, and add parameters named prompt and row."
        )
    scorer = FunctionScorer(function)
    if scorer.name in _RESERVED:
        raise ConfigError(f"eval.scorers: the name {scorer.name} is taken by a built-in figure. Rename your function.")
    return scorer


def _mathematics(answer: Answer) -> str:
    """A number in a begun turn is not the model's, but a box that the turn opens is where the model answers."""
    return answer.whole_text if is_marked(answer.whole_text) and not is_marked(answer.reply.begun) else answer.text


def _same_calls(calls: Sequence[ToolCall], expected: Sequence[Mapping[str, Any]]) -> bool:
    """The calls of one turn run side by side, so their order does not count."""
    unmatched = list(calls)
    for wanted in expected:
        if (index := next((n for n, call in enumerate(unmatched) if _is_call(call, wanted)), None)) is None:
            return False
        del unmatched[index]
    return not unmatched


def _is_call(call: ToolCall, wanted: Mapping[str, Any]) -> bool:
    """An argument may match as written, since a reference need not follow the tool's schema."""
    arguments = wanted.get("arguments") or {}
    return (call.name, call.written.keys()) == (wanted["name"], arguments.keys()) and all(
        same_json(call.arguments.get(key), value) or same_json(call.written[key], value)
        for key, value in arguments.items()
    )


def _scores(values: Sequence[float | None], **faults: Sequence[int]) -> Scores:
    return Scores([None if value is None else float(value) for value in values], faults)


def _lacking(needed: str, references: Sequence[Answer], has: Callable[[Answer], bool]) -> str | None:
    lacking = [answer for answer in references if not has(answer)]
    if not lacking:
        return None
    first = f"row {lacking[0].row}, {reprlib.repr(lacking[0].reference)}"
    return f"needs {needed} in every reference, but {len(lacking)} of {len(references)} have none (first: {first})"


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True
