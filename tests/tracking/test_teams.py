import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from crucible_hydra import ConfigError, TrackingError
from crucible_hydra.checkpoints.ranking import Ranking
from crucible_hydra.tracking.checkpoint_records import CheckpointRecords
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Selection, Store
from tests.tracking.test_outbox import begin, save

NOBODY = 65534
COLLEAGUE = """
import sys
from crucible_hydra import ConfigError
from crucible_hydra.tracking.run_folder import is_alive
from crucible_hydra.tracking.store import Store

store = Store("mine", sys.argv[1])
run = store.runs.get("latest")
print(is_alive(run), store.deliver_waiting(run))
with store.claim(run) as claim:
    print(claim.run.claim)
try:
    with Store("outputs").claim(run):
        pass
except ConfigError as error:
    print(error)
"""
SECOND_USER = """
import sys
from crucible_hydra import ConfigError
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.store import Selection, Store
from crucible_hydra.checkpoints.ranking import Ranking
from tests.tracking.test_outbox import save

store = Store("second", sys.argv[1], create=True)
for run in (store.runs.get("latest"), store.runs.create("default", None, {})):
    with store.claim(run) as claim:
        recorder = Recorder(store.connection, run, store.run_folder(run.id), claim)
        recorder.artifact("eval/second.json", store.runs.read_artifact(sys.argv[2], "eval/first.json"))
        save(recorder, run, 2)
        assert recorder.flush()
try:
    store.runs.create("private", None, {})
except ConfigError as error:
    print(error)
"""


def python(start, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run([*start, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True)


def test_reading_never_migrates_a_store(store):
    with closing(sqlite3.connect(store.connection.file)) as database:
        database.execute("DROP TABLE logged_model_metrics")
    before = store.connection.file.read_bytes()
    with pytest.raises(TrackingError, match="mlflow db upgrade sqlite"):
        Store(store.output_dir)
    assert store.connection.file.read_bytes() == before


def test_a_server_is_asked_for_at_most_fifty_checkpoints_at_once(store, monkeypatch):
    run, recorder = begin(store)
    for step in range(1, 5):
        save(recorder, run, step)
    assert recorder.flush()
    sizes, real = [], store.connection.open().search_logged_models
    monkeypatch.setattr(store.connection, "is_database", False)
    monkeypatch.setattr(store.connection.open(), "search_logged_models", lambda *a: sizes.append(a[3]) or real(*a))
    for order in (None, Criterion("eval/loss", "min")):
        records = CheckpointRecords(store.connection).search({run.experiment_id: ""}, [run.id], order=order)
        assert [found.step for found in records] == [4, 3, 2, 1]
    assert max(sizes) == 50


def test_an_artifact_location_is_used_or_refused(store, tmp_path):
    placed = Store(store.output_dir, create=True, artifact_location=str(tmp_path / "shared" / "artifacts"))
    run, recorder = begin(placed)
    recorder.artifact("a.txt", "text")
    assert recorder.flush() and (tmp_path / "shared" / "artifacts" / run.id / "artifacts" / "a.txt").exists()
    assert store.runs.read_artifact(run.id, "a.txt") == "text"
    with pytest.raises(ConfigError, match="cannot change that"):
        begin(Store(store.output_dir, create=True, artifact_location=str(tmp_path / "other")))


def test_a_colleagues_closed_files_stop_nothing(store, tmp_path, python_bound_by_permissions):
    with store.claim(run := store.runs.create("default", None, {})) as claim:
        Recorder(store.connection, run, store.run_folder(run.id), claim).status("KILLED")
    for name in ("lock", "outbox.jsonl"):
        (store.run_folder(run.id) / name).touch()
        (store.run_folder(run.id) / name).chmod(0)
    done = python(python_bound_by_permissions, tmp_path, "-c", COLLEAGUE, store.connection.uri)
    assert done.stdout.startswith("False 0\n1\n") and "output_dir of your own" in done.stdout, done.stderr
    assert "Its owner can deliver them" in done.stderr


@pytest.mark.peers
def test_downloading_and_sampling_from_a_read_only_folder(lab, python_bound_by_permissions):
    template = lab.folder / "template.jinja"
    template.write_text((Path(lab.model) / "chat_template.jinja").read_text())
    name = lab.train("service=local", "trainer.max_steps=1", f"model.chat_template={template}").best.name
    subprocess.run(["chmod", "-R", "a-w", lab.outputs], check=True)
    try:
        for words in (["checkpoints", "download", name, "adapter"], ["sample", name, "Hello", "--max-tokens", 2]):
            done = python(python_bound_by_permissions, lab.folder, "-m", "crucible_hydra", *words)
            assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", lab.outputs], check=True)
    assert (lab.folder / "adapter" / "adapter_model.safetensors").read_bytes() == lab.adapter(name)


@pytest.fixture
def postgresql():
    if not (shutil.which("pg_ctl") and find_spec("psycopg2") and os.geteuid() == 0):
        pytest.skip("needs PostgreSQL, psycopg2, and root to stand for two users")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)

        def control(*words):
            subprocess.run(["pg_ctl", "-s", "-D", f"{folder}/data", *words], user=NOBODY, cwd=folder, check=True)

        control("init", "-o", "--username=team --auth=trust --no-sync")
        control("start", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        try:
            yield f"postgresql+psycopg2://team:secret@127.0.0.1:{port}/postgres"
        finally:
            control("stop", "-m", "immediate")


@pytest.mark.peers
def test_two_users_share_a_postgresql_store(postgresql, tmp_path, monkeypatch, python_bound_by_permissions):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TrackingError, match="empty") as refusal:
        Store("first", postgresql)
    assert "secret" not in str(refusal.value)
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    Store("first", postgresql, create=True).runs.ensure_experiment("private")
    store = Store("first", postgresql, create=True, artifact_location=str(shared))
    with store.claim(first := store.runs.create("default", None, {})) as claim:
        recorder = Recorder(store.connection, first, store.run_folder(first.id), claim)
        recorder.artifact("eval/first.json", "text")
        save(recorder, first, 1)
        assert recorder.flush()
    subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", "first", "shared"], check=True)

    done = python(python_bound_by_permissions, tmp_path, "-c", SECOND_USER, postgresql, first.id)
    assert "where you cannot write" in done.stdout and "did not take" not in done.stderr, done.stderr
    second = store.runs.get("latest")
    assert [store.runs.read_artifact(run.id, "eval/second.json") for run in (first, second)] == ["text", "text"]
    assert store.runs.get(first.id[:8]).tags[Tag.CLAIM] == "released 1" and len(store.offered(first)) == 2
    listed = store.runs_in(scope := store.scope(Selection(experiment="default")))
    assert [(run.id, run.tags) for run in listed] == [(run.id, store.runs.get(run.id).tags) for run in (second, first)]
    assert Ranking(store, scope).verdict().best.run_id == second.id
    references = [file.read_text() for file in shared.glob("models/*/artifacts/checkpoint.json")]
    assert len(references) == 3 and "secret" not in "".join(references) and not Path("mlruns").exists()
