import json

import pytest

from crucible_hydra import CrucibleError
from crucible_hydra.evaluation.classifier import classifier_tables
from crucible_hydra.evaluation.comparison import compare_results, shared_metrics
from crucible_hydra.evaluation.results import Evaluation, ExampleResult, from_table, to_table
from crucible_hydra.run.plan import make_plan
from crucible_hydra.tinker.session import Session
from tests.lab import command, reported, rows, write_rows

SETS = "data.eval={animals:eval.jsonl,sums:sums.jsonl}"
PRICES = tuple(f"model.price.{kind}=1e6" for kind in ("train", "prefill", "sample"))


@pytest.fixture
def sums(lab):
    found = [{"prompt": f"What is {n} + {n}?", "completion": f"It is {2 * n}.", "hard": n > 2} for n in range(5)]
    write_rows(lab.folder / "sums.jsonl", found)


def if_hard(answer, prompt, row):
    return len(prompt) if row.get("hard") else None


def stored(lab, run_id, path):
    table = json.loads(lab.store.runs.read_artifact(run_id, path))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_each_set_has_the_figures_that_a_comparison_gives():
    before = [
        ExampleResult(0, 1.0, 3.0, reference="a", answer="a", cut_off=False, scores={"macro_f1": 1}, set="x"),
        ExampleResult(1, 5.0, 1.0, reference="b", answer="a", cut_off=True, scores={"macro_f1": 0}, set="x"),
        ExampleResult(2, 7.0, 1.0, set="y"),
    ]
    figures = Evaluation({"loss": 3, "macro_f1": 1 / 3, "cut_off": 1}, before).named("eval")
    own = {"x/loss": 2, "x/macro_f1": 1 / 3, "x/cut_off": 1, "y/loss": 7}
    assert {name[5:]: value for name, value in figures.items() if name.count("/") > 1} == pytest.approx(own)
    assert "y/macro_f1" not in shared_metrics(before, before)
    for name in ("x/loss", "x/macro_f1", "y/loss"):
        assert compare_results(before, before, name).a == figures[f"eval/{name}"]


def test_scorers_named_step_and_set_survive_old_and_new_tables():
    [old] = from_table({"columns": ["row", "step", "set", "loss"], "data": [[0, 0.5, 1.0, 2.0]]})
    assert old == ExampleResult(0, 2.0, scores={"step": 0.5, "set": 1.0})
    new = ExampleResult(0, 2.0, scores=old.scores, set="math")
    table = to_table([new], 0)
    assert table["data"][0][:3] == [0, "math", 0] and from_table(table) == [new]


def test_a_classifier_shows_its_worst_first():
    pairs = [("cat", "cat"), ("cat", "owl"), ("dog", "cat"), ("dog", "cat"), ("owl", "owl"), ("owl", "owl")]
    examples = [
        ExampleResult(row, reference=reference, answer=answer, scores={"exact_match": reference == answer})
        for row, (reference, answer) in enumerate(pairs)
    ]
    tables = classifier_tables(examples)
    assert [row["label"] for row in tables["classes"]] == ["dog", "cat", "owl"]
    assert [tuple(row.values()) for row in tables["confusions"]] == [("dog", "cat", 2), ("cat", "owl", 1)]
    assert [row["row"] for row in tables["mistakes"]] == [1, 2, 3]
    assert classifier_tables(examples[::2]) == {}  # No two rows share an answer.


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.scorers=[json_match]", "json_match needs JSON.* in animals; it needs JSON.* in sums"),
        ("checkpoint.metric=eval/animals/numeric", "numeric cannot judge the set animals"),
        ("checkpoint.metric=eval/plants/loss", "not measured"),
    ],
)
def test_what_no_set_can_give_is_refused(lab, sums, override, message):
    with pytest.raises(CrucibleError, match=message):
        make_plan(lab.config(SETS, "eval.scorers=[numeric]", override))


def test_sets_have_their_own_curves_and_rank_checkpoints(lab, sums):
    scorers = f"eval.scorers=[exact_match,numeric,{__name__}.if_hard]"
    ranking = ("checkpoint.metric=eval/sums/loss", "data.ignore_fields=[hard]")
    result = lab.train(SETS, scorers, *ranking, "trainer.max_steps=4", "eval.max_rows=12", *PRICES)
    curve, best = lab.history(result.run_id, "eval/sums/loss"), result.best.metrics
    assert list(curve) == [0, 2, 4] and best["eval/sums/loss"] == min(curve[2], curve[4])
    assert best["eval/sums/if_hard"] == best["eval/if_hard"] == len("What is 3 + 3?")
    assert {"eval/sums/numeric", "eval/animals/exact_match"} <= set(best) and "eval/animals/numeric" not in best
    examples = stored(lab, result.run_id, "eval/step-000004.json")
    assert [(row["step"], row["set"]) for row in examples] == [(4, "animals")] * 7 + [(4, "sums")] * 5
    assert stored(lab, result.run_id, "eval/animals/mistakes/step-000000.json")[0]["step"] == 0
    assert "within noise of it on eval/sums/loss" in command("best").err

    again = reported("evaluate", "best")
    assert again["metrics"] == {name: value for name, value in best.items() if name.startswith("eval/")}
    [expense] = [found for found in lab.store.spending_since() if found.command == "evaluate"]
    assert expense.cost_usd == again["cost_usd"] == sum(again["tokens"].values()) > 0
    compared = reported("compare", "base", "best")
    assert compared["differences"]["sums/loss"]["b"] == best["eval/sums/loss"] and compared["cost_usd"] == 0

    alone = reported("evaluate", "best", "--data", "sums.jsonl", "--scorers", "")["metrics"]
    assert alone == pytest.approx({f"eval/{name}": best[f"eval/sums/{name}"] for name in ("loss", "perplexity")}, 1e-4)
    both = ("evaluate", "best", "--data", "sums.jsonl", "--data", "pets=eval.jsonl")
    shown = command(*both, "--scorers", "numeric,macro_f1", "--max-tokens", "1")
    assert all(text in shown.out for text in ("13 rows", "eval/sums/numeric", "Mistakes, in pets", " 13 sample"))
    assert "numeric leaves out the set pets" in shown.err

    (lab.folder / "plain.jsonl").write_text('{"text": "The owl sleeps."}\n')
    assert "'eval.scorers=[]'" in command("evaluate", "best", "--data", "plain.jsonl").err
    assert reported("evaluate", "best", "--data", "plain.jsonl", "eval.scorers=[]")["rows"] == 1
    assert "lora.rank has no effect" in command("evaluate", "best", "lora.rank=4").err


def test_stages_are_compared_as_the_second_measures(lab):
    first = lab.train("trainer.max_steps=2", *PRICES)
    write_rows(
        lab.folder / "pairs.jsonl",
        [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in rows(0, 30)],
    )
    stage = ("method=dpo", "data.train=pairs.jsonl", "data.eval=null", "data.eval_fraction=0.4", "eval.max_rows=3")
    second = lab.train(*stage, "trainer.max_steps=1", f"trainer.init_from={first.best.name}")
    found = reported("compare", first.best.name, second.best.name)
    margin = found["differences"]["margin"]
    assert (margin["a"], margin["b"]) == pytest.approx((0, second.best.metrics["eval/margin"]), abs=1e-5)
    assert "differ in method.name" in found["note"] and found["rows"] == 3
    assert found["settings"]["method.name"] == {"a": "sft", "b": "dpo"} and "lora.rank" not in found["settings"]
    assert sum(e.cost_usd for e in lab.store.spending_since() if e.command == "compare") == found["cost_usd"] > 0

    untuned = reported("evaluate", "base", "--run", second.run_id)["metrics"]["eval/margin"]
    assert untuned < -1e-3
    third = lab.train(*stage, "trainer.max_steps=1")
    shown = command("compare", third.best.name, second.best.name).out
    assert "differ in trainer.init_from" in shown and "settings that differ" in shown

    plain = ("evaluate", second.best.name, "--data", "test.jsonl")
    assert "method=sft" in command(*plain).err and reported(*plain, "method=sft")["rows"] == 4
    assert command("checkpoints", "delete", first.best.name).status == 0
    assert "Add --scorers" in command(*plain[:2]).err
    assert set(reported(*plain[:2], "--scorers", "token_f1")["metrics"]) == {"eval/token_f1", "eval/cut_off"}


def test_weights_that_another_tool_saved_are_evaluated(lab):
    with Session(lab.client, lab.model) as session:
        paths = session.save_checkpoint("theirs").result()
    given = ("--data", "test.jsonl", "--scorers", "token_f1", "--max-tokens", "2")
    state, sampler = (reported("evaluate", path, *given) for path in (paths.state_path, paths.sampler_path))
    assert [row["answer"] for row in state["examples"]] == [row["answer"] for row in sampler["examples"]]
    assert set(state["metrics"]) - set(sampler["metrics"]) == {"eval/loss", "eval/perplexity"}
    assert "Give --data" in command("evaluate", paths.state_path).err
    assert "Add --scorers" in command("evaluate", paths.sampler_path, *given[:2]).err
