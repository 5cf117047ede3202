"""A source's own prompt settings belong to the model, as those at the top of `data` do."""

import json

from crucible_hydra import load_config
from tests.lab import reported

SOURCE = {"path": "train.jsonl", "system": "Be a zoo.", "prompt_template": "Animal: {prompt}"}


def test_they_reach_evaluation_downloads_and_later_runs(lab):
    written = ",".join(f"{key}:'{value}'" for key, value in SOURCE.items())
    name = lab.train(f"data.train={{{written}}}", "trainer.max_steps=1").best.name
    assert reported("evaluate", name, "--data", "test.jsonl")["examples"][0]["prompt"].startswith("Animal: ")
    reported("checkpoints", "download", name, "adapter")
    assert json.loads((lab.folder / "adapter/crucible.json").read_text())["system"] == "Be a zoo."
    later = reported("plan", *lab.base, f"trainer.init_from={name}")["examples"][0][0]["text"]
    assert "Be a zoo." in later and "Animal: " in later
    again = lab.store.runs.config(lab.run(reported("rerun", "latest", "data.train=test.jsonl")["run_id"])).data.train
    assert (again.path, again.system) == (str(lab.folder / "test.jsonl"), "Be a zoo.")


def test_they_stay_when_only_the_file_is_overridden(lab):
    (lab.folder / "conf/experiment").mkdir(parents=True)
    (lab.folder / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\n" + json.dumps({"data": {"train": SOURCE}})
    )
    source = load_config("+experiment=mine", "data.train=test.jsonl").data.train
    assert source.model_dump() == SOURCE | {"path": str(lab.folder / "test.jsonl")}
