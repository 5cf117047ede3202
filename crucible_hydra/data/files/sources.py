"""Where rows come from: files, globs, Hugging Face datasets and Python objects."""

import glob
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crucible_hydra.config.schema import DataConfig, Sources
from crucible_hydra.data.files.json_rows import read_json
from crucible_hydra.data.files.rows import BrokenRowError, Record, Warn, check_limits
from crucible_hydra.data.files.table_rows import Recognises, read_table
from crucible_hydra.data.files.text_files import open_bytes, open_text
from crucible_hydra.errors import ConfigError, DataError

_DATASET = re.compile(r"hf:(?P<id>[^:@]+)(?::(?P<subset>[^:@]+))?@(?P<split>.+)")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class FileSource:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def _suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def digest(self) -> str:
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() + self._suffix
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from None

    def records(self, recognises: Recognises, warn: Warn) -> Iterator[Record]:
        try:
            with open_bytes(self.path) as raw:
                parquet = raw.read(4) == b"PAR1"
            if parquet or self._suffix == ".parquet":
                yield from self._parquet_records()
                return
            with open_text(self.path, warn) as file:
                looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', file.read(1000))
                file.seek(0)
                if looks_like_json or self._suffix in _JSON_SUFFIXES:
                    yield from read_json(file, self.name)
                else:
                    yield from read_table(file, self.name, "\t" if self._suffix == ".tsv" else ",", recognises, warn)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise DataError(f"Cannot read {self.path}, which may be damaged or cut off: {error}") from None

    def _parquet_records(self) -> Iterator[Record]:
        import pyarrow
        import pyarrow.parquet

        try:
            with open_bytes(self.path) as file:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
                yield from _numbered(_unpadded(row) for batch in batches for row in batch.to_pylist())
        except pyarrow.ArrowException as error:
            raise DataError(f"Cannot read {self.path} as Parquet; it may be damaged or cut off: {error}") from None


@dataclass(frozen=True)
class RowsSource:
    name: str
    rows: Iterable[Any]
    from_arrow: bool = False

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows:
            try:
                check_limits(row)
                digest.update(json.dumps(row, default=_describe, skipkeys=True).encode())
            except BrokenRowError as error:
                digest.update(str(error).encode())
        return digest.hexdigest()

    def records(self, recognises: Recognises, warn: Warn) -> Iterator[Record]:
        return _numbered(map(_unpadded, self.rows) if self.from_arrow else self.rows)


Source = FileSource | RowsSource


def locate(source: Source, position: int) -> str:
    return f"{source.name}, line {position}" if position > 0 else f"{source.name}, row {-position}"


def missing_sources(data: DataConfig) -> list[str]:
    given = {"data.train": data.train, "data.eval": data.eval, "data.test": data.test}
    return [line for key, sources in given.items() if sources is not None for line in source_problems(key, sources)]


def source_problems(key: str, sources: Sources) -> list[str]:
    """Cheap: reads no file and calls no server."""
    entries = [sources] if isinstance(sources, str) else sources
    problems = [] if entries else [f"{key} is an empty list. Name a file, or set it to null."]
    for entry in entries:
        if entry.startswith("hf:"):
            if not _DATASET.fullmatch(entry):
                problems.append(f"{key}: write {entry} as hf:ID@SPLIT or hf:ID:SUBSET@SPLIT.")
        elif _is_folder(entry):
            problems.append(f"{key}: {entry} is a folder. Name its files, such as {Path(entry, '*.jsonl')}.")
        elif not _files(entry):
            problems.append(f"{key}: no file matches {entry}. Check the path.")
    return problems


def open_sources(key: str, sources: Sources) -> list[Source]:
    if problems := source_problems(key, sources):
        raise DataError("\n".join(problems))
    found: list[Source] = []
    for entry in [sources] if isinstance(sources, str) else sources:
        found += [_load_dataset(entry)] if entry.startswith("hf:") else map(FileSource, _files(entry))
    return found


def _is_folder(entry: str) -> bool:
    return os.path.isdir(entry)  # noqa: PTH112  Unlike Path.is_dir, it never raises.


def _files(entry: str) -> list[Path]:
    matches = [entry] if os.path.lexists(entry) else sorted(glob.glob(entry, recursive=True))  # noqa: PTH207
    return [Path(match) for match in matches if os.path.isfile(match)]  # noqa: PTH113


def _load_dataset(entry: str) -> RowsSource:
    try:
        import datasets
    except ImportError:
        raise ConfigError(f"{entry} needs the hub extra: pip install 'crucible-hydra[hub]'") from None
    parts = _DATASET.fullmatch(entry)
    assert parts, "source_problems has checked the form"
    try:
        return RowsSource(
            entry, datasets.load_dataset(parts["id"], parts["subset"], split=parts["split"]), from_arrow=True
        )
    except Exception as error:  # The library's failures share no base class.
        raise DataError(
            f"Cannot load {entry}: {error}\nCheck the id, subset and split; a private or gated dataset needs HF_TOKEN."
        ) from None


def _numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(-number, row) for number, row in enumerate(rows, 1))


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object, such as a tool's parameters, the keys of all the others, as nulls."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    return {column: without_nulls(value) for column, value in row.items()}


def _describe(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else repr(value)
