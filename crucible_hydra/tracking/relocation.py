"""MLflow records artifacts by absolute path, so a SQLite store that was moved or copied has to be told."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

LOCATIONS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def artifact_root(store_file: Path) -> Path:
    return store_file.parent / "artifacts"


def follow_artifacts(store_file: Path) -> None:
    """Points each experiment whose artifacts now lie beside the store at them."""
    root = artifact_root(store_file)
    with closing(sqlite3.connect(store_file, timeout=30)) as database, database:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE artifact_location LIKE 'file:%'"
        for experiment_id, old in database.execute(query).fetchall():
            if Path(url2pathname(urlsplit(old).path)).resolve() == root.resolve():
                continue
            runs = database.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [experiment_id]).fetchall()
            if any((root / run_id).is_dir() for (run_id,) in runs):
                for table, column in LOCATIONS.items():
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE experiment_id = :id AND instr({column}, :old) = 1",
                        {"new": root.as_uri(), "old": old, "id": experiment_id},
                    )
