"""The recipes, run in order as they are written, but on the tiny model and for two steps each."""

import re
import shlex
import subprocess

from crucible_hydra.cli.parser import parse
from crucible_hydra.run.advice import PROGRAM
from tests.lab import command, reported
from tests.test_manual import ROOT

SMALL = ["service=tinker", "trainer.max_steps=2", "trainer.batch_size=2", "eval.max_rows=4", "lora.rank=2"]


def shrunk(lab, words):
    if "--min-confidence" in words:  # The tiny model is sure of nothing.
        return [*words, "--min-confidence", "1e-99"]
    if parse(words)[0] not in ("", "plan"):
        return words
    return [*(word for word in words if not word.startswith("trainer.max_steps")), *SMALL, f"model.name={lab.model}"]


def run_line(lab, monkeypatch, line):
    if line.endswith("&"):  # The lab's service and store stand in for the team's two servers.
        return
    if line.startswith("export "):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{lab.outputs / 'mlflow.db'}")
    elif line.startswith(PROGRAM):
        printed = command(*shrunk(lab, shlex.split(line.removeprefix(PROGRAM), comments=True)))
        assert printed.status == 4 if line.endswith("# status 4") else printed.status == 0 and printed.out, printed.err
    else:
        subprocess.run(line, shell=True, check=True)


def test_the_recipes_run(lab, monkeypatch):
    monkeypatch.setenv("CLONE", str(ROOT))
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL):
        if named := re.search(r"^# (\S+\.(?:py|yaml))$", text, re.MULTILINE):
            (lab.folder / named[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh":  # A `bash` block needs a GPU or pictures.
            for line in text.replace("\\\n", "").splitlines():
                run_line(lab, monkeypatch, line)
    assert {run.params.get("method.name") for run in lab.all_runs()} >= {"sft", "dpo", "rl", "distill"}
    assert all(run.finished for run in lab.all_runs())
    assert len((lab.folder / "test.jsonl").read_text().splitlines()) < (lab.folder / "labelled.csv").read_text().count(
        "\n"
    )
    assert reported("checkpoints", "show", "models:/router@live")["name"] == reported("best")["name"]
