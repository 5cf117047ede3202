"""What a file seems to hold, for `init`. It reads rows but needs no tokenizer."""

from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from crucible_hydra.chat.masking import trained_turns
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.classes import MAX_CLASSES, are_classes, as_label
from crucible_hydra.data.files.sources import Source, open_sources
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS, RowKind
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.columns import UnknownShapeError
from crucible_hydra.data.shapes.conversations import Conversation
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.errors import ConfigError

_ROWS_SEARCHED_FOR_CLASSES = 100_000


@dataclass(frozen=True)
class Guess:
    kind: RowKind
    prompt_field: str | None
    completion_field: str | None
    """Both are None where the rows need no more settings than were given."""
    labels: tuple[str, ...]
    """Empty unless the answers look like class labels."""


def guess_rows(source: str, data: DataConfig) -> Guess:
    """From the first file that `source` names. Raises the DataError that `plan` would, if there is no guess."""
    first = open_sources("data.train", source, data)[0]
    try:
        labels = _labels(first, data, ANSWERS)
        return Guess(PROMPTS if _is_unanswered(first, data) else ANSWERS, None, None, labels)
    except UnknownShapeError as error:
        if _fits(first, data, PAIRS):
            return Guess(PAIRS, None, None, ())
        prompt, completion = error.suggestion or (None, None)
        if completion not in (*spellings.REFERENCES, *spellings.LABELS) and _fits(first, data, PROMPTS):
            return Guess(PROMPTS, None, None, ())
        if completion is None:
            raise
    suggested = data.model_copy(update={"prompt_field": prompt, "completion_field": completion})
    return Guess(ANSWERS, prompt, completion, _labels(first, suggested, ANSWERS))


def _fits(source: Source, data: DataConfig, kind: RowKind) -> bool:
    with suppress(UnknownShapeError, ConfigError):
        _labels(source, data, kind)
        return True
    return False


def _labels(source: Source, data: DataConfig, kind: RowKind) -> tuple[str, ...]:
    """Reads on while the answers could be labels, because files are often sorted by label."""
    labels: set[str] = set()
    rows = 0
    with closing(SourceReader(source, data, kind).conversations(lambda _: None)) as records:
        for _, row in islice(records, _ROWS_SEARCHED_FOR_CLASSES):
            if isinstance(row, Conversation):
                if not row.messages or row.messages[-1]["role"] != "assistant" or len(labels) > MAX_CLASSES:
                    return ()
                if answer := row.messages[-1]["content"].strip():
                    if not as_label(answer):
                        return ()
                    labels.add(answer)
                    rows += 1
    return tuple(sorted(labels)) if are_classes(labels, rows) else ()


def _is_unanswered(source: Source, data: DataConfig) -> bool:
    """Whether the first rows are chats without any answer."""
    with closing(SourceReader(source, data, ANSWERS).conversations(lambda _: None)) as records:
        rows = [row for _, row in islice(records, 20) if isinstance(row, Conversation)]
    return bool(rows) and not any(row.text is not None or trained_turns(row.messages) for row in rows)
