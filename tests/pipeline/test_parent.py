from crucible_hydra import ServiceError
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.tracking.runs import Tag
from tests.commands.killed_run import killed
from tests.lab import command, reported


def test_a_failed_clean_up_stops_no_stage_and_the_parent_describes_them_all(lab, monkeypatch):
    def refused(*_):
        raise ServiceError("the listing is away")

    monkeypatch.setattr(Retention, "with_sizes", refused)
    result = reported("+experiment=both")
    first, last = (stage["result"]["best"] for stage in result["stages"])
    assert [found.name for found in lab.records(first["run_id"]) if result["run_id"] in found.holds] == [first["name"]]
    table, best, repeat = lab.run(result["run_id"]).tags[Tag.NOTE].split("\n\n")
    assert [line.split()[0] for line in table.splitlines()[2:-1]] == ["stage", "1", "2"]
    assert f"{last['metrics']['eval/loss']:.4f}" in table and last["name"] in best
    assert f"rerun {result['run_id']}" in repeat


def test_sync_delivers_a_parents_records_without_a_complaint(lab):
    assert killed("pipeline.parent:ParentRun.stage_finished", 1, "after", "+experiment=both", "trainer.max_steps=1")
    [parent] = [run for run in lab.all_runs() if Tag.PIPELINE in run.tags]
    printed = command("sync")
    assert f"records of run {parent.id}" in printed.out and printed.err == ""
