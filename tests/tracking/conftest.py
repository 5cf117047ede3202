import os
import shutil
import sys

import pytest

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
