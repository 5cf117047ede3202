"""Stored runs still work after the files around them have moved or changed."""

import shutil

import pytest

from crucible_hydra import load_config
from tests.lab import command, reported

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<assistant>' * add_generation_prompt }}"
)


@pytest.mark.peers
def test_a_copied_output_folder_stands_alone(lab):
    best = lab.train("service=local", "trainer.max_steps=1").best
    elsewhere = ("service=local", f"trainer.init_from={best.name}", "tracking.uri=sqlite:///outputs/mlflow.db")
    assert f"output_dir={lab.outputs}" in command(*lab.base, *elsewhere, "output_dir=other").err

    shutil.copytree(lab.outputs, "a copy")
    assert command("checkpoints", "delete", best.name, "--output-dir", "a copy").status == 0
    assert not list(lab.folder.glob(f"a copy/weights/*/*/{best.name}"))
    lab.outputs.rename("moved 100%")
    evaluation = reported("evaluate", "best", "--output-dir", "moved 100%")
    assert evaluation["metrics"]["eval/loss"] == best.metrics["eval/loss"] and not lab.outputs.exists()


def test_a_run_keeps_the_chat_template_that_it_trained_with(lab):
    file = lab.folder / "mine.jinja"
    file.write_text(TEMPLATE)
    best = lab.train("model.chat_template=mine.jinja", "trainer.max_steps=1").best
    file.write_text(TEMPLATE.replace("<{{", "Now <{{").replace("'<a", "'Now <a"))
    assert reported("evaluate", "best")["metrics"]["eval/loss"] == best.metrics["eval/loss"]
    file.unlink()
    reported("checkpoints", "download", "best", "adapter")
    assert (lab.folder / "adapter" / "chat_template.jinja").read_text() == TEMPLATE
    assert lab.train("trainer.init_from=best", "trainer.max_steps=1").baseline["eval/loss"] == best.metrics["eval/loss"]


def test_a_relative_store_in_the_environment_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///store.db")
    assert load_config().tracking.uri == f"sqlite:///{tmp_path}/store.db"


def test_a_missing_database_driver_is_named():
    printed = command("runs", "--tracking-uri", "mysql+pymysql://127.0.0.1:9/mlflow")
    assert printed.status == 1 and "needs pymysql" in printed.err
