import importlib.util
import io
import json
import os
import shlex
import subprocess
import sys

import pytest

from crucible_hydra import Trainer
from crucible_hydra.cli.parser import COMMANDS, parse
from tests.commands.conftest import advised
from tests.lab import command, reported, rows, write_rows


def test_the_local_service_trains_and_later_processes_use_its_checkpoints(lab, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY")
    local = [override for override in lab.base if override != "service=tinker"]
    process = lab.start(*local, "eval.scorers=[exact_match]", "hydra.job.chdir=true")
    out, errors = process.communicate()
    assert process.returncode == 0 and "step 6/6  loss" in errors and "\x1b" not in out + errors
    best = reported("best")
    assert (best["service"], best["step"]) == ("local", 6) and f"Best checkpoint: {best['name']}" in out
    assert lab.history(best["run_id"], "cost/usd")[6] == 0

    offered = next(line for line in out.splitlines() if " sample " in line)
    assert reported(*shlex.split(offered)[3:], "--max-tokens", 3)["tokens"] == 3
    assert command("checkpoints", "delete", best["name"]).status == 0
    assert not list((lab.outputs / "weights").rglob(best["name"]))
    assert len(list((lab.outputs / "weights").rglob(reported("best")["name"]))) == 2


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        (["lora.rnk=8"], "lora.rank"),
        (["lora.rank=0"], "lora.rank=16"),
        (["data.train=missing.jsonl"], "Check the path"),
        (["eval.scorers=[exact]"], "exact_match"),
        (["eval.scorers=[numeric]"], "choose another scorer"),
        (["checkpoint.metric=eval/exact_match"], "Add its scorer"),
        (["trainer.callbacks=[json.JSONDecoder]"], "Callback"),
        (["service=local", "model.name=Qwen/Qwen3-8B"], "service.allow_large_model=true"),
        (["--nonsense"], "--help"),
    ],
)
def test_a_mistake_gives_a_short_message_and_starts_no_run(lab, overrides, fix):
    printed = command(*lab.base, *overrides)
    assert printed.status == 2 and fix in printed.err and len(printed.err.splitlines()) <= 4
    assert lab.all_runs() == []


def test_a_missing_key_or_extra_starts_no_run(lab, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY")
    monkeypatch.setenv("HOME", str(lab.folder))
    printed = command(*lab.base)
    assert printed.status == 2 and "TINKER_API_KEY" in printed.err
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else real(name))
    printed = command(*lab.base, "service=local")
    assert printed.status == 2 and "[local]" in printed.err and lab.all_runs() == []


def test_per_layer_hooks_are_refused_for_the_hosted_service(lab, monkeypatch):
    monkeypatch.delenv("TINKER_BASE_URL")
    printed = command("plan", *lab.base, "trainer.gradient_hooks=[norm,flow]")
    assert printed.status == 2 and "only the global norm" in printed.err


def test_the_api_key_reaches_no_file_and_no_output(lab, monkeypatch):
    key = lab.service.api_key
    printed = [command(*lab.base, "eval.scorers=[exact_match]", "data.test=test.jsonl")]
    run_id = lab.all_runs()[0].id
    for words in (
        "checkpoints download best outputs/copy --to-mlflow",
        "best --json",
        f"summary {run_id}",
        "--cfg all",
    ):
        printed.append(command(*words.split()))
    assert [found.status for found in printed] == [0] * 5
    monkeypatch.setenv("TINKER_API_KEY", f"{key}-wrong")
    printed.append(command(*lab.base))
    assert printed[-1].status == 1 and "key" in printed[-1].err
    assert all(key not in found.out + found.err for found in printed)
    files = [file for folder in (lab.outputs, lab.service.weights_dir) for file in folder.rglob("*") if file.is_file()]
    assert len(files) > 20 and not [file for file in files if key.encode() in file.read_bytes()]


@pytest.mark.peers
def test_either_client_runs_the_whole_experiment_alike(lab):
    overrides = ("eval.scorers=[exact_match]", "data.test=test.jsonl")
    ours, official = (lab.train(*overrides, f"service.client={client}") for client in ("http", "sdk"))
    assert lab.history(ours.run_id, "train/loss") == lab.history(official.run_id, "train/loss")
    assert (ours.test, ours.best.metrics) == (official.test, official.best.metrics)
    lab.assert_agreement(official.run_id)
    assert reported("resume", official.run_id, "trainer.epochs=2")["steps"] == 12
    assert command("checkpoints", "download", "best", "copy", "--client", "sdk").status == 0


def test_evaluate_and_compare_leave_the_ranking_alone(lab):
    result = lab.train("trainer.epochs=2", "eval.scorers=[macro_f1]", "data.test=test.jsonl")
    before = reported("checkpoints", "list")
    assert list(lab.history(result.run_id, "test/loss")) == [0, result.best.step]
    assert not any(name.startswith("test/") for found in before for name in found["metrics"])

    on_test = reported("evaluate", "best", "--data", "test.jsonl")
    assert on_test["metrics"]["eval/loss"] == result.test["best"]["test/loss"] and on_test["rows"] == 4
    assert len(on_test["tables"]["macro_f1"]) == 4
    recorded, live = reported("compare", "base", "best"), reported("compare", "base", "best", "--data", "eval.jsonl")
    assert recorded["differences"] == live["differences"]
    loss = recorded["differences"]["loss"]
    assert loss["difference"] == pytest.approx(result.best.metrics["eval/loss"] - result.baseline["eval/loss"])
    assert loss["low"] < loss["difference"] < loss["high"] < 0
    assert "95% interval" in command("compare", before[1]["name"], result.run_id).out
    assert "eval/macro_f1" in command("evaluate", "base").out
    assert "within noise" in command("best", "--metric", "eval/macro_f1").err
    assert reported("checkpoints", "list") == before

    write_rows(lab.folder / "eval.jsonl", rows(300, 8)[1:])
    assert "has changed" in command("evaluate", "best").err
    lab.train("trainer.max_steps=1")
    assert reported("compare", result.run_id, lab.all_runs()[0].id)["rows"] == 7


def test_best_is_silent_about_a_runner_up_that_is_clearly_worse(lab):
    for steps in (1, 6):
        lab.train("checkpoint.every=0", f"trainer.max_steps={steps}")
    assert command("best").err == ""


def test_summary_gives_the_collectors_figures(lab):
    trainer = Trainer(lab.config("trainer.epochs=2", "trainer.max_steps=8", "eval.scorers=[exact_match]"))
    run_id = trainer.train().run_id
    summary = reported("summary", run_id)
    assert trainer.collector.training_summary().items() <= summary.items()
    assert summary["metrics"]["train/loss"] == trainer.collector.aggregate("loss")
    live = trainer.collector.inference_stats()
    assert summary["inference"] == {model: pytest.approx(figures) for model, figures in live.items()} != {}
    assert [(run["run_id"], run["outcome"]) for run in reported("runs")] == [(run_id, "completed")]
    for words in (["summary", run_id], ["runs"], ["checkpoints", "list"], ["checkpoints", "show", run_id]):
        assert run_id[:10] in command(*words).out


def test_sample_uses_the_runs_prompt_settings(lab, monkeypatch):
    lab.train("data.system=Name the animal.", "trainer.max_steps=1")
    greedy = ("--temperature", 0, "--max-tokens", 5)
    replies = {}
    for system in ("Name the animal.", "Another one."):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "-1"}]
        (lab.folder / "chat.json").write_text(json.dumps(messages))
        replies[system] = reported("sample", "best", "--messages", "chat.json", *greedy)
    plain = json.loads(command("--json", *greedy, "sample", "best", "--", "-1").out)
    assert plain == replies["Name the animal."] != replies["Another one."]
    monkeypatch.setattr(sys, "stdin", io.StringIO("-1\n"))
    assert reported("sample", "best", *greedy) == plain
    assert command("sample", "best").status == command("sample", "best", "Hi", "--top-p", 0).status == 2


def test_the_default_scope_is_the_experiment_run_last(lab):
    assert "no MLflow store" in command("best", "--output-dir", "nowhere").err and not (lab.folder / "nowhere").exists()
    first, second = (lab.train("trainer.max_steps=1", f"name={name}") for name in ("first", "second"))
    assert reported("best")["run_id"] == second.run_id
    assert reported("--experiment", "first", "best")["run_id"] == reported("best", "--run", first.run_id)["run_id"]
    assert "first, second" in command("best", "--experiment", "third").err


def test_init_writes_an_experiment_that_plans(lab):
    write_rows(lab.folder / "2026 [tickets].jsonl", rows(0, 40))
    assert "+experiment=data_2026_tickets" in command("init", "2026 [tickets].jsonl").out
    printed = command("plan", "+experiment=data_2026_tickets", f"model.name={lab.model}")
    assert "40 read" in printed.out and "<|im_start|>assistant\n[[" in printed.out
    assert "already" in command("init", "2026 [tickets].jsonl").err
    assert command("init", "missing.csv").status == 2


def test_init_advises_the_server_that_it_was_given_and_prints_no_password(lab):
    printed = command("init", "train.jsonl", "--name", "a", "--tracking-uri", "postgresql://me:hunter22@127.0.0.1/db")
    assert "me:***@" in printed.out and "hunter22" not in printed.out
    printed = command("init", "train.jsonl", "--name", "b", "--base-url", "http://127.0.0.1:9")
    assert (
        "base_url: http://127.0.0.1:9" in (shown := command(*advised(printed.out, "+experiment"), "--cfg", "job")).out
    )
    assert shown.status == 0


def test_init_from_a_run_whose_method_cannot_be_imported_keeps_its_keys(lab):
    run, method = lab.store.runs.create("own", None, {}), {"name": "absent.Method", "width": 3}
    (lab.folder / "config.yaml").write_text(json.dumps({"method": method}))
    lab.store.runs.store_files(run.id, [lab.folder / "config.yaml"], "")
    assert command("init", "--from", run.id, "--name", "own").status == 0
    assert "width: 3" in (lab.folder / "conf/experiment/own.yaml").read_text()


def test_a_path_in_a_flag_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert parse(["serve", "--model", "m", "--output-dir=~/runs"])[1].output_dir == "/home/ada/runs"
    assert parse(["plan", "--config-dir=~/conf"])[1].config_dir == "/home/ada/conf"
    assert parse(["sample", "best", "--messages=~/chat.json"])[1].messages == "/home/ada/chat.json"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit):
        parse([*name.split(), "--help"])
    assert f"python -m crucible_hydra {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--version", "crucible_hydra 0."),
        ("--info searchpath", "conf"),
        ("--hydra-help", "Hydra"),
        ("-c job -p lora", "rank"),
    ],
)
def test_information_flags(words, shown):
    program = [sys.executable, "-m", "crucible_hydra"]
    assert shown in subprocess.check_output([*program, *words.split()], text=True)


def test_help_and_config_errors_import_nothing_heavy():
    script = (
        "import sys; from crucible_hydra.cli.main import main; main(['lora.rank=0']);"
        "print([name for name in ('torch', 'mlflow', 'transformers', 'optuna', 'pyarrow') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_questions_to_the_store_import_neither_hydra_nor_the_methods():
    script = "import sys, crucible_hydra.cli.runs; print({'hydra', 'crucible_hydra.methods'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_text_that_the_terminal_cannot_encode_is_escaped(lab):
    write_rows(lab.folder / "train.jsonl", [{"prompt": "Who?", "completion": "Zoë"}])
    process = lab.start("plan", *lab.base, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "Zo\\xeb" in process.communicate()[0] and process.returncode == 0
