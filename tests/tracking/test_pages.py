"""What a person finds in the MLflow UI, and what `runs` totals."""

import re
import shlex
import time
from dataclasses import replace
from datetime import datetime

import pytest

from crucible_hydra import predict
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.tracking.runs import Tag
from tests.lab import command, reported
from tests.tracking.test_outbox import begin


def test_the_lines_on_a_checkpoints_page_run_as_written_from_any_folder(lab, monkeypatch, capsys):
    import mlflow

    best = lab.train("trainer.max_steps=1").best
    page = lab.store.connection.api.get_logged_model(best.record_id).tags[Tag.NOTE]
    shell, python = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    expected = predict(best.name, ["PROMPT"])
    (elsewhere := lab.folder / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    for line in shell.replace("FILE", str(lab.folder / "test.jsonl")).replace("OUT", "out.csv").splitlines():
        printed = command(*shlex.split(line)[3:])
        assert printed.status == 0, printed.err
    try:
        exec(python, {})
    finally:
        mlflow.set_tracking_uri(None)
    assert capsys.readouterr().out.endswith(f"{expected}\n")


def test_test_data_shows_on_the_run_and_its_scores_on_the_checkpoint_but_ranks_nothing(lab):
    result = lab.train("trainer.max_steps=1", "data.test=test.jsonl")
    datasets = lab.store.connection.api.get_run(result.run_id).inputs.dataset_inputs
    shown = {
        point.key: point.value for point in lab.store.connection.api.get_logged_model(result.best.record_id).metrics
    }
    assert sorted(point.step for point in lab.store.connection.api.get_metric_history(result.run_id, "test/loss")) == [
        0,
        1,
    ]
    assert {one.tags[0].value: one.dataset.name for one in datasets}["test"] == "test.jsonl"
    assert shown["test/loss"] == result.test["best"]["test/loss"]
    assert "No checkpoint in" in command("best", "--metric", "test/loss").err


def test_tables_and_the_client_read_a_store_alike(lab, remote):
    from crucible_hydra.tracking.store import Store

    run_id = lab.train("trainer.max_steps=4").run_id
    earlier = min(lab.records(run_id), key=lambda record: record.step)
    lab.store.connection.api.log_metric(run_id, "eval/loss", 99.0, step=2, model_id=earlier.record_id)
    lab.store.connection.api.log_metric(run_id, "eval/loss", 0.0, step=3, model_id=earlier.record_id)
    lab.store.connection.api.log_metric(run_id, "odd", float("nan"))
    lab.store.connection.api.delete_run(lab.store.runs.create("default", None, {Tag.PARENT_RUN: run_id}).id)
    lab.store.runs.create("default", None, {Tag.PARENT_RUN: run_id})

    def read(store):
        experiments = store.runs.experiments()
        lists = [
            store.runs.listed(list(experiments), *more, everything=all_)
            for more in ([], [run_id])
            for all_ in (False, True)
        ]
        runs = [
            [
                replace(
                    run,
                    params=run.params.get("model.name"),
                    metrics=repr(sorted(run.metrics.items())),
                    record_ids=set(run.record_ids),
                )
                for run in found
            ]
            for found in lists
        ]
        whole = store.runs.get(run_id[:6])
        ranked = [
            [found.step for found in store.records.search(experiments, order=Criterion("eval/loss", mode))]
            for mode in ("min", "max")
        ]
        details = experiments, whole.params, whole.tags, store.runs.history(whole, "train/loss"), ranked
        assert store.runs.find("0" * 32) is None and store.runs.get("latest").id == run_id
        return runs, list(store.records.search(experiments)), details

    runs, records, details = read(lab.store)
    assert [len(found) for found in runs] == [2, 3, 1, 2] and len(records) == 2 and runs[0][1].step == 4
    assert details[-1] == [[2, 4], [4, 2]] and (runs, records, details) == read(Store(uri=remote.url))


def test_a_table_in_a_description_stays_text_and_fits(store):
    run, recorder = begin(store)
    recorder.note_table("Trials:", ["trial", "system"], [[number, "a\n\n```\n# b"] for number in range(500)])
    recorder.name_best("one")
    assert recorder.flush()
    note = store.runs.get(run.id).tags[Tag.NOTE]
    best, table = note.split("\n\n")
    assert best == "Best checkpoint: `one`" and table.splitlines().count("```") == 2 and len(note) < 2500
    assert table.endswith(f"and {500 - table.count('# b')} more\n```")


def test_a_large_artifact_is_stored_once(store):
    run, recorder = begin(store)
    for _ in range(2):  # The second record finds its file gone, as one that is sent again does.
        recorder.artifact("state/a.npz", b"\xff\r\n", keep=False)
    assert recorder.flush() and store.runs.read_artifact_bytes(run.id, "state/a.npz") == b"\xff\r\n"
    assert not (store.run_folder(run.id) / "state/a.npz").exists()


def test_cost_is_grouped_and_a_run_is_split_over_its_months(store, monkeypatch):
    monkeypatch.chdir(store.output_dir.parent)
    march, april = (int(datetime(2020, month, 15).timestamp() * 1000) for month in (3, 4))
    for name, user, costs in (("a", "ann", {march: 1.0, april: 3.0}), ("b", "bob", {april: 4.0})):
        tags = {Tag.FORMAT: "1", Tag.USER: user}
        run_id = store.connection.api.create_run(store.runs.ensure_experiment(name), min(costs), tags).info.run_id
        for step, (moment, usd) in enumerate(costs.items()):
            store.connection.api.log_metric(run_id, "cost/usd", usd, moment, step)
        store.connection.api.set_terminated(run_id, end_time=max(costs))
    store.connection.api.log_metric(store.runs.create("a", None, {}).id, "tokens/train", 9, int(time.time() * 1000), 1)

    def groups(*words):
        return [list(group.values()) for group in reported("runs", "--by", *words)["groups"]]

    assert groups("month") == [["2020-03", 1, 1.0], ["2020-04", 2, 6.0]]
    assert groups("experiment, user") == [["a", "ann", 1, 3.0], ["b", "bob", 1, 4.0]]
    assert groups("user", "--experiment", "a", "--since", "2020-04-01") == [["ann", 1, pytest.approx(2.0)]]
    printed = command("runs", "--by", "user")
    assert "$7.00" in printed.out and "leaves out 1 of" in printed.out
    assert "cannot group by 'day'" in command("runs", "--by", "day").err
