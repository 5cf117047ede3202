"""Which answers pass, and the row that each of them makes for training."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from crucible_hydra.chat.reply import Reply
from crucible_hydra.config.predict import PredictOptions
from crucible_hydra.config.schema import Config
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.data.files.rows import plain_name
from crucible_hydra.data.shapes.messages import with_image_parts
from crucible_hydra.data.shapes.spellings import MAYBE_VERDICTS
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.evaluation.scorers import Answer, load_scorers
from crucible_hydra.inference.prediction import Prediction
from crucible_hydra.inference.questions import Question


class Selector:
    def __init__(self, config: Config, options: PredictOptions, max_tokens: int, questions: Iterable[Question]) -> None:
        """Raises now, before anything is paid for, if the scorer cannot judge these rows."""
        self._options, self._scorer = options, None
        self._verdicts = {*MAYBE_VERDICTS, plain_name(config.data.label_field or "label")}
        if options.keep in ("judge", "macro_f1", "tool_call_match"):
            raise ConfigError(
                f"keep={options.keep} cannot judge the text of one answer for free. Choose another scorer."
            )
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
        pictures = [*map(_address, question.case.pictures)] if question.case else []
        if question.answer_column is None:
            reasoning, left = {"reasoning_content": found.reasoning} if found.reasoning else {}, iter(pictures)
            asked = [with_image_parts(message, left) for message in question.messages]
            row["messages"] = [*asked, {"role": "assistant", "content": found.text, **reasoning}]
            row |= {"tools": question.case.tools} if question.case and question.case.tools else {}
        else:
            # A verdict was about the answer that this one replaces.
            row = {name: value for name, value in question.row.items() if plain_name(name) not in self._verdicts}
            thought = f"<think>\n{found.reasoning}\n</think>\n\n" if found.reasoning else ""
            row[question.answer_column] = f"{thought}{found.text}"
            row |= {question.image_column: pictures[0] if len(pictures) == 1 else pictures} if pictures else {}
        return row | ({"prediction_confidence": found.confidence} if self._options.confidence else {})


def _address(picture: Picture) -> str:
    """One that holds wherever the output is."""
    return str(picture.path.absolute()) if picture.path else picture.data_url()
