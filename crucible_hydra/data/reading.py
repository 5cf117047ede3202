"""From a source's records to conversations. A file has one shape, so that a damaged row cannot pass as another."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from crucible_hydra.config.schema import DataConfig
from crucible_hydra.data import spellings
from crucible_hydra.data.chat.messages import is_messages, is_null, plain_keys
from crucible_hydra.data.conversations import Conversation, read_row
from crucible_hydra.data.files.rows import BrokenRowError, Record, Warn, check_limits, plain_name
from crucible_hydra.data.files.sources import Source
from crucible_hydra.data.shapes import (
    TWO_WAYS_ON,
    Shape,
    UnknownShapeError,
    UnwantedPairsError,
    column_settings,
    find_shape,
)
from crucible_hydra.data.split import RowKind

_ROWS_THAT_DECIDE_THE_SHAPE = 20
_plain_name = lru_cache(maxsize=1024)(plain_name)


class SourceReader:
    def __init__(self, source: Source, data: DataConfig, kind: RowKind) -> None:
        self._source = source
        self._data = data
        self._kind = kind
        self._ignored = set(map(plain_name, data.ignore_fields))
        self._shape_of = lru_cache(maxsize=256)(self._find_shape)

    def conversations(self, warn: Warn) -> Iterator[Record]:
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
                row = plain_keys(value, "the row")
                if shape is None:
                    shape = self._usual_shape(first_columns or [tuple(value)])
                    if unread := self._unread(shape, row):
                        warn(f"is read as {' and '.join(shape.columns)}, without {', '.join(unread[:10])}.")
                yield Record(position, self._read(shape, row, value))
            except BrokenRowError as error:
                yield Record(position, error)

    def _read(self, usual: Shape, row: dict[str, Any], written: Mapping[str, Any]) -> Conversation:
        own = self._shape_of(tuple(row))
        if isinstance(own, UnwantedPairsError):
            raise BrokenRowError(f"the row is a preference pair, unlike the first rows. {TWO_WAYS_ON[:-1]}")
        shape = own if isinstance(own, Shape) and own.columns == usual.columns else usual
        conversation = read_row(shape, {name: value for name, value in row.items() if name not in self._ignored})
        if isinstance(own, Shape) and own is not shape:
            raise BrokenRowError(f"the row has {', '.join(row)}, but the first rows have {', '.join(usual.columns)}")
        in_prompt = {shape.prompt, *(spellings.INSTRUCTION_EXTRAS if shape.form == "instruction" else ())}
        in_prompt |= spellings.CONTEXT - {shape.answer, *(shape.template.fields if shape.template else ())}
        conversation.columns = {
            str(name): None if is_null(value) else value
            for name, value in written.items()
            if _plain_name(name) not in in_prompt
        }
        return conversation

    def _unread(self, shape: Shape, row: dict[str, Any]) -> list[str]:
        if self._kind != "answers" or shape.rejected or shape.form != "question" or column_settings(self._data):
            return []
        known = {*shape.columns, *spellings.CONTEXT, *self._ignored}
        return [name for name in row if name not in known and not spellings.BOOKKEEPING.fullmatch(name)]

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
        if not shapes:
            raise UnknownShapeError(f"{self._source.name} {found[0]}")
        [(columns, _)] = Counter(shape.columns for shape in shapes).most_common(1)
        return next(shape for shape in shapes if shape.columns == columns)
