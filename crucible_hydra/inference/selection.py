"""Which answers pass, and the row that each of them makes for training."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from crucible_hydra.chat.reply import Reply
from crucible_hydra.config.predict import PredictOptions
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.evaluation.scorers import Answer, load_scorers
from crucible_hydra.inference.prediction import Prediction
from crucible_hydra.inference.questions import Question


class Selector:
    def __init__(self, config: Config, options: PredictOptions, max_tokens: int, questions: Iterable[Question]) -> None:
        """Raises now, before anything is paid for, if the scorer cannot judge these rows."""
        self._options, self._scorer = options, None
        if options.keep in ("judge", "macro_f1"):
            raise ConfigError(f"keep={options.keep} cannot pass or fail one answer for free. Choose another scorer.")
        if options.keep:
            self._scorer = load_scorers([options.keep])[0].configured(config, max_tokens)
            for question in questions:
                if question.case and (problem := self._scorer.problem([Answer.of(question.case)])):
                    raise DataError(f"keep={options.keep} {problem}. Fix the rows, or choose another scorer.")

    def rows(self, answered: Iterable[tuple[Question, Prediction]]) -> Iterator[Mapping[Any, Any]]:
        """An answer that a row got several times is written once."""
        for _, pairs in groupby(answered, key=lambda pair: pair[0].number):
            passed = {(found.reasoning, found.text): (one, found) for one, found in pairs if self._passes(one, found)}
            yield from (self._row(*pair) for pair in passed.values())

    def _passes(self, question: Question, found: Prediction) -> bool:
        if not found.text or found.cut_off or (found.confidence or 0.0) < (self._options.min_confidence or 0.0):
            return False
        if not (self._scorer and question.case):
            return True
        return (self._scorer.score([Answer.of(question.case, Reply(found.text))]).per_example[0] or 0.0) >= 1

    def _row(self, question: Question, found: Prediction) -> dict[Any, Any]:
        row: dict[Any, Any] = {}
        if question.answer_column is None:
            reasoning = {"reasoning_content": found.reasoning} if found.reasoning else {}
            row["messages"] = [*question.messages, {"role": "assistant", "content": found.text, **reasoning}]
            row |= {"tools": question.case.tools} if question.case and question.case.tools else {}
        else:
            thought = f"<think>\n{found.reasoning}\n</think>\n\n" if found.reasoning else ""
            row = {**question.row, question.answer_column: f"{thought}{found.text}"}
        return row | ({"prediction_confidence": found.confidence} if self._options.confidence else {})
