"""Scorers judge generations against their references. None of them sees a leading reasoning block."""

import inspect
import math
import numbers
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from crucible_hydra.config.schema import Mode
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, CrucibleError, DataError
from crucible_hydra.evaluation.answers import final_number, parse_json, same_json, without_reasoning
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.results import COLUMNS
from crucible_hydra.evaluation.tool_calls import parse_tool_calls, same_calls
from crucible_hydra.plugins import load_plugin, plugin_name

ScoreFunction = Callable[[str, str], float]


@dataclass(frozen=True)
class Answer:
    text: str
    reference: str
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """The expected calls, each with a `name` and `arguments`."""

    @classmethod
    def of(cls, case: Case, text: str) -> "Answer":
        return cls(text, case.reference, case.tool_calls)


@dataclass(frozen=True)
class Scores:
    value: float
    per_example: Sequence[float]
    details: Mapping[str, float] = field(default_factory=dict)
    table: Sequence[Mapping[str, Any]] = ()


class Scorer(ABC):
    name: str
    mode: Mode | None = "max"
    """Whether it is better low or high; None where only the user knows."""
    needs_reference = True

    def score(self, answers: Sequence[Answer]) -> Scores:
        if not answers:
            raise DataError(f"There are no answers for {self.name} to score. Give rows that have an assistant turn.")
        return self._score([_bare(answer) for answer in answers])

    def problem(self, references: Sequence[Answer]) -> str | None:
        """Why no model could be judged on these references, found before anything is generated."""
        reason = self._problem([_bare(answer) for answer in references]) if references else None
        return reason and f"eval.scorers: {self.name} {reason}. Fix the held-out data, or choose another scorer."

    @abstractmethod
    def _score(self, answers: Sequence[Answer]) -> Scores: ...

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return None


class ExactMatch(Scorer):
    name = "exact_match"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        return _averaged([answer.text == answer.reference for answer in answers])


class Contains(Scorer):
    name = "contains"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        # Every text contains the empty one, which must not earn a point.
        return _averaged([a.reference.casefold() in a.text.casefold() if a.reference else not a.text for a in answers])


class Numeric(Scorer):
    name = "numeric"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        pairs = [(final_number(answer.text), final_number(answer.reference)) for answer in answers]
        return _averaged([found is not None and found == expected for found, expected in pairs])

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return _lacking("a number", references, lambda text: final_number(text) is not None)


class JsonMatch(Scorer):
    name = "json_match"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        valid = [_is_json(answer.text) for answer in answers]
        matches = [
            parses and _is_json(answer.reference) and same_json(parse_json(answer.text), parse_json(answer.reference))
            for answer, parses in zip(answers, valid, strict=True)
        ]
        return _averaged(matches, invalid_json=valid.count(False))

    def _problem(self, references: Sequence[Answer]) -> str | None:
        return _lacking("JSON", references, _is_json)


class MacroF1(Scorer):
    name = "macro_f1"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        labels = Labels([answer.text for answer in answers], [answer.reference for answer in answers])
        return Scores(
            value=labels.macro_f1(np.ones(len(answers))),
            per_example=labels.correct.astype(float).tolist(),
            details={"invalid_labels": labels.invalid},
            table=labels.table(),
        )


class ToolCallMatch(Scorer):
    name = "tool_call_match"

    def _score(self, answers: Sequence[Answer]) -> Scores:
        matches, invalid = [], 0
        for answer in answers:
            try:
                matches.append(same_calls(parse_tool_calls(answer.text), answer.tool_calls))
            except ValueError:
                matches.append(False)
                invalid += 1
        return _averaged(matches, invalid_tool_calls=invalid)

    def _problem(self, references: Sequence[Answer]) -> str | None:
        if any(reference.tool_calls for reference in references):
            return None
        return "needs rows whose last assistant turn calls a tool, and there are none"


class FunctionScorer(Scorer):
    mode = None

    def __init__(self, function: ScoreFunction) -> None:
        self.name = plugin_name(function)
        self._function = function

    def _score(self, answers: Sequence[Answer]) -> Scores:
        return _averaged([self._score_row(row, answer) for row, answer in enumerate(answers)])

    def _score_row(self, row: int, answer: Answer) -> float:
        where = f"on held-out row {row} (answer {reprlib.repr(answer.text)})"
        fix = "It must take (answer, reference) and return a finite number for any text."
        try:
            value = self._function(answer.text, answer.reference)
        except Exception as error:
            raise CrucibleError(f"The scorer {self.name} raised {error!r} {where}. {fix}") from error
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise CrucibleError(f"The scorer {self.name} returned {reprlib.repr(value)} {where}. {fix}")
        return float(value)


_BUILT_IN = {
    scorer.name: scorer for scorer in (ExactMatch(), Contains(), Numeric(), JsonMatch(), MacroF1(), ToolCallMatch())
}
BUILT_IN_SCORERS = tuple(_BUILT_IN)
SCORER_DIRECTIONS: dict[str, Mode] = {"cut_off": "min", **{name: s.mode for name, s in _BUILT_IN.items() if s.mode}}
# Other metrics and table columns have these names, and a comparison recomputes whatever is called macro_f1.
_RESERVED = {*COLUMNS, "perplexity", "macro_f1", "invalid_labels", "invalid_json", "invalid_tool_calls"}


def load_scorers(specs: Sequence[str | ScoreFunction]) -> list[Scorer]:
    scorers = [_load_scorer(spec) for spec in specs]
    names = [scorer.name for scorer in scorers]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"eval.scorers: two scorers are named {name}. Remove or rename one.")
    return scorers


def _load_scorer(spec: str | ScoreFunction) -> Scorer:
    if isinstance(spec, str) and "." not in spec:
        if spec in _BUILT_IN:
            return _BUILT_IN[spec]
        if spec in ("loss", "perplexity"):
            raise ConfigError(f"eval.scorers: {spec} is always measured. Remove it from the list.")
        raise ConfigError(
            f"eval.scorers: {spec!r} is unknown. Use one of {', '.join(_BUILT_IN)}, or your own as module.function."
        )
    function = load_plugin(spec, "eval.scorers") if isinstance(spec, str) else spec
    if not _takes_two_arguments(function):
        raise ConfigError(
            f"eval.scorers: {spec!r} is not a function that takes (answer, reference). Give one that does."
        )
    scorer = FunctionScorer(function)
    if scorer.name in _RESERVED:
        raise ConfigError(f"eval.scorers: the name {scorer.name} is taken by a built-in figure. Rename your function.")
    return scorer


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind("answer", "reference")
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature to check.
        return True
    return not isinstance(function, type)


def _bare(answer: Answer) -> Answer:
    return replace(answer, text=without_reasoning(answer.text), reference=without_reasoning(answer.reference))


def _averaged(values: Sequence[float], **details: float) -> Scores:
    return Scores(fmean(values), [float(value) for value in values], details)


def _lacking(needed: str, references: Sequence[Answer], has: Callable[[str], bool]) -> str | None:
    rows = [row for row, answer in enumerate(references) if not has(answer.reference)]
    if not rows:
        return None
    first = f"row {rows[0]}, {reprlib.repr(references[rows[0]].reference)}"
    return f"needs {needed} in every reference, but {len(rows)} of {len(references)} have none (first: {first})"


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True
