"""Listing, stopping and repeating runs, and the commands that messages advise."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from crucible_hydra import AdamParams, Session, load_config, prepare
from crucible_hydra.cli.progress import training_progress
from crucible_hydra.config.keys import differences
from crucible_hydra.config.schema import Config
from crucible_hydra.events import Evaluated, StepEnded
from crucible_hydra.training.inspections import ScoringStarted
from tests.commands.conftest import PRICES, advised
from tests.lab import command, reported, rows, wait_until, write_rows


def test_listings_name_their_scope_and_show_progress_the_best_and_the_cost(router):
    run_id, best = router.result["run_id"], router.result["best"]
    [run] = reported("runs")
    assert (run["step"], run["total_steps"], run["best"]) == (3, 3, best["name"])
    assert (run["metric"], run["best_value"]) == ("eval/exact_match", best["metrics"]["eval/exact_match"])
    for words in (["runs"], ["best"], ["checkpoints", "list"]):
        assert "experiment 'tickets'" in command(*words).out
    everything = reported("runs", "--all", "--since", "2020-01-01")
    [training] = [expense for expense in everything["expenses"] if expense["command"] == "train"]
    assert training["cost_usd"] == pytest.approx(router.result["cost_usd"]) and everything["runs"] == [run]
    assert "Runs of every experiment since 2999-01-01: 0." in command("runs", "--all", "--since", "2999-01-01").out
    assert "train $" in command("runs", "--all").out and command("runs", "--since", "Monday").status == 2

    shown = command("summary", run_id[:8]).out
    assert "lowest loss of a batch" in shown and "best_loss" not in shown
    assert re.search(rf"^tokens/train +{router.result['train_tokens']:,}$", shown, re.MULTILINE)
    assert "'tikets'" in command("ui", "--experiment", "tikets").err


def test_a_run_outlives_its_readers_stops_on_request_and_every_advised_command_works(lab, monkeypatch):
    place = ("--output-dir", "else where")
    (lab.folder / "outputs").rename(lab.folder / "else where")
    process = lab.start(*lab.base, *PRICES, "trainer.epochs=5000", "eval.every=0", *place)
    process.stdout.close()
    process.stderr.close()
    wait_until(lambda: any('"step"' in file.read_text() for file in lab.folder.glob("else where/runs/*/events.jsonl")))
    stopped = command("stop", "latest", *place)
    assert process.wait() == 143 and "not running" in command("stop", "latest", *place).err
    process.stdout = process.stderr = None
    [run] = reported("runs", *place)
    assert run["outcome"] == "interrupted" and run["best"].endswith(str(run["step"]))

    spent = run["latest"]["cost/usd"]
    limits = (f"trainer.max_steps={run['step'] + 8}", f"trainer.budget_usd={spent + 0.8}")
    short = command(*advised(stopped.out, "resume"), *limits)
    assert short.status == 3, short.err
    finished = command(*advised(short.err, "resume"))
    assert finished.status == 0, finished.err
    assert command(*advised(finished.out, "sample"), "--max-tokens", 1).status == 0
    assert command(*(word.replace("FILE", "test.jsonl") for word in advised(finished.out, "predict"))).status == 0

    uri = f"sqlite:///{lab.folder}/else where/mlflow.db"
    assert "--output-dir" in command("rerun", "latest").err
    monkeypatch.setenv("TINKER_BASE_URL", "http://127.0.0.1:9")
    words = ("rerun", run["run_id"][:10], "trainer.max_steps=1", "--tracking-uri", uri)
    assert "--base-url" in command(*words).err and command(*words, "--base-url", lab.service.base_url).status == 0

    reported("checkpoints", "pin", "latest", *place, "--base-url", lab.service.base_url)
    pruned = command("checkpoints", "prune", "--experiment", "default", "--keep", 0, *place, "--dry-run").out
    assert re.search(r"from experiment 'default', and free \d.*Spared \S+: pinned", pruned, re.DOTALL)


def test_init_from_a_run_gives_its_settings_without_its_place(router):
    stored = router.store.runs.config(router.run(router.result["run_id"]))
    printed = command("init", "--from", "latest", "--name", "kept")
    text = (router.folder / "conf/experiment/kept.yaml").read_text()
    assert str(router.folder) not in text and "127.0.0.1" not in text and "--base-url" in printed.err
    again = load_config(*advised(printed.out, "+experiment"))
    assert set(differences(stored.flatten(), again.flatten())) == {"name", "service.base_url"}


@pytest.mark.parametrize(
    "overrides",
    [
        ["method=dpo", "method.beta=0.3", "data.eval={a: eval.jsonl, b: {path: test.jsonl, max_rows: 2}}"],
        ["method=rl", "method.rewards=[{name: exact_match, weight: 2}]", "method.max_tokens=5", "data.system='1e5'"],
        ["method=distill", "method.teacher=base", r"data.system='Costs \${x}: yes'", "model=qwen3-8b"],
    ],
)
def test_init_from_keeps_every_method_and_awkward_text(lab, overrides):
    config = load_config("data.train=train.jsonl", *overrides)
    run = lab.store.runs.create("kept", None, {})
    (lab.folder / "config.yaml").write_text(json.dumps(config.model_dump(mode="json")).replace("e-08", ".0e-08"))
    lab.store.runs.store_files(run.id, [lab.folder / "config.yaml"], "")
    again = load_config(*advised(command("init", "--from", run.id).out, "+experiment"))
    assert set(differences(config.flatten(), again.flatten())) == {"name"}


def test_init_recognises_classes_and_pairs_and_takes_the_settings_that_it_asks_for(router, tmp_path, monkeypatch):
    classes = load_config("+experiment=tickets")
    assert classes.eval.scorers == ["exact_match", "macro_f1"] and classes.eval.max_tokens < 10
    assert (classes.data.prompt_field, classes.data.completion_field) == ("body", "category")
    assert "every" not in (router.folder / "conf/experiment/tickets.yaml").read_text()

    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "p.jsonl", [{"prompt": f"Q{n}", "chosen": "Yes.", "rejected": "No."} for n in range(30)])
    plan = command(*advised(command("init", "p.jsonl").out, "plan"), f"model.name={router.model}")
    assert plan.status == 0 and "--- chosen" in plan.out and "forward-only tokens" in plan.out
    write_rows(tmp_path / "q.jsonl", [{"prompt": f"Q{n}", "id": n} for n in range(30)])
    assert "data.completion_field=COLUMN" in command("init", "q.jsonl").err
    assert command("init", "q.jsonl", "data.completion_field=id").status == 0
    assert load_config("+experiment=q").data.completion_field == "id"


def test_progress_lines_come_in_step_order_and_show_the_ranked_figure(capsys):
    def step(number):
        facts = {"total_steps": 4, "epoch": 1, "loss": None, "grad_norm": None, "seconds": 1.0, "hooks": {}}
        return StepEnded(step=number, metrics={"train/reward": 0.5}, **facts)

    scored = [Evaluated(step=number, metrics={"eval/reward": 0.25}) for number in (0, 2, 4)]
    with training_progress(Config().with_values({"checkpoint.metric": "eval/math/reward"})) as show:
        for event in (ScoringStarted(step=0), step(1), ScoringStarted(step=2), step(4), *scored):
            show(event)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["0", "1/4", "2", "4/4", "4"] and "reward 0.5000" in lines[1]


def test_control_characters_in_errors_are_shown_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = command("init", "no\x1b[2Jfile.csv")
    assert "\x1b" not in printed.err and r"\x1b[2J" in printed.err


def test_the_advised_completion_script_completes_commands_flags_and_keys():
    advice = re.search(r"eval .*", command("-sc", "install=zsh").err)[0]
    script = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; {advice}\n'
    for line in ("pre", "predict best a.csv --bud", "plan lora.ra"):
        script += f"COMP_LINE='python -m crucible_hydra {line}'; COMP_POINT=99; COMP_WORDS=($COMP_LINE)\n"
        script += '_crucible_hydra; echo "${COMPREPLY[@]}"\n'
    found = subprocess.check_output(["bash", "-c", script], text=True, env=os.environ)
    assert found.splitlines() == ["predict", "--budget-usd", "lora.rank="]


def test_cfg_refuses_what_plan_refuses(lab):
    for verb in (["plan"], ["--cfg", "job"]):
        printed = command(*verb, *lab.base, "lora.rank=0")
        assert printed.status == 2 and "lora.rank" in printed.err


def test_prepared_rows_give_a_users_loop_the_losses_of_a_run(lab):
    config = lab.config("data.shuffle=false", "trainer.max_steps=1")
    data = prepare(config)
    [first] = data.train[0]
    assert (len(data.train), len(data.eval), data.test) == (22, 8, None)
    assert data.decode(first.tokens[first.weights > 0].tolist()).startswith("cat")
    with Session(lab.client, lab.model, config.lora, seed=config.seed) as session:
        batch = data.train.datums(range(4))
        outputs = session.forward_backward(batch).result().outputs
        session.optim_step(AdamParams()).result()
    loss = -sum(
        (datum.loss_inputs["weights"] * out["logprobs"]).sum() for datum, out in zip(batch, outputs, strict=True)
    )
    assert loss == pytest.approx(lab.train("data.shuffle=false", "trainer.max_steps=1").final_loss, rel=1e-5)
    assert len(list(prepare(lab.config("data.train=null"), rows=rows(0, 5)).train)) == 5
