"""One owner for a run, requests to stop, and the checkpoints that a run leans on."""

import os
import signal
import time

import pytest

from crucible_hydra import Callback, CheckpointError
from crucible_hydra.errors import Interrupted
from crucible_hydra.run.signals import handling_signals
from crucible_hydra.tinker.session import Session
from crucible_hydra.tracking import claim as claims
from crucible_hydra.tracking import recorder
from crucible_hydra.tracking.claim import Claim, ClaimLostError
from crucible_hydra.tracking.run_folder import ownership_tags
from crucible_hydra.tracking.runs import Tag
from tests.lab import command, reported

METHODS = {
    "sft": (),
    "sft with nothing held out": ("data.eval=null", "data.eval_fraction=0"),
    "rl": ("method=rl", "method.rewards=[exact_match]", "method.group_size=2", "method.max_tokens=2"),
}
LONG = ("trainer.epochs=80", "eval.every=1000")
acts = {}


class Acting(Callback):
    """Does `acts[step](run_id)`, once."""

    def on_step_end(self, event, control):
        acts.pop(event.step, lambda _: None)(event.run_id)


ACTING = f"trainer.callbacks=[{__name__}.Acting]"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(claims, "POLL_S", 0.1)
    monkeypatch.setattr(recorder, "INTERVAL_S", 0.1)
    acts.clear()


@pytest.mark.parametrize("name", METHODS)
def test_an_owner_that_was_replaced_while_it_slept_sends_nothing_more(lab, monkeypatch, name):
    sent, clock = [], time.time

    def sleep_through_a_takeover(run_id):
        far = ownership_tags(lab.folder / "theirs") | {Tag.HOST: "far"}
        Claim.take(lab.store.connection, lab.run(run_id), far, new=False)
        monkeypatch.setattr(time, "time", lambda: clock() + 200)
        for call in ("forward_backward", "forward", "sample", "save_checkpoint"):
            monkeypatch.setattr(Session, call, lambda *_, call=call, **__: sent.append(call))

    monkeypatch.setattr(claims, "POLL_S", 60)  # A suspended process polls nothing.
    acts[1] = sleep_through_a_takeover
    with pytest.raises(ClaimLostError, match="taken over by a process on far") as stopped:
        lab.train(*METHODS[name], ACTING, "trainer.lookahead=0")
    (run,) = lab.all_runs()
    assert sent == [] and not hasattr(stopped.value, "__notes__")
    assert (run.status, run.tags[Tag.HOST]) == ("RUNNING", "far") and lab.records(run.id) == []


def test_a_resume_in_another_folder_is_refused_while_the_first_runs(lab):
    run_id, refused = lab.train("trainer.max_steps=1").run_id, []
    again = ("resume", run_id[:6], "trainer.max_steps=2", f"tracking.uri=sqlite:///{lab.outputs}/mlflow.db")
    acts[2] = lambda _: refused.append(command(*again, "output_dir=second"))
    assert reported(*again, "output_dir=first", ACTING)["steps"] == 2
    assert refused[0].status == 1 and "still running" in refused[0].err
    assert lab.run(run_id).tags["crucible.total_steps"] == "2"


def test_a_request_to_stop_saves_and_ends_a_run(lab):
    acts[1] = lambda run_id: lab.store.request_stop(lab.run(run_id))
    with pytest.raises(Interrupted, match="Continue with"):
        lab.train(*LONG, ACTING)
    (run,) = lab.all_runs()
    assert run.status == "KILLED" and [record.step for record in lab.records(run.id)] == [run.step]
    assert reported("resume", run.id, f"trainer.max_steps={run.step + 1}")["outcome"] == "completed"


def test_a_request_to_stop_a_sweep_reaches_its_trial(lab):
    acts[1] = lambda run_id: lab.store.request_stop(lab.run(lab.run(run_id).tags[Tag.PARENT_RUN]))
    printed = command("-m", *lab.base, *LONG, ACTING, "seed=0,1")
    trial, parent = lab.all_runs()
    assert printed.status == 143 and (trial.status, parent.status) == ("KILLED", "KILLED") and lab.records(trial.id)


def test_a_closed_terminal_saves_though_it_hangs_up_twice(lab):
    acts[1] = acts[2] = lambda _: os.kill(os.getpid(), signal.SIGHUP)
    printed = command(*lab.base, ACTING)
    (run,) = lab.all_runs()
    assert printed.status == 129 and max(record.step for record in lab.records(run.id)) == run.step == 3


def test_a_hangup_stays_ignored_under_nohup():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with handling_signals() as received:
            os.kill(os.getpid(), signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert received == []


@pytest.mark.parametrize("use", ["trainer.init_from", "method.teacher"])
def test_a_checkpoint_is_kept_until_the_run_that_leans_on_it_has_finished(lab, use):
    parent = lab.train("trainer.max_steps=1").best

    def delete_it(_):
        with lab.checkpoints() as manager, pytest.raises(CheckpointError, match="needed by run"):
            manager.delete(parent.name)

    acts[1] = delete_it
    method = ("method=distill", "method.group_size=1", "method.max_tokens=2") if use == "method.teacher" else ()
    child = lab.train(*method, f"{use}={parent.name}", "trainer.max_steps=1", ACTING)
    assert not acts and command("checkpoints", "delete", parent.name).status == 0
    if use == "trainer.init_from":  # It is needed only at the start.
        assert reported("resume", child.run_id, "trainer.max_steps=2")["steps"] == 2


def test_a_resume_goes_back_when_the_service_has_lost_the_latest_checkpoint(lab):
    first = lab.train("trainer.max_steps=4", "checkpoint.keep_last=2")
    lab.client.delete_checkpoint(first.checkpoints[0].state_path)
    printed = command("resume", first.run_id)
    assert printed.status == 0 and "Going back to step 2" in printed.err
    assert lab.history(first.run_id, "train/loss")[4] == first.final_loss
    lab.assert_agreement(first.run_id)
