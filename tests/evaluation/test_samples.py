"""Several samples for each row, and a classifier's accuracy by confidence."""

import io
import json
import math
import random
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest
from PIL import Image

from crucible_hydra import CrucibleError
from crucible_hydra.evaluation.classifier import classifier_tables, confidence
from crucible_hydra.evaluation.comparison import compare_results
from crucible_hydra.evaluation.results import Evaluation, ExampleResult, from_table, row_scores, to_table
from crucible_hydra.evaluation.stored import store_examples
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.tinker.values import SampledSequence
from tests.chat.templates import ids, load
from tests.lab import reported, write_rows


def is_even(answer):
    return sum(answer.encode()) % 2 == 0


@pytest.mark.parametrize("scale", [(0, 1), (0, 0.25, 0.5, 1)])
def test_pass_at_k_is_the_best_of_k_over_every_choice(scale):
    chance = random.Random(0)
    for _ in range(20):
        values = chance.choices(scale, k=6)
        best = {f"s/pass_at_{k}": fmean(map(max, combinations(values, k))) for k in (2, 4, 6)}
        assert row_scores("s", values, 6) == pytest.approx({"s": fmean(values), **best})


def test_samples_without_a_score_are_left_out():
    assert row_scores("s", [1, None, 0, None], 4) == {"s": 0.5, "s/pass_at_2": 1}
    assert (row_scores("s", [None], 1), row_scores("s", [0.3], 1)) == ({}, {"s": 0.3})


def test_a_set_may_have_a_scorers_name():
    a, b = ([ExampleResult(0, scores={"math/pass_at_2": x}, set="math")] for x in (0, 1))
    assert compare_results(a, b, "math/pass_at_2").difference == compare_results(a, b, "math/math/pass_at_2").difference


def test_accuracy_by_confidence():
    given = [("a", 0.995), ("a", 0.96), ("b", 0.85), ("a", 0.6), ("b", None)] * 2
    rows = [
        ExampleResult(row, reference="a", answer=answer, scores={"macro_f1": answer == "a"}, confidence=confidence)
        for row, (answer, confidence) in enumerate(given)
    ]
    table = classifier_tables(from_table(to_table(rows)))["automation"]
    expected = [(0.99, 0.2, 1, 2), (0.95, 0.4, 1, 4), (0.8, 0.6, 2 / 3, 6), (0.5, 0.8, 0.75, 8), (0, 1, 0.6, 10)]
    assert [tuple(row.values()) for row in table] == expected


def test_confidence_is_the_probability_of_the_answer_after_its_thought():
    chat = load("qwen3_5_think")
    prompt, tokens = chat.prompt_tokens([{"role": "user", "content": "?"}]), ids(chat, "Hm.\n</think>\n\nok<|im_end|>")
    sequence = SampledSequence(tokens, [-9.0] * (len(tokens) - 3) + [math.log(0.5)] * 3, "stop")
    assert confidence(chat, prompt, sequence, chat.reply(prompt, tokens)) == 0.125


def test_a_wrong_answer_is_stored_with_its_thumbnail():
    file, stored = io.BytesIO(), {}
    Image.new("RGB", (640, 320), "red").save(file, "PNG")
    examples = [ExampleResult(row, answer="a", scores={"exact_match": 1 - row}) for row in range(2)]
    evaluation = Evaluation({}, examples, {"mistakes": [{"row": 1}]}, {1: ImageChunk.of(file.getvalue(), 4)})
    store_examples(SimpleNamespace(table=stored.__setitem__, artifact=stored.__setitem__), "eval", 0, evaluation)
    table = stored["eval/step-000000.json"]
    right, wrong = (data[table["columns"].index("image")] for data in table["data"])
    assert right is None and wrong in stored["eval/mistakes/step-000000.json"]["data"][0]
    assert Image.open(io.BytesIO(stored[wrong["compressed_filepath"]])).size == (160, 80)
    assert from_table(table) == examples


def test_samples_are_planned_paid_ranked_and_repeatable(lab):
    prices = ("model.price.train=0", "model.price.prefill=0", "model.price.sample=1e6")
    common = (f"eval.scorers=[{__name__}.is_even]", "eval.max_tokens=3", "trainer.max_steps=1", *prices)
    several = (*common, "eval.samples=4", "checkpoint.metric=eval/is_even/pass_at_2", "checkpoint.mode=max")
    one, four = (reported("plan", *lab.base, *overrides)["cost_usd"] for overrides in (common, several))
    assert four == 4 * one
    result = lab.train(*several, f"trainer.budget_usd={four}")
    assert one < result.cost_usd <= four
    logged = lab.run(result.run_id).metrics
    assert 0 < logged["eval/is_even"] < logged["eval/is_even/pass_at_2"] < logged["eval/is_even/pass_at_4"] <= 1
    again = reported("evaluate", "latest")["metrics"]
    assert all(again[name] == logged[name] for name in again if "is_even" in name)
    assert "is_even/pass_at_4" in reported("compare", "base", "latest")["differences"]

    greedy = reported("evaluate", "latest", "--scorers", "exact_match", "eval.samples=1", "eval.max_tokens=1")
    assert "eval/exact_match/pass_at_4" not in greedy["metrics"]
    for idle, message in (("eval.temperature=0", "same answer"), ("eval.scorers=[]", "no effect")):
        with pytest.raises(CrucibleError, match=message):
            lab.train(*common, "eval.samples=4", idle)


def test_a_run_on_pictures_records_the_thumbnails_of_its_mistakes(lab, tiny_vlm):
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(lab.folder / f"{colour}.png")
    for name in ("train", "eval"):
        rows = [
            {"image": f"{c}.png", "prompt": f"{name} {n}", "completion": c} for n, c in enumerate(["red", "blue"] * 4)
        ]
        write_rows(lab.folder / f"{name}.jsonl", rows)
    run = lab.train(f"model.name={tiny_vlm}", "trainer.max_steps=1", "eval.scorers=[macro_f1]").run_id
    table = json.loads(lab.store.runs.read_artifact(run, "eval/mistakes/step-000000.json"))
    for row in (dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]):
        thumbnail = Image.open(io.BytesIO(lab.store.runs.read_artifact_bytes(run, row["image"]["filepath"])))
        assert (thumbnail.getpixel((0, 0))[0] > 200) == (row["reference"] == "red")
    assert len(table["data"]) == 8
