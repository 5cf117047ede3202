import json
import math
from dataclasses import replace

import pytest
from PIL import Image

from crucible_hydra import ConfigError, open_checkpoints, predict
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.inference.model import Answer, Model
from tests.commands.conftest import write_table
from tests.commands.killed_run import killed
from tests.commands.test_answers import SHORT, asked, read_table
from tests.lab import ANIMALS, command, reported, write_rows


def probabilities(text, answers):
    """From the sampler's scores of the rows as training would write them."""
    with open_checkpoints() as manager, manager.load_for_sampling("best") as model:
        messages = [{"role": "system", "content": "Route it."}, {"role": "user", "content": text}]
        prompt, found = model.chat.prompt_tokens(messages), {}
        for answer in answers:
            whole = model.chat.prompt_tokens([*messages, {"role": "assistant", "content": answer}, messages[1]])
            end = whole.index(model.chat.stop_tokens[0], len(prompt)) + 1
            found[answer] = math.exp(model.session.logprobs(whole[:end]).result()[len(prompt) :].sum())
    return found


def test_choices_give_the_likeliest_class_with_its_own_probability(router):
    write_table(router.folder / "odd.csv", ["body"], [["asdf qwer"], ["Which animal is number 3"]])
    for output in ("odd.parquet", "odd_out.csv"):
        assert command("predict", "best", "odd.csv", "-o", output, "--choices", "auto", "--confidence").status == 0
    for row in read_table(router.folder / "odd_out.csv"):
        expected = probabilities(row["body"], ANIMALS)
        assert row["prediction"] == max(expected, key=expected.get)
        assert float(row["prediction_confidence"]) == pytest.approx(max(expected.values()), rel=1e-3)
    assert predict("best", ["asdf qwer"], choices=["yes", "no, never"])[0] in ("yes", "no, never")


def test_confidence_counts_the_answer_but_not_the_thought(router, monkeypatch):
    def answer(model, case, _):
        prompt = case.prompt_tokens
        thought, own = model.chat.answer_tokens("<think>Hm.</think>")[:-1], model.chat.answer_tokens("cat")
        expected.append(math.exp(model.session.logprobs([*prompt, *thought, *own]).result()[-len(own) :].sum()))
        return Answer("cat", "stop", 9, "Hm.", prompt, [*thought, *own])

    expected = []
    monkeypatch.setattr(Model, "answer", answer)
    [row] = predict("best", [{"body": "Hi"}], confidence=True)
    assert row["prediction_confidence"] == pytest.approx(expected[0], rel=1e-3)


def test_only_answers_that_pass_become_rows_and_those_can_be_trained_on(router, monkeypatch):
    answers = iter([("cat", "stop"), ("cat", "stop"), ("dog", "stop"), ("owl", "length")] * 2)
    monkeypatch.setattr(Model, "answer", lambda *_: Answer(*next(answers), 1))
    chat = [{"role": "user", "content": "Two?"}]
    write_rows(router.folder / "asked.jsonl", [{"id": 1, "body": "One?", "category": " cat", "thumbs_up": True}])
    found = reported("predict", "best", "asked.jsonl", "-o", "kept.jsonl", "--samples", 4, "--keep", "exact_match")
    assert (found["rows"], found["kept"], found["cut_off"]) == (4, 1, 1)
    assert json.loads((router.folder / "kept.jsonl").read_text()) == {"id": 1, "body": "One?", "category": "cat"}
    assert (
        reported(
            "plan",
            "+experiment=tickets",
            *router.cheap,
            "data.train=kept.jsonl",
            "data.eval_fraction=0",
            "eval.scorers=[]",
        )["rows"]["train"]
        == 1
    )
    kept = predict("best", [{"messages": chat}], samples=4)
    assert sorted(row["messages"][1]["content"] for row in kept) == ["cat", "dog"] and kept[0]["messages"][:1] == chat


def test_equal_answers_in_several_files_are_all_kept(router):
    for number in range(3):
        write_rows(router.folder / f"single{number}.jsonl", [{"body": f"Ticket {number}"}])
    options = ("--choices", "cat,dog", "--min-confidence", 0)
    assert reported("predict", "best", "single?.jsonl", "-o", "singles.jsonl", *options)["kept"] == 3


def test_pictures_get_a_confidence_and_stay_readable_in_rows_to_train_on(lab, tiny_vlm, monkeypatch):
    real = Model.answer
    monkeypatch.setattr(Model, "answer", lambda *given: replace(real(*given), text="dark", stop_reason="stop"))
    (lab.folder / "in").mkdir()
    Image.new("RGB", (20, 20)).save(lab.folder / "in/one.png")
    parts = [{"type": "text", "text": "Shade?"}, {"type": "image_url", "image_url": {"url": "one.png"}}]
    kinds = [{"image": "one.png", "prompt": "Which?"}], [{"messages": [{"role": "user", "content": parts}]}]
    for number, found in enumerate(kinds):
        given, kept = write_rows(lab.folder / f"in/{number}.jsonl", found), f"out/{number}.jsonl"
        assert reported("predict", f"base:{tiny_vlm}", given, "-o", kept, *SHORT, "--min-confidence", 0)["kept"] == 1
        plan = reported("plan", f"model.name={tiny_vlm}", f"data.train={kept}", "data.eval_fraction=0")
        assert plan["images"]["count"] == 1
    url = Picture.of("one.png", 32, lab.folder / "in").data_url()
    [row] = predict(f"base:{tiny_vlm}", [f"{url} Which?"], samples=1, max_tokens=1)
    assert row["messages"][0]["content"] == [parts[1] | {"image_url": {"url": url}}, parts[0] | {"text": "Which?"}]


def test_samples_differ_repeat_by_their_seed_and_obey_the_least_confidence(router):
    def seeds(**options):
        router.proxy.calls.clear()
        predict("best", ["Hi"], samples=3, max_tokens=1, **options)
        return {request["sampling_params"]["seed"] for request in asked(router)}

    assert len(seeds()) == 3 and seeds() == seeds() and not seeds() & seeds(seed=1)
    [row] = predict("best", [{"body": "Hi"}], choices=ANIMALS, confidence=True)
    near = {"choices": ANIMALS, "min_confidence": row["prediction_confidence"] * 0.99}
    assert predict("best", [{"body": "Hi"}], **near) == [{"body": "Hi", "category": row["prediction"]}]
    assert predict("best", [{"body": "Hi"}], **near | {"min_confidence": near["min_confidence"] * 1.02}) == []


@pytest.mark.parametrize(
    "options",
    [{"seed": 1}, {"choices": ["a"]}, {"choices": ["a", "b"], "samples": 2}, {"keep": "judge"}, {"sample": 2}],
)
def test_an_option_that_cannot_take_effect_is_refused(router, options):
    with pytest.raises(ConfigError):
        predict("best", [{"body": "Hi"}], **options)
    assert not asked(router)


def test_a_repeat_records_what_a_killed_predict_had_paid_for(router):
    write_table(router.folder / "paid.csv", ["body"], [[f"Paid {number}"] for number in range(12)])
    words, before = ("predict", "best", "paid.csv", *SHORT, "-o", "paid.jsonl"), reported("runs", "--all")["cost_usd"]
    assert killed("inference.journal:Journal.put", 12, "after", *words)
    billed = sum(len(request["prompt"]["chunks"][0]["tokens"]) + 2 for request in asked(router)) / 1000
    assert reported(*words)["cost_usd"] == 0 and reported("runs", "--all")["cost_usd"] - before == pytest.approx(billed)
