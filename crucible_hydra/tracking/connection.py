"""Opening an MLflow store, safely beside other processes."""

import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from filelock import FileLock

from crucible_hydra.errors import TrackingError
from crucible_hydra.tracking.relocation import artifact_root, follow_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own retries block for minutes. The outbox retries instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def tracking_uri(uri: str | None, output_dir: Path) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{output_dir / 'mlflow.db'}"
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}" if uri.startswith(SQLITE) else uri


def without_password(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^/@\s]+@", r"\1:***@", text)


def mlflow_key(name: str) -> str:
    """The name as MLflow can store it. One key that it rejects would lose its whole batch."""
    key = re.sub(r"[^\w\-.: /]", lambda found: f"_x{ord(found[0]):x}_", name.replace("@", "_at_"))
    return "/".join(part if part.strip(".") else "_" for part in key.split("/"))[:250]


class Connection:
    def __init__(self, uri: str, *, create: bool) -> None:
        self.uri = uri
        self.file = Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None
        self.backend_uri = _sqlite_uri(self.file) if self.file else uri
        if self.file and not create and not self.file.exists():
            raise TrackingError(
                f"There is no MLflow store at {self.file}. Train first, or give --output-dir or --tracking-uri."
            )
        for name, value in MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        with self._translated_errors():
            if self.file and not self.file.exists():
                self._create_sqlite(self.file)
            self._client = MlflowClient(self.backend_uri)
            if self.file and os.access(self.file, os.W_OK):
                follow_artifacts(self.file)

    @contextmanager
    def client(self) -> Iterator["MlflowClient"]:
        with self._translated_errors():
            yield self._client

    def exclusive(self) -> AbstractContextManager[Any]:
        """Held while creating something that another process may be creating too."""
        return FileLock(f"{self.file}.lock") if self.file else nullcontext()

    def pages(self, search: Callable[["MlflowClient", str | None], Any]) -> Iterator[Any]:
        token = None
        while True:
            with self.client() as client:
                page = search(client, token)
            yield from page
            if not (token := page.token):
                return

    def _create_sqlite(self, file: Path) -> None:
        """Built under another name, because a kill during MLflow's migrations leaves a file that never opens."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        file.parent.mkdir(parents=True, exist_ok=True)
        with self.exclusive():
            if file.exists():
                return
            for leftover in file.parent.glob(".mlflow-new-*"):
                leftover.unlink()
            partial = file.with_name(f".mlflow-new-{uuid4().hex}")
            SqlAlchemyStore(_sqlite_uri(partial), artifact_root(file).as_uri()).engine.dispose()
            partial.replace(file)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except ImportError as error:
            raise TrackingError(f"MLflow needs {error.name} for this tracking URI. Install it.") from error
        except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
            cause = str(error).splitlines()[0][:300]
            if "Max retries exceeded" in str(error):
                cause = "it cannot be reached. Start the server, or correct the tracking URI."
            raise TrackingError(without_password(f"MLflow at {self.uri}: {cause}")) from error


def _sqlite_uri(file: Path) -> str:
    """SQLAlchemy reads `?` and `%` in a path as URL syntax."""
    return SQLITE + str(file).replace("%", "%25").replace("?", "%3F")
