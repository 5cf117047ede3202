import logging
import os
import shutil
import sys
import threading

import pytest
from werkzeug.serving import make_server

from crucible_hydra.tracking.store import Store


@pytest.fixture
def store(tmp_path, empty_store):
    """A store with no service behind it."""
    (tmp_path / "outputs").mkdir()
    shutil.copy(empty_store, tmp_path / "outputs" / "mlflow.db")
    return Store(tmp_path / "outputs")


@pytest.fixture(scope="session")
def python_bound_by_permissions():
    """The start of a command line for a Python to which file modes apply, as they do not to root."""
    if os.geteuid():
        return [sys.executable]
    if not shutil.which("setpriv"):
        pytest.skip("root ignores file modes, and setpriv is absent")
    capabilities = "-dac_override,-dac_read_search,-fowner"
    return ["setpriv", f"--bounding-set={capabilities}", f"--inh-caps={capabilities}", sys.executable]


class Remote:
    """MLflow's own server in a thread. It starts in a moment, and can be taken away and brought back."""

    def __init__(self, app):
        self._app, self._port = app, 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        self._server = make_server("127.0.0.1", self._port, self._app)
        self._port = self._server.port
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def stop(self):
        self._server.shutdown()
        self._thread.join()


@pytest.fixture
def remote(lab, monkeypatch, caplog):
    """On the lab's store. Artifacts go through it too, as they do with a server on another host."""
    from mlflow.server import app, constants, handlers
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    caplog.set_level(logging.ERROR, "werkzeug")
    caplog.handler.setLevel(logging.NOTSET)
    monkeypatch.setenv(constants.SERVE_ARTIFACTS_ENV_VAR, "true")
    monkeypatch.setenv(constants.ARTIFACTS_DESTINATION_ENV_VAR, str(lab.folder / "served"))
    monkeypatch.setattr(handlers, "_artifact_repo", None)
    monkeypatch.setattr(handlers, "_tracking_store", SqlAlchemyStore(lab.store.connection.uri, "mlflow-artifacts:/"))
    monkeypatch.setattr(handlers, "_model_registry_store", RegistryStore(lab.store.connection.uri))
    server = Remote(app)
    yield server
    server.stop()
