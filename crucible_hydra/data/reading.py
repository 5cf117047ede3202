"""From a source's records to conversations. A file has one shape, so that a damaged row cannot pass as another."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice

from crucible_hydra.config.schema import DataConfig
from crucible_hydra.data.chat.messages import plain_keys
from crucible_hydra.data.files.rows import BrokenRowError, Record, Warn, check_limits
from crucible_hydra.data.files.sources import Source
from crucible_hydra.data.shapes import Shape, UnknownShapeError, find_shape

_ROWS_THAT_DECIDE_THE_SHAPE = 20


def read_conversations(source: Source, data: DataConfig, warn: Warn) -> Iterator[Record]:
    """Each record holds a Conversation or a BrokenRowError."""

    @lru_cache(maxsize=256)
    def shape_of(columns: tuple[str, ...]) -> Shape | None:
        with suppress(UnknownShapeError):
            return find_shape(columns, data)
        return None

    records = source.records(lambda columns: shape_of(tuple(columns)) is not None, warn)
    first = list(islice(records, _ROWS_THAT_DECIDE_THE_SHAPE))
    if not first:
        warn("has no rows.")
    first_columns = [list(value) for _, value in first if isinstance(value, Mapping)]
    shape = None
    for position, value in chain(first, records):
        try:
            if isinstance(value, BrokenRowError):
                raise value
            check_limits(value)
            row = plain_keys(value, "the row")
            shape = shape or _usual_shape(first_columns or [list(value)], source, data, warn)
            conversation = shape.conversation(row)
            if shape_of(tuple(row)) not in (shape, None):
                raise BrokenRowError(
                    f"the row has {', '.join(row)}, but the first rows have {', '.join(shape.columns)}"
                )
            yield Record(position, conversation)
        except BrokenRowError as error:
            yield Record(position, error)


def _usual_shape(rows: Sequence[list[str]], source: Source, data: DataConfig, warn: Warn) -> Shape:
    """The shape of most of the first rows, so that a broken first row is reported as such."""
    shapes, errors = [], []
    for columns in rows:
        try:
            shapes.append(find_shape(columns, data))
        except UnknownShapeError as error:
            errors.append(error)
    if not shapes:
        raise UnknownShapeError(f"{source.name} {errors[0]}")
    [(shape, _)] = Counter(shapes).most_common(1)
    if shape.ignored:
        warn(
            f"is read as {' and '.join(shape.columns)}, without {', '.join(shape.ignored[:10])}. "
            "data.prompt_template can add columns to the prompt."
        )
    return shape
