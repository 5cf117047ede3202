"""From a source's records to conversations. A file has one shape, so that a damaged row cannot pass as another."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.rows import Record, Warn, check_limits, plain_name, quietly
from crucible_hydra.data.files.sources import Source
from crucible_hydra.data.kinds import ANSWERS, RowKind, good_or_bad
from crucible_hydra.data.shapes import cells, spellings
from crucible_hydra.data.shapes.columns import (
    TWO_ANSWERS,
    TWO_WAYS_ON,
    Shape,
    UnknownShapeError,
    UnwantedPairsError,
    find_shape,
)
from crucible_hydra.data.shapes.conversations import Conversation, RowReader, as_context
from crucible_hydra.data.shapes.fields import Fields, UnreadField, cached_plain_name, ignoring, is_null
from crucible_hydra.data.shapes.messages import is_messages, normalize_messages, pictures_in, place_pictures
from crucible_hydra.data.shapes.pairs import PairReader
from crucible_hydra.errors import BrokenRowError

_ROWS_THAT_DECIDE_THE_SHAPE = 20

FindShape = Callable[[Sequence[str], DataConfig, RowKind], Shape]


class SourceReader:
    def __init__(self, source: Source, data: DataConfig, kind: RowKind, find: FindShape = find_shape) -> None:
        self._source, self._data, self._kind, self._find = source, data, kind, find
        self._ignored = set(map(plain_name, data.ignore_fields))
        self.silenced: set[str] = set()
        """The names in data.ignore_fields that have had an effect."""
        self.first_columns: list[tuple[str, ...]] = []
        """Of the rows that decide the shape."""
        self._shape_of = lru_cache(maxsize=256)(self._find_shape)

    def conversations(self, warn: Warn = quietly) -> Generator[Record, None, None]:
        """Rows to train on. Each record holds a Conversation or a BrokenRowError."""
        for position, value in self.records(warn):
            try:
                _, conversation = self.read(value)
                if conversation.unread:
                    conversation.unread = self._not_silenced(conversation.unread)
                yield Record(position, conversation)
            except BrokenRowError as error:
                yield Record(position, error)

    def records(self, warn: Warn) -> Iterator[Record]:
        """The rows as written, each for `read`."""
        records = map(_as_row, self._source.records(self._recognises, warn))
        first = list(islice(records, _ROWS_THAT_DECIDE_THE_SHAPE))
        if not first:
            warn("has no rows.")
        self.first_columns = [tuple(value) for _, value in first if isinstance(value, Mapping)]
        return chain(first, records)

    def read(self, value: Any) -> tuple[Shape, Conversation]:
        if isinstance(value, BrokenRowError):
            raise value
        row = Fields(value, "the row")
        self.first_columns = self.first_columns or [tuple(value)]
        usual, own = self.usual_shape, self._shape_of(columns := tuple(row))
        if isinstance(own, UnwantedPairsError):
            raise BrokenRowError(f"the row is a preference pair, unlike the first rows. {TWO_WAYS_ON[:-1]}")
        # Its own shape knows the optional columns, such as a picture, that the first rows may lack.
        own = own if isinstance(own, Shape) and own.picked == usual.picked else usual
        for name in self._ignored:
            if row.pop(name, None) is not None:
                self.silenced.add(name)
        if own.columns != usual.columns:
            read_row(usual, row, self._kind)  # A column that it lacks is the plainer cause.
            raise BrokenRowError(
                f"the row has {', '.join(columns)}, but the first rows have {', '.join(usual.columns)}"
            )
        return own, read_row(own, row, self._kind)

    @cached_property
    def usual_shape(self) -> Shape:
        """That of most of the first rows, so that a broken first row is reported as such."""
        found = [self._shape_of(columns) for columns in self.first_columns]
        shapes = [shape for shape in found if isinstance(shape, Shape)]
        if not shapes and isinstance(error := found[0], UnknownShapeError):
            raise type(error)(f"{self._source.name} {error}", error.suggestion)
        [(columns, _)] = Counter(shape.columns for shape in shapes).most_common(1)
        return next(shape for shape in shapes if shape.columns == columns)

    def _not_silenced(self, unread: list[UnreadField]) -> list[UnreadField]:
        """Raises for a field without which the wrong text would be trained."""
        self.silenced.update(field.name for field in unread if field.name in self._ignored)
        unread = [field for field in dict.fromkeys(unread) if field.name not in self._ignored]
        if refused := next((field for field in unread if field.objection), None):
            raise BrokenRowError(
                f"{refused} {refused.objection}; to train without it, set {ignoring(self._data, [refused.name])}"
            )
        return unread

    def _find_shape(self, columns: tuple[str, ...]) -> Shape | UnknownShapeError:
        try:
            return self._find(columns, self._data, self._kind)
        except UnknownShapeError as error:
            return error

    def _recognises(self, columns: Sequence[str]) -> bool:
        return isinstance(self._shape_of(tuple(columns)), Shape | UnwantedPairsError)


def _as_row(record: Record) -> Record:
    """A list of messages is a chat, and a row past the limits is broken."""
    if is_messages(record.value):
        record = Record(record.position, {"messages": record.value})
    try:
        check_limits(record.value)
    except BrokenRowError as error:
        return Record(record.position, error)
    return record


def read_row(shape: Shape, row: Fields, kind: RowKind = ANSWERS) -> Conversation:
    """Takes from `row` what it uses. Where rewards receive the other columns, those do not count as unread."""
    parents = _lift_nested(shape, row) if shape.nested else ()
    if missing := [column for column in shape.columns if column not in row]:
        raise BrokenRowError(f"{missing[0]!r} is missing or null; the row has {', '.join(row) or 'no values'}")
    label = row.pop(shape.label, None) if shape.label else None
    pictures = cells.pictures(row.pop(shape.image, None)) if shape.image else []
    chat = (PairReader if shape.rejected else RowReader)(shape, row, kind).read()
    if pictures or pictures_in(chat.messages):
        chat.messages = place_pictures(chat.messages, pictures)
    for parent in parents:
        row.pop(parent, None)
    if kind.label:
        chat.label = kind.label(label)
        chat.messages = [*as_context(chat.messages[:-1]), *chat.messages[-1:]]
    elif label is not None and not good_or_bad(label):
        chat.marked_bad_by = shape.label
    if not row and len(row.written) == 1 and shape.prompt:
        return chat
    in_prompt = {shape.prompt, shape.image, *(spellings.INSTRUCTION_EXTRAS if "input" in shape.extras else ())}
    in_prompt |= spellings.CONTEXT - {*row, shape.answer, *(shape.template.fields if shape.template else ())}
    chat.columns = {
        str(name): None if is_null(value) else value
        for name, value in row.written.items()
        if cached_plain_name(name) not in in_prompt
    }
    for name in list(row):
        if _repeats(name, row[name], chat) or (not kind.answers and name not in spellings.MEDIA | spellings.CONTEXT):
            del row[name]
        elif shape.rules > 1 and (objection := cells.objection(name, row, shape, chat.messages)):
            row.report(name, chat.unread, objection)
    # Beside columns that the user picked from a table, a picture is just another column.
    picked = shape.picked and not chat.conversational
    row.close(chat.unread, "the row", () if picked else spellings.ROW_MASKS, refuses_media=not picked)
    return chat


def _lift_nested(shape: Shape, row: Fields) -> set[str]:
    """Makes a column of each dotted name in the shape, and returns the columns that held them."""
    if shape.ranks_answers and len(cells.alternatives(row.get("output")) or ()) != 2:
        raise BrokenRowError(f"'output' is no list of a better and a worse answer. {TWO_ANSWERS[:-1]}")
    for name in shape.nested:
        if (value := cells.nested(row, name)) is not None:
            row[name] = value
    return {name.partition(".")[0] for name in shape.nested}


def _repeats(column: str, value: Any, chat: Conversation) -> bool:
    """Many datasets hold the prompt, the answer or the whole chat a second time."""
    if column in spellings.CHATS and is_messages(value):
        return as_context(normalize_messages(value, chat.unread)) == as_context(chat.messages)
    if column in spellings.ANSWERS and chat.rejected:
        return True  # What the pair was made from.
    usual = column in spellings.PROMPTS or column in spellings.ANSWERS or column in spellings.SYSTEMS
    return usual and any(message["content"] == value for message in chat.messages)
