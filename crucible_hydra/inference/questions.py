"""From rows to prompt tokens, written as the run's evaluation wrote them."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.messages import Message
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.rows import Record, check_limits, plain_name
from crucible_hydra.data.files.sources import Source, locate
from crucible_hydra.data.kinds import PROMPTS, RowKind
from crucible_hydra.data.shapes.columns import Shape, UnknownShapeError, find_shape
from crucible_hydra.data.shapes.conversations import Conversation
from crucible_hydra.data.shapes.fields import as_text
from crucible_hydra.data.shapes.messages import pictures_in, place_pictures
from crucible_hydra.data.shapes.prompts import messages_for_prompt
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.data.shots import with_chosen_shots
from crucible_hydra.data.split import Case, case_of
from crucible_hydra.data.tokens.rows import RowTokenizer
from crucible_hydra.errors import BrokenRowError, DataError

_LEADING_PICTURES = re.compile(r"(?:data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]+(?:\s+|\Z))+")

log = logging.getLogger(__name__)


class Question(NamedTuple):
    row: Mapping[Any, Any]
    """As written; empty if it could not be read."""
    case: Case | None = None
    """Its prompt, and what a scorer needs of the row."""
    problem: str | None = None
    """Why it has no case."""
    number: int = 0
    """Its place among all the rows of a batch."""
    messages: Sequence[Message] = ()
    """The chat up to the answer, as the file has it."""
    answer_column: Any = None
    """Where a row to train on has its answer. None for a chat, whose last message that is."""
    image_column: Any = None

    @property
    def prompt(self) -> Sequence[int]:
        return self.case.prompt_tokens if self.case else []


def questions_in(source: Source, data: DataConfig, chat: ChatFormat) -> Iterator[Question]:
    """One for every row. Raises if the first rows have no column that could be the prompt."""
    reader = SourceReader(source, data, PROMPTS, _find_shape)
    records = reader.records(partial(log.warning, "%s %s", source.name))
    wanted = data.prompt_field or data.prompt_template
    if wanted and reader.first_columns and not (usual := reader.usual_shape).picked:
        log.warning(
            "The run was trained on %r, which %s lacks. The prompts are its %r.", wanted, source.name, usual.prompt
        )
    tokenizer = _tokenizer(data, chat, source.folder)
    for number, (position, value) in enumerate(records):
        row = value if isinstance(value, Mapping) else {}
        try:
            shape, conversation = reader.read(value)
            if data.prompt_template and not shape.template and not conversation.conversational:
                asked = next(message for message in reversed(conversation.messages) if message["role"] == "user")
                asked["content"] = _messages(asked["content"], data)[-1]["content"]
            column = None if conversation.conversational else _answer_column(row, shape, data)
            image = next((name for name in row if plain_name(name) == shape.image), None)
            yield _question(number, row, conversation, tokenizer)._replace(answer_column=column, image_column=image)
        except BrokenRowError as error:
            if not reader.first_columns:
                raise DataError(f"{locate(source, position)}: {error}.") from None
            place = f"{'line' if position > 0 else 'row'} {abs(position)}: " if error is value else ""
            yield Question(row, problem=f"{place}{error}")


def questions_for(texts: Iterable[Any], data: DataConfig, chat: ChatFormat) -> Iterator[Question]:
    tokenizer = _tokenizer(data, chat)
    for number, text in enumerate(texts):
        try:
            check_limits(text)
            yield _question(number, {}, Conversation(_with_leading_pictures(text, data)), tokenizer)
        except BrokenRowError as error:
            yield Question({}, problem=str(error))


def _tokenizer(data: DataConfig, chat: ChatFormat, folder: Path | None = None) -> RowTokenizer:
    """The limit on training rows does not bind answers. The service refuses what its model cannot hold."""
    return RowTokenizer(with_chosen_shots(data), chat, sys.maxsize // 1024, PROMPTS, folder)


def _question(number: int, row: Mapping[Any, Any], conversation: Conversation, tokenizer: RowTokenizer) -> Question:
    messages = conversation.messages
    outcome = tokenizer(Record(0, conversation))
    if outcome.stored is None:
        return Question(row, problem=outcome.detail or outcome.drop_reason)
    case = case_of(number, json.loads(outcome.stored.layout), outcome.stored.tokens, pictures_in(conversation.messages))
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return Question(row, case, messages=asked)


def _answer_column(row: Mapping[Any, Any], shape: Shape, data: DataConfig) -> Any:
    return next((name for name in row if plain_name(name) == shape.answer), data.completion_field or "completion")


def _messages(value: Any, data: DataConfig) -> list[Any]:
    if not (text := as_text(value, "the prompt")).strip():
        raise BrokenRowError("empty prompt")
    return messages_for_prompt(text, data.model_copy(update={"shots": 0}))  # The tokenizer adds those.


def _with_leading_pictures(value: Any, data: DataConfig) -> list[Any]:
    """A text may begin with data URLs, which is how a registered model, whose input is text, gets pictures."""
    if not (isinstance(value, str) and (urls := _LEADING_PICTURES.match(value))):
        return _messages(value, data)
    question = value[urls.end() :] or data.prompt_template or ""
    if not value[urls.end() :] and "{" in question:
        raise BrokenRowError("the run's prompt has a text, so give that after the picture")
    return place_pictures(_messages(question, data) if question else [{"role": "user", "content": ""}], urls[0].split())


def _find_shape(columns: Sequence[str], data: DataConfig, kind: RowKind) -> Shape:
    """By the run's settings, or else by the usual names. The column that held its answers need not be there."""
    own = data.model_copy(update={"chosen_field": None, "rejected_field": None, "label_field": None})
    with suppress(UnknownShapeError):
        shape = find_shape([*columns, *_absent_answer(columns, data)], own, kind)
        return replace(shape, needs_answer=bool(shape.rejected))
    with suppress(UnknownShapeError):
        return find_shape(columns, DataConfig(ignore_fields=data.ignore_fields, rules=data.rules), kind)
    wanted = data.prompt_field or data.prompt_template
    raise UnknownShapeError(
        f"has the columns {', '.join(repr(str(name)[:40]) for name in columns[:20])}"
        f"{f', and the run was trained on {wanted!r}' if wanted else ''}. "
        "Say which holds the prompt with data.prompt_field=COLUMN."
    )


def _absent_answer(columns: Sequence[str], data: DataConfig) -> list[str]:
    name = plain_name(data.completion_field or "")
    return [name] if name and {name, name.partition(".")[0]}.isdisjoint(map(plain_name, columns)) else []
