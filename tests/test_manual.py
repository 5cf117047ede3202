"""The manual's commands and scripts, run as written but on the tiny model and for a few steps."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import crucible_hydra
from crucible_hydra.cli.parser import parse
from crucible_hydra.config.compose import Composer
from tests.lab import command, reported, rows, write_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    found = [line.partition("python -m crucible_hydra")[2] for line in lines if "python -m crucible_hydra" in line]
    return [shlex.split(line.removesuffix("&"), comments=True) for line in found]


def small(lab):
    data = ("data.train=train.jsonl", "data.eval=eval.jsonl")
    return [
        "service=tinker",
        f"model.name={lab.model}",
        *data,
        "trainer.max_steps=4",
        "eval.every=1",
        "eval.max_tokens=2",
    ]


def test_the_readmes_commands_run(lab):
    write_rows(lab.folder / "tickets.jsonl", rows(0, 40))
    found = [words for words in commands(ROOT / "README.md") if words != ["ui"]]  # tests/tracking runs `ui`.
    assert len(found) >= 8
    for words in found:
        trains = parse(words)[0] in ("", "plan")
        prices = [f"model.price.{kind}=1" for kind in ("train", "prefill", "sample")]
        cheap = [*small(lab), *prices, *["sweep.trials=2"] * ("-m" in words)] if trains else []
        printed = command(*words, *cheap)
        assert printed.status == 0 and printed.out, (words, printed.err)


def test_the_python_scripts_run(lab, monkeypatch, capsys):
    monkeypatch.setattr(crucible_hydra, "load_config", lambda *given: Composer().load([*given, *small(lab)]))
    for script in blocks(ROOT / "docs" / "python-api.md", "python"):
        exec(script, {})
    printed = capsys.readouterr().out
    assert [run["run_id"] in printed for run in reported("runs")] == [True, True] and "eval/first_word" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for words in commands(page):
        parse(words)


def test_the_manual_builds_as_a_site(tmp_path):
    """Strictly: each page is in the navigation, and each link leads to a heading."""
    built = subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, capture_output=True)
    assert built.returncode == 0 and (tmp_path / "index.html").is_file(), built.stderr.decode()


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for name in crucible_hydra.__all__:
        assert getattr(crucible_hydra, name).__name__ == name and f"`{name}" in manual
