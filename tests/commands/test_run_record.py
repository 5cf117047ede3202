"""What a run checks before it starts, and what it says about itself."""

import subprocess
import threading

import pytest
from mlflow import MlflowClient

from crucible_hydra import ConfigError, load_config
from crucible_hydra.config.overrides import key_of
from crucible_hydra.events import StepEnded
from crucible_hydra.run.labels import GIT_DIRTY, git_tags, run_name
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.training import inspections, schedule
from tests.lab import command, reported
from tests.tinker.fault_proxy import Proxy, answer

RL = ("method=rl", "method.rewards=[exact_match]")


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        (["+experiment=quickstart", "output_dir=elsewhere"], "quickstart"),
        (["optimizer.learning_rate=0.000123456", "lora=small", "seed=3"], "seed=3 rank=4 learning_rate=0.000123"),
        (
            ["model=smollm2-360m", "eval.every=5", "tracking.uri=sqlite:///a.db"],
            "model=SmolLM2-360M-Instruct eval.every=5",
        ),
        (["method=dpo", "eval.scorers=[contains,numeric]"], "method=dpo scorers=contains+numeric"),
    ],
)
def test_a_run_is_named_by_its_overrides(overrides, name):
    assert run_name(load_config(*overrides)) == name


def test_the_git_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    assert git_tags() == {}
    (tmp_path / "tracked").write_text("a")
    subprocess.run(["git", "add", "."], check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b.c", "commit", "-qm", "a"], check=True)
    (tmp_path / "untracked").write_text("a")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert git_tags() == {Tag.GIT_COMMIT: commit, GIT_DIRTY: "false"}
    (tmp_path / "tracked").write_text("b")
    assert git_tags()[GIT_DIRTY] == "true"


def test_a_run_records_its_data_and_how_to_repeat_it(lab):
    overrides = ("data.eval={first: eval.jsonl, second: test.jsonl}", "eval.max_rows=6", "trainer.max_steps=1")
    plan, run = reported("plan", *lab.base, *overrides), lab.run(lab.train(*overrides).run_id)
    assert plan["eval_sets"] == {"first": 3, "second": 3} and plan["classes"]["cat"]["train"] == 6
    assert (plan["sources"][0]["rows"], plan["sources"][0]["repeats"], len(plan["examples"])) == (22, 1, 3)
    inputs = MlflowClient(lab.store.connection.uri).get_run(run.id).inputs.dataset_inputs
    assert sorted(found.dataset.name for found in inputs) == ["eval.jsonl", "test.jsonl", "train.jsonl"]
    assert "data.train=train.jsonl" in run.name and run.tags["mlflow.source.name"]
    assert lab.store.runs.config(run).overridden == set(map(key_of, [*lab.base, *overrides]))
    again = lab.run(reported(*run.tags[Tag.RERUN_COMMAND].split()[3:], "seed=1")["run_id"])
    assert (
        again.name.startswith(f"rerun of {run.id[:10]} seed=1") and again.tags[Tag.HELD_OUT] == run.tags[Tag.HELD_OUT]
    )


def test_a_named_set_can_rank_checkpoints(lab):
    sets = (*lab.base, "data.eval={first: eval.jsonl, second: test.jsonl}")
    assert command("plan", *sets, "checkpoint.metric=eval/second/loss").status == 0
    assert "eval/first/loss" in command("plan", *sets, "checkpoint.metric=eval/third/loss").err


@pytest.mark.parametrize(
    ("context", "overrides", "advice"),
    [
        (20, (), "Set model.max_length=20 or less"),
        (64, ("eval.scorers=[exact_match]", "eval.max_tokens=40"), "Set eval.max_tokens="),
        (64, (*RL, "method.max_tokens=40"), "Set method.max_tokens="),
    ],
)
def test_what_does_not_fit_the_servers_context_is_refused_before_any_paid_call(lab, context, overrides, advice):
    with Proxy(lab.service.base_url) as proxy:
        models = [{"model_name": lab.model, "max_context_length": context}]
        proxy.on("get_server_capabilities", answer({"supported_models": models}))
        printed = command(*lab.base, *overrides, f"service.base_url={proxy.base_url}")
    assert printed.status == 2 and advice in printed.err and not proxy.seen("create_model") and not lab.all_runs()


def test_a_rank_that_hosted_tinker_refuses_is_refused_first(monkeypatch):
    overrides = ("service=tinker", "model=gpt-oss-20b", "lora.rank=64")
    assert load_config(*overrides).lora.rank == 64  # Another server has its own limits.
    monkeypatch.delenv("TINKER_BASE_URL")
    with pytest.raises(ConfigError, match="up to rank 32"):
        load_config(*overrides)


def test_a_huge_lookahead_still_offers_checkpoints_on_the_way(lab, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_LOOKAHEAD", 1)
    printed = command(*lab.base, "trainer.lookahead=1000")
    marks = [event for event in lab.events() if event["type"] == "checkpoint" or event.get("phase") == "start"]
    before_the_first = marks[: [event["type"] for event in marks].index("checkpoint")]
    assert sum(event["name"] == "optim_step" for event in before_the_first) == 3
    assert printed.status == 0 and "trainer.lookahead=1000 counts as" in printed.err


def test_training_waits_for_a_slow_scorer_and_ends_the_same(lab, monkeypatch):
    reached, released, ahead = [0], threading.Event(), []

    def length(answer, reference):
        if not released.wait(1.5):
            ahead.append(reached[0])
            released.set()
        return len(answer)

    def note(event):
        reached[0] = event.step if isinstance(event, StepEnded) else reached[0]

    monkeypatch.setattr(inspections, "MOST_AWAITING_SCORES", 1)
    overrides = ("eval.every=1", "trainer.max_steps=4", "trainer.lookahead=0", "data.eval=test.jsonl")
    slow = lab.train(*overrides, scorers=[length], subscribers=[note])
    quick = lab.train(*overrides, scorers=[length])
    assert max(ahead) <= 1 and lab.history(slow.run_id, "eval/length") == lab.history(quick.run_id, "eval/length")


def test_the_before_column_is_the_parents_throughout_and_survives_a_resume(lab):
    scored = ("data.test=test.jsonl", "eval.scorers=[exact_match]", "trainer.max_steps=1")
    parent = lab.train(*scored)
    child = lab.train(*scored, f"trainer.init_from={parent.best.name}")
    assert child.test["base"] == parent.test["best"] != parent.test["base"]
    assert child.baseline == {name: x for name, x in parent.best.metrics.items() if name.startswith("eval/")}
    resumed = reported("resume", child.run_id, "trainer.max_steps=2")
    assert resumed["baseline"] == child.baseline and "eval/cut_off" in child.baseline
    assert resumed["test"]["base"] == child.test["base"]
