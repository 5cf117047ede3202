"""One pass from sources to a cache entry, a few rows at a time, so that memory stays flat."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.sources import Source, locate
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.fields import UnreadField, ignoring
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.data.tokens.cache import EntryWriter
from crucible_hydra.data.tokens.findings import Findings, Place, count_rows
from crucible_hydra.data.tokens.rows import BROKEN, OVERLONG, RowOutcome, RowTokenizer
from crucible_hydra.data.tokens.workers import parallel_map
from crucible_hydra.errors import DataError

_REPEATED = "An earlier row is repeated, and each copy is kept"
_REPORTED_PROBLEMS = 10
_NAMED_FIELDS = 20
_SECONDS_BETWEEN_REPORTS = 5
_ADVICE = {
    BROKEN: "Fix that, or set data.skip_broken_rows=true to leave such rows out.",
    OVERLONG: "Raise model.max_length, or set data.overlong to drop or truncate.",
}

log = logging.getLogger(__name__)


def write_rows(sources: Sequence[Source], tokenizer: RowTokenizer, writer: EntryWriter) -> Findings:
    findings = Findings()
    unread = _UnreadFields(findings, tokenizer.data)
    seen: set[bytes] = set()
    fatal = {BROKEN: not tokenizer.data.skip_broken_rows, OVERLONG: tokenizer.data.overlong == "error"}
    next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
    for number, source in enumerate(sources):
        problems: list[RowOutcome] = []
        reader = SourceReader(source, tokenizer.data, tokenizer.kind)
        records = reader.conversations(partial(findings.warn, number))
        # With pictures, workers would more than double the memory.
        mapped = parallel_map(replace(tokenizer, folder=source.folder), records, stays=lambda: findings.images > 0)
        with closing(mapped) as outcomes:
            for outcome in outcomes:
                findings.read += 1
                if time.monotonic() > next_report:
                    log.info("Read %s so far, now in %s.", count_rows(findings.read), source.name)
                    next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
                findings.given_system += outcome.given_system
                findings.images += outcome.images
                findings.image_tokens += outcome.image_tokens
                findings.files |= outcome.files
                for field in outcome.unread:
                    unread.note(field, (number, outcome.position, ""))
                if outcome.stored:
                    writer.add(outcome.stored)
                    if outcome.stored.digest in seen:
                        outcome.notes[_REPEATED] = ""
                    seen.add(outcome.stored.digest)
                    for remark, detail in outcome.notes.items():
                        findings.note(remark, (number, outcome.position, detail))
                elif not fatal.get(outcome.drop_reason):
                    findings.drop(outcome.drop_reason, (number, outcome.position, outcome.detail))
                else:
                    problems.append(outcome)
                    if len(problems) > _REPORTED_PROBLEMS:
                        break
        if problems:
            raise DataError(_describe(source, problems, tokenizer.max_length))
        findings.silenced = sorted({*findings.silenced, *reader.silenced})
    return findings


class _UnreadFields:
    """One note a field, up to a number, since a file can have as many different fields as it has rows."""

    def __init__(self, findings: Findings, data: DataConfig) -> None:
        self._findings = findings
        self._data = data
        self._remarks: dict[UnreadField, str] = {}
        self._last_row: tuple[int, int] | None = None

    def note(self, field: UnreadField, place: Place) -> None:
        if field not in self._remarks and len(self._remarks) < _NAMED_FIELDS:
            self._remarks[field] = f"{str(field)[0].upper()}{str(field)[1:]} is not read\n{self._advice(field)}"
        if field in self._remarks:
            self._findings.note(self._remarks[field], place)
        elif self._last_row != place[:2]:
            self._last_row = place[:2]
            self._findings.note("Still more fields are not read", (*place[:2], field.written))

    def _advice(self, field: UnreadField) -> str:
        if field.owner != "the row":
            use = "To use it, move its text into the message's content."
        elif field.name in spellings.VERDICTS:
            use = f"If it marks good and bad answers, set data.label_field={field.name}."
        else:
            use = "To use it, move it into a chat's messages, or in other rows name it in data.prompt_template."
        # Each line lists the earlier fields too, so that the last one silences them all.
        return f"{use} To silence this, set {ignoring(self._data, [known.name for known in (*self._remarks, field)])}."


def _describe(source: Source, problems: list[RowOutcome], max_length: int) -> str:
    positions: dict[str, list[int]] = {}
    for problem in problems[:_REPORTED_PROBLEMS]:
        text = problem.detail or f"the row is {OVERLONG}, {max_length:,} tokens"
        positions.setdefault(text, []).append(problem.position)
    lines = []
    for text, (first, *others) in positions.items():
        also = f" (also {', '.join(str(abs(position)) for position in others)})" if others else ""
        lines.append(f"{locate(source, first)}{also}: {text}.")
    if len(problems) > _REPORTED_PROBLEMS:
        lines.append(f"There are more; reading stopped after {_REPORTED_PROBLEMS}.")
    return "\n".join([*lines, *dict.fromkeys(_ADVICE[problem.drop_reason] for problem in problems)])
