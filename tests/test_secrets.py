import pytest

from crucible_hydra import redaction
from crucible_hydra.config.keys import differences, public
from crucible_hydra.redaction import redacted, with_secrets


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", set())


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
    with pytest.raises(LookupError, match=variable):
        with_secrets(stored)
    monkeypatch.setenv(variable, "new")
    assert "'new'" in str(with_secrets(stored))


def test_arguments_that_only_sound_like_secrets_stay():
    arguments = {"key": "answer", "eos_token": "<|im_end|>", "max_tokens": 8, "api_key_env": "KEY", "bypass": "yes"}
    given = {"method.rewards": [{"name": "secret_rewards.grade", "password": None, **arguments}]}
    assert public(given) == given
    assert differences(given, {"method.rewards": [given["method.rewards"][0] | {"key": "label"}]})
