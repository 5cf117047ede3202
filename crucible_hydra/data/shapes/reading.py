"""From a source's records to conversations. A file has one shape, so that a damaged row cannot pass as another."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.rows import Record, Warn, check_limits, plain_name
from crucible_hydra.data.files.sources import Source
from crucible_hydra.data.kinds import RowKind
from crucible_hydra.data.shapes.columns import (
    TWO_WAYS_ON,
    Shape,
    UnknownShapeError,
    UnwantedPairsError,
    find_shape,
)
from crucible_hydra.data.shapes.conversations import Conversation, read_row
from crucible_hydra.data.shapes.fields import Fields, UnreadField, ignoring
from crucible_hydra.data.shapes.messages import is_messages
from crucible_hydra.errors import BrokenRowError

_ROWS_THAT_DECIDE_THE_SHAPE = 20


class SourceReader:
    def __init__(self, source: Source, data: DataConfig, kind: RowKind) -> None:
        self._source = source
        self._data = data
        self._kind = kind
        self._ignored = set(map(plain_name, data.ignore_fields))
        self.silenced: set[str] = set()
        """The names in data.ignore_fields that have had an effect."""
        self._shape_of = lru_cache(maxsize=256)(self._find_shape)

    def conversations(self, warn: Warn) -> Generator[Record, None, None]:
        """Each record holds a Conversation or a BrokenRowError."""
        records = (
            Record(position, {"messages": value} if is_messages(value) else value)
            for position, value in self._source.records(self._recognises, warn)
        )
        first = list(islice(records, _ROWS_THAT_DECIDE_THE_SHAPE))
        if not first:
            warn("has no rows.")
        first_columns = [tuple(value) for _, value in first if isinstance(value, Mapping)]
        shape = None
        for position, value in chain(first, records):
            try:
                if isinstance(value, BrokenRowError):
                    raise value
                check_limits(value)
                row = Fields(value, "the row")
                shape = shape or self._usual_shape(first_columns or [tuple(value)])
                yield Record(position, self._read(shape, row))
            except BrokenRowError as error:
                yield Record(position, error)

    def _read(self, usual: Shape, row: Fields) -> Conversation:
        own = self._shape_of(columns := tuple(row))
        if isinstance(own, UnwantedPairsError):
            raise BrokenRowError(f"the row is a preference pair, unlike the first rows. {TWO_WAYS_ON[:-1]}")
        shape = own if isinstance(own, Shape) and own.columns == usual.columns else usual
        for name in self._ignored:
            if row.pop(name, None) is not None:
                self.silenced.add(name)
        conversation = read_row(shape, row, self._kind)
        if isinstance(own, Shape) and own is not shape:
            raise BrokenRowError(
                f"the row has {', '.join(columns)}, but the first rows have {', '.join(usual.columns)}"
            )
        if conversation.unread:
            conversation.unread = self._not_silenced(conversation.unread)
        return conversation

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
            return find_shape(columns, self._data, self._kind)
        except UnknownShapeError as error:
            return error

    def _recognises(self, columns: Sequence[str]) -> bool:
        return isinstance(self._shape_of(tuple(columns)), Shape | UnwantedPairsError)

    def _usual_shape(self, rows: Sequence[tuple[str, ...]]) -> Shape:
        """The shape of most of the first rows, so that a broken first row is reported as such."""
        found = [self._shape_of(columns) for columns in rows]
        shapes = [shape for shape in found if isinstance(shape, Shape)]
        if not shapes and isinstance(error := found[0], UnknownShapeError):
            raise type(error)(f"{self._source.name} {error}", error.suggestion)
        [(columns, _)] = Counter(shape.columns for shape in shapes).most_common(1)
        return next(shape for shape in shapes if shape.columns == columns)
