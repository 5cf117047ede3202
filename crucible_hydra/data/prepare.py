"""From the data settings to training, held-out and test rows, with an account of every row read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crucible_hydra.config.schema import DataConfig, Sources
from crucible_hydra.data.batches import Batches
from crucible_hydra.data.cache import Entry, EntryWriter, cached_entry
from crucible_hydra.data.chat.chat_format import ChatFormat
from crucible_hydra.data.files.sources import RowsSource, Source, open_sources
from crucible_hydra.data.findings import Findings
from crucible_hydra.data.findings import rows as count_rows
from crucible_hydra.data.row_tokens import OVERLONG, RowTokenizer
from crucible_hydra.data.shapes import COLUMN_SETTINGS, UnknownShapeError, column_settings
from crucible_hydra.data.split import RowKind, Split
from crucible_hydra.data.tokenizing import write_rows
from crucible_hydra.errors import ConfigError, DataError

_SETTINGS_THAT_LEAVE_TOKENS_ALONE = {"train", "eval", "test", "eval_fraction", "shuffle"}


@dataclass(frozen=True)
class DataReport:
    """Over data.train and data.eval, `read == train + eval + dropped`."""

    read: int
    train: int
    eval: int
    dropped: int
    drops: Mapping[str, int]
    warnings: Sequence[str]


@dataclass(frozen=True)
class PreparedData:
    train: Split
    eval: Split | None
    test: Split | None
    report: DataReport

    def batches(self, batch_size: int, seed: int, shuffle: bool) -> Batches:
        return Batches(len(self.train), batch_size, seed, shuffle)


@dataclass(frozen=True)
class _Tokenized:
    entry: Entry
    findings: Findings
    warnings: list[str]

    def whole(self) -> Split:
        return Split(self.entry, np.arange(len(self.entry.index)), self.warnings)


def prepare_split(
    sources: Sources, data: DataConfig, chat: ChatFormat, max_length: int, cache_dir: Path, *, kind: RowKind = "answers"
) -> Split:
    return _tokenize_held_out(open_sources("--data", sources), data, chat, max_length, cache_dir, kind).whole()


def prepare_data(
    data: DataConfig,
    chat: ChatFormat,
    max_length: int,
    cache_dir: Path,
    *,
    rows: Sequence[Mapping[str, Any]] | None = None,
    eval_rows: Sequence[Mapping[str, Any]] | None = None,
    kind: RowKind = "answers",
) -> PreparedData:
    """`rows` and `eval_rows` stand in for data.train and data.eval."""
    parts = _tokenize_all(_sources(data, rows, eval_rows), data, chat, max_length, cache_dir, kind)
    if data.system and not any(part.findings.given_system for part in parts.values()):
        raise ConfigError(
            "data.system can have no effect: every row has its own system message or is plain text. "
            "Set data.system=null, or remove the rows' system messages."
        )
    warnings = [line for part in parts.values() for line in part.warnings]
    if chat.is_plain:
        warnings.append("The model has no chat template, so chats are written as plain 'User:' and 'Assistant:' text.")
    held_out: Split | None
    if "eval" in parts:
        train, held_out = parts["train"].whole(), parts["eval"].whole()
    else:
        train, held_out = _hold_out(parts["train"], data.eval_fraction, warnings)
    test = parts["test"].whole() if "test" in parts else None
    warnings += _overlap("held-out", held_out, "training", train)
    warnings += _overlap("test", test, "training", train) + _overlap("test", test, "held-out", held_out)
    counted = [part.findings for key, part in parts.items() if key != "test"]
    drops = sum((Counter(findings.drops) for findings in counted), Counter[str]())
    read = sum(findings.read for findings in counted)
    report = DataReport(read, len(train), len(held_out or ()), drops.total(), dict(drops), [*dict.fromkeys(warnings)])
    return PreparedData(train, held_out, test, report)


def _sources(data: DataConfig, rows: Sequence[Any] | None, eval_rows: Sequence[Any] | None) -> dict[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for key, in_memory, sources in (
        ("train", rows, data.train),
        ("eval", eval_rows, data.eval),
        ("test", None, data.test),
    ):
        if in_memory is not None:
            # Rows are read twice, to find the cache entry and to fill it, so a generator must be kept.
            found[key] = [RowsSource(f"The list of {key} rows", list(in_memory))]
        elif sources is not None:
            found[key] = open_sources(f"data.{key}", sources)
    if "train" not in found:
        raise ConfigError("There is no training data. Set data.train=FILE.")
    return found


def _tokenize_all(
    groups: dict[str, list[Source]], data: DataConfig, chat: ChatFormat, max_length: int, cache_dir: Path, kind: RowKind
) -> dict[str, _Tokenized]:
    parts, problems = {}, []
    for key, sources in groups.items():
        try:
            tokenize = _tokenize if key == "train" else _tokenize_held_out
            parts[key] = tokenize(sources, data, chat, max_length, cache_dir, kind)
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise DataError("\n".join(dict.fromkeys(problems)))
    return parts


def _tokenize_held_out(
    sources: list[Source], data: DataConfig, chat: ChatFormat, max_length: int, cache_dir: Path, kind: RowKind
) -> _Tokenized:
    """The field names describe the training files; other files may do without them by having a known shape."""
    try:
        return _tokenize(sources, data, chat, max_length, cache_dir, kind)
    except UnknownShapeError:
        if column_settings(data) and data.prompt_template is None:
            with suppress(UnknownShapeError):
                detected = data.model_copy(update=dict.fromkeys(COLUMN_SETTINGS))
                part = _tokenize(sources, detected, chat, max_length, cache_dir, kind)
                named = " and ".join(column_settings(data))
                part.warnings.append(f"{sources[0].name} does not fit {named}, and is read by its own column names.")
                return part
        raise


def _tokenize(
    sources: list[Source], data: DataConfig, chat: ChatFormat, max_length: int, cache_dir: Path, kind: RowKind
) -> _Tokenized:
    digests = [source.digest() for source in sources]

    def build(writer: EntryWriter) -> dict[str, Any]:
        findings = write_rows(sources, RowTokenizer(data, chat, max_length, kind), writer)
        for source, digest in zip(sources, digests, strict=True):
            if source.digest() != digest:
                raise DataError(f"{source.name} changed while it was being read. Run again once it is complete.")
        return asdict(findings)

    settings = data.model_dump(exclude=_SETTINGS_THAT_LEAVE_TOKENS_ALONE)
    entry = cached_entry(cache_dir, [digests, settings, chat.fingerprint, max_length, kind], build)
    findings = Findings(**entry.summary)
    warnings = findings.lines(sources)
    if not len(entry.index):
        if OVERLONG in findings.drops:
            advice = f"Raise model.max_length, which is {max_length:,}."
        else:
            advice = "The data needs at least one prompt with an answer."
        raise DataError("\n".join([*warnings, f"No usable row is left. {advice}"]))
    return _Tokenized(entry, findings, warnings)


def _hold_out(part: _Tokenized, fraction: float, warnings: list[str]) -> tuple[Split, Split | None]:
    """A row's side depends on its prompt alone: not on the seed, its position, or the other rows."""
    held = part.entry.index["prompt_hash"] < np.uint64(fraction * 2**64)
    if held.all():
        raise DataError(
            f"data.eval_fraction={fraction} holds out every row, because equal prompts stay together and there are "
            "few different ones. Set data.eval_fraction=0, give data.eval, or add rows."
        )
    if not held.any():
        if fraction:
            warnings.append(
                f"data.eval_fraction={fraction} holds out none of the {count_rows(len(held))}, so nothing is "
                "evaluated. Raise it, give data.eval, or add rows with other prompts."
            )
        return part.whole(), None
    return Split(part.entry, np.flatnonzero(~held), part.warnings), Split(part.entry, np.flatnonzero(held))


def _overlap(name: str, split: Split | None, other_name: str, other: Split | None) -> list[str]:
    if split is None or other is None or not (shared := np.isin(split.prompt_hashes, other.prompt_hashes).sum()):
        return []
    return [
        f"The {name} data overlaps the {other_name} data: {shared:,} of its {count_rows(len(split))} "
        "repeat a prompt, which flatters its scores."
    ]
