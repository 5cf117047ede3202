import random
import shlex
import shutil
from datetime import date

import pytest

from crucible_hydra import Callback
from crucible_hydra.local.launcher import LocalService
from crucible_hydra.pipeline.procedure import run_pipeline
from crucible_hydra.pipeline.status import SUPERSEDED_TAG
from crucible_hydra.run import start
from crucible_hydra.run.advice import PROGRAM
from crucible_hydra.tracking import claim, recorder
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store
from tests.commands.killed_run import killed
from tests.lab import command, reported, wait_until, write_rows
from tests.pipeline.conftest import experiment, pairs

BOTH = "+experiment=both"
seeded = random.Random(13).randint
MOMENTS = [
    pytest.param("training.updates:Updates._finish", seeded(7, 8), "after", id="in the second stage"),
    pytest.param("pipeline.parent:ParentRun.stage_finished", 1, "before", id="between the stages"),
    *(
        pytest.param(*moment, id=name, marks=pytest.mark.peers)
        for name, moment in {
            "before the parent is described": ("pipeline.parent:ParentRun.begin", 1, "before"),
            "before any checkpoint": ("training.updates:Updates._finish", 1, "after"),
            "in the first stage": ("training.updates:Updates._finish", seeded(1, 4), "after"),
            "as the first stage ends": ("run.record:RunRecord._close_accounts", 1, "before"),
            "as the second stage is created": ("tracking.runs:Runs.create", 3, "after"),
            "during a save": ("checkpoints.saving:Saver.offer", seeded(3, 4), "before"),
            "before the parent ends": ("run.ownership:Owner.end", 3, "before"),
        }.items()
    ),
]
_unbroken = {}


def adapters(lab, result):
    return [lab.adapter(stage["result"]["checkpoints"][0]["name"]) for stage in result["stages"]]


def actions(result):
    return [stage["action"] for stage in result["stages"]]


def advised(printed):
    """The commands that a message recommends, as arguments."""
    return [shlex.split(line.partition(PROGRAM)[2]) for line in printed.err.splitlines() if PROGRAM in line]


@pytest.fixture
def unbroken(lab):
    """The same two runs, chained by hand."""
    if not _unbroken:
        prices = [f"model.price.{kind}=1e6" for kind in ("train", "prefill", "sample")]
        shared = [*prices, "trainer.batch_size=2", "trainer.max_steps=4", "name=by-hand"]
        first = lab.train(*shared)
        data = ["method=dpo", "data.train=pairs.jsonl", "data.eval=pairs_eval.jsonl"]
        second = lab.train(*shared, *data, f"trainer.init_from={first.best.name}")
        _unbroken["adapters"] = [lab.adapter(run.checkpoints[0].name) for run in (first, second)]
        _unbroken["costs"] = [first.cost_usd, second.cost_usd]
    return _unbroken


def test_stages_are_chained_recorded_and_reused_until_they_change(lab, unbroken, monkeypatch):
    plan, result = reported("plan", BOTH), reported(BOTH)
    first, second = (stage["result"] for stage in result["stages"])
    assert plan["cost_usd"] == pytest.approx(result["cost_usd"]) == sum(unbroken["costs"])
    parent = lab.run(result["run_id"])
    assert [child.id for child in lab.store.runs.children(parent)] == [second["run_id"], first["run_id"]]
    assert lab.run(second["run_id"]).tags[Tag.PARENT_CHECKPOINT] == first["best"]["name"]
    assert parent.finished and reported("best", "--run", parent.id)["name"] == result["best"]["name"]
    assert reported("summary", parent.id)["best"] == result["best"]["name"]
    assert reported("best", "--experiment", "both", "--mode", "max")["run_id"] == second["run_id"]

    class Tomorrow(date):
        today = staticmethod(lambda: date.fromordinal(date.today().toordinal() + 1))

    monkeypatch.setattr(start, "date", Tomorrow)
    sent = len(lab.events())
    again = reported(BOTH, "trainer.lookahead=0", "checkpoint.keep_best=1")
    assert (again["run_id"], actions(again), len(lab.events())) == (parent.id, ["reuse", "reuse"], sent)
    assert [stage["result"] for stage in again["stages"]] == [first, second]
    assert adapters(lab, result) == unbroken["adapters"]

    with lab.store.claim(parent):
        assert "still running" in command(BOTH).err

    write_rows(lab.folder / "pairs.jsonl", pairs(500, 12))
    plan = reported("plan", BOTH)
    assert [stage["reasons"] for stage in plan["stages"]] == [[], ["the training data has changed"]]
    assert (actions(plan), plan["cost_usd"]) == (["reuse", "train"], plan["stages"][1]["plan"]["cost_usd"])
    assert "trained again because seed: 0 -> 1" in (shown := command("plan", BOTH, "seed=1").out)
    assert "it starts from other weights of stage 1" in shown

    printed = command(BOTH, "method.beta=0.2")
    assert "Stage 2 (choices): training again, because method.beta: 0.1 -> 0.2." in printed.err
    best = reported("best", "--run", parent.id)
    assert best["run_id"] != second["run_id"] and best["name"] in printed.out
    assert lab.run(second["run_id"]).tags[SUPERSEDED_TAG] == "true"
    with lab.checkpoints(run=parent.id) as manager:
        manager.prune(0)
        assert [checkpoint.name for checkpoint in manager.list()] == [first["best"]["name"]]


def test_the_budget_caps_all_stages_across_attempts(lab, unbroken):
    first, second = unbroken["costs"]
    budget = f"pipeline.budget_usd={first + 0.7 * second}"
    for _ in range(2):
        printed = command(BOTH, budget)
        assert printed.status == 3 and "stage 2" in printed.err
    plan = reported("plan", BOTH, budget)
    assert first < plan["spent_usd"] <= plan["budget_usd"]
    assert actions(plan) == ["reuse", "resume"] and 0 < plan["steps"] < 4
    [words] = advised(printed)
    result = reported(*words)
    assert (actions(result), adapters(lab, result)) == (["reuse", "resume"], unbroken["adapters"])
    assert result["cost_usd"] == pytest.approx(plan["spent_usd"] + plan["cost_usd"])


def test_the_advice_after_a_stages_own_budget_works(lab, unbroken):
    own = f"{{experiment:answers,overrides:['trainer.budget_usd={0.8 * unbroken['costs'][0]}']}}"
    printed = command(BOTH, f"pipeline.stages=[{own},choices]")
    assert printed.status == 3 and "Error executing job" not in printed.err
    _, result = [reported(*words) for words in advised(printed)]
    assert (actions(result), adapters(lab, result)) == (["reuse", "train"], unbroken["adapters"])


@pytest.mark.parametrize(("place", "call", "moment"), MOMENTS)
def test_a_killed_pipeline_continues_to_the_same_weights(lab, unbroken, place, call, moment):
    assert killed(place, call, moment, BOTH)
    [parent] = [run for run in lab.all_runs() if Tag.PIPELINE in run.tags]
    result = reported(BOTH)
    assert (result["run_id"], adapters(lab, result)) == (parent.id, unbroken["adapters"])
    assert len([child for child in lab.store.runs.children(parent) if child.params]) == 2
    assert lab.run(parent.id).finished


class StopParent(Callback):
    stops = True

    def on_step_end(self, event, control):
        if StopParent.stops and event.step == 1:
            store = Store()
            store.request_stop(store.runs.get("latest"))
            wait_until(lambda: control.outcome)


def test_stopping_the_parent_stops_its_stage_and_resume_finishes_all(lab, unbroken, monkeypatch):
    monkeypatch.setattr(claim, "POLL_S", 0.05)
    monkeypatch.setattr(recorder, "INTERVAL_S", 0.05)
    printed = command(BOTH, f"trainer.callbacks=[{__name__}.StopParent]", "trainer.lookahead=0")
    assert printed.status == 143 and "of stage 1" in printed.err
    monkeypatch.setattr(StopParent, "stops", False)
    [words] = advised(printed)
    result = reported(*words)
    assert (actions(result), adapters(lab, result)) == (["resume", "train"], unbroken["adapters"])


@pytest.mark.peers
def test_rewards_and_distillation_follow_supervised_training(lab):
    own = ["method=rl", "method.rewards=[tests.methods.player.vowels]"], ["method=distill", "method.teacher=base"]
    later = ",".join(f"{{experiment:answers,overrides:{overrides}}}" for overrides in own)
    settings = ["method.group_size=2", "method.max_tokens=3", "trainer.max_steps=1"]
    result = run_pipeline(BOTH, f"pipeline.stages=[answers,{later}]", *settings)
    runs = [lab.run(stage.result.run_id) for stage in result.stages]
    assert [run.params["method.name"] for run in runs] == ["sft", "rl", "distill"]
    assert [run.tags[Tag.PARENT_CHECKPOINT] for run in runs[1:]] == [one.result.best.name for one in result.stages[:2]]
    again = reported("rerun", result.run_id)
    assert again["run_id"] != result.run_id and actions(again) == ["train"] * 3


def test_a_pipeline_that_distils_from_another_base_model_has_one_local_server(lab, monkeypatch):
    servers, enter = [], LocalService.__enter__
    monkeypatch.setattr(LocalService, "__enter__", lambda server: (servers.append(server), enter(server))[1])
    teacher = shutil.copytree(lab.model, lab.folder / "teacher")
    own = ["method=distill", f"method.teacher={teacher}", "method.group_size=2", "method.max_tokens=3"]
    stages = ["answers", {"experiment": "answers", "overrides": own}]
    experiment("taught", {"model": {"name": lab.model}, "trainer": {"max_steps": 1}, "pipeline": {"stages": stages}})
    first, second = (stage.result for stage in run_pipeline("+experiment=taught").stages)
    assert len(servers) == 1 and second.best.service == "local"
    assert lab.run(second.run_id).tags[Tag.PARENT_CHECKPOINT] == first.best.name
    assert lab.history(second.run_id, "train/kl")[1] != 0


@pytest.mark.peers
def test_the_advice_against_a_sweep_works(lab):
    sweep = ["-m", BOTH, "method.beta=0.1,0.2", "trainer.max_steps=1"]
    refused = command(*sweep)
    assert refused.status == 2 and not lab.all_runs()
    before, template = advised(refused)
    start = reported(*before)["best"]["name"]
    [words] = advised(command("plan", *sweep))
    assert words == [word.replace("CKPT", start) for word in template]
    trials = [lab.run(trial["run_id"]) for trial in reported(*words)["trials"]]
    assert sorted((run.params["method.beta"], run.tags[Tag.PARENT_CHECKPOINT]) for run in trials) == [
        ("0.1", start),
        ("0.2", start),
    ]


def test_a_stage_is_trained_anew_when_its_code_has_changed_unless_it_failed(lab):
    data = {"train": "train.jsonl", "eval": "eval.jsonl"}
    experiment("scored", {"data": data, "eval": {"scorers": ["stage_code.short"]}, "trainer": {"max_steps": 1}})
    experiment("one", lab.shared | {"pipeline": {"stages": ["scored"]}})
    code, source = lab.folder / "stage_code.py", "def short(answer):\n    return len(answer) < {}"

    def planned():
        return [stage["action"] for stage in reported("plan", "+experiment=one")["stages"]]

    code.write_text(source.format(9))
    run_id = reported("+experiment=one")["stages"][0]["result"]["run_id"]
    assert planned() == ["reuse"]
    code.write_text(source.format(99))
    assert planned() == ["train"]
    lab.store.connection.api.set_terminated(run_id, "FAILED")
    assert actions(reported("+experiment=one")) == ["resume"] and planned() == ["reuse"]
