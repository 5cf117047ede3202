import json
from pathlib import Path

import pytest

from crucible_hydra.inference.batch import Batch
from crucible_hydra.inference.model import Model
from crucible_hydra.pipeline.status import SUPERSEDED_TAG
from tests.lab import ANIMALS, command, reported, rows, write_rows
from tests.pipeline.conftest import experiment
from tests.pipeline.test_stages import actions, advised


def pipeline(lab, *stages):
    write_rows(lab.folder / "new.jsonl", [{"prompt": row["prompt"]} for row in rows(500, 6)])
    experiment("labelled", lab.shared | {"trainer": {"max_steps": 1}, "pipeline": {"stages": list(stages)}})
    return "+experiment=labelled"


def test_labels_are_written_within_the_budget_trained_on_and_reused(lab, monkeypatch):
    asked, submit = [], Model.submit
    monkeypatch.setattr(Model, "submit", lambda *given: (asked.append(1), submit(*given))[1])
    chosen = pipeline(lab, "answers", {"predict": "new.jsonl", "choices": ANIMALS}, "answers")
    plan = reported("plan", chosen)
    assert plan["waiting"] == ["Stage 2 (answers)"] and plan["cost_usd"] is None
    most, first = plan["labels"]["2"]["cost_usd"], plan["stages"][0]["plan"]["cost_usd"]

    stopped = command(chosen, f"pipeline.budget_usd={first + most / 2}")
    assert stopped.status == 3 and "writing the rows of stage 2" in stopped.err and 0 < len(asked) < 6
    result = reported(*advised(stopped)[0][:2], "pipeline.budget_usd=1e6")
    teacher, student = result["stages"]
    labels = student["labels"]
    written = [json.loads(line) for line in Path(labels["file"]).read_text().splitlines()]
    assert len(asked) == len(written) == 6 and {row["completion"] for row in written} <= set(ANIMALS)
    assert labels["checkpoint"] == teacher["result"]["best"]["name"] and 0 < labels["cost_usd"] <= most
    assert lab.store.runs.config(lab.run(student["result"]["run_id"])).data.train == labels["file"]
    assert result["cost_usd"] == pytest.approx(reported("runs", "--all")["cost_usd"])
    assert actions(reported(chosen)) == ["reuse", "reuse"] and len(asked) == 6


def test_a_model_with_no_run_can_label_for_the_first_stage(lab, monkeypatch):
    labelling = {
        "predict": "new.jsonl",
        "checkpoint": f"base:{lab.model}",
        "choices": "auto",
        "overrides": ["data.shots=2"],
    }
    readings, read = [], Batch.__init__
    monkeypatch.setattr(Batch, "__init__", lambda *given: (readings.append(1), read(*given))[1])
    result = reported(pipeline(lab, labelling, "answers"), "hydra.job.chdir=true", "hydra.run.dir=job")
    assert result["stages"][0]["labels"]["kept"] == 6
    assert len(readings) == 2  # To check the rows, and to answer them.
    children = lab.store.runs.children(lab.run(result["run_id"]))
    assert not [child for child in children if SUPERSEDED_TAG in child.tags]
    assert result["cost_usd"] == pytest.approx(reported("runs", "--all")["cost_usd"])


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        (["answers", {"predict": "new.jsonl"}], "Put an experiment after it"),
        ([{"predict": "new.jsonl"}, "answers"], "needs a checkpoint"),
        (["answers", {"predict": "gone.jsonl"}, "answers"], "gone.jsonl"),
        (["answers", {"predict": "new.jsonl", "keep": "exact_match"}, "answers"], "needs a reference"),
        (["answers", {"predict": "new.jsonl", "samples": 2, "temperature": 0}, "answers"], "all be the same"),
        (["answers", {"predict": "new.jsonl"}, {"experiment": "answers", "overrides": ["method=kto"]}], "the labels"),
        (
            ["answers", {"predict": "new.jsonl"}, "answers", {"experiment": "choices", "overrides": ["method=sft"]}],
            "method=dpo",
        ),
    ],
)
def test_a_predict_stage_is_checked_before_anything_is_trained(lab, stages, cause):
    printed = command(pipeline(lab, *stages))
    assert printed.status == 2 and cause in printed.err and not lab.all_runs()
