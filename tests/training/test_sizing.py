"""Evaluation that the user left open is sized to the run."""

import pytest

from crucible_hydra import Callback, load_config, train
from crucible_hydra.run import sizing
from crucible_hydra.run.plan import describe, make_plan
from crucible_hydra.training.schedule import Schedule
from tests.lab import command, reported, rows, write_rows

PRICES = ("model.price.train=0.44", "model.price.prefill=0.195", "model.price.sample=0.6")
METHODS = {
    "sft": (),
    "sft with a scorer": ("eval.scorers=[exact_match]",),
    "sft saving on its own schedule": ("checkpoint.every=100",),
    "dpo": ("method=dpo", "data.train=pairs.jsonl"),
    "rl": ("method=rl", "method.rewards=[exact_match]", "method.group_size=2"),
    "distill": ("method=distill", "method.teacher=tinker://other/sampler_weights/x", "method.group_size=2"),
}


@pytest.fixture(scope="module")
def long_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_rows(folder / "long.jsonl", found := rows(0, 2400))
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in found]
    write_rows(folder / "pairs.jsonl", pairs)
    return folder


@pytest.fixture
def planned(long_files, tiny_model, monkeypatch):
    monkeypatch.chdir(long_files)
    base = ("service=tinker", f"model.name={tiny_model}", "data.train=long.jsonl", "trainer.batch_size=4")
    return lambda *overrides: describe([make_plan(load_config(*base, *overrides))])


@pytest.mark.parametrize("name", METHODS)
def test_a_long_run_spends_at_most_a_quarter_on_evaluation(planned, name):
    plan = planned(*PRICES, *METHODS[name])
    costs = plan["cost_by_purpose"]
    assert costs["evaluation"] <= costs["training"] / 4 and sum(costs.values()) == pytest.approx(plan["cost_usd"])
    assert plan["rows"] == {
        "read": 2400,
        "train": 2400 - plan["eval_max_rows"],
        "eval": plan["eval_max_rows"],
        "dropped": 0,
    }
    assert f"eval.every={plan['eval_every']}" in plan["warnings"][0] and "times as much" not in str(plan["warnings"])


def test_without_a_price_tokens_are_weighed(planned):
    for service in ("tinker", "local"):
        tokens = planned(f"service={service}")["tokens_by_purpose"]
        assert tokens["training"] / 10 < tokens["evaluation"] <= tokens["training"] / 4


def test_what_the_user_set_stays_and_a_dear_evaluation_is_warned_of(planned):
    own = planned("eval.every=20")
    assert (own["eval_every"], own["eval_max_rows"]) == (20, None) and "times as much" in own["warnings"][0]
    assert planned("eval.max_rows=30")["rows"]["eval"] == 30
    assert planned("data.eval_fraction=0.1")["rows"] == own["rows"] == planned("trainer.max_steps=500")["rows"]
    assert planned("trainer.max_steps=500")["eval_every"] == 20


@pytest.mark.parametrize("every", [0, 1, 4, 6, 50])
@pytest.mark.parametrize("saves", [None, 0, 4, 9, 24])
def test_the_count_of_evaluations(every, saves):
    config = load_config().with_values({"eval.every": every, "checkpoint.every": saves})
    for steps in (1, 24, 37):
        schedule = Schedule(config, steps)
        assert schedule.evaluations == sum(map(schedule.evaluates, range(steps + 1)))


@pytest.fixture
def open_words(lab, monkeypatch):
    """A run of 24 steps that counts as long."""
    monkeypatch.setattr(sizing, "MOST_SMALL_STEPS", 5)
    monkeypatch.setattr(sizing, "FEWEST_ROWS", 2)
    write_rows(lab.folder / "train.jsonl", rows(0, 24))
    return [*(word for word in lab.base if not word.startswith("eval.every")), "trainer.batch_size=1"]


def test_the_choice_is_stored_and_a_resume_keeps_it(lab, open_words):
    class Stop(Callback):
        def on_step_end(self, event, control):
            control.stop()

    plan, config = reported("plan", *open_words), load_config(*open_words)
    first = train(config, callbacks=[Stop()])
    stored = lab.store.runs.config(lab.run(first.run_id))
    assert (stored.eval.every, stored.eval.max_rows) == (plan["eval_every"], plan["eval_max_rows"]) == (40, 2)
    longer = config.with_values({"trainer.epochs": 50, "trainer.max_steps": 4})  # On its own it would choose nothing.
    assert train(longer, resume=first.run_id[:8]).steps == 4
    assert lab.store.runs.config(lab.run(first.run_id)).eval == stored.eval


def test_a_stored_run_that_chose_nothing_stays_as_it_was(lab, open_words):
    run_id = reported(*open_words, "trainer.max_steps=1")["run_id"]
    for verb in ("resume", "rerun"):
        later = lab.run(reported(verb, run_id, "trainer.max_steps=6")["run_id"])
        assert (later.params["eval.every"], lab.store.runs.config(later).eval.max_rows) == ("20", None)


def test_a_sweep_is_sized_by_its_longest_trial_and_gives_every_trials_warnings(lab, open_words):
    assert reported("plan", "-m", *open_words, "trainer.max_steps=2,24")["eval_max_rows"] == 2
    write_rows(lab.folder / "odd.jsonl", [row | {"passage": "text"} for row in rows(0, 4)])
    assert "'passage'" in command("-m", *open_words, "data.train=train.jsonl,odd.jsonl", "trainer.max_steps=1").err


def test_extending_a_run_warns_of_a_dear_evaluation(lab):
    run_id = lab.train("trainer.max_steps=1", "eval.every=1", "model.price.train=1").run_id
    assert f"trainer.init_from={run_id}" in command("resume", run_id, "trainer.max_steps=2").err


def test_all_trials_share_one_choice_and_a_continued_sweep_keeps_it(lab, open_words, monkeypatch):
    words = ("-m", *open_words, "sweep.name=s", "trainer.batch_size=4,24")
    reported(*words, "sweep.trials=1")
    monkeypatch.setattr(sizing, "MOST_SMALL_STEPS", 500)
    trials = [lab.run(trial["run_id"]) for trial in reported(*words)["trials"]]
    assert [trial.params["eval.max_rows"] for trial in trials] == ["2", "2"]
    assert "eval.max_rows: 2 -> 3" in command(*words, "eval.max_rows=3").err
