"""Where rows come from: files, globs, Hugging Face datasets and Python objects."""

import glob
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal

from crucible_hydra.config.data import DataConfig, SourceConfig, source_list
from crucible_hydra.config.fields import Paths
from crucible_hydra.data.files.json_rows import read_json
from crucible_hydra.data.files.objects import arrow_row, batch_rows, frame_rows, is_instance, picture_bytes, python_row
from crucible_hydra.data.files.picture_folders import folder_problems, folder_rows, is_picture, picture_rows
from crucible_hydra.data.files.rows import (
    Recognises,
    Record,
    Warn,
    check_limits,
    check_unique_columns,
    numbered,
    quietly,
)
from crucible_hydra.data.files.table_rows import delimiter_problems, delimiters_to_try, read_table
from crucible_hydra.data.files.text_files import earlier_encoding, encoding_problems, open_bytes, open_text
from crucible_hydra.errors import BrokenRowError, ConfigError, CrucibleError, DataError, PluginError
from crucible_hydra.plugins import load_plugin

_DATASET = re.compile(r"hf:(?P<id>[^:@]+)(?::(?P<subset>[^:@]+))?@(?P<split>.+)")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class FileSource:
    path: Path
    encoding: str | None = None
    delimiter: str | None = None
    rules: int = 2

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def folder(self) -> Path:
        """What the paths of its pictures are relative to."""
        return self.path.absolute().parent

    @property
    def _suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def _encoding(self) -> str | None:
        return self.encoding or (earlier_encoding(self.path) if self.rules == 1 else None)

    def digest(self) -> str:
        try:
            with self.path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from None
        return json.dumps([content, self._suffix, self.encoding, self.delimiter])

    def format(self) -> Literal["parquet", "json", "table"]:
        with self._reading(), open_bytes(self.path) as raw:
            if raw.read(4) == b"PAR1":
                return "parquet"
        if self._suffix in _JSON_SUFFIXES:
            return "json"
        with self._reading(), open_text(self.path, self._encoding) as file:
            return "json" if re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', file.read(1000)) else "table"

    def records(self, recognises: Recognises | None = None, warn: Warn = quietly) -> Iterator[Record]:
        with self._reading():
            if (kind := self.format()) == "parquet":
                yield from self._parquet_records()
                return
            with open_text(self.path, self._encoding) as file:
                if not (self.encoding or file.encoding.startswith("utf")):
                    warn(f"is not UTF-8 and was read as {file.encoding}. If that is wrong, set data.encoding.")
                if kind == "json":
                    yield from read_json(file, self.name, recognises)
                else:
                    delimiters = delimiters_to_try(file, self.delimiter, "\t" if self._suffix == ".tsv" else ",")
                    yield from read_table(file, self.name, delimiters, recognises, warn)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise DataError(f"{self.path} {_encoding_advice(error)}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {self.path}, which may be damaged or cut off: {error}") from None

    def _parquet_records(self) -> Iterator[Record]:
        import pyarrow

        try:
            with open_bytes(self.path) as file:
                table = open_parquet(file)
                # The datasets library keeps the names of classes here.
                described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
                features = described.get("info", {}).get("features") or {}
                check_unique_columns(self.name, table.schema_arrow.names)
                batches = table.iter_batches(batch_size=64)
                rows = (batch_rows(batch) if self.rules > 1 else batch.to_pylist() for batch in batches)
                yield from numbered(arrow_row(row, features) for row in chain.from_iterable(rows))
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"Cannot read {self.path} as Parquet; it may be damaged or cut off: {error}") from None


@dataclass(frozen=True)
class RowsSource:
    name: str
    rows: Iterable[Any]
    """Read more than once."""
    features: Mapping[str, Any] | None = None
    """Given for rows that Arrow holds."""
    folder: Path = field(default_factory=Path.cwd)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, row in self.records():
            try:
                check_limits(row)
                digest.update(json.dumps(row, default=_describe, skipkeys=True).encode())
            except BrokenRowError as error:
                digest.update(str(error).encode())
        return digest.hexdigest()

    def records(self, recognises: Recognises | None = None, warn: Warn = quietly) -> Iterator[Record]:
        features = self.features
        return numbered(self.rows if features is None else (arrow_row(row, features) for row in self.rows))


Source = FileSource | RowsSource


def open_parquet(file: BinaryIO) -> Any:
    """It reads a page at a time. By default Arrow reads a whole row group, which may be the whole file."""
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def rows_source(name: str, rows: Any) -> RowsSource:
    """Rows given in Python: any iterable of mappings, a pandas DataFrame, an Arrow table or a `datasets` dataset."""
    if is_instance(rows, "datasets", "Dataset") or is_instance(rows, "datasets", "IterableDataset"):
        plain = rows.with_format(None)
        for column, feature in (rows.features or {}).items():
            if is_instance(feature, "datasets", "Image"):  # The file's own bytes, not a decoded copy.
                plain = plain.cast_column(column, type(feature)(decode=False))
        features = rows.features.to_dict() if rows.features else {}
        return RowsSource(name, plain if hasattr(plain, "__len__") else list(plain), features)
    if is_instance(rows, "pyarrow", "Table"):
        check_unique_columns(name, rows.column_names)
        return RowsSource(name, rows.to_pylist(), {})
    if is_instance(rows, "pandas", "DataFrame"):
        check_unique_columns(name, list(rows.columns))
        rows = frame_rows(rows)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise DataError(
            f"{name} must be a list of dicts, a DataFrame or one split of a dataset, but is a {type(rows).__name__}. "
            "Files are named in data.train and data.eval."
        )
    return RowsSource(name, [python_row(row) for row in rows])


def locate(source: Source, position: int) -> str:
    return f"{source.name}, line {position}" if position > 0 else f"{source.name}, row {-position}"


def missing_sources(data: DataConfig) -> list[str]:
    given = {"data.train": data.train, "data.eval": data.eval, "data.test": data.test}
    problems = [
        line
        for key, sources in given.items()
        if sources is not None
        for source in source_list(sources) or [SourceConfig(path=[])]
        for line in source_problems(key, source.path, data.for_source(source))
    ]
    return list(dict.fromkeys(problems))


def source_problems(key: str, sources: Paths, data: DataConfig | None = None) -> list[str]:
    """Cheap: reads no file and calls no server."""
    entries = [sources] if isinstance(sources, str) else sources
    problems = [] if entries else [f"{key} is an empty list. Name a file, or set it to null."]
    for entry in entries:
        if entry.startswith("hf:"):
            if not _DATASET.fullmatch(entry):
                problems.append(f"{key}: write {entry} as hf:ID@SPLIT or hf:ID:SUBSET@SPLIT.")
        elif entry.startswith("python:"):
            continue
        elif _is_folder(entry):
            problems += [f"{key}: {entry} {problem}" for problem in folder_problems(Path(entry))]
        elif not _files(entry):
            problems.append(f"{key}: no file matches {entry}. Check the path.")
    if data is not None:
        problems += [*encoding_problems(data.encoding), *delimiter_problems(data.delimiter)]
    return problems


def open_sources(key: str, sources: Paths, data: DataConfig | None = None) -> list[Source]:
    """`data` gives the files their encoding and delimiter."""
    if problems := source_problems(key, sources, data):
        raise DataError("\n".join(problems))
    settings = (data.encoding, data.delimiter, data.rules) if data else ()
    found: list[Source] = []
    for entry in [sources] if isinstance(sources, str) else sources:
        if entry.startswith("hf:"):
            found.append(_load_dataset(entry))
        elif entry.startswith("python:"):
            found.append(_generated(key, entry))
        elif _is_folder(entry):
            found.append(RowsSource(entry, folder_rows(Path(entry)), folder=Path(entry).absolute()))
        elif all(map(is_picture, paths := _files(entry))):
            found.append(RowsSource(entry, picture_rows(paths)))
        else:
            found += [FileSource(path, *settings) for path in paths]
    return found


def idle_settings(data: DataConfig, sources: Sequence[Source]) -> list[str]:
    """A problem for `data.encoding` and for `data.delimiter`, if it is set and none of the sources can use it."""
    needs = {"encoding": ({"json", "table"}, "a text file"), "delimiter": ({"table"}, "a CSV or TSV file")}
    return [
        f"data.{key} can have no effect, because none of the data is {what}. Set data.{key}=null."
        for key, (formats, what) in needs.items()
        if getattr(data, key) is not None
        and not any(isinstance(source, FileSource) and source.format() in formats for source in sources)
    ]


def _encoding_advice(error: UnicodeError) -> str:
    advice = "Save it as UTF-8, or name its encoding with data.encoding"
    if not isinstance(error, UnicodeDecodeError) or error.encoding != "utf-8":
        return f"cannot be decoded ({error}). {advice}."
    excerpt = error.object[max(error.start - 30, 0) : error.start + 30].decode("cp1252", "replace")
    return (
        f"is not UTF-8. {advice}. Excel's Western data.encoding=cp1252 reads {excerpt!r}. If only a few bytes are "
        "damaged, data.encoding=utf-8 names their rows."
    )


def _is_folder(entry: str) -> bool:
    return os.path.isdir(entry)  # noqa: PTH112  Unlike Path.is_dir, it never raises.


def _files(entry: str) -> list[Path]:
    matches = [entry] if os.path.lexists(entry) else sorted(glob.glob(entry, recursive=True))  # noqa: PTH207
    return [Path(match) for match in matches if os.path.isfile(match)]  # noqa: PTH113


def _generated(key: str, entry: str) -> RowsSource:
    function = load_plugin(entry.removeprefix("python:"), key)
    try:
        return rows_source(entry, function())
    except CrucibleError:
        raise
    except Exception as error:
        raise PluginError(f"{key}: {entry} raised {error!r}. It must take no arguments and return rows.") from error


def _load_dataset(entry: str) -> RowsSource:
    try:
        import datasets
    except ImportError:
        raise ConfigError(f"{entry} needs the hub extra: pip install 'crucible-hydra[hub]'") from None
    parts = _DATASET.fullmatch(entry)
    assert parts, "source_problems has checked the form"
    try:
        return rows_source(entry, datasets.load_dataset(parts["id"], parts["subset"], split=parts["split"]))
    except Exception as error:  # The library's failures share no base class.
        raise DataError(
            f"Cannot load {entry}: {error}\nCheck the id, subset and split; a private or gated dataset needs HF_TOKEN."
        ) from None


def _describe(value: object) -> object:
    value = picture_bytes(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return dict(value) if isinstance(value, Mapping) else repr(value)
