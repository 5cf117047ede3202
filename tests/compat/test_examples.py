"""The examples in the last release's manual work as they were written, on the tiny model and for one step each."""

import re
import shlex
import subprocess

import pytest

import crucible_hydra
from crucible_hydra.cli.parser import parse
from crucible_hydra.config.compose import Composer
from tests.compat.releases import LAST, unpack
from tests.lab import command, reported

PROGRAM = "python -m crucible_hydra"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack(LAST, tmp_path_factory.mktemp("release"))


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)


def words_of(line):
    return shlex.split(line.partition(PROGRAM)[2].removesuffix("&"), comments=True)


def small(lab):
    sizes = ("trainer.max_steps=1", "trainer.batch_size=2", "eval.max_rows=2", "lora.rank=2")
    return ["service=tinker", f"model.name={lab.model}", *sizes]


def test_the_recipes_run(lab, release, monkeypatch):
    monkeypatch.setenv("CLONE", str(release))
    for language, text in blocks(release / "docs/recipes.md"):
        if named := re.search(r"^# (\S+\.(?:py|yaml))$", text, re.MULTILINE):
            (lab.folder / named[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        for line in text.splitlines() if language == "sh" else ():
            if line.endswith("&") or line.startswith("export "):  # The lab's service and store stand in for servers.
                monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{lab.outputs / 'mlflow.db'}")
            elif line.startswith(PROGRAM):
                words = words_of(line)
                printed = command(*words, *(small(lab) if parse(words)[0] in ("", "plan") else ()))
                assert printed.status == 0 and printed.out, (line, printed.err)
            else:
                subprocess.run(line, shell=True, check=True)
    assert {run.params.get("method.name") for run in lab.all_runs()} >= {"sft", "dpo", "rl", "distill"}
    assert all(run.finished for run in lab.all_runs())


def test_the_python_scripts_run(lab, release, monkeypatch, capsys):
    monkeypatch.setattr(crucible_hydra, "load_config", lambda *given: Composer().load([*small(lab), *given]))
    for language, script in blocks(release / "docs/python-api.md"):
        exec(script, {}) if language == "python" else None
    printed = capsys.readouterr().out
    assert [run["run_id"] in printed for run in reported("runs")] == [True, True] and "eval/first_word" in printed


def test_every_other_command_parses_and_composes(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [release / "README.md", *(page for page in release.glob("docs/*.md") if page.stem != "recipes")]
    lines = {line for page in pages for _, text in blocks(page) for line in text.splitlines() if f"{PROGRAM} " in line}
    assert len(lines) > 50
    for line in lines:
        name, arguments = parse(words_of(line))
        if name in ("", "plan") and not arguments.multirun and "tickets" not in str(arguments.overrides[:1]):
            Composer().load(arguments.overrides)
