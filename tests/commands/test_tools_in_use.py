"""`predict`, `sample`, `chat` and the registered model run the tools or the agent of a checkpoint's run."""

import io
import json

import mlflow
import pandas
import pytest

from crucible_hydra import load_config, train
from tests.gateway.order_clerk import TEMPLATE, play_the_clerk
from tests.lab import command, reported, write_rows

SMALL = ("trainer.max_steps=1", "trainer.batch_size=1", "method.group_size=2", "data.eval_fraction=0.02")
PRICES = tuple(f"model.price.{kind}=1e6" for kind in ("train", "prefill", "sample"))


def trained(lab, monkeypatch, *overrides):
    config = load_config("service=tinker", f"model.name={lab.model}", TEMPLATE, *SMALL, *PRICES, *overrides)
    prompts = play_the_clerk(monkeypatch, config.model)
    train(config)
    prompts.clear()
    return prompts


@pytest.mark.parametrize("experiment", ["tools", "agent"])
def test_each_way_of_asking_gives_the_answer_that_follows_the_tools(lab, monkeypatch, experiment):
    prompts = trained(lab, monkeypatch, f"+experiment={experiment}")
    sampled = reported("sample", "best", "Where is order 7?", "--temperature=0")
    assert (sampled["text"], sampled["stop_reason"], len(prompts)) == ("It is delivered.", "stop", 2)
    assert "track(order)" in prompts[0] and prompts[1].startswith(prompts[0] + '<tool_call>{"name":"track"')
    assert sampled["cost_usd"] == sampled["prefill_tokens"] + sampled["tokens"]

    monkeypatch.setattr("sys.stdin", io.StringIO("Where is order 4?\nAnd order 5?\n"))
    assert command("chat", "best", "--temperature=0").out.splitlines() == ["It is packed.", "It is shipped."]
    assert "tool\npacked" in prompts[-1]

    asked = [{"prompt": "Where is order 7?", "order": 7, "status": status} for status in ("packed", "delayed")]
    write_rows(lab.folder / "asked.jsonl", [*asked, {"prompt": "Where is order 7?" * 99, "order": 7, "status": "x"}])
    reported("predict", "best", "asked.jsonl", "-o", "out.jsonl")
    written = [json.loads(line) for line in (lab.folder / "out.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in written] == ["It is packed.", "It is delayed.", None]
    assert "model.max_length" in written[2]["prediction_error"]
    assert reported("predict", "best", "asked.jsonl", "-o", "all.jsonl", "model.max_length=999")["answered"] == 3

    if experiment == "tools":
        assert command("checkpoints", "register", "best", "clerk").status == 0
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{lab.outputs / 'mlflow.db'}")
        registered = mlflow.pyfunc.load_model("models:/clerk/1")
        assert registered.predict(pandas.DataFrame({"prompt": ["Where is order 6?"]})) == ["It is delayed."]


def test_code_that_is_missing_is_named_before_anything_is_paid(lab, monkeypatch):
    (code := lab.folder / "clerk.py").write_text("from crucible_hydra.examples.orders import Orders\n")
    prompts = trained(lab, monkeypatch, "+experiment=tools", "method.environment=clerk.Orders")
    code.unlink()
    process = lab.start("sample", "best", "Where is order 7?")
    complaint = process.communicate(timeout=120)[1]
    assert (process.returncode, prompts) == (2, [])
    assert "there is no module 'clerk'" in complaint and "`serve` needs none" in complaint
    assert "Used" not in complaint
