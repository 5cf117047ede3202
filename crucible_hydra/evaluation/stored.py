"""Per-example results, kept as tables among a run's artifacts."""

import io
import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from crucible_hydra.evaluation.results import Evaluation, ExampleResult, from_table, to_table
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Runs

MOST_THUMBNAILS = 50
THUMBNAIL_SIDE = 160


def store_examples(recorder: Recorder, prefix: str, step: int, evaluation: Evaluation) -> None:
    """The first wrong answers about a picture get its thumbnail, there and in a classifier's table of mistakes."""
    table, tables = to_table(evaluation.examples, step), evaluation.tables
    if cells := {row: _thumbnail(recorder, x) for row, x in islice(evaluation.pictures.items(), MOST_THUMBNAILS)}:
        table["columns"].insert(0, "image")
        table["data"] = [[cells.get(x.row), *data] for x, data in zip(evaluation.examples, table["data"], strict=True)]
        tables = {
            name: [{"image": cells.get(row["row"]), **row} for row in rows] if name.endswith("mistakes") else rows
            for name, rows in tables.items()
        }
    recorder.table(_path(prefix, step), table)
    store_tables(recorder, prefix, step, tables)


def store_tables(recorder: Recorder, prefix: str, step: int, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    for name, rows in tables.items():
        stepped = [{"step": step, **row} for row in rows]
        columns = list(dict.fromkeys(column for row in stepped for column in row))
        table = {"columns": columns, "data": [[row.get(column) for column in columns] for row in stepped]}
        recorder.table(_path(f"{prefix}/{name}", step), table)


def stored_examples(runs: Runs, run_id: str, step: int, prefix: str = "eval") -> list[ExampleResult] | None:
    text = runs.read_artifact(run_id, _path(prefix, step))
    return None if text is None else from_table(json.loads(text))


def _thumbnail(recorder: Recorder, picture: ImageChunk) -> dict[str, str]:
    """A cell as MLflow writes it for an image. The file is named by its content, so all steps share it."""
    from PIL import Image

    path, small = f"table_images/{picture.digest.hex()[:32]}.jpg", io.BytesIO()
    with Image.open(io.BytesIO(picture.file()[0])) as image:
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.convert("RGB").save(small, "JPEG")
    recorder.artifact(path, small.getvalue())
    return {"type": "image", "filepath": path, "compressed_filepath": path}


def _path(prefix: str, step: int) -> str:
    return f"{prefix}/step-{step:06d}.json"
