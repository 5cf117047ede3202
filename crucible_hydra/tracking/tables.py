"""The same queries, answered from a database's tables, in objects shaped like MLflow's.

MLflow takes seconds to import, and its client builds an ORM object for every param, which takes about 10 ms a run.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Label, TableClause, column, exists, false, func, select, table

from crucible_hydra.tracking.connection import NotFoundError, mlflow_key
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.reader import CLAIM_PARAM, FIRST_PAGE, MOST_ORDERED, PARENT_TAG, Detail, Reader, RunQuery

BATCH = 900
"""Older versions of SQLite take 999 values in a query."""
MODEL_STATUSES = {1: "PENDING", 2: "READY", 3: "FAILED"}


def _table(name: str, columns: str) -> TableClause:
    return table(name, *map(column, columns.split()))


EXPERIMENTS = _table("experiments", "experiment_id name lifecycle_stage")
RUNS = _table("runs", "run_uuid name experiment_id status start_time end_time lifecycle_stage artifact_uri")
TAGS = _table("tags", "run_uuid key value")
PARAMS = _table("params", "run_uuid key value")
METRICS = _table("metrics", "run_uuid key value is_nan step timestamp")
LATEST_METRICS = _table("latest_metrics", "run_uuid key value is_nan step")
LINKS = _table("inputs", "source_id source_type destination_id")
MODELS = _table(
    "logged_models", "model_id name experiment_id source_run_id model_type status lifecycle_stage creation_timestamp_ms"
)
MODEL_TAGS = _table("logged_model_tags", "model_id tag_key tag_value")
MODEL_PARAMS = _table("logged_model_params", "model_id param_key param_value")
MODEL_METRICS = _table("logged_model_metrics", "model_id metric_name metric_value metric_step metric_timestamp_ms")


class TableReader(Reader):
    """Reads a status before its details, so a finished run or a ready model never lacks its tags and metrics."""

    def experiments(self, deleted: bool) -> dict[str, str]:
        if os.getenv("MLFLOW_ENABLE_WORKSPACES"):  # Only MLflow knows which one is in use.
            return super().experiments(deleted)
        [rows] = self._connection.rows(select(EXPERIMENTS))
        return {str(key): name for key, name, stage in rows if deleted or stage == "active"}

    def run(self, run_id: str) -> Any:
        for run in self._runs(select(RUNS).where(RUNS.c.run_uuid == run_id), "all"):
            return run
        raise NotFoundError(f"This store has no run {run_id!r}.")

    def runs(self, query: RunQuery) -> Iterator[Any]:
        found = select(RUNS).where(RUNS.c.experiment_id.in_(map(int, query.experiment_ids)))
        tagged = exists().where(TAGS.c.run_uuid == RUNS.c.run_uuid)
        if query.tag:
            found = found.where(tagged.where(TAGS.c.key == query.tag))
        if query.parent_id:
            found = found.where(tagged.where(TAGS.c.key == PARENT_TAG, TAGS.c.value == query.parent_id))
        if query.id_prefix:
            found = found.where(RUNS.c.run_uuid.like(f"{query.id_prefix}%"))
        if not query.deleted:
            found = found.where(RUNS.c.lifecycle_stage == "active")
        return self._runs(found.order_by(RUNS.c.start_time.desc(), RUNS.c.run_uuid), query.detail)

    def points(self, run_id: str, metric: str) -> list[tuple[int, int, float]]:
        query = select(METRICS).where(METRICS.c.run_uuid == run_id, METRICS.c.key == mlflow_key(metric))
        [rows] = self._connection.rows(query)
        return [(step, time_ms, math.nan if is_nan else value) for _, _, value, is_nan, step, time_ms in rows]

    def models(
        self, experiment_ids: Sequence[str], run_ids: Sequence[str] | None, name: str | None, order: Criterion | None
    ) -> Iterator[Any]:
        """Without their descriptions."""
        found = select(MODELS).where(MODELS.c.experiment_id.in_(map(int, experiment_ids)))
        found = found.where(MODELS.c.lifecycle_stage == "active")
        if run_ids:
            found = found.where(MODELS.c.source_run_id.in_(run_ids))
        if name:
            found = found.where(MODELS.c.name == name)
        if order:
            found = _best_first(found, order).limit(MOST_ORDERED)
        for models in self._batches(found.order_by(MODELS.c.creation_timestamp_ms.desc(), MODELS.c.model_id)):
            tags, params, points = self._details(
                models,
                select(MODEL_TAGS).where(MODEL_TAGS.c.tag_key != "mlflow.note.content"),
                select(MODEL_PARAMS),
                select(*map(Label, ("model_id", "key", "value", "step", "timestamp"), MODEL_METRICS.c)),
            )
            yield from (_model(model, tags[model[0]], params[model[0]], points[model[0]]) for model in models)

    def _runs(self, found: Any, detail: Detail) -> Iterator[Any]:
        params, metrics = select(PARAMS), select(LATEST_METRICS)
        outputs = select(LINKS.c.source_id, LINKS.c.destination_id.label("model_id"))
        if detail == "brief":
            params = params.where((PARAMS.c.key == "model.name") | PARAMS.c.key.like(f"{CLAIM_PARAM}%"))
        elif detail == "tags":
            params, metrics = params.where(false()), metrics.where(false())
            outputs = select(LINKS.c.source_id, func.min(LINKS.c.destination_id).label("model_id"))
            outputs = outputs.group_by(LINKS.c.source_id)
        outputs = outputs.where(LINKS.c.source_type == "RUN_OUTPUT")
        for runs in self._batches(found):
            details = self._details(runs, select(TAGS), params, metrics, outputs)
            yield from (_run(run, *(by_run[run[0]] for by_run in details)) for run in runs)

    def _batches(self, query: Any) -> Iterator[Sequence[Any]]:
        """The first batch of rows is small, since the caller may need no more."""
        [rows] = self._connection.rows(query)
        start, end = 0, FIRST_PAGE
        while batch := rows[start:end]:
            yield batch
            start, end = end, end + BATCH

    def _details(self, owners: Sequence[Any], *queries: Any) -> list[defaultdict[str, list[Any]]]:
        """Each query's rows about these runs or models, by id. The id is the first column of all of them."""
        ids = [owner[0] for owner in owners]
        results = self._connection.rows(*(query.where(query.selected_columns[0].in_(ids)) for query in queries))
        groups: list[defaultdict[str, list[Any]]] = [defaultdict(list) for _ in queries]
        for by_id, rows in zip(groups, results, strict=True):
            for row in rows:
                by_id[row[0]].append(row)
        return groups


def _best_first(models: Any, order: Criterion) -> Any:
    """By each model's latest value of the metric."""
    point, other = MODEL_METRICS.c, MODEL_METRICS.alias().c
    is_later = (other.metric_step > point.metric_step) | (
        (other.metric_step == point.metric_step) & (other.metric_timestamp_ms > point.metric_timestamp_ms)
    )
    replaced = exists().where(other.model_id == point.model_id, other.metric_name == point.metric_name, is_later)
    scored = models.where(point.model_id == MODELS.c.model_id, point.metric_name == mlflow_key(order.metric), ~replaced)
    return scored.order_by(point.metric_value if order.mode == "min" else point.metric_value.desc())


def _run(row: Any, tags: list[Any], params: list[Any], metrics: list[Any], outputs: list[Any]) -> Any:
    names = {"run_id": row.run_uuid, "run_name": row.name, "experiment_id": str(row.experiment_id)}
    data = SimpleNamespace(
        tags={key: value for _, key, value in tags},
        params={key: value for _, key, value in params},
        metrics={key: math.nan if is_nan else value for _, key, value, is_nan, _ in metrics},
        _metric_objs=metrics,
    )
    info = SimpleNamespace(**row._asdict() | names)
    return SimpleNamespace(info=info, data=data, outputs=SimpleNamespace(model_outputs=outputs))


def _model(row: Any, tags: list[Any], params: list[Any], points: list[Any]) -> Any:
    return SimpleNamespace(
        **row._asdict() | {"experiment_id": str(row.experiment_id), "status": MODEL_STATUSES.get(row.status)},
        tags={key: value for _, key, value in tags},
        params={key: value for _, key, value in params},
        metrics=points,
    )
