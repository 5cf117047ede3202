import errno
import json
import os
import random
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest

from crucible_hydra import Checkpoint, CrucibleError, TrackingError
from crucible_hydra.events import SamplerCreated
from crucible_hydra.tracking import connection
from crucible_hydra.tracking.artifacts import Artifacts
from crucible_hydra.tracking.outbox import Outbox
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import EventLog, ownership_tags
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.spending import SpendingEntry
from crucible_hydra.tracking.store import Store


def begin(store):
    run = store.runs.create("default", None, ownership_tags(store.output_dir))
    store.run_folder(run.id).mkdir(parents=True)
    return run, Recorder(store.connection, run, store.run_folder(run.id))


def save(recorder, run, step):
    paths = {"state_path": f"tinker://m/weights/{step}", "sampler_path": f"tinker://m/sampler_weights/{step}"}
    texts = dict.fromkeys(("experiment", "base_model", "service"), "text")
    checkpoint = Checkpoint(name=f"step-{step}", run_id=run.id, step=step, **paths, **texts)
    recorder.announce(checkpoint)
    recorder.offer(checkpoint, [recorder.metrics(step, {"eval/loss": 1 / step})])


def numbers(folder):
    received = []
    Outbox(folder).deliver(received.extend)
    return [record["n"] for record in received]


def test_nothing_before_or_after_a_tear_is_lost(tmp_path):
    lines = [json.dumps({"format": 1, "kind": "x", "n": n, "tags": {"format": "mine"}}) + "\n" for n in range(5)]
    (tmp_path / "outbox.jsonl").write_text(f"{lines[0]}{lines[1][:30]}{lines[2]}\0\0\0\n[]\n{lines[3]}{lines[4][:9]}")
    Outbox(tmp_path).append({"kind": "x", "n": 5})
    assert (numbers(tmp_path), numbers(tmp_path)) == ([0, 2, 3, 5], [])
    for cursor in (b"", b"\0\xff", b"7", b"-3", b"999999"):
        (tmp_path / "outbox.cursor").write_bytes(cursor)
        assert numbers(tmp_path) == [0, 2, 3, 5]
    (tmp_path / "outbox.jsonl").write_text("")
    assert numbers(tmp_path) == []

    (tmp_path / "events.jsonl").write_text('{"type": "step"}\n{"ty')
    EventLog(tmp_path)(SamplerCreated(model="m"))
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [event["type"] for event in events] == ["step", "sampler_created"]


def test_a_lost_cursor_repeats_nothing_and_revives_no_pruned_checkpoint(store):
    run, recorder = begin(store)
    recorder.dataset("data/tickets.csv", "22-rows-abc", 22)
    recorder.origin("+experiment=router", "python -m crucible_hydra rerun abc")
    for step in (1, 2):
        save(recorder, run, step)
    assert recorder.flush()
    kept, pruned = store.offered(run)
    store.records.remove(store.records.withdraw(pruned).record_id)
    (store.run_folder(run.id) / "outbox.cursor").write_text("")
    assert store.deliver_waiting(run) == 9
    assert list(store.records_in(store.run_scope(run))) == [kept]
    assert len(store.connection.api.get_metric_history(run.id, "eval/loss")) == 2
    assert [found.dataset.name for found in store.connection.api.get_run(run.id).inputs.dataset_inputs] == [
        "tickets.csv"
    ]
    assert "checkpoints download step-2" in store.connection.api.get_logged_model(kept.record_id).tags[Tag.NOTE]
    assert store.runs.get(run.id).tags[Tag.NOTE].count("rerun abc") == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_disk_that_fills_and_clears_loses_no_record(store, monkeypatch, seed):
    run, recorder = begin(store)
    choose, folder, real_open, full = random.Random(seed), store.run_folder(run.id), Path.open, [False]

    def opening(path, mode="r", *arguments, **options):
        file = real_open(path, mode, *arguments, **options)
        if full[0] and "r" not in mode and path.is_relative_to(folder):

            def write(content):
                os.write(file.fileno(), content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")

            file.write = write
        return file

    monkeypatch.setattr(Path, "open", opening)
    for step in range(1, 21):
        full[0] = step > 17 or choose.random() < 0.5
        recorder.metrics(step, {"train/loss": step})
        recorder.artifact(f"eval/{step}.json", str(step))
        assert choose.random() < 0.7 or recorder.flush()
    with pytest.raises(CrucibleError, match="No space left"):
        save(recorder, run, 20)
    recorder.status("FAILED")
    recorder.start()
    assert recorder.close() and not Outbox.exists(folder) and store.runs.get(run.id).status == "FAILED"
    assert list(store.runs.history(run, "train/loss")) == list(range(1, 21))
    assert all(store.runs.read_artifact(run.id, f"eval/{step}.json") == str(step) for step in range(1, 21))


def test_a_refused_artifact_waits_aside_and_an_error_does_not_end_delivery(store, monkeypatch, caplog):
    run, recorder = begin(store)
    real = Artifacts.add_to_run

    def limited(self, run_id, file, within):
        if file.stat().st_size > 100:
            raise TrackingError("413 Request Entity Too Large")
        real(self, run_id, file, within)

    with monkeypatch.context() as patch:
        patch.setattr(Artifacts, "add_to_run", limited)
        recorder.on_checkpoints_delivered = lambda: os.rmdir(store.output_dir)  # noqa: PTH106
        recorder.artifact("large.json", "x" * 200)
        save(recorder, run, 1)
        recorder.artifact("small.json", "x")
        recorder.start()
        assert recorder.close() and "did not take large.json" in caplog.text and "OSError" in caplog.text
        assert store.runs.artifacts(run.id, "") == ["small.json"] and len(store.offered(run)) == 1
    assert store.deliver_waiting(run) == 1 and store.runs.read_artifact(run.id, "large.json") == "x" * 200
    assert not Outbox.exists(store.run_folder(run.id))


def test_a_copied_folder_is_read_as_it_is_and_delivers_its_own_outbox(store, tmp_path):
    run, recorder = begin(store)
    recorder.artifact("early.txt", "early")
    assert recorder.flush()
    recorder.artifact("late.txt", "late")
    save(recorder, run, 1)
    shutil.copytree(store.output_dir, tmp_path / "copy")
    (store.output_dir / "artifacts" / run.id / "artifacts" / "early.txt").write_text("the original's")

    def contents(folder):
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    original, copied = contents(store.output_dir), contents(tmp_path / "copy")
    copy = Store(tmp_path / "copy")
    assert copy.runs.read_artifact(run.id, "early.txt") == "early" and contents(copy.output_dir) == copied
    assert copy.deliver_waiting(copy.runs.get(run.id)) == 4 and copy.runs.read_artifact(run.id, "late.txt") == "late"
    assert (
        contents(store.output_dir) == original and len(list(copy.output_dir.glob("artifacts/models/*/*/MLmodel"))) == 1
    )


def test_a_patient_store_rides_out_a_short_outage_but_not_a_long_one(store, monkeypatch):
    """The store's calls fail as MLflow's client does when nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as closed:
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
    away, patient = Store(uri=nowhere), Store(store.output_dir, nowhere, patient=True)
    with pytest.raises(connection.UnreachableError):
        away.runs.experiments()
    monkeypatch.setattr(connection, "RETRY_S", 0.01)
    backend, up = patient.connection.open()._tracking_client.store, threading.Event()
    for name in ("get_experiment_by_name", "get_experiment", "create_experiment", "create_run", "update_run_info"):
        down, real = getattr(backend, name), getattr(store.connection.open()._tracking_client.store, name)
        monkeypatch.setattr(
            backend, name, lambda *a, down=down, real=real, **k: (real if up.is_set() else down)(*a, **k)
        )
    store.runs.ensure_experiment("default")

    threading.Timer(0.3, up.set).start()
    run, recorder = begin(patient)
    up.clear()
    recorder.status("FINISHED")
    threading.Timer(0.3, up.set).start()
    recorder.start()
    assert recorder.close() and store.runs.get(run.id).finished

    up.clear()
    monkeypatch.setattr(connection, "PATIENCE_S", 0.2)
    with pytest.raises(connection.UnreachableError):
        patient.runs.create("default", None, {})


def test_spending_is_totalled_since_a_date_and_disturbs_no_run(store):
    run, recorder = begin(store)
    recorder.metrics(9, {"cost/usd": 2.0, "tokens/train": 90})
    assert recorder.flush()
    time.sleep(0.01)
    midnight = time.time()
    time.sleep(0.01)
    recorder.describe({Tag.RESUMES: "[[5, 0]]"})
    recorder.metrics(6, {"cost/usd": 2.5})
    assert recorder.flush()
    before, other = store.runs.get(run.id), store.runs.create("other", None, {})
    entry = SpendingEntry(store.connection, run, "predict", "step-1")
    for tokens in (10, 40):
        entry.update({"sample": tokens}, tokens / 100)
    SpendingEntry(store.connection, other, "sample", "base").update({"sample": 1}, 0.1)
    SpendingEntry(store.connection, other, "sample", "free").update({"sample": 1}, None)
    assert store.runs.get(run.id) == before and store.runs.get("latest").id == other.id
    assert store.runs.children(run) == [] and (before.step, other.step) == (9, 0)
    store.connection.api.delete_experiment(other.experiment_id)

    def costs(since):
        return [(found.command, found.experiment, found.cost_usd) for found in store.spending_since(since)]

    assert costs(midnight) == [("sample", "other", 0.1), ("predict", "default", 0.4), ("train", "default", 0.5)]
    assert costs(0)[2][2] == 2.5 and costs(time.time() + 1) == []
