import io
import json
import sys
from contextlib import redirect_stderr

import pytest

from crucible_hydra import redaction
from crucible_hydra.config.app import run_task
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import differences, public
from crucible_hydra.redaction import redacted, with_secrets
from tests.lab import Printed, command


def forget_secrets():
    """As a new process has none."""
    redaction._seen.clear()
    redaction._written_out.clear()


@pytest.fixture(autouse=True)
def new_process():
    forget_secrets()
    yield
    forget_secrets()


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("postgresql://me:hunter2@db/mlflow", "postgresql://me:***@db/mlflow"),
        ("postgresql://me:hun@ter@2@db:5432/mlflow", "postgresql://me:***@db:5432/mlflow"),
        ("mysql+pymysql://me:hun/ter#2?@db/mlflow", "mysql+pymysql://me:***@db/mlflow"),
        ("postgresql://me:123/4@db/mlflow", "postgresql://me:***@db/mlflow"),
        ("redis://:hunter2@db", "redis://:***@db"),
        ("https://hunter2@mlflow.example/x", "https://***@mlflow.example/x"),
        ("https://0123456789abcdef0123:x-oauth@mlflow.example", "https://***@mlflow.example"),
        (
            "postgresql://db:5432/m?user=me&password=hun@t/er2&ssl=1",
            "postgresql://db:5432/m?user=me&password=***&ssl=1",
        ),
        ("https://mlflow.example/?access_token=hunter2", "https://mlflow.example/?access_token=***"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2", "mssql+pyodbc:///?odbc_connect=***"),
        *[(same, same) for same in ("postgresql://me@db/m", "sqlite:////home/a@b/m.db", "abfss://box@account/x")],
        *[(same, same) for same in ("http://127.0.0.1:5000/#/experiments/1?workflowType=x", "tinker://a:train:0/w")],
    ],
)
def test_an_address_loses_its_credentials_and_nothing_else(address, shown):
    for line in ("{}", "MLflow at {}: refused by me@example.com", "overrides: ['tracking.uri={}', 'name=a@b']"):
        assert redacted(line.format(address)) == line.format(shown)


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": "hunter2"},
        {"OpenAI-APIKey": "x"},
        {"db_password": 123456},
        {"token": "0123456789abcdef0123"},
        {"judge": "sk-proj-0123456789abcdef"},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"url": "https://me:hunter2@grader.example"},
        {"api_key": "${oc.env:UNSET,hunter2}"},
    ],
    ids=str,
)
def test_a_secret_that_is_written_out_becomes_a_variable(arguments, monkeypatch):
    given = {"method.rewards": [{"name": "mine.grade", **arguments}]}
    stored = public(given)
    (variable,) = (found[1] for found in redaction.REFERENCE.finditer(str(stored)))
    assert variable.startswith("CRUCIBLE_GRADE_") and public(stored) == stored
    assert differences(stored, given) == {}
    forget_secrets()
    with pytest.raises(LookupError, match=variable):
        with_secrets(stored)
    monkeypatch.setenv(variable, "new")
    assert "'new'" in str(with_secrets(stored))


def test_arguments_that_only_sound_like_secrets_stay():
    arguments = {"key": "answer", "eos_token": "<|im_end|>", "max_tokens": 8, "api_key_env": "KEY", "bypass": "yes"}
    given = {"method.rewards": [{"name": "secret_rewards.grade", "password": None, **arguments}]}
    assert public(given) == given
    assert differences(given, {"method.rewards": [given["method.rewards"][0] | {"key": "label"}]})


KEY, LITERAL, PASSWORD = "from-the-environment", "written-out-in-full", "hun@ter/22222"
GRADER = """
import os

from crucible_hydra import Callback

class Alert(Callback):
    def __init__(self, api_key, password, fails):
        self.complaint = fails and f"rejected {api_key} and {password}"

    def on_step_end(self, event, control):
        if self.complaint:
            raise ValueError(self.complaint)

def grade(completions, api_key, backup, headers, **_):
    assert (api_key, backup) == (os.environ["KEY"], "Key " + os.environ["KEY"])
    assert headers == {"Authorization": "LITERAL"}
    return [float(len(str(completion)) % 3) for completion in completions]
""".replace("LITERAL", LITERAL)
EXPERIMENT = """# @package _global_
defaults:
  - override /method: rl
vars:
  shared: ${oc.env:KEY}
tracking:
  tags: {who: "${oc.env:WHO}", copy: "${oc.env:KEY}"}
method:
  group_size: 2
  max_tokens: 2
  rewards:
    - name: grader.grade
      api_key: ${oc.env:KEY}
      backup: Key ${vars.shared}
      headers: {Authorization: LITERAL}
""".replace("LITERAL", LITERAL)


@pytest.fixture
def graded(lab, monkeypatch):
    """The overrides of a run whose reward takes a key from the environment and one that is written out."""
    (lab.folder / "grader.py").write_text(GRADER)
    (lab.folder / "conf/experiment").mkdir(parents=True)
    (lab.folder / "conf/experiment/graded.yaml").write_text(EXPERIMENT)
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("WHO", "ada")
    monkeypatch.delitem(sys.modules, "grader", raising=False)
    return ["+experiment=graded", *lab.base, "trainer.max_steps=1", "eval.max_rows=2"]


def assert_no_secret(folder, printed):
    sources = ("grader", "graded.yaml")
    texts = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    texts = {file: text for file, text in texts.items() if not file.name.startswith(sources)}
    texts |= {number: (one.out + one.err).encode() for number, one in enumerate(printed)}
    secrets = (KEY, LITERAL, "22222")
    assert [(place, secret) for place, text in texts.items() for secret in secrets if secret.encode() in text] == []


def test_a_run_leaves_no_secret_anywhere_and_still_continues(lab, graded, monkeypatch):
    typed = [f"method.rewards.0.headers.Authorization={LITERAL}", "hydra.output_subdir=job"]
    printed = [command(*graded, *typed, "--cfg", "job", "--resolve"), command(*graded, *typed)]
    assert [one.status for one in printed] == [0, 0], printed
    (run,) = lab.all_runs()
    assert run.tags["who"] == "ada" and "${oc.env:KEY}" in run.params["method.rewards"]
    assert (lab.outputs / "job/overrides.yaml").is_file()

    forget_secrets()
    printed.append(refused := command("resume", run.id, "trainer.max_steps=2"))
    assert refused.status == 2 and "CRUCIBLE_GRADE_AUTHORIZATION is not set" in refused.err
    monkeypatch.setenv("CRUCIBLE_GRADE_AUTHORIZATION", LITERAL)
    monkeypatch.setenv("KEY", f"{KEY}-renewed")
    for words in (
        ("resume", run.id, "trainer.max_steps=2"),
        ("checkpoints", "download", run.id, "adapter"),
        ("init", "--from", run.id, "--name", "again"),
        ("plan", "+experiment=again"),
    ):
        printed.append(command(*words))
        assert printed[-1].status == 0, printed[-1].err
    assert lab.config("+experiment=again").method.rewards[0]["api_key"] == "${oc.env:KEY}"
    assert_no_secret(lab.folder, printed)


def test_a_sweep_whose_callback_quotes_its_keys_leaves_no_secret_anywhere(lab, graded):
    hook = f"trainer.callbacks=[{{name: grader.Alert, api_key: '${{oc.env:KEY}}', password: {LITERAL}, fails: true}}]"
    printed = [command("-m", *graded, hook, "trainer.callbacks.0.fails=true,false", "--json")]
    printed.append(refused := command("-m", *graded, f"{hook},[]"))
    assert refused.status == 2 and "swept values are stored" in refused.err
    assert sorted(trial["state"] for trial in json.loads(printed[0].out)["trials"]) == ["failed", "finished"]
    assert "rejected *** and ***" in printed[0].err
    assert_no_secret(lab.folder, printed)


def test_no_error_line_shows_a_secret(lab):
    def fail():
        raise ValueError

    address = f"postgresql://me:{PASSWORD}@127.0.0.1:9/mlflow"
    with redirect_stderr(io.StringIO()) as err, pytest.raises(ValueError):
        run_task(Composer(), [f"tracking.uri='{address}'", "hydra.output_subdir=job"], fail)
    assert "Error executing job" in err.getvalue()
    (lab.folder / "conf/experiment").mkdir(parents=True)
    (lab.folder / "conf/experiment/graded.yaml").write_text(f"vars:\n  api_key: {LITERAL}\n   x: [")
    printed = [
        Printed(1, "", err.getvalue()),
        command("+experiment=graded"),
        command(f"trainer.callbacks=[{{name: a.b, password: {LITERAL}}}"),
        command(f"trainer.callbacks={{name: a.b, password: {LITERAL}}}"),
        command(*lab.base, f"trainer.callbacks=[{{name: json.JSONDecoder, password: {KEY}}}]"),
        command(*lab.base, "--tracking-uri", address),
    ]
    assert all(one.status for one in printed)
    assert_no_secret(lab.folder, printed)


def test_a_launcher_is_given_no_secret_to_write_down(lab, graded):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    launched = ("hydra/launcher=submitit_local", "hydra.output_subdir=job", "seed=choice(1)")
    printed = [command("-m", *graded, *launched, f"method.rewards.0.headers.Authorization={LITERAL}")]
    assert printed[0].status == 0, printed[0].err
    assert list(lab.outputs.rglob("*_submitted.pkl")) and list(lab.outputs.rglob("job/config.yaml"))
    assert_no_secret(lab.folder, printed)
