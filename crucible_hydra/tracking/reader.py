"""The queries that all commands make of a store, asked through MLflow's client."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from crucible_hydra.tracking.connection import Connection, mlflow_key
from crucible_hydra.tracking.criterion import Criterion

PARENT_TAG = "mlflow.parentRunId"
CLAIM_PARAM = "crucible.claim."
FIRST_PAGE = 2
"""Of a search whose first results usually do: the newest run, or the winner and the runner-up."""
PAGE = 50
"""Databricks refuses more logged models at once."""
MOST_ORDERED = FIRST_PAGE + PAGE
"""A server sorts again for each page, so whoever needs more should read them all unordered."""
MOST_FILTERED_IDS = 200
"""MLflow parses a long filter slowly, and refuses a very long one."""

Detail = Literal["all", "brief", "tags"]
"""What is needed of a run. `brief` may lack any param but `model.name` and the claims. `tags` may lack all params and
metrics, and all outputs but one."""


@dataclass(frozen=True)
class RunQuery:
    """Which runs to find. Its texts go into MLflow's filters unescaped, so give only ids and our own tags."""

    experiment_ids: Sequence[str]
    tag: str | None = None
    """One that the runs must have."""
    parent_id: str | None = None
    id_prefix: str | None = None
    deleted: bool = False
    """Whether to add the deleted runs."""
    detail: Detail = "all"
    few: bool = False
    """Whether the caller usually stops after the first run."""


class Reader:
    """Runs and logged models come as MLflow's own entities, and are fetched as they are iterated."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def experiments(self, deleted: bool) -> dict[str, str]:
        found = self._connection.pages(lambda api, token: api.search_experiments(_view(deleted), page_token=token))
        return {experiment.experiment_id: experiment.name for experiment in found}

    def run(self, run_id: str) -> Any:
        """Raises `NotFoundError`."""
        return self._connection.api.get_run(run_id)

    def runs(self, query: RunQuery) -> Iterator[Any]:
        """Newest first."""
        conditions = (
            query.tag and f"tags.`{query.tag}` != ''",
            query.parent_id and f"tags.`{PARENT_TAG}` = '{query.parent_id}'",
            query.id_prefix and f"attributes.run_id LIKE '{query.id_prefix}%'",
        )
        text = " AND ".join(filter(None, conditions))

        def page(api: Any, token: str | None) -> Any:
            size = 1000 if not query.few else PAGE if token else FIRST_PAGE
            return api.search_runs(list(query.experiment_ids), text, _view(query.deleted), size, page_token=token)

        return self._connection.pages(page)

    def points(self, run_id: str, metric: str) -> list[tuple[int, int, float]]:
        """The step, the time in ms and the value of each point, in no order."""
        history = self._connection.api.get_metric_history(run_id, mlflow_key(metric))
        return [(point.step, point.timestamp, point.value) for point in history]

    def models(
        self, experiment_ids: Sequence[str], run_ids: Sequence[str] | None, name: str | None, order: Criterion | None
    ) -> Iterator[Any]:
        """Those that are not deleted, newest first. With `order`, only the best `MOST_ORDERED`, best first."""
        conditions = [f"name = '{name}'"] if name else []
        if run_ids and len(run_ids) <= MOST_FILTERED_IDS:
            conditions.append(f"source_run_id IN ({', '.join(map(repr, run_ids))})")
        text, wanted = " AND ".join(conditions) or None, set(run_ids or ())
        order_by = order and [{"field_name": f"metrics.{mlflow_key(order.metric)}", "ascending": order.sign > 0}]

        def page(api: Any, token: str | None) -> Any:
            size = FIRST_PAGE if order and not token else PAGE
            return api.search_logged_models(list(experiment_ids), text, None, size, order_by, token)

        found = (model for model in self._connection.pages(page) if not wanted or model.source_run_id in wanted)
        return islice(found, MOST_ORDERED if order else None)


def reader_of(connection: Connection) -> Reader:
    from crucible_hydra.tracking.tables import TableReader  # SQLAlchemy is slow to import.

    return TableReader(connection) if connection.is_database else Reader(connection)


def _view(deleted: bool) -> int:
    from mlflow.entities import ViewType

    return ViewType.ALL if deleted else ViewType.ACTIVE_ONLY
