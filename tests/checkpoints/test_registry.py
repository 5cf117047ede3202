import os
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest

from crucible_hydra import ConfigError, open_checkpoints, predict
from crucible_hydra.tracking.runs import Tag
from tests.lab import wait_until

PROMPTS = ["Which animal is number 1", "007"]


def test_every_checkpoint_loads_as_a_pyfunc_model_even_from_a_moved_folder(lab, monkeypatch):
    import mlflow.pyfunc

    earlier, latest = sorted(lab.train("trainer.max_steps=4").checkpoints, key=lambda found: found.step)
    files = {
        found.step: lab.outputs / "artifacts/models" / found.record_id / "artifacts" for found in (earlier, latest)
    }
    assert not any(lab.service.api_key in file.read_text() for file in files[4].iterdir())
    shutil.rmtree(files[2])  # As release 1 left it.
    lab.store.records.update(earlier.record_id, **{Tag.NOTE: None})
    with lab.checkpoints() as manager:
        for name, alias in (("a/b", None), ("", None), ("router", "latest"), ("router", "a b")):
            with pytest.raises(ConfigError):
                manager.register(earlier.name, name, alias)
        assert manager.register(earlier.name, "it's mine") == "models:/it's mine/1"
        for _ in range(2):
            assert manager.register(earlier.name, "router", "champion") == "models:/router/1"
        assert manager.get("models:/router@champion").registered and manager.get(earlier.name).expires_at is None
    answers = predict("models:/router/1", PROMPTS)
    assert all(answers)

    moved = lab.outputs.rename(lab.folder / "moved")
    with open_checkpoints(moved) as manager:
        manager.tidy()
    by_path = mlflow.pyfunc.load_model(str(moved / files[4].relative_to(lab.outputs)))
    assert by_path.predict(pd.DataFrame({"ticket": PROMPTS})) == by_path.predict(PROMPTS)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved / 'mlflow.db'}")
    registered = mlflow.pyfunc.load_model("models:/router@champion")
    assert registered.predict(PROMPTS) == answers
    assert str(registered.metadata.signature.inputs) == "[string (required)]"
    assert earlier.name in mlflow.get_logged_model(earlier.record_id).tags[Tag.NOTE]


@pytest.mark.peers
def test_mlflow_models_serve_answers_as_predict_does(lab, monkeypatch):
    lab.train("trainer.max_steps=2")
    with lab.checkpoints() as manager:
        address = manager.register("best", "router")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", lab.store.connection.uri)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    words = ("models", "serve", "-m", address, "--env-manager", "local", "--host", "127.0.0.1", "--port", port)
    server = lab.start(*words, program=("-m", "mlflow"), start_new_session=True)

    def answers():
        assert server.poll() is None, server.stderr.read()
        with suppress(httpx.ConnectError):
            return httpx.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": PROMPTS}, timeout=120).json()

    try:
        assert wait_until(answers) == {"predictions": predict(address, PROMPTS)}
    finally:
        os.killpg(server.pid, signal.SIGKILL)
