import json
import math
import random
import time

import pytest

from crucible_hydra import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    MetricNotFoundError,
    NoCheckpointsError,
    NotDownloadedError,
    Session,
    TrackingError,
)
from crucible_hydra.checkpoints import pruning
from crucible_hydra.checkpoints.ranking import natural_mode
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.saving import save_outside_a_run
from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.evaluation.scorers import BUILT_IN_SCORERS, SCORER_DIRECTIONS
from crucible_hydra.tracking import tables
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from tests.lab import command, reported

JSON_FIELDS = {
    *("name", "experiment", "run_id", "step", "metrics", "base_model", "service", "state_path", "sampler_path"),
    *("size_bytes", "created_at", "expires_at", "local_path", "pinned", "registered"),
}
PRUNE = ("checkpoints", "prune", "--experiment", "default", "--keep")


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


def test_best_in_either_direction_with_ties_to_the_earlier_step(lab, new_run):
    with new_run() as (_, save), lab.checkpoints() as manager:
        with pytest.raises(NoCheckpointsError):
            manager.best()
        save(1, {"eval/loss": math.nan, "pass@1": 0.9})
        save(2, {"eval/loss": -math.inf})
        for step in range(15, 2, -1):
            save(step, {"eval/loss": 0.5, "pass@1": step / 100})
        save(16, {"eval/loss": 0.7})
        assert steps(manager.list()) == list(range(16, 0, -1))
        assert (manager.best().step, manager.best(mode="max").step) == (3, 16)
        assert (manager.best("pass@1", "max").step, manager.best("pass@1", "min").step) == (1, 3)
        with pytest.raises(ConfigError, match="low or high"):
            manager.best("pass@1")
        with pytest.raises(MetricNotFoundError, match="They have: eval/loss, pass_at_1"):
            manager.best("eval/exact_match")
        assert manager.get(manager.best().sampler_path).step == 3
        for name in (manager.best().state_path.replace("//", "//other"), "nothing", "x' OR name != '", "../.."):
            with pytest.raises(CheckpointNotFoundError):
                manager.get(name)
        with pytest.raises(CheckpointError, match="Step 0"):
            save(0)
        with pytest.raises(CheckpointError, match="already"):
            save(16)


def test_a_score_that_is_not_finite_is_left_out_before_it_reaches_the_store(lab, new_run):
    with new_run() as (run_id, _), Session(lab.client, lab.model, LoraConfig(rank=1)) as session:
        metrics = {"eval/loss": float("nan"), "eval/exact_match": 0.5}
        assert save_outside_a_run(lab.store, lab.run(run_id), session, 1, metrics, None).metrics == {
            "eval/exact_match": 0.5
        }


def test_more_ties_than_the_store_is_asked_to_sort(lab, new_run, monkeypatch):
    monkeypatch.setattr(tables, "MOST_ORDERED", 3)
    with new_run() as (_, save), lab.checkpoints() as manager:
        found = [save(step, {"eval/loss": 0.5}) for step in range(1, 6)]
        assert manager.best() == found[0]


def test_deleted_and_expired_checkpoints_and_deleted_runs_never_win(lab, new_run):
    with new_run() as (doomed, save):
        save(1, {"eval/loss": 0.1})
    with new_run() as (run_id, save):
        deleted, expired, winner = (save(step, {"eval/loss": step}) for step in (1, 2, 3))
    lab.store.connection.api.delete_run(doomed)
    lab.store.records.update(expired.record_id, expires_at=time.time() - 1)
    with lab.checkpoints(experiment="default") as manager:
        manager.delete(deleted.name)
        assert manager.best() == manager.get(run_id) == winner and manager.list() == [winner]
        with pytest.raises(CheckpointNotFoundError, match="expired"):
            manager.pin(expired.name)
        with pytest.raises(TrackingError, match="deleted"):
            manager.get(doomed)
        assert manager.prune(5) == 0
    assert steps(lab.records(run_id)) == [3]
    lab.assert_agreement(run_id)


def test_best_passes_over_a_newer_run_whose_metric_no_checkpoint_has(lab, new_run):
    with new_run() as (_, save):
        winner = save(1, {"eval/loss": 1})
        save(2, {"eval/loss": 2})
    with new_run("FAILED", objective="max eval/exact_match"), lab.checkpoints() as manager:
        assert manager.best() == winner


def test_prune_leaves_a_checkpoint_that_a_run_offers_as_it_ends(lab, new_run, monkeypatch):
    with new_run() as (run_id, save):
        last = save(1, {"eval/loss": 1})
    lab.store.records.withdraw(last)
    ended, real = [], Store.records_in

    def read_just_before_the_end(*arguments):
        found = list(real(*arguments))
        lab.store.records.offer(last.record_id)
        ended.append(True)
        return iter(found)

    monkeypatch.setattr(Store, "records_in", read_just_before_the_end)
    monkeypatch.setattr(pruning, "is_alive", lambda run: not ended)
    with lab.checkpoints(run=run_id) as manager:
        manager.prune(1)
    assert len(lab.on_service(run_id)) == 2


def test_best_ranks_only_what_is_like_the_newest_run_and_counts_the_rest(lab, new_run):
    with new_run(held_out="easy/tokenizer") as (_, save):
        easy = save(1, {"eval/loss": 0.01})
    with new_run() as (_, save):
        assert reported("best")["name"] == easy.name and "Left out" not in command("best").err
        real = save(1, {"eval/loss": 1})
    with new_run() as (_, save):
        save(1, {"eval/loss": 2})
    printed = command("best")
    assert real.name in printed.out and "Left out 1 run of" in printed.err and "different held-out" in printed.err
    assert reported("checkpoints", "register", "best", "router")["checkpoint"] == real.name
    with new_run(held_out="", objective="", tags={Tag.TRAIN_DATA: "all rows"}) as (_, save):
        final = [save(step) for step in (1, 2)][-1]
    printed = command("best", "--experiment", "default")
    assert final.name in printed.out and "Left out 3 runs" in printed.err
    assert reported("best", "--metric", "eval/loss")["name"] == real.name
    assert [found["run_id"] for found in reported(*PRUNE, 1)] == [final.run_id]


def test_ties_between_runs_are_broken_only_on_one_scale(lab, new_run):
    def trained(step, loss, beta):
        tags = {Tag.TIE_BREAK: "min eval/loss", Tag.SCALES: json.dumps({"loss": beta})}
        with new_run(objective="max eval/exact_match", tags=tags) as (_, save):
            return save(step, {"eval/exact_match": 0.5, "eval/loss": loss})

    early, low = trained(1, 0.9, "a"), trained(2, 0.1, "a")
    with lab.checkpoints() as manager:
        assert manager.best() == low
        rescaled = trained(3, 0.01, "b")
        assert manager.best() == early and manager.best("eval/loss") == rescaled


def test_prune_keeps_the_top_of_the_whole_scope_and_what_is_protected(lab, new_run):
    with new_run() as (finished, save):
        for step, loss in enumerate([0.1, 0.2, 0.8, 0.9], 1):
            save(step, {"eval/loss": loss})
        save(5)
        pinned = save(6, {"eval/loss": 0.6}, "keep-me")
    with new_run("KILLED") as (unfinished, save):
        save(1, {"eval/loss": 0.7})
        save(2, {"eval/loss": 0.5})
    assert "needs a scope" in command("checkpoints", "prune", "--keep", 1).err
    assert "pinned" in command("checkpoints", "delete", pinned.name).err
    assert command("checkpoints", "delete", "best").status == 1

    prune = (*PRUNE, 3)
    preview = command(*prune, "--dry-run")
    assert "Would remove 3" in preview.out and " MB in all" in preview.out and len(lab.records(finished)) == 6
    assert sorted(found["step"] for found in reported(*prune, "--mode", "max")) == [1, 2]
    assert sorted(steps(lab.records(finished))) == [3, 4, 5, 6] and len(lab.records(unfinished)) == 2
    assert reported("checkpoints", "unpin", pinned.name)["pinned"] is False
    with lab.checkpoints(experiment="default") as manager:
        assert manager.prune(0) == 4
        assert steps(manager.list()) == [5, 2]
    assert [event["action"] for event in lab.events(unfinished, "checkpoint")] == ["created", "created", "pruned"]


def test_retention_keeps_the_best_and_the_last_and_lets_the_others_expire(lab):
    overrides = (
        "checkpoint.mode=max",
        "checkpoint.keep_best=2",
        "checkpoint.keep_last=2",
        "checkpoint.ttl_seconds=7200",
    )
    result = lab.train("trainer.epochs=2", *overrides)
    assert [(found.step, found.expires_at is not None) for found in result.checkpoints] == [
        *[(12, False), (10, True), (4, True), (2, False)]
    ]
    lab.assert_agreement(result.run_id)
    held = lab.on_service(result.run_id)
    for found in result.checkpoints:
        assert found.size_bytes == held[found.state_path].size_bytes + held[found.sampler_path].size_bytes
        for path in (found.state_path, found.sampler_path):
            assert held[path].expires_at == pytest.approx(found.expires_at and time.time() + 7200, abs=300)
            assert (held[path].expires_at or math.inf) >= (found.expires_at or math.inf)

    pinned = reported("checkpoints", "pin", result.checkpoints[1].name)
    assert set(pinned) == JSON_FIELDS and (pinned["pinned"], pinned["expires_at"]) == (True, None)
    assert lab.on_service(result.run_id)[pinned["state_path"]].expires_at is None
    assert steps(lab.train("checkpoint=best_only", "checkpoint.mode=max").checkpoints) == [2]


def test_delete_touches_a_download_only_when_told(lab, new_run):
    with new_run() as (_, save), lab.checkpoints() as manager:
        first, second = save(1), save(2)
        with pytest.raises(NotDownloadedError):
            manager.delete(first.name, local=True)
        for found in (first, second):
            manager.download(found.name, lab.folder / str(found.step))
        (lab.folder / "2" / "notes.txt").write_text("mine")
        manager.delete(first.name)
        manager.delete(second.name, local=True)
    assert (lab.folder / "1" / "adapter_model.safetensors").exists()
    assert [file.name for file in (lab.folder / "2").iterdir()] == ["notes.txt"]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.peers) for seed in (1, 2))])
def test_random_operations_and_crashes_keep_mlflow_and_the_service_in_agreement(lab, new_run, monkeypatch, seed):
    choose, expected = random.Random(seed), {}

    def crashing(real):
        def call(*arguments):
            real(*arguments) if choose.random() < 0.5 else None
            raise Crash

        return call

    with new_run() as (run_id, save), lab.checkpoints(run=run_id) as manager:
        for step in range(1, 31):
            name = choose.choice(sorted(expected) or [None])
            action = choose.choice(["save"] * 3 + ["pin", "unpin", "prune", "delete", "crash"]) if name else "save"
            if action == "save":
                loss = choose.randrange(4)
                expected[save(step, {"eval/loss": loss}).name] = {"rank": (loss, step), "pinned": False}
            elif action in ("pin", "unpin"):
                getattr(manager, action)(name)
                expected[name]["pinned"] = action == "pin"
            elif action == "prune":
                keep = choose.randrange(4)
                losers = sorted(expected, key=lambda other: expected[other]["rank"])[keep:]
                gone = [expected.pop(loser) for loser in losers if not expected[loser]["pinned"]]
                assert manager.prune(keep) == len(gone)
                lab.assert_agreement(run_id)
            elif action == "delete" and not expected[name]["pinned"]:
                manager.delete(name)
                del expected[name]
            elif not expected[name]["pinned"]:
                with monkeypatch.context() as patch, pytest.raises(Crash):
                    patch.setattr(Retention, "delete_weights", crashing(Retention.delete_weights))
                    patch.setattr(Session, "save_checkpoint", crashing(Session.save_checkpoint))
                    manager.delete(name) if (deleting := choose.random() < 0.5) else save(step)
                expected = {other: facts for other, facts in expected.items() if not (deleting and other == name)}
            listed, held = manager.list(), lab.on_service(run_id)
            assert {found.name: found.pinned for found in listed} == {
                key: facts["pinned"] for key, facts in expected.items()
            }
            assert all(found.state_path in held and found.sampler_path in held for found in listed)
    with lab.checkpoints(run=run_id) as manager:
        manager.prune(99)
    lab.assert_agreement(run_id)


def test_every_built_in_scorer_has_a_direction():
    assert {natural_mode(f"eval/{name}", SCORER_DIRECTIONS) for name in BUILT_IN_SCORERS} == {"max"}
