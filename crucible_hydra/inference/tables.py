"""Writes rows with added columns, in the format that the file's name asks for."""

import base64
import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, TextIO

from crucible_hydra.data.files.json_text import WrittenNumber, written_json
from crucible_hydra.data.files.sources import FileSource, Source, open_parquet
from crucible_hydra.data.files.text_files import open_bytes
from crucible_hydra.data.shapes.fields import is_null
from crucible_hydra.errors import BrokenRowError, ConfigError, DataError
from crucible_hydra.files import finite_json, replacing

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_FORMULA = re.compile(r"(?!-?\d*\.?\d+\Z)(\s*[=+@\-\uff1d\uff0b\uff20\uff0d]|[\t\r])")
_ROWS_A_GROUP = 4096

AnyRow = Mapping[Any, Any]
Cells = Mapping[str, Any]


def check_output(path: Path, *, selecting: bool) -> None:
    """Rows to train on may hold chats, and answers that must stay as they are, which only JSON can promise."""
    suffixes = (".jsonl", ".ndjson", ".json") if selecting else SUFFIXES
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ConfigError(f"--output must name a file that ends in one of {', '.join(suffixes)}, and {path} does not.")


class TableWriter:
    def __init__(self, path: Path, columns: Iterable[Any], rows: Iterable[AnyRow], sources: Sequence[Source]) -> None:
        """Raises now, before anything is paid for, if the format cannot hold these rows."""
        self._path, self._columns, self._suffix = path, list(columns), path.suffix.lower()
        self._original = self._schema = None
        if self._suffix == ".parquet":
            only = sources[0] if len(sources) == 1 else None
            self._original = only.path if isinstance(only, FileSource) and only.format() == "parquet" else None
            self._schema = None if self._original else _arrow_schema(rows, self._columns)

    def write(self, pairs: Iterable[tuple[AnyRow, Cells]], names: Collection[str] = ()) -> int:
        """Each row with its cells in the added columns, `names`. The file appears whole or not at all."""
        counter = count()
        pairs = (pair for pair, _ in zip(pairs, counter, strict=False))
        with replacing(self._path) as partial:
            if self._suffix == ".parquet":
                self._write_parquet(partial, names, pairs)
            else:
                write = self._write_delimited if self._suffix in (".csv", ".tsv") else self._write_json
                with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                    write(file, names, pairs)
        return next(counter)

    def _write_json(self, file: TextIO, _: Collection[str], pairs: Iterable[tuple[AnyRow, Cells]]) -> None:
        lines = (_json({**row, **cells}) for row, cells in pairs)
        if self._suffix == ".json":
            file.writelines(chain("[", (f"{',' * bool(number)}\n{line}" for number, line in enumerate(lines)), "\n]\n"))
        else:
            file.writelines(f"{line}\n" for line in lines)

    def _write_delimited(self, file: TextIO, names: Collection[str], pairs: Iterable[tuple[AnyRow, Cells]]) -> None:
        writer = csv.writer(file, delimiter="\t" if self._suffix == ".tsv" else ",")
        writer.writerow([*self._columns, *names])
        for row, cells in pairs:
            writer.writerow([*(_cell(row.get(column)) for column in self._columns), *map(_inert, cells.values())])

    def _write_parquet(self, path: Path, names: Collection[str], pairs: Iterator[tuple[AnyRow, Cells]]) -> None:
        import pyarrow
        import pyarrow.parquet

        with path.open("wb") as file, open_bytes(self._original or path) as raw:
            original = open_parquet(raw) if self._original else None
            schema: Any = original.schema_arrow if original else self._schema
            for name in names:
                schema = schema.append(pyarrow.field(name, "float64" if name.endswith("_confidence") else "string"))
            with pyarrow.parquet.ParquetWriter(file, schema) as writer:
                # An original is copied as Arrow holds it, so that every type stays.
                for copied in original.iter_batches(_ROWS_A_GROUP) if original else repeat(None):
                    if not (group := list(islice(pairs, _ROWS_A_GROUP if copied is None else len(copied)))):
                        break
                    own = copied or pyarrow.RecordBatch.from_pylist([row for row, _ in group], self._schema)
                    new = (
                        pyarrow.array([cells[name] for _, cells in group], schema.field(name).type) for name in names
                    )
                    writer.write_batch(pyarrow.RecordBatch.from_arrays([*own.columns, *new], schema=schema))


def _arrow_schema(rows: Iterable[AnyRow], columns: Sequence[Any]) -> Any:
    import pyarrow

    schema, remaining = pyarrow.schema([]), iter(rows)
    try:
        while group := list(islice(remaining, _ROWS_A_GROUP)):
            found = pyarrow.table({name: [row.get(name) for row in group] for name in columns}).schema
            schema = pyarrow.unify_schemas([schema, found], promote_options="permissive")
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise DataError(
            f"Parquet cannot hold these rows ({error}). Give --output a name that ends in .jsonl."
        ) from None
    return schema


def _json(value: Any) -> str:
    try:
        return written_json(finite_json(value))
    except BrokenRowError:  # Parquet has dates, decimals and bytes.
        return json.dumps(finite_json(value), ensure_ascii=False, default=_as_text)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _cell(value: Any) -> str:
    if is_null(value):
        return ""
    return _json(value) if isinstance(value, WrittenNumber | bool | list | dict) else _as_text(value)


def _inert(text: Any) -> Any:
    """A spreadsheet shows a cell that starts with an apostrophe as text. A negative number is no formula."""
    return f"'{text}" if isinstance(text, str) and _FORMULA.match(text) else text
