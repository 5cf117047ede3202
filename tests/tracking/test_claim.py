import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from crucible_hydra import ConfigError
from crucible_hydra.tracking import claim as claims
from crucible_hydra.tracking.claim import Claim, StillRunningError
from crucible_hydra.tracking.connection import UnreachableError
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.run_folder import is_alive, ownership_tags
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from tests.lab import wait_until

OWNER = """
import socket, sys
from crucible_hydra import Checkpoint
from crucible_hydra.tracking import claim as claims
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.store import Store

socket.gethostname = lambda: "laptop"
claims.LEASE_S, claims.HEARTBEAT_S, claims.POLL_S = 0.3, 0.2, 0.1
store = Store(sys.argv[1])
with store.claim(run := store.runs.create("default", None, {})) as claim:
    recorder = Recorder(store.connection, run, store.run_folder(run.id), claim)
    recorder.start()
    claim.confirm()
    print(run.id, flush=True)
    input()
    texts = dict.fromkeys(("experiment", "base_model", "service", "state_path", "sampler_path"), "old")
    recorder.announce(Checkpoint(name="late", run_id=run.id, step=1, **texts))
    recorder.metrics(1, {"train/loss": 1.0})
    recorder.status("FAILED")
    try:
        claim.confirm()
    except claims.ClaimLostError as error:
        print(error, recorder.close())
"""


def beside(store, name):
    return Store(store.output_dir.parent / name, store.connection.uri)


def ended_run(store):
    with store.claim(run := store.runs.create("default", None, {})):
        assert is_alive(store.runs.get(run.id))
    return run


def test_of_many_resumes_with_their_own_folders_exactly_one_runs(store):
    run, everyone = ended_run(store), threading.Barrier(4)

    def resume(number):
        other = beside(store, f"folder-{number}")
        everyone.wait()
        try:
            with other.claim(run):
                everyone.wait()
                return True
        except StillRunningError:
            everyone.wait()
            return False

    for _ in range(3):
        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(resume, range(4))) == 1
    assert (store.runs.get(run.id).claim, store.runs.get(run.id).params) == (3, {})


def test_a_claim_counts_from_the_moment_it_is_made_and_until_its_release(store):
    run, far = store.runs.get(ended_run(store).id), ownership_tags(store.output_dir) | {Tag.HOST: "far"}
    store.connection.api.set_terminated(run.id, "KILLED")
    claim = Claim.take(store.connection, run, far, new=False)
    with pytest.raises(StillRunningError, match="on far"):
        Claim.take(store.connection, run, ownership_tags(store.output_dir), new=False)
    for name, value in run.tags.items():  # As if it had yet to set its tags.
        store.connection.api.set_tag(run.id, name, value)
    with pytest.raises(StillRunningError, match="on far"), store.claim(run):
        pass
    claim.release()
    with store.claim(run) as mine:
        assert mine.run.claim == 2


def test_a_suspended_owner_learns_of_the_takeover_and_writes_nothing_more(store):
    command = [sys.executable, "-c", OWNER, store.output_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        try:
            run, other = store.runs.get(owner.stdout.readline().strip()), beside(store, "server")
            with pytest.raises(StillRunningError, match="on laptop"), other.claim(run):
                pass
            owner.send_signal(signal.SIGSTOP)
            store.runs.tag(run.id, Tag.HEARTBEAT, str(time.time() - claims.PRESUMED_DEAD_AFTER_S))
            with other.claim(run) as claim:
                assert Recorder(other.connection, run, other.run_folder(run.id), claim).flush()
                time.sleep(0.4)
                before = store.runs.get(run.id)
                owner.send_signal(signal.SIGCONT)
                assert owner.communicate("\n")[0].endswith("so this one has stopped. False\n")
                assert store.runs.get(run.id) == before and not list(store.records_in(store.run_scope(run)))
        finally:
            owner.kill()

    store.runs.tag(run.id, Tag.HOST, "far")
    assert store.deliver_waiting(store.runs.get(run.id))
    assert (store.runs.get(run.id).status, store.runs.get(run.id).metrics) == ("RUNNING", {})
    assert [(found.name, found.state) for found in store.records_in(store.run_scope(run))] == [("late", "pending")]


@pytest.mark.parametrize("meanwhile", ["nothing", "a takeover", "no end"])
def test_an_owner_that_is_cut_off_pays_only_while_nobody_could_take_its_run(store, monkeypatch, meanwhile):
    run, now, asked = store.runs.get(ended_run(store).id), [time.time()], []
    claim = Claim.take(store.connection, run, ownership_tags(store.output_dir), new=False)

    def away_for_a_while(run_id):
        asked.append(run_id)
        now[0] += 60
        if len(asked) < 4 or meanwhile == "no end":
            raise UnreachableError("away")
        return store.runs.get(run_id)

    monkeypatch.setattr(claim._runs, "get", away_for_a_while)
    monkeypatch.setattr(claims, "time", SimpleNamespace(time=lambda: now[0], sleep=lambda _: None))
    now[0] += claims.LEASE_S - 10
    claim.confirm()
    assert not asked and claims.LEASE_S < claims.PRESUMED_DEAD_AFTER_S
    now[0] += 60
    if meanwhile == "a takeover":
        Claim.take(store.connection, claim.run, ownership_tags(store.output_dir), new=False)
    errors = {"a takeover": claims.ClaimLostError, "no end": UnreachableError}
    with pytest.raises(errors[meanwhile]) if meanwhile in errors else nullcontext():
        claim.confirm()
    assert len(asked) == (12 if meanwhile == "no end" else 4)


def test_a_request_to_stop_reaches_the_owner_and_not_the_next_one(store, monkeypatch):
    monkeypatch.setattr(claims, "POLL_S", 0.01)
    stopped = threading.Event()
    with store.claim(run := store.runs.create("default", None, {})) as claim:
        recorder = Recorder(store.connection, run, store.run_folder(run.id), claim)
        recorder.on_stop_requested = stopped.set
        recorder.start()
        beside(store, "other").request_stop(store.runs.get("latest"))
        assert stopped.wait(60) and recorder.close()
    with pytest.raises(ConfigError, match="not running"):
        store.request_stop(store.runs.get(run.id))
    monkeypatch.setattr(claims, "HEARTBEAT_S", 0)
    with store.claim(run) as claim:
        wait_until(lambda: store.runs.get(run.id).tags[Tag.HEARTBEAT] != claim.run.tags[Tag.HEARTBEAT])
        assert not claim.stop_requested


def test_a_claim_is_released_in_the_middle_of_a_poll(store, monkeypatch):
    run, polling = store.runs.get(ended_run(store).id), threading.Event()
    claim = Claim.take(store.connection, run, ownership_tags(store.output_dir), new=False)

    def slowly(run_id):
        monkeypatch.setattr(claims, "POLL_S", 60)
        polling.set()
        time.sleep(0.1)
        return store.runs.get(run_id)

    monkeypatch.setattr(claim._runs, "get", slowly)
    monkeypatch.setattr(claims, "POLL_S", 0.01)
    claim.watch()
    assert polling.wait(60)
    claim.release()
    assert not store.runs.get(run.id).claimed
