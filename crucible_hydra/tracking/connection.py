"""Opening an MLflow store, safely beside other processes, and riding out its short outages."""

import copy
import logging
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from uuid import uuid4

from filelock import FileLock
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from crucible_hydra.errors import TrackingError
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.relocation import artifact_root, follow_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

PATIENCE_S = 60.0
RETRY_S = 1.0
SQLITE = "sqlite:///"
SQLITE_BUSY_S = 20.0
"""How long to wait for another process's write, as MLflow does."""
MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own retries block for minutes. The outbox retries instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
DATABASES = re.compile(r"(sqlite|postgresql|mysql|mssql)[+:]")
# MLflow reports a network failure only in the words of its message.
UNREACHABLE = re.compile(
    "Max retries exceeded|failed with (timeout )?exception|Connection (refused|aborted|reset)|timed out"
    "|closed the connection|terminating connection|database system is|Can't connect|Lost connection"
)

T = TypeVar("T")

log = logging.getLogger(__name__)


class UnreachableError(TrackingError):
    """MLflow gave no answer, as opposed to a refusal."""


class NotFoundError(TrackingError):
    """MLflow has no such run, logged model or version."""


def tracking_uri(uri: str | None, output_dir: Path) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{output_dir / 'mlflow.db'}"
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}" if uri.startswith(SQLITE) else uri


def error_code(error: TrackingError) -> str | None:
    """MLflow's own, if it refused."""
    return getattr(error.__cause__, "error_code", None)


def mlflow_key(name: str) -> str:
    """The name as MLflow can store it. One key that it rejects would lose its whole batch."""
    key = re.sub(r"[^\w\-.: /]", lambda found: f"_x{ord(found[0]):x}_", name.replace("@", "_at_"))
    return "/".join(part if part.strip(".") else "_" for part in key.split("/"))[:250]


@dataclass
class _Outage:
    since: float | None = None


class Connection:
    """A patient connection repeats its calls until an outage is `PATIENCE_S` old. Only `create` may migrate a store."""

    def __init__(
        self, uri: str, output_dir: Path, *, create: bool, patient: bool = False, artifact_location: str | None = None
    ) -> None:
        self.uri, self.output_dir, self.artifact_location = uri, output_dir, artifact_location
        self.file = Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None
        self.backend_uri = _sqlite_uri(self.file) if self.file else uri
        self.is_database = bool(DATABASES.match(uri))
        self.patient = patient
        self._create = create
        self._client: MlflowClient | None = None
        self._outage = _Outage()
        self._followed = False
        if self.file and not create and not self.file.exists():
            raise TrackingError(
                f"There is no MLflow store at {self.file}. Train first, or give --output-dir or --tracking-uri."
            )
        for name, value in MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if create or not (self.file and self._has_logged_models()):
            self.open()

    def open(self) -> "MlflowClient":
        """Importing MLflow takes seconds, so on SQLite it waits for the first call that `rows` cannot stand in for."""
        if self._client is None:
            self._client = self._call(self._new_client)
        return self._client

    def impatient(self) -> Self:
        """The same store, for a thread that has its own way of trying again."""
        other = copy.copy(self)
        other.patient = False
        return other

    @property
    def api(self) -> "MlflowClient":
        """MLflow's client. Its calls are repeated through an outage, and fail with a `TrackingError`."""
        return cast("MlflowClient", _Forwarder(self.open(), self._call))

    @property
    def backend(self) -> Any:
        """The store behind `api`. Only it will read or tag a logged model that was deleted."""
        return _Forwarder(self.open()._tracking_client.store, self._call)

    def may_come_back(self) -> bool:
        """Whether MLflow has been away for so short a time that waiting is worthwhile."""
        since = self._outage.since
        return self.patient and since is not None and time.monotonic() - since < PATIENCE_S

    def follow_move(self) -> None:
        """Call before writing artifacts or showing the store to MLflow's own tools. Reading needs none of it."""
        if self.file and not self._followed and os.access(self.file, os.W_OK):
            with self.translated_errors():
                follow_artifacts(self.api, self.file)
            self._followed = True

    def rows(self, *queries: Any) -> list[Sequence[Any]]:
        """The rows of each SQLAlchemy query, on a store that `is_database`."""

        def read() -> list[Sequence[Any]]:
            with self._engine.connect() as database:
                return [database.execute(query).all() for query in queries]

        return self._call(read)

    def exclusive(self) -> AbstractContextManager[Any]:
        """Held while creating something that another process may be creating too."""
        return FileLock(f"{self.file}.lock") if self.file else nullcontext()

    def pages(self, search: Callable[["MlflowClient", str | None], Any]) -> Iterator[Any]:
        token = None
        while True:
            page = search(self.api, token)
            yield from page
            if not (token := page.token):
                return

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise TrackingError(f"MLflow needs {error.name} for this tracking URI. Install it.") from error
        except Exception as error:
            from mlflow.exceptions import MlflowException
            from sqlalchemy.exc import SQLAlchemyError

            if not isinstance(error, MlflowException | SQLAlchemyError | sqlite3.Error | OSError):
                raise
            where = redacted(f"MLflow at {self.uri}")
            if self._is_outage(error):
                fix = "Start the server, or correct the tracking URI."
                raise UnreachableError(f"{where}: it cannot be reached. {fix}") from error
            kind = NotFoundError if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST" else TrackingError
            raise kind(f"{where}: {redacted(str(error)).partition(chr(10))[0][:400]}") from error

    @cached_property
    def _engine(self) -> Any:
        from sqlalchemy import NullPool, create_engine

        if not self.file:  # MLflow's engine has the user's settings for TLS and pooling.
            return self.open()._tracking_client.store.engine
        return create_engine(self.backend_uri, poolclass=NullPool, connect_args={"timeout": SQLITE_BUSY_S})

    def _has_logged_models(self) -> bool:
        """Of the tables that `rows` is asked for, MLflow added these last."""
        from sqlalchemy import inspect

        with self.translated_errors():
            return bool(inspect(self._engine).has_table("logged_model_metrics"))

    def _new_client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # It logs each error that it raises.
        if self.file and not self.file.exists():
            self._create_sqlite(self.file)
        if self.is_database and not _has_all_tables(self.backend_uri) and not self._create:
            raise TrackingError(
                f"The database at {self.uri} is empty or was made by an older MLflow. Train first, or make a "
                f"backup and run: mlflow db upgrade {self.backend_uri}"
            )
        return MlflowClient(self.backend_uri)

    def _call(self, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        retrying = Retrying(wait=wait_fixed(RETRY_S), retry=retry_if_exception(self._may_pass), before_sleep=self._warn)
        with self.translated_errors():
            result = retrying(call, *arguments, **options)
        self._outage.since = None
        return result

    def _may_pass(self, error: BaseException) -> bool:
        self._outage.since = (self._outage.since or time.monotonic()) if self._is_outage(error) else None
        return self.may_come_back()

    def _is_outage(self, error: BaseException) -> bool:
        return not self.file and bool(UNREACHABLE.search(str(error)))

    def _warn(self, state: RetryCallState) -> None:
        if state.attempt_number == 1:
            log.warning("MLflow at %s cannot be reached. Trying for up to %d seconds.", redacted(self.uri), PATIENCE_S)

    def _create_sqlite(self, file: Path) -> None:
        """Built under another name, because a kill during MLflow's migrations leaves a file that never opens."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        file.parent.mkdir(parents=True, exist_ok=True)
        with self.exclusive():
            if file.exists():
                return
            for leftover in file.parent.glob(".mlflow-new-*"):
                leftover.unlink()
            new = file.with_name(f".mlflow-new-{uuid4().hex}")
            SqlAlchemyStore(_sqlite_uri(new), artifact_root(file).as_uri()).engine.dispose()
            new.replace(file)


class _Forwarder:
    """Makes each of a client's calls through `call`."""

    def __init__(self, client: object, call: Callable[..., Any]) -> None:
        self._client, self._call = client, call

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, getattr(self._client, name))


def _has_all_tables(uri: str) -> bool:
    """MLflow's own test for whether to migrate a database on opening it. This also fails fast on a dead server."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401 (it declares the tables)
    from mlflow.store.db.utils import _all_tables_exist
    from sqlalchemy import NullPool, create_engine

    return bool(_all_tables_exist(create_engine(uri, poolclass=NullPool)))


def _sqlite_uri(file: Path) -> str:
    """SQLAlchemy reads `?` and `%` in a path as URL syntax."""
    return SQLITE + str(file).replace("%", "%25").replace("?", "%3F")
