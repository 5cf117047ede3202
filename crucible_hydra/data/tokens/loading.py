"""From the sources that a setting names to their cached tokens."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.data import DataConfig, SourceConfig, Sources, source_list
from crucible_hydra.data.files.pictures import EmbeddedPictures, embedded_content, file_stamp, picture_path
from crucible_hydra.data.files.sources import Source, idle_settings, open_sources, rows_source
from crucible_hydra.data.kinds import RowKind
from crucible_hydra.data.shapes.columns import COLUMN_SETTINGS, UnknownShapeError, column_settings
from crucible_hydra.data.shapes.conversations import Conversation
from crucible_hydra.data.shapes.messages import pictures_in
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.data.split import Pool
from crucible_hydra.data.tokens.cache import Entry, EntryWriter, cached_entry
from crucible_hydra.data.tokens.findings import Findings, count_rows
from crucible_hydra.data.tokens.rows import BROKEN, MARKED_BAD, OVERLONG, RowTokenizer
from crucible_hydra.data.tokens.writing import write_rows
from crucible_hydra.errors import BrokenRowError, ConfigError, DataError, raise_problems

OVER_THE_CAP = "over the source's max_rows"
_SETTINGS_THAT_LEAVE_TOKENS_ALONE = {"train", "eval", "test", "eval_fraction", "shuffle", "max_dropped", "overlap"}
_MOST_SEPARATE_PATHS = 50


class OpenSource(NamedTuple):
    config: SourceConfig
    files: list[Source]

    @property
    def name(self) -> str:
        path = self.config.path
        return self.config.name or (path if isinstance(path, str) else ", ".join(path))


class _Tokenized(NamedTuple):
    entry: Entry
    findings: Findings
    warnings: list[str]
    embedded: EmbeddedPictures


@dataclass(frozen=True)
class Loaded:
    """The sources of one setting, such as data.train."""

    sources: Sequence[OpenSource]
    findings: Sequence[Findings]
    pool: Pool
    rows: NDArray[np.intp]
    """The pool's rows that are within their source's cap."""
    drops: Counter[str]
    warnings: list[str]


def open_group(key: str, sources: Sources, data: DataConfig) -> list[OpenSource]:
    try:
        configs = source_list(sources) or [SourceConfig(path=[])]
    except ValueError as error:
        raise ConfigError(f"{key}: {error}.") from None
    # Each source keeps a file open, and a long list of bare paths is the shards of one.
    if len(configs) > _MOST_SEPARATE_PATHS and isinstance(sources, list) and all(isinstance(s, str) for s in sources):
        configs = [SourceConfig(path=list(map(str, sources)))]
    opened = [OpenSource(config, open_sources(key, config.path, data.for_source(config))) for config in configs]
    raise_problems([line for config, files in opened for line in idle_settings(_own(config), files)])
    return opened


def open_rows(name: str, rows: Iterable[Mapping[str, Any]]) -> list[OpenSource]:
    return [OpenSource(SourceConfig(path=name), [rows_source(name, rows)])]


def optional_settings(source: OpenSource, data: DataConfig) -> Iterator[tuple[str, ...]]:
    """The field names of `data` describe the training files. Others may do without these, tried in this order."""
    own = _own(source.config)
    if label := ("label_field",) * bool(data.label_field and not own.label_field):
        yield label
    if column_settings(data) and not column_settings(own) and data.prompt_template is None:
        yield (*COLUMN_SETTINGS, *label)


def _own(source: SourceConfig) -> DataConfig:
    return DataConfig(**source.own_settings())


@dataclass(frozen=True)
class Loader:
    data: DataConfig
    chat: ChatFormat
    max_length: int
    cache_dir: Path
    kind: RowKind

    def load(self, sources: list[OpenSource], *, held_out: bool) -> Loaded:
        parts = [self._tokenize_source(source, held_out) for source in sources]
        pool = Pool(
            [part.entry for part in parts],
            [source.config.name for source in sources],
            [part.embedded for part in parts],
        )
        warnings = [line for part in parts for line in part.warnings]
        drops = sum((Counter(part.findings.drops) for part in parts), Counter[str]())
        kept = []
        for number, source in enumerate(sources):
            rows, cap = pool.rows_of(number), source.config.max_rows
            if not len(rows) and (source.config.name or source.config.weight or not len(pool.index)):
                advice = "The data needs at least one prompt with an answer."
                if OVERLONG in drops:
                    advice = f"Raise model.max_length, which is {self.max_length:,}."
                where = f" in {source.name}" if len(pool.index) else ""
                raise DataError("\n".join([*warnings, f"No usable row is left{where}. {advice}"]))
            self._check_drops(source, parts[number])
            if cap and len(rows) > cap:
                drops[OVER_THE_CAP] += len(rows) - cap
                warnings.append(f"Dropped {count_rows(len(rows) - cap)} of {source.name}, {OVER_THE_CAP}.")
                # By content, because the first rows of a sorted file are no sample of it.
                rows = np.sort(rows[np.argsort(pool.index["digest"][rows].view("S16"), kind="stable")[:cap]])
            kept.append(rows)
        if len(sources) > 1 and (shared := _rows_in_several([pool.index["digest"][rows] for rows in kept])):
            warnings.append(f"Sources repeat each other in {count_rows(shared)}, and each copy is kept.")
        return Loaded(sources, [part.findings for part in parts], pool, np.concatenate(kept), drops, warnings)

    def _check_drops(self, source: OpenSource, part: _Tokenized) -> None:
        """Counts only the drops that neither a setting nor the file itself asked for."""
        asked_for = (BROKEN, MARKED_BAD, *[OVERLONG] * (self.data.overlong == "drop"))
        drops = {reason: count for reason, count in part.findings.drops.items() if not reason.startswith(asked_for)}
        if (share := sum(drops.values()) / (part.findings.read or 1)) <= self.data.max_dropped:
            return
        advice = f"Fix the rows, or accept that with data.max_dropped={math.ceil(share * 100) / 100}."
        if OVERLONG in drops:
            choices = "data.overlong=drop" + " or data.overlong=truncate" * bool(self.kind.answers)
            advice += f" For long rows, raise model.max_length, which is {self.max_length:,}"
            advice += "." if self.data.overlong else f", or choose {choices}."
        problem = (
            f"{sum(drops.values()):,} of the {count_rows(part.findings.read)} of {source.name} would be dropped, "
            f"which is over {self.data.max_dropped * 100:g}%. {advice}"
        )
        raise DataError("\n".join([*(line for line in part.warnings if line.startswith("Dropped")), problem]))

    def _tokenize_source(self, source: OpenSource, held_out: bool) -> _Tokenized:
        data = self.data.for_source(source.config)
        try:
            part = self._tokenize(source.files, data)
        except UnknownShapeError:
            for keys in optional_settings(source, data) if held_out else ():
                with suppress(UnknownShapeError):
                    part = self._tokenize(source.files, data.model_copy(update=dict.fromkeys(keys)))
                    unused = " and ".join(f"data.{key}" for key in keys if getattr(data, key) is not None)
                    misfit = f"{source.files[0].name} does not fit {unused}"
                    part.warnings.append(f"{misfit}, and is read by its own column names.")
                    return part
            raise
        if source.config.system and not part.findings.given_system:
            raise ConfigError(
                f"The system setting of {source.name} can have no effect: every row has its own system message or is "
                "plain text. Remove one or the other."
            )
        return part

    def _tokenize(self, files: list[Source], data: DataConfig) -> _Tokenized:
        digests, folders = [file.digest() for file in files], [str(file.folder) for file in files]

        def build(writer: EntryWriter) -> dict[str, Any]:
            findings = write_rows(files, RowTokenizer(data, self.chat, self.max_length, self.kind), writer)
            for file, digest in zip(files, digests, strict=True):
                if file.digest() != digest:
                    raise DataError(f"{file.name} changed while it was being read. Run again once it is complete.")
            return {"findings": vars(findings), "folders": folders}

        def is_current(summary: dict[str, Any]) -> bool:
            stamps = summary["findings"]["files"]
            is_moved = bool(stamps) and summary["folders"] != folders
            return not is_moved and all(file_stamp(Path(path)) == stamp for path, stamp in stamps.items())

        settings = data.model_dump(exclude=_SETTINGS_THAT_LEAVE_TOKENS_ALONE)
        kind = [self.kind.answers, _code_of(self.kind.label)]
        identity = [digests, settings, self.chat.fingerprint, self.max_length, kind]
        entry = cached_entry(self.cache_dir, identity, build, is_current)
        findings = Findings(**entry.summary["findings"])
        return _Tokenized(
            entry, findings, findings.lines(files), EmbeddedPictures(partial(self._embedded, files, data))
        )

    def _embedded(self, files: list[Source], data: DataConfig) -> Iterator[bytes]:
        for file in files:
            for _, row in SourceReader(file, data, self.kind).conversations():
                for value in pictures_in(row.messages) if isinstance(row, Conversation) else ():
                    with suppress(BrokenRowError):  # Its row was skipped, or `Picture.read` reports it.
                        if not picture_path(value, file.folder):
                            yield embedded_content(value, fetch=data.fetch_images)


def _code_of(function: Callable[[Any], float] | None) -> str:
    with suppress(TypeError, OSError):
        return inspect.getsource(function) if function else ""
    return repr(function)


def _rows_in_several(digests: list[NDArray[np.void]]) -> int:
    distinct = [np.unique(part.view("S16")) for part in digests]
    return sum(map(len, distinct)) - len(np.unique(np.concatenate(distinct)))
