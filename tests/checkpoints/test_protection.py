import shutil
import time
from dataclasses import replace

import pytest

from crucible_hydra import CheckpointError, CheckpointNotFoundError, ConfigError, NoCheckpointsError, TrackingError
from crucible_hydra.checkpoints.pruning import plan_pruning
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import CheckpointConfig
from crucible_hydra.events import EventStream
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Selection
from tests.lab import command

LOSS = Criterion("eval/loss", "min")


@pytest.fixture
def retention(lab):
    with Services(lab.outputs / "weights") as services:
        yield Retention(lab.store.records, services, EventStream())


@pytest.fixture
def mlflow(lab):
    return lab.store.connection.api


def saved(new_run, *losses, **options):
    with new_run(**options) as (run_id, save):
        return run_id, [save(step, {"eval/loss": loss}) for step, loss in enumerate(losses, 1)]


def expires(lab, checkpoint):
    """In the record, and for each path on the service."""
    held, record = lab.on_service(checkpoint.run_id), lab.store.records.get(checkpoint.record_id)
    moments = [record.expires_at, held[checkpoint.state_path].expires_at, held[checkpoint.sampler_path].expires_at]
    assert len({moment is None for moment in moments}) == 1
    return moments[0] is not None


def test_a_held_checkpoint_stays_while_its_run_needs_it(lab, new_run, retention, mlflow):
    run_id, (teacher, stage, _) = saved(new_run, 3, 2, 1)
    student, pipeline = (lab.store.runs.create("default", None, {}).id for _ in range(2))
    retention.set_lifetime(teacher, 3600)
    with lab.checkpoints(run=run_id) as manager:
        retention.hold(teacher, student)
        retention.hold(replace(stage, record_id=""), pipeline, lasting=True)  # As a run whose clean-up failed has it.
        retention.set_lifetime(teacher, 3600)  # From before the hold, as a run's own retention may have it.
        assert not retention.remove(teacher, "pruned") and not expires(lab, teacher)
        policy = CheckpointConfig(keep_best=1, keep_last=0)
        assert len(retention.apply(lab.store.offered(lab.run(run_id)), policy, LOSS, finished=True)) == 3
        with pytest.raises(CheckpointError, match=f"needed by run {student}"):
            manager.delete(teacher.name)
        mlflow.set_terminated(student, "KILLED")
        assert manager.prune(1) == 0
        for run in (student, pipeline):
            mlflow.set_terminated(run)
        assert manager.prune(1) == 1 and manager.get(stage.name)
        retention.release(stage, pipeline)
        assert manager.prune(1) == 1
        retention.hold(manager.best(), pipeline, lasting=True)
        mlflow.delete_run(pipeline)
        assert manager.prune(0) == 1
        with pytest.raises(CheckpointNotFoundError, match="deleted"):
            retention.hold(teacher, student)
    lab.assert_agreement(run_id)


def test_a_pipeline_is_as_good_as_its_last_stage_and_each_stage_keeps_its_own_best(lab, new_run):
    parent = lab.store.runs.create("default", None, {Tag.PIPELINE: "two"}).id
    _, first = saved(new_run, 0.2, 0.1, tags={Tag.PARENT_RUN: parent, Tag.STAGE: "1"})
    last_id, last = saved(new_run, 0.6, 0.7, held_out="pairs/tokenizer", tags={Tag.PARENT_RUN: parent, Tag.STAGE: "2"})
    with lab.checkpoints(run="latest") as manager, lab.checkpoints() as unscoped:
        with pytest.raises(NoCheckpointsError, match="last stage"):
            manager.best()
        lab.store.runs.tag(parent, Tag.LAST_STAGE_RUN, last_id)
        assert manager.best() == unscoped.best() == unscoped.get(parent[:10]) == last[0]
        assert len(manager.list()) == 4 and manager.prune(1) == 2
        assert manager.list() == [first[1], last[0]]
    with lab.checkpoints(experiment="default") as whole:
        assert whole.best() == last[0] and whole.prune(1) == 0


def test_registering_in_any_way_protects_and_clears_the_expiry(lab, new_run, retention, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", lab.store.connection.uri)
    run_id, found = saved(new_run, 1, 2, 3, 4, 5)
    best, as_the_ui_does, by_location, copied, loser = (retention.set_lifetime(one, 3600) for one in found)
    mlflow.create_registered_model("router")
    mlflow.create_model_version("router", f"models:/{as_the_ui_does.record_id}", model_id=as_the_ui_does.record_id)
    mlflow.create_model_version("router", mlflow.get_logged_model(by_location.record_id).artifact_location)
    mlflow.create_model_version("router", f"models:/{copied.record_id}")
    mlflow.copy_model_version("models:/router/3", "production")
    mlflow.delete_model_version("router", "3")
    mlflow.set_registered_model_alias("router", "champion", "1")
    with lab.checkpoints(run=run_id) as manager:
        assert [one.registered for one in manager.list()] == [
            None,
            *(f"models:/{one}" for one in ("production/1", "router/2", "router/1")),
            None,
        ]
        addresses = ("router@champion", "router/2", "router/latest", "production/1")
        assert [manager.get(f"models:/{address}").step for address in addresses] == [2, 3, 3, 4]
        for absent in ("router/9", "router@other", "nothing/1"):
            with pytest.raises(CheckpointNotFoundError, match="registry has no"):
                manager.get(f"models:/{absent}")
        with pytest.raises(CheckpointError, match="registered as models:/production/1"):
            manager.delete(copied.name)
        manager.pin(copied.name)
        assert "still kept, until models:/production/1" in command("checkpoints", "unpin", copied.name).out
        listed = command("checkpoints", "list").out
        assert "registered as models:/router/2" in listed and "pinned" not in listed
        plan = plan_pruning(lab.store, Selection(run_id), 1, None, None)
        assert plan.spared[by_location.name] == "registered as models:/router/2" and len(plan.spared) == 3
        assert plan.freed_bytes() == loser.size_bytes and retention.prune(plan) == [loser]
    assert not any(expires(lab, one) for one in (best, as_the_ui_does, by_location, copied))


def test_tidying_shows_the_ui_what_expired_and_keeps_what_it_registered(lab, new_run, retention, mlflow):
    _, found = saved(new_run, 1, 2, 3)
    registered, expired, waiting = (retention.set_lifetime(one, 3600) for one in found)
    mlflow.create_registered_model("router")
    mlflow.create_model_version("router", mlflow.get_logged_model(registered.record_id).artifact_location)
    lab.store.records.update(expired.record_id, expires_at=time.time() - 1)
    with lab.checkpoints() as manager:
        manager.tidy()
        assert manager.get(expired.name).expired
    assert (expires(lab, registered), expires(lab, waiting)) == (False, True)
    assert [str(mlflow.get_logged_model(one.record_id).status) for one in found] == ["READY", "FAILED", "READY"]


def test_no_page_names_a_checkpoint_that_is_gone(lab, new_run, retention, mlflow):
    pipeline = lab.store.runs.create("default", None, {Tag.PIPELINE: "one"})
    run_id, found = saved(new_run, 1, 2, 3, tags={Tag.PARENT_RUN: pipeline.id, Tag.STAGE: "1"})
    lab.store.runs.tag(pipeline.id, Tag.LAST_STAGE_RUN, run_id)
    for run in (lab.run(run_id), lab.run(pipeline.id)):
        retention.name_best(run, lasting=False)

    def named():
        return {(run.named_best, run.tags[Tag.NOTE]) for run in lab.all_runs()}

    assert named() == {(found[0].name, f"Best checkpoint: `{found[0].name}`")}
    mlflow.delete_logged_model(found[0].record_id)
    assert command("sync").status == 0 and named() == {(found[1].name, f"Best checkpoint: `{found[1].name}`")}
    assert command("checkpoints", "prune", "--run", pipeline.id, "--keep", 0).status == 0
    assert named() == {("", "Best checkpoint: none")}


def test_the_next_best_of_a_run_and_of_its_sweep_stop_expiring(lab, new_run, retention, mlflow):
    sweep = lab.store.runs.create("default", None, {Tag.SWEEP_NAME: "rates", Tag.OBJECTIVE: "min eval/loss"})
    trial = {Tag.PARENT_RUN: sweep.id, Tag.TRIAL: "0"}
    run_id, (winner, second, third, latest) = saved(new_run, 1, 3, 4, 5, tags=trial)
    _, (rival, other) = saved(new_run, 2, 9, tags=trial)
    retention.apply(
        lab.store.offered(lab.run(run_id)), CheckpointConfig(keep_best=4, ttl_seconds=3600), LOSS, finished=True
    )
    for checkpoint in (rival, other):
        retention.set_lifetime(checkpoint, 3600)
    assert mlflow.get_logged_model(winner.record_id).tags[Tag.NOTE].startswith("**The best")
    lab.store.runs.tag(sweep.id, Tag.WINNER, winner.name)
    with lab.checkpoints(sweep="rates") as manager:
        manager.delete(winner.name)
    assert (lab.run(sweep.id).tags[Tag.WINNER], lab.run(sweep.id).named_best) == ("", rival.name)
    assert [one for one in (second, third, latest, rival, other) if expires(lab, one)] == [third, other]
    assert second.name == lab.run(run_id).tags[Tag.BEST] and second.name in lab.run(run_id).tags[Tag.NOTE]
    most = Criterion("eval/loss", "max")
    retention.apply(lab.store.offered(lab.run(run_id)), CheckpointConfig(keep_best=1), most, finished=True)
    assert lab.run(run_id).tags[Tag.NOTE] == f"Best checkpoint: `{latest.name}`"

    twin = lab.store.runs.create("theirs", None, {Tag.SWEEP_NAME: "rates", Tag.USER: "colleague"})
    with lab.checkpoints(sweep="rates") as manager, pytest.raises(ConfigError, match=f"--run {twin.id}  by colleague"):
        manager.prune(0)


def test_prune_ranks_unlike_data_only_when_told_and_finds_what_the_ui_deleted(lab, new_run, mlflow):
    run_id, (deleted, pinned, unlike) = saved(new_run, 1, 2, 3)
    other_id, _ = saved(new_run, 4, held_out="other/tokenizer")
    with lab.checkpoints(experiment="default") as manager:
        manager.pin(pinned.name)
        for checkpoint in (deleted, pinned):
            mlflow.delete_logged_model(checkpoint.record_id)
        plan = plan_pruning(lab.store, Selection(experiment="default"), 1, None, None)
        assert plan.losers == [] and "different held-out data" in plan.spared[unlike.name]
        assert manager.prune(1, mixed_data=True) == 1
        assert (len(lab.on_service(run_id)), len(lab.on_service(other_id))) == (4, 0)
        manager.unpin(pinned.name)
        manager.prune(1)
    lab.assert_agreement(run_id)
    assert plan_pruning(lab.store, Selection(run_id), 1, None, None).stranded == []


def test_only_the_service_that_has_the_weights_can_say_that_they_are_gone(lab, new_run, retention):
    run_id, (first, second, lost) = saved(new_run, 1, 2, 3)
    lab.client.delete_checkpoint(lost.state_path)
    assert retention.without_lost([lost, first, second]) == [first, second]
    lab.assert_agreement(run_id)

    elsewhere = {
        name: getattr(second, name).replace("tinker://", "tinker://x") for name in ("state_path", "sampler_path")
    }
    lab.store.records.update(second.record_id, **elsewhere)
    with lab.checkpoints(run=run_id) as manager:
        with pytest.raises(CheckpointError, match="does not show it to this API key"):
            manager.delete(second.name)
        assert manager.prune(0) == 1
        with pytest.raises(CheckpointNotFoundError, match="none of the checkpoints"):
            retention.without_lost(manager.list())
        assert [one.name for one in manager.list()] == [second.name]


def test_a_run_answers_to_a_unique_start_of_its_id_and_to_latest(lab):
    runs = lab.store.runs
    made = [runs.create("default", None, {}) for _ in range(17)]
    runs.create("default", None, {Tag.USER: "colleague"})
    assert runs.get("latest").id == made[-1].id and runs.get(made[0].id[:10]).id == made[0].id
    starts = [run.id[0] for run in made]
    with pytest.raises(TrackingError, match="Several runs"):
        runs.get(max(starts, key=starts.count))
    assert [runs.find(text) for text in ("", "%", "a' OR '1'='1", "0" * 31)] == [None] * 4


def test_a_run_that_was_purged_stops_no_prune_and_its_checkpoint_can_be_deleted(lab, new_run, caplog):
    with new_run() as (purged, save):
        orphan = save(1, {"eval/loss": 0.1})
    with new_run() as (_, save):
        winner, _ = (save(step, {"eval/loss": step}) for step in (1, 2))
    lab.store.connection.backend._hard_delete_run(purged)  # As `mlflow gc` does.
    shutil.rmtree(lab.outputs / "artifacts" / purged)
    with lab.checkpoints(experiment="default") as manager:
        assert manager.prune(1) == 1 and manager.list() == [winner]
        assert manager.delete(orphan.name).name == orphan.name
    assert not lab.on_service(purged) and "learner state" not in caplog.text
