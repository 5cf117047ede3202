"""MLflow records artifacts by absolute path, so a SQLite store that was moved or copied has to be told."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

LOCATIONS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def artifact_root(store_file: Path) -> Path:
    return store_file.parent / "artifacts"


def local_path(location: str) -> Path | None:
    """None for a location that is not on this machine's file system."""
    parts = urlsplit(location)
    return Path(url2pathname(parts.path)) if parts.scheme == "file" else None if parts.scheme else Path(location)


def follow_artifacts(client: Any, store_file: Path) -> None:
    """Points each experiment whose artifacts now lie beside the store at them."""
    from mlflow.entities import ViewType

    root = artifact_root(store_file)
    for experiment in client.search_experiments(ViewType.ALL, max_results=50_000):
        old = local_path(experiment.artifact_location)
        # Only a root of ours moves with the store. Its name is how to tell, before any run is looked at.
        if old is None or old.name != root.name or old.resolve() == root.resolve():
            continue
        runs = client.search_runs([experiment.experiment_id], run_view_type=ViewType.ALL)
        if any((root / run.info.run_id).is_dir() for run in runs):
            _rewrite(store_file, experiment.experiment_id, experiment.artifact_location, root.as_uri())


def _rewrite(store_file: Path, experiment_id: str, old: str, new: str) -> None:
    """MLflow has no call that changes a location. This runs once for each move."""
    places = [(table, column, "experiment_id = :id") for table, column in LOCATIONS.items()]
    with closing(sqlite3.connect(store_file, timeout=30)) as database, database:
        for table, column, rows in [*places, ("model_versions", "storage_location", "1")]:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE {rows} AND instr({column}, :old) = 1",
                {"new": new, "old": old, "id": int(experiment_id)},
            )
