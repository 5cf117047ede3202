import json
import shlex
import signal
from collections import Counter
from statistics import fmean

import pytest

from crucible_hydra.sweep.standings import TrialRow, ranked_settings
from crucible_hydra.tracking.runs import Tag
from tests.commands.killed_run import killed
from tests.lab import command, reported, wait_until

PRICES = ("model.price.train=1e6", "model.price.prefill=1e6", "model.price.sample=1e6")
RATES = "optimizer.learning_rate=1e-4,1e-3,1e-2"


def sweep(lab, *overrides):
    return ("-m", *lab.base, "sweep.name=s", *overrides)


def requests_by_run(lab):
    starts = [event for event in lab.events(kind="operation") if event["phase"] == "start"]
    return Counter(event["run_id"] for event in starts if event["name"] == "forward_backward")


def test_a_grid_names_its_winner_and_says_how_to_prune_the_losers(lab):
    words = sweep(lab, RATES, "lora=small,default", "data.test=test.jsonl", "sweep.parallel=2", *PRICES)
    words = [word for word in words if word != "lora.rank=2"]
    plan, report = reported("plan", *words), reported(*words)
    assert (plan["runs"], plan["train_tokens"], plan["cost_usd"]) == (
        6,
        report["train_tokens"],
        pytest.approx(report["cost_usd"]),
    )
    values = [trial["value"] for trial in report["trials"]]
    assert values == sorted(values) and len(set(values)) == 6
    assert report["winner"]["settings"]["optimizer.learning_rate"] == "0.01" and "edge" in report["warnings"][0]

    parent, best = lab.run(report["run_id"]), reported("best", "--sweep", "s")
    children = lab.store.runs.children(parent)
    assert best["name"] == report["checkpoint"]["name"] == parent.tags[Tag.WINNER] and parent.status == "FINISHED"
    assert "2: 0.001, small (optimizer.learning_rate, lora)" in {child.name for child in children}
    best_line, winner, table, repeat = parent.tags[Tag.NOTE].split("\n\n")
    assert (
        best["name"] in best_line and f"trial {report['winner']['number']}," in winner and table.count("finished") == 6
    )
    again = shlex.split(parent.tags[Tag.RERUN_COMMAND])[3:]
    assert RATES in repeat and "sweep.name=s" not in again and reported("plan", *again) == plan
    assert lab.history(parent.id, "test/loss")[6] == report["test"]["best"]["test/loss"]
    assert not any("test/loss" in child.metrics for child in children)
    table = json.loads(lab.store.runs.read_artifact(parent.id, "trials.json"))
    assert len(table["data"]) == 6 and table["columns"][:3] == ["trial", "optimizer_learning_rate", "lora"]
    assert lab.store.runs.artifacts(parent.id, "plots") == ["plots/curves.png", "plots/parameters.png"]
    assert command("report", "--sweep", "s", "--output", "sweep.html").status == 0
    page = (lab.folder / "sweep.html").read_text()
    assert page.count("<td>finished</td>") == 6 and page.count('class="own"') == 1 and "by lora" in page
    losers = [found for found in reported("checkpoints", "list") if found["name"] != best["name"]]
    assert not any(found["expires_at"] for found in losers) and report["losers"]["count"] == len(losers) > 5
    assert report["losers"]["size_bytes"] == sum(found["size_bytes"] for found in losers)
    assert reported(*report["repeat"].split()[3:])["best"]["metrics"] == best["metrics"]

    before = requests_by_run(lab)
    again = command(*words)
    assert again.status == 0 and "Winner: trial" in again.out and requests_by_run(lab) == before
    assert report["losers"]["prune"] in again.out and len(reported(*report["losers"]["prune"].split()[3:])) == len(
        losers
    )
    assert [found["name"] for found in reported("checkpoints", "list", "--sweep", "s")] == [best["name"]]


def test_asha_prunes_quietly_and_cleans_up(lab):
    rates = "optimizer.learning_rate=1e-5,1e-4,3e-4,1e-3,3e-3,1e-2"
    printed = command(*sweep(lab, "sweep=asha", rates, "trainer.epochs=2", "trainer.lookahead=1"), "--json")
    report = json.loads(printed.out)
    assert printed.status == 0 and "error" not in printed.err.lower()
    assert len({trial["settings"]["optimizer.learning_rate"] for trial in report["trials"]}) == 6
    assert report["winner"]["settings"] == {"optimizer.learning_rate": "0.01"}
    pruned = [lab.run(trial["run_id"]) for trial in report["trials"] if trial["state"] == "pruned"]
    assert pruned and report["train_tokens"] + report["train_tokens_saved"] == 6 * report["winner"]["train_tokens"]
    for run in pruned:
        assert (run.status, run.tags[Tag.OUTCOME]) == ("FINISHED", "pruned") and Tag.ERROR not in run.tags
        assert max(lab.history(run.id, "train/loss")) in (3, 9)
        assert lab.records(run.id) == [] and lab.on_service(run.id) == {}
    assert "pruned trial" in command("resume", pruned[0].id).err


@pytest.mark.peers
def test_a_sweep_from_an_experiment_file_extends_and_refuses_another_space(lab):
    (lab.folder / "conf/experiment").mkdir(parents=True)
    (lab.folder / "conf/experiment/search.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /sweep: tpe\n"
        "hydra:\n  sweeper:\n    params:\n      optimizer.weight_decay: tag(log,interval(1e-3,1))\n"
    )
    words = sweep(lab, "+experiment=search", "trainer.max_steps=1")
    first, more = reported(*words, "sweep.trials=2"), reported(*words, "sweep.trials=3")
    assert all(trial in more["trials"] for trial in first["trials"]) and len(more["trials"]) == 3
    assert all(1e-3 <= float(trial["settings"]["optimizer.weight_decay"]) <= 1 for trial in more["trials"])
    for change in ("optimizer.weight_decay=0,1", "lora.rank=3"):
        printed = command(*words, change)
        assert printed.status == 2 and change.partition("=")[0] in printed.err and "another sweep.name" in printed.err


@pytest.mark.peers
def test_a_killed_sweep_sends_nothing_again_for_finished_trials(lab):
    words = sweep(lab, RATES, "trainer.epochs=2")
    assert killed("checkpoints.saving:Saver.offer", 9, "after", *words)
    before = requests_by_run(lab)
    finished, interrupted = sorted(before, key=lambda run_id: lab.run(run_id).started_at)

    report, after = reported(*words), requests_by_run(lab)
    assert after[finished] == before[finished] == 12 and after[interrupted] - before[interrupted] == 6
    assert len(after) == 3 and {trial["state"] for trial in report["trials"]} == {"finished"}
    alone = lab.train("optimizer.learning_rate=1e-3", "trainer.epochs=2")
    assert lab.history(interrupted, "eval/loss") == lab.history(alone.run_id, "eval/loss")


@pytest.mark.peers
def test_ctrl_c_saves_every_running_trial_and_they_share_one_local_server(lab):
    import psutil

    words = sweep(lab, RATES, "sweep.parallel=2", "trainer.epochs=500", "eval.every=1000", "service=local")
    process = lab.start(*words)
    wait_until(lambda: len({event["run_id"] for event in lab.events(kind="step")}) == 2)
    assert len(psutil.Process(process.pid).children(recursive=True)) == 1
    assert "still running" in command(*words).err
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and "sweep.name=s to continue" in process.stderr.read()
    assert [run.status for run in lab.all_runs()] == ["KILLED"] * 3
    assert len({found["run_id"] for found in reported("checkpoints", "list")}) == 2


def test_a_failed_trial_is_reported_and_the_others_go_on(lab):
    printed = command(
        *sweep(lab, "optimizer.eps=1e-8,1e-7", "optimizer.learning_rate=1e30,1e-2", "sweep.trials=3"), "--json"
    )
    assert printed.status == 1 and printed.err.index("Trial 1 failed") < printed.err.index("Trial 2 started")
    assert [trial["state"] for trial in json.loads(printed.out)["trials"]] == ["finished", "finished", "failed"]


def test_the_sweeps_budget_caps_parallel_trials_and_a_trials_own_stops_only_that_trial(lab):
    words = sweep(lab, RATES, "trainer.max_steps=3", "eval.every=0", "data.eval=test.jsonl", *PRICES)
    whole = reported("plan", *words)["cost_usd"]

    def stopped(*budgets):
        printed = command(*words, *budgets, "--json")
        assert printed.status == 3, printed.err
        return json.loads(printed.out)

    capped = stopped(f"sweep.budget_usd={whole * 0.3}", f"trainer.budget_usd={whole}")
    assert len(capped["trials"]) == 1 and 0 < capped["cost_usd"] <= whole * 0.3
    each = stopped(f"sweep.budget_usd={whole * 2}", f"trainer.budget_usd={whole * 0.28}")
    assert [trial["state"] for trial in each["trials"] if trial["train_tokens"]] == ["unfinished"] * 3
    limit = each["cost_usd"] + whole * 0.2
    assert each["cost_usd"] < stopped(f"sweep.budget_usd={limit}", "sweep.parallel=3")["cost_usd"] <= limit
    assert {trial["state"] for trial in reported(*words, f"sweep.budget_usd={whole * 2}")["trials"]} == {"finished"}
    assert sum(requests_by_run(lab).values()) == 9


def test_ties_in_a_scorer_are_broken_among_trials_and_at_rungs(lab):
    rates = ("optimizer.learning_rate=1e-5,1e-3,1e-2", "sweep=asha", "sweep.reduction_factor=2")
    quick = ("eval.scorers=[exact_match]", "trainer.max_steps=3", "eval.every=1", "trainer.lookahead=0")
    report = reported(*sweep(lab, *rates, *quick, "data.eval=test.jsonl"))
    assert (report["metric"], {trial["value"] for trial in report["trials"]}) == ("eval/exact_match", {0})
    assert report["winner"]["settings"] == {"optimizer.learning_rate": "0.01"}
    assert "pruned" in {trial["state"] for trial in report["trials"]}
    assert reported("best")["name"] == report["checkpoint"]["name"]


@pytest.mark.peers
def test_seeds_are_ranked_by_their_mean(lab):
    report = reported(*sweep(lab, "seed=0,1", "optimizer.learning_rate=1e-3,1e-2", "trainer.max_steps=2"))
    leader = report["settings"][0]
    own = [trial["value"] for trial in report["trials"] if trial["settings"]["optimizer.learning_rate"] == "0.01"]
    assert (leader["settings"], leader["seeds"]) == ({"optimizer.learning_rate": "0.01"}, 2)
    assert leader["mean"] == fmean(own) and leader["std"] == pytest.approx(abs(own[0] - own[1]) / 2**0.5)


def test_a_setting_that_lost_a_seed_ranks_after_the_whole_ones():
    results = [("a", "finished", 0.1), ("a", "pruned", 0.9), ("b", "finished", 0.3), ("b", "finished", 0.4)]
    rows = [
        TrialRow(seed, {}, {"seed": str(seed), "x": name}, state, value, None, 0, None, value)
        for seed, (name, state, value) in enumerate(results)
    ]
    assert [setting.trials[0].settings["x"] for setting in ranked_settings(rows)] == ["b", "a"]


@pytest.mark.peers
def test_trials_start_from_one_named_checkpoint_and_resume_with_its_settings(lab):
    parent = lab.train("lora.train_mlp=false", "data.system=Name it.").best
    words = sweep(lab, "optimizer.learning_rate=1e-3,1e-2", *PRICES)
    assert f"trainer.init_from={parent.name}" in command(*words, "trainer.init_from=best").err
    words = (*words, f"trainer.init_from={parent.run_id}")
    budget = reported("plan", *words)["cost_usd"] * 0.4
    assert reported("plan", *words, f"trainer.budget_usd={budget}")["budget_usd"] == 2 * budget
    stopped = command(*words, f"trainer.budget_usd={budget}")
    assert stopped.status == 3 and stopped.err.count("Inherited from") == 1
    for trial in reported(*words)["trials"]:
        assert trial["state"] == "finished"
        assert lab.history(trial["run_id"], "eval/loss")[0] == parent.metrics["eval/loss"]


def test_a_trial_with_no_value_fails_instead_of_winning(lab):
    words = sweep(lab, "optimizer.learning_rate=1e-3,1e-2", "trainer.max_steps=1")
    assert killed("sweep.state:SweepState.end", 1, "before", *words)
    assert command("checkpoints", "prune", "--sweep", "s", "--keep", 0).status == 0
    printed = command(*words, "--json")
    assert printed.status == 1 and "cannot be ranked" in printed.err
    trials = json.loads(printed.out)["trials"]
    assert [(trial["number"], trial["state"]) for trial in trials] == [(1, "finished"), (0, "failed")]


def test_an_unknown_cost_is_absent_until_prices_are_given(lab):
    words = sweep(lab, "optimizer.learning_rate=1e-3,1e-2", "trainer.max_steps=1")
    report = reported(*words, "sweep.trials=1")
    assert report["cost_usd"] is None and report["winner"]["cost_usd"] is None
    assert reported(*words, *PRICES)["cost_usd"] == pytest.approx(reported("plan", *words, *PRICES)["cost_usd"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.rank=2,4", "optimizer.beta1=0.9,1.5"], "optimizer.beta1=1.5"),
        (["optimizer.beta1=interval(0.5,2)", "sweep=tpe"], "optimizer.beta1=2"),
        (["optimizer.learning_rate=interval(1e-4,1e-2)"], "sweep=tpe"),
        (["data.eval=eval.jsonl,test.jsonl"], "different held-out rows"),
        (["eval.scorers=[exact_match],[token_f1]"], "ranked by different metrics"),
        (["checkpoint.mode=min,max"], "the same in all trials"),
        ([RATES, "sweep=asha", "data.eval=null", "data.eval_fraction=0"], "ranks by held-out data"),
        ([RATES, "sweep=asha", "eval.every=50"], "Lower eval.every"),
        ([RATES, "sweep.name=../up"], "sweep.name"),
        ([RATES, "hydra/launcher=submitit_slurm"], "Set tracking.uri to an MLflow server"),
        ([RATES, "hydra/launcher=submitit_slurm"], "loopback"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(lab, overrides, message):
    printed = command(*sweep(lab, *overrides))
    assert printed.status == 2 and message in printed.err and lab.all_runs() == []


@pytest.mark.peers
def test_submitit_runs_trials_as_jobs(lab):
    launched = ("hydra/launcher=submitit_local", "sweep.parallel=2", "sweep=asha", "service=local")
    process = lab.start(*sweep(lab, "optimizer.learning_rate=1e-3,1e-2", *launched), "--json")
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    assert json.loads(out)["winner"]["value"] == lab.train().best.metrics["eval/loss"]
    assert len(list(lab.outputs.glob("launcher/.submitit/*/*_result.pkl"))) == 2


@pytest.mark.peers
def test_a_signal_reaches_launched_jobs(lab):
    process = lab.start(*sweep(lab, RATES, "hydra/launcher=submitit_local", "trainer.epochs=500", "eval.every=1000"))
    run_id = wait_until(lambda: lab.events(kind="step"))[0]["run_id"]
    process.send_signal(signal.SIGTERM)
    assert process.wait(120) == 143
    assert lab.run(run_id).status == "KILLED" and lab.records(run_id)
