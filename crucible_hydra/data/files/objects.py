"""Turns what Arrow, pandas, numpy and `datasets` hold into the plain values that JSON would give."""

import io
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from crucible_hydra.data.files.rows import MAX_DEPTH, check_limits
from crucible_hydra.errors import BrokenRowError


def arrow_row(row: Mapping[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    """A row without Arrow's padding, and with its classes named. `features` are a dataset's, as JSON."""
    return {column: _named(_unpadded(value), features.get(column)) for column, value in row.items()}


def batch_rows(batch: Any) -> list[dict[str, Any]]:
    """Arrow's rows with a map as an object, and with a 32-bit 0.1 as 0.1 and not as 0.10000000149."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":
            batch = batch.set_column(index, column.name, batch[index].cast("string").cast("float64"))
    return list(batch.to_pylist(maps_as_pydicts="lossy"))


def frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    """The rows of a pandas DataFrame. An index that has a name is a column."""
    if names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(names)
    columns = [frame[name].to_numpy() if frame[name].dtype.kind == "f" else frame[name].array for name in frame.columns]
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def python_row(row: Any) -> Any:
    """A row with numpy's and pandas' values as Python's. One past the limits is left for its reader to refuse."""
    try:
        check_limits(row)
    except BrokenRowError:
        return row
    return _plain(row.to_dict() if is_instance(row, "pandas", "Series") else row, MAX_DEPTH)


def picture_bytes(value: Any) -> Any:
    """A Pillow image as the bytes of a file that holds any mode. Any other value is left as it is."""
    if not is_instance(value, "PIL.Image", "Image"):
        return value
    value.save(file := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "I", "F") else "PNG", exif=value.getexif())
    return file.getvalue()


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain(value: Any, depth: int) -> Any:
    if type(value) is str or depth < 0:
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, np.ndarray):
        # pandas holds a Parquet file's lists as arrays, padding included.
        return _unpadded(_plain(list(value) if value.ndim else value[()], depth))
    if isinstance(value, np.floating):
        return float(str(value))  # item() would turn a 32-bit 0.1 into 0.10000000149.
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic):
        return value.item()
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else picture_bytes(value)


def _unpadded(value: Any) -> Any:
    """Arrow gives each nested object, such as a tool's parameters, the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [_unpadded(item) for item in value] if isinstance(value, list) else value


def _named(value: Any, feature: Any) -> Any:
    """A ClassLabel is stored as its number, and as -1 where the row has none."""
    if isinstance(value, list) and feature:
        inner = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_named(item, inner) for item in value]
    if not isinstance(feature, dict):
        return value
    if isinstance(value, dict):
        return {key: _named(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel" and (names := feature.get("names")):
        return names[value] if 0 <= value < len(names) else None
    return value
