"""Whole experiments read from a database store's tables, shaped like the objects of MLflow's client.

The client builds an ORM object for every parameter of every run, which takes about 10 ms a run.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from crucible_hydra.tracking.connection import Connection


def read_runs(
    connection: Connection,
    experiment_ids: Sequence[str],
    parent_id: str | None,
    params: Sequence[str],
    only_tags: Sequence[str],
) -> Iterator[Any]:
    """Newest first, deleted ones included, with only the parameters that match one of the LIKE patterns `params`.

    With `only_tags`, a run has those tags, at most one of its outputs, and no parameters or metrics.
    """
    from mlflow.store.tracking.dbmodels.models import SqlInput, SqlLatestMetric, SqlParam, SqlRun, SqlTag
    from sqlalchemy import func, or_, select

    ids: Any = select(SqlRun.run_uuid).where(SqlRun.experiment_id.in_(map(int, experiment_ids)))
    if parent_id:
        children = select(SqlTag.run_uuid).where(SqlTag.key == "mlflow.parentRunId", SqlTag.value == parent_id)
        ids = ids.where(SqlRun.run_uuid.in_(children))

    def by_run(run_id: Any, *columns: Any, where: Sequence[Any] = ()) -> defaultdict[str, list[Any]]:
        return _grouped(connection.rows(select(run_id, *columns).where(run_id.in_(ids), *where)))

    runs = connection.rows(
        ids.with_only_columns(*SqlRun.__table__.c).order_by(SqlRun.start_time.desc(), SqlRun.run_uuid)
    )
    tags = by_run(SqlTag.run_uuid, SqlTag.key, SqlTag.value, where=[SqlTag.key.in_(only_tags)] if only_tags else [])
    is_output, latest = SqlInput.source_type == "RUN_OUTPUT", SqlLatestMetric
    if only_tags:
        first = select(func.min(SqlInput.destination_id)).where(is_output, SqlInput.source_id == SqlRun.run_uuid)
        outputs = _grouped([row for row in connection.rows(ids.add_columns(first.scalar_subquery())) if row[1]])
        settings = metrics = _grouped([])
    else:
        outputs = by_run(SqlInput.source_id, SqlInput.destination_id, where=[is_output])
        settings = by_run(SqlParam.run_uuid, SqlParam.key, SqlParam.value, where=[or_(*map(SqlParam.key.like, params))])
        metrics = by_run(latest.run_uuid, latest.key, latest.value, latest.is_nan, latest.step)
    for run in runs:
        key = run.run_uuid
        names = {"run_id": key, "run_name": run.name, "experiment_id": str(run.experiment_id)}
        yield SimpleNamespace(
            info=SimpleNamespace(**run._asdict() | names),
            data=SimpleNamespace(
                tags=dict(tags[key]),
                params=dict(settings[key]),
                metrics={name: math.nan if is_nan else value for name, value, is_nan, _ in metrics[key]},
                _metric_objs=[SimpleNamespace(key=name, step=step) for name, _, _, step in metrics[key]],
            ),
            outputs=SimpleNamespace(model_outputs=[SimpleNamespace(model_id=found) for (found,) in outputs[key]]),
        )


def read_models(connection: Connection, experiment_ids: Sequence[str], run_ids: Sequence[str] | None) -> Iterator[Any]:
    """The logged models that are not deleted, newest first, without their descriptions."""
    from mlflow.entities import LoggedModelStatus
    from mlflow.store.tracking.dbmodels import models
    from sqlalchemy import select

    table, tag, param = models.SqlLoggedModel, models.SqlLoggedModelTag, models.SqlLoggedModelParam
    point = models.SqlLoggedModelMetric
    ids: Any = select(table.model_id).where(table.experiment_id.in_(map(int, experiment_ids)))
    ids = ids.where(table.source_run_id.in_(run_ids)) if run_ids else ids

    def by_model(model_id: Any, *columns: Any, where: Sequence[Any] = ()) -> defaultdict[str, list[Any]]:
        return _grouped(connection.rows(select(model_id, *columns).where(model_id.in_(ids), *where)))

    # The status is read first, so a model that counts as ready has all that it was offered with.
    listed = ids.with_only_columns(*table.__table__.c).where(table.lifecycle_stage == "active")
    found = connection.rows(listed.order_by(table.creation_timestamp_ms.desc(), table.model_id))
    tags = by_model(tag.model_id, tag.tag_key, tag.tag_value, where=[tag.tag_key != "mlflow.note.content"])
    params = by_model(param.model_id, param.param_key, param.param_value)
    points = by_model(
        point.model_id, point.metric_name, point.metric_value, point.metric_step, point.metric_timestamp_ms
    )
    for model in found:
        key = model.model_id
        yield SimpleNamespace(
            **model._asdict()
            | {"experiment_id": str(model.experiment_id), "status": LoggedModelStatus.from_int(model.status)},
            tags=dict(tags[key]),
            params=dict(params[key]),
            metrics=[
                SimpleNamespace(key=name, value=value, step=step, timestamp=at) for name, value, step, at in points[key]
            ],
        )


def _grouped(rows: Sequence[Any]) -> defaultdict[str, list[Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row[1:])
    return groups
