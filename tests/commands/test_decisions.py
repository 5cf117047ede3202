import re
import shlex
from html import unescape

import pytest

from crucible_hydra import ConfigError, GateError, compare, evaluate
from crucible_hydra.checkpoints.weights import Weights, open_resolver
from crucible_hydra.commands.verdicts import gate, verdicts
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.results import ExampleResult
from tests.commands.test_answers import asked
from tests.lab import command, reported, rows, write_rows

MARKUP = '<script>alert("x")</script>'


def results(right, count):
    return [ExampleResult(row, loss=1.0, scores={"exact_match": float(row in right)}) for row in range(count)]


@pytest.mark.parametrize(
    ("a", "b", "count", "verdict", "passes"),
    [
        (range(57), range(20), 60, "worse", []),
        (range(20), range(57), 60, "better", ["better", "no-worse"]),
        (range(31), range(1, 31), 60, "within noise", ["no-worse"]),
        (range(5), (), 5, "within noise", []),
    ],
)
def test_the_gate_goes_by_the_interval(a, b, count, verdict, passes):
    found = verdicts(results(a, count), results(b, count), {"exact_match": "max"}, Weights(Config()), None)
    assert (found["metric"], found["differences"]["exact_match"]["verdict"]) == ("exact_match", verdict)
    assert [pair["b"]["row"] for pair in found["worse"]] == sorted({*a} - {*b})
    assert [pair["b"]["row"] for pair in found["better"]] == sorted({*b} - {*a})
    found |= {"a": "A", "b": "B", "scored_on": "test"}
    assert [require for require in ("better", "no-worse") if gate(found, require)["passed"]] == passes


def test_test_rows_decide_what_may_take_an_alias_and_the_report_shows_why(lab):
    write_rows(lab.folder / "test.jsonl", [row | {"prompt": MARKUP + row["prompt"]} for row in rows(200, 12)])
    run = lab.train("data.test=test.jsonl", "checkpoint.keep_best=3", "name='<script>'")
    good, poor = run.best.name, run.checkpoints[-1].name
    passed = reported("compare", "base", good, "--require", "better")
    assert (passed["scored_on"], passed["rows"], passed["tokens"]) == ("test", 12, {})
    failed = command("compare", good, "base", "--require", "no-worse")
    assert failed.status == 4 and "base is worse than" in failed.err and "got worse" in failed.out
    with pytest.raises(GateError):
        compare(good, good, require="better")
    with pytest.raises(ConfigError, match="min or max"):
        compare(good, good, metric="eval/loss", mode="lower")

    register = ("checkpoints", "register", "--alias", "prod", "--if-better")
    assert reported(*register, poor, "router")["replaced"] is None
    assert reported(*register, good, "router")["replaced"] == poor
    assert command(*register, poor, "router").status == 4
    assert "8 given rows" in command(*register, poor, "router", "--data", "eval.jsonl").err
    assert reported("checkpoints", "show", "models:/router@prod")["name"] == good

    assert "does worse than" in reported("report", poor, "--baseline", good, "-o", "page.html")["headline"]
    page = (lab.folder / "page.html").read_text()
    assert "<script" not in page and MARKUP in unescape(page) and "Examples that got worse" in page
    assert {address[:5] for address in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert "which training never saw" in page and "flatters" not in page
    reported("report", good, "--data", "test.jsonl", "-o", "given.html")
    assert not re.search("training never saw|flatters", (lab.folder / "given.html").read_text())
    assert compare("base", good, overrides=["data.eval=eval.jsonl"], require="no-worse")["scored_on"] == "given"
    later = lab.train(f"trainer.init_from={good}", "trainer.max_steps=1", "optimizer.learning_rate=1e-9")
    assert "no clear difference" in reported("report", later.best.name, "-o", "later.html")["headline"]
    again = shlex.split(unescape(re.search(r"crucible_hydra (report .*)</pre>", page)[1]))
    assert command(*again).status == 2 and command(*again, "--overwrite").status == 0


def test_one_side_gets_settings_of_its_own_and_each_its_cost(router):
    found = reported("compare", f"base:{router.model}", "best", "--a", "data.system=Think hard about the ticket.")
    assert found["settings"]["data.system"] == {"a": "Think hard about the ticket.", "b": "Route it."}
    tokens = [len(request["prompt"]["chunks"][0]["tokens"]) for request in asked(router)]
    costs, count = found["cost_per_1000_usd"], found["rows"]
    assert costs["a"] > costs["b"] > sum(tokens[count:]) / count and len(tokens) == 2 * count
    refused = command("compare", "base", "best", "--require", "better", "--metric", "token_f1", "--a", "data.system=A")
    assert "--scorers" in refused.err and len(asked(router)) == 2 * count


def test_a_gate_on_a_scorer_with_no_direction_is_refused_before_it_pays(router):
    (router.folder / "own_scorer.py").write_text("def short(answer):\n    return len(answer) < 5")
    words = ("compare", "base", "best", "--require", "no-worse", "--scorers", "own_scorer.short")
    refused = command(*words)
    assert refused.status == 2 and "--metric short with --mode" in refused.err and not asked(router)
    assert command(*words, "--metric", "short", "--mode", "max").status in (0, 4) and asked(router)


def test_an_untuned_model_is_measured_with_no_run_and_no_store(router, tmp_path):
    write_rows(tmp_path / "rows.jsonl", rows(0, 3))
    place, settings = {"output_dir": tmp_path / "none"}, ["eval.scorers=[exact_match]", "eval.max_tokens=1"]
    found = evaluate(f"base:{router.model}", data=tmp_path / "rows.jsonl", overrides=settings, **place)
    assert found["metrics"]["eval/exact_match"] == 0 and found["metrics"]["eval/loss"] > 5
    assert not list(tmp_path.rglob("mlflow.db"))
    with open_resolver(tmp_path, None, None) as resolver:
        hosted = resolver.resolve("base:qwen3-8b", like=Weights(Config())).config
    assert (hosted.model.name, hosted.service.kind) == ("Qwen/Qwen3-8B", "tinker")
    assert hosted.model.template_args == {"enable_thinking": False}


def test_the_cost_of_a_comparison_is_explained_by_the_side_that_has_a_price(router, tmp_path):
    write_rows(tmp_path / "rows.jsonl", rows(0, 3))
    free, price = f"base:{router.model}", "model.price={train:1,prefill:1,sample:1}"
    for side in ("a_overrides", "b_overrides"):
        found = compare(free, free, data=tmp_path / "rows.jsonl", output_dir=tmp_path, **{side: [price]})
        assert found["price_source"].startswith("no price" if found["cost_usd"] is None else "estimated")
