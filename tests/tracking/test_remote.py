"""Runs and sweeps whose store is an MLflow server."""

import threading
from typing import ClassVar

import pytest

from crucible_hydra import Callback
from crucible_hydra.tracking import connection
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from tests.lab import command, reported


class AtFirstStep(Callback):
    actions: ClassVar[list] = []

    def on_step_end(self, event, control):
        if self.actions:
            self.actions.pop()()


def test_records_wait_out_an_outage_and_arrive_once(lab, remote, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.0)
    AtFirstStep.actions[:] = [remote.stop]
    overrides = (f"tracking.uri={remote.url}", "trainer.max_steps=4", "checkpoint=best_only")
    result = lab.train(*overrides, callbacks=[AtFirstStep()])
    assert result.best.step == 4 and not lab.run(result.run_id).finished
    assert len(lab.on_service(result.run_id)) == 4, "weights must stay while their records cannot be withdrawn"
    assert "cannot be reached" in command("best", "--tracking-uri", remote.url).err

    remote.start()
    assert [found["run_id"] for found in reported("sync", "--tracking-uri", remote.url)] == [result.run_id]
    assert reported("sync", "--tracking-uri", remote.url) == [] and lab.run(result.run_id).finished
    assert sorted(point.step for point in lab.store.connection.api.get_metric_history(result.run_id, "train/loss")) == [
        1,
        2,
        3,
        4,
    ]
    assert [record.step for record in lab.records(result.run_id)] == [4]
    lab.assert_agreement(result.run_id)


def test_a_short_outage_fails_no_trial(lab, remote):
    back = threading.Timer(2.5, remote.start)
    AtFirstStep.actions[:] = [lambda: (remote.stop(), back.start())]
    acting = f"trainer.callbacks=[{__name__}.AtFirstStep]"
    report = reported("-m", *lab.base, "trainer.max_steps=1", "seed=0,1", acting, f"tracking.uri={remote.url}")
    assert [trial["state"] for trial in report["trials"]] == ["finished"] * 2 and report["checkpoint"]
    assert back.finished.is_set() and {run.status for run in lab.all_runs()} == {"FINISHED"}


class FailingAtThree(Callback):
    armed = False

    def on_step_end(self, event, control):
        if self.armed and event.step == 3:
            raise RuntimeError("it broke")


def test_the_record_of_a_run_that_fails_and_is_resumed(lab, remote, monkeypatch):
    store, place = Store(uri=remote.url), ("--tracking-uri", remote.url)
    monkeypatch.setattr(FailingAtThree, "armed", True)
    with pytest.raises(RuntimeError, match="it broke"):
        lab.train(f"tracking.uri={remote.url}", f"trainer.callbacks=[{__name__}.FailingAtThree]")
    failed = store.runs.get("latest")
    assert (failed.status, failed.tags[Tag.OUTCOME], failed.step) == ("FAILED", "failed", 3) and failed.ended_at
    assert "it broke" in failed.tags[Tag.ERROR] and failed.named_best.endswith("-000002")
    assert list(lab.folder.glob(f"served/*/{failed.id}/artifacts/config.yaml"))
    lab.assert_agreement(failed.id)

    monkeypatch.setattr(FailingAtThree, "armed", False)
    result = reported("resume", failed.id, *place)
    resumed = store.runs.get(failed.id)
    assert (resumed.status, resumed.tags[Tag.OUTCOME], resumed.tags[Tag.ERROR]) == ("FINISHED", "completed", "")
    assert resumed.params == failed.params and resumed.ended_at > failed.ended_at
    assert list(store.runs.history(resumed, "train/loss")) == [1, 2, 3, 4, 5, 6]
    assert resumed.tags[Tag.NOTE].count("checkpoint:") == resumed.tags[Tag.NOTE].count("Repeat it") == 1
    [listed] = reported("runs", *place)
    assert listed["best"] == resumed.named_best == result["best"]["name"] == reported("best", *place)["name"]
    assert reported("summary", failed.id, *place)["steps"] == listed["step"] == 6
    assert reported("checkpoints", "register", "best", "router", *place)["address"] == "models:/router/1"
    assert reported("checkpoints", "show", "models:/router/latest", *place)["name"] == listed["best"]
    assert len(reported("checkpoints", "prune", "--run", failed.id, "--keep", 0, *place)) == 1
    lab.assert_agreement(failed.id)


@pytest.mark.parametrize("served", [False, True])
def test_a_learner_state_goes_with_the_last_checkpoint_of_its_step(lab, remote, served):
    class Naming(Callback):
        def on_step_end(self, event, control):
            if event.step == 2:
                control.save_checkpoint("named")

    uri = remote.url if served else lab.store.connection.uri
    settings = ("trainer.max_steps=3", "trainer.lookahead=0", "checkpoint.every=1", "checkpoint.keep_last=4")
    run_id = lab.train(f"tracking.uri={uri}", *settings, callbacks=[Naming()]).run_id
    store, name = Store(uri=uri), run_id[:10]
    recorder = Recorder(store.connection, store.runs.get(run_id), store.run_folder(run_id))
    for step, state in {1: "one", 2: b"two", 3: b"three"}.items():
        recorder.learner_state(step, state)
    assert recorder.flush()

    with lab.checkpoints(run=run_id, tracking_uri=uri) as manager:

        def states_without(label):
            manager.delete(manager.unpin(f"{name}-{label}").name)
            return [store.runs.learner_state(run_id, step) for step in (1, 2, 3)]

        assert states_without("000002") == ["one", b"two", b"three"]
        assert states_without("named") == ["one", None, b"three"]
        assert states_without("000001") == [None, None, b"three"]
