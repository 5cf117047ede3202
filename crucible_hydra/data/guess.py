"""What a file seems to hold, for `init`. It reads rows but needs no tokenizer."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from crucible_hydra.chat.masking import trained_turns
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.classes import MAX_CLASSES, are_classes, as_label
from crucible_hydra.data.files.rows import plain_name
from crucible_hydra.data.files.sources import Source, locate, open_sources
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS, RowKind, good_or_bad
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.columns import PromptTemplate, UnknownShapeError, UnwantedPairsError
from crucible_hydra.data.shapes.conversations import Conversation
from crucible_hydra.data.shapes.fields import is_media
from crucible_hydra.data.shapes.messages import pictures_in
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.errors import ConfigError, DataError

LABELLED = RowKind(answers=1, label=good_or_bad)
_FIRST_ROWS = 20
_SEARCHED_ROWS = 100_000  # Files are often sorted by label.


@dataclass(frozen=True)
class Guess:
    kind: RowKind
    prompt_field: str | None = None
    completion_field: str | None = None
    """Both are None where the rows need no more settings than were given."""
    labels: tuple[str, ...] = ()
    """Empty unless the answers look like class labels."""
    image_field: str | None = None
    """Likewise None where no setting is needed."""
    has_pictures: bool = False


def guess_rows(source: str, data: DataConfig) -> Guess:
    """From the first file that `source` names. Raises the DataError that `plan` would, if there is no guess."""
    first = open_sources("data.train", source, data)[0]
    image_field = None if data.image_field else _picture_column(first, data)
    data = data.model_copy(update={"image_field": data.image_field or image_field})
    guess = _guess(first, data)
    named = {key: getattr(guess, key) or getattr(data, key) for key in ("prompt_field", "completion_field")}
    with closing(_rows(first, data.model_copy(update=named), guess.kind)) as rows:
        has_pictures = any(pictures_in(row.messages) for row in islice(rows, _FIRST_ROWS))
    return replace(guess, image_field=image_field, has_pictures=has_pictures)


def _picture_column(source: Source, data: DataConfig) -> str | None:
    """A column of pictures under a name that does not say so, such as `file_name`."""
    _, row = next(source.records(), (0, None))
    cells = {plain_name(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}
    unused = (
        cells.keys() - set(map(plain_name, data.ignore_fields)) - set(PromptTemplate(data.prompt_template or "").fields)
    )
    found = [name for name, value in cells.items() if name in unused and is_media("image", value)]
    return found[0] if found and unused.isdisjoint(spellings.IMAGES) else None


def _guess(first: Source, data: DataConfig) -> Guess:
    if data.completion_field is None:
        with suppress(DataError, ConfigError), closing(_rows(first, data, PAIRS)) as rows:
            if (found := list(islice(rows, _FIRST_ROWS))) and not _are_items(found):
                return Guess(PAIRS)
    try:
        return _guess_answers(first, data)
    except UnwantedPairsError:
        return Guess(PAIRS)
    except UnknownShapeError as error:
        prompt, completion = error.suggestion or (None, None)
        if completion not in (*spellings.REFERENCES, "answers", *spellings.LABELS) and _fits(first, data, PROMPTS):
            return Guess(PROMPTS)
        if completion is None:
            raise
    suggested = data.model_copy(update={"prompt_field": prompt, "completion_field": completion})
    return replace(_guess_answers(first, suggested), prompt_field=prompt, completion_field=completion)


def _are_items(pairs: Iterable[Conversation]) -> bool:
    """Whether an `output` of two texts is more likely one answer, such as a list of two names."""
    return all(as_label(pair.messages[-1]["content"]) and "output" in pair.columns for pair in pairs)


def _guess_answers(source: Source, data: DataConfig) -> Guess:
    # Beside an answer that names a class, 0 and 1 are more likely its number.
    if not (data.completion_field or "").startswith(spellings.LABELS):
        with suppress(DataError), closing(_rows(source, data, LABELLED)) as rows:
            if {row.label for row in islice(rows, _SEARCHED_ROWS)} == {0, 1}:
                return Guess(LABELLED)
    with closing(_rows(source, data, ANSWERS)) as rows:
        first = list(islice(rows, _FIRST_ROWS))
        if first and not any(row.text is not None or trained_turns(row.messages) for row in first):
            return Guess(PROMPTS)
        return Guess(ANSWERS, labels=_classes(chain(first, islice(rows, _SEARCHED_ROWS))))


def _fits(source: Source, data: DataConfig, kind: RowKind) -> bool:
    try:
        next(SourceReader(source, data, kind).conversations())
    except (UnknownShapeError, ConfigError):
        return False
    return True


def _rows(source: Source, data: DataConfig, kind: RowKind) -> Generator[Conversation, None, None]:
    for position, row in SourceReader(source, data, kind).conversations():
        if isinstance(row, Conversation):
            yield row
        elif not data.skip_broken_rows:
            raise DataError(f"{locate(source, position)}: {row}.")


def _classes(rows: Iterable[Conversation]) -> tuple[str, ...]:
    labels: set[str] = set()
    count = 0
    for row in rows:
        if not row.messages or row.messages[-1]["role"] != "assistant" or len(labels) > MAX_CLASSES:
            return ()
        if answer := row.messages[-1]["content"].strip():
            if not as_label(answer):
                return ()
            labels.add(answer)
            count += 1
    return tuple(sorted(labels)) if are_classes(labels, count) else ()
