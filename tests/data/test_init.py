import json

import pytest

from crucible_hydra import load_config
from crucible_hydra.redaction import with_secrets
from tests.commands.conftest import advised
from tests.lab import command, write_rows


def test_init_from_writes_a_reference_where_an_earlier_release_stored_a_secret(lab, monkeypatch):
    stored = load_config("data.train=train.jsonl", "method=rl").model_dump(mode="json")
    stored["method"]["rewards"] = [{"name": "graders.remote", "api_key": "sk-stored-in-the-clear"}]
    (lab.folder / "config.yaml").write_text(json.dumps(stored).replace("e-08", ".0e-08"))
    run = lab.store.runs.create("kept", None, {})
    lab.store.runs.store_files(run.id, [lab.folder / "config.yaml"], "")
    again = load_config(*advised(command("init", "--from", run.id, "--name", "kept").out, "+experiment"))
    assert "in-the-clear" not in (lab.folder / "conf/experiment/kept.yaml").read_text()
    monkeypatch.setenv("CRUCIBLE_REMOTE_API_KEY", "sk-new")
    assert with_secrets(again.method.rewards)[0]["api_key"] == "sk-new"


@pytest.mark.parametrize(
    ("method", "rest"),
    [
        ("dpo", lambda n: {"chosen": "Yes.", "rejected": "No."}),
        ("kto", lambda n: {"completion": "Yes.", "label": n % 2}),
    ],
)
def test_init_chooses_the_method_and_leaves_it_its_own_rate(tmp_path, monkeypatch, method, rest):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}", **rest(n)} for n in range(30)])
    config = load_config(*advised(command("init", "rows.jsonl").out, "+experiment"))
    assert config.method.name == method and config.optimizer == load_config(f"method={method}").optimizer


@pytest.mark.parametrize("method", ["kto", "sft"])
def test_init_takes_the_method_that_its_error_offers(tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"Q{n}", "completion": "Yes.", "thumbs_up": n < 9} for n in range(30)]
    )
    assert "add method=kto" in command("init", "rows.jsonl").err
    printed = command("init", "rows.jsonl", "data.label_field=thumbs_up", f"method={method}")
    assert load_config(*advised(printed.out, "+experiment")).method.name == method
