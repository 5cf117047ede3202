"""Per-example results, kept as tables among a run's artifacts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from crucible_hydra.evaluation.results import Evaluation, ExampleResult, from_table, to_table
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Runs


def store_examples(recorder: Recorder, prefix: str, step: int, evaluation: Evaluation) -> None:
    recorder.table(_path(prefix, step), to_table(evaluation.examples, step))
    store_tables(recorder, prefix, step, evaluation.tables)


def store_tables(recorder: Recorder, prefix: str, step: int, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    for name, rows in tables.items():
        stepped = [{"step": step, **row} for row in rows]
        table = {"columns": list(stepped[0]), "data": [list(row.values()) for row in stepped]}
        recorder.table(_path(f"{prefix}/{name}", step), table)


def stored_examples(runs: Runs, run_id: str, step: int, prefix: str = "eval") -> list[ExampleResult] | None:
    text = runs.read_artifact(run_id, _path(prefix, step))
    return None if text is None else from_table(json.loads(text))


def _path(prefix: str, step: int) -> str:
    return f"{prefix}/step-{step:06d}.json"
