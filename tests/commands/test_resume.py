import random
import signal

import pytest

from crucible_hydra import Callback
from crucible_hydra.tracking.runs import Tag
from tests.commands.killed_run import killed
from tests.lab import command, reported, rows, wait_until, write_rows

RUN = (
    *("trainer.epochs=3", "optimizer.schedule=cosine", "optimizer.warmup_steps=2", "eval.scorers=[exact_match]"),
    *("checkpoint.keep_best=1", "model.price.train=1e6", "model.price.prefill=0", "model.price.sample=0"),
)
ENDLESS = ("trainer.epochs=500", "eval.every=1000")
seeded = random.Random(4).randint
MOMENTS = {
    "before the first checkpoint": ("training.updates:Updates._finish", 1, "after"),
    "in the second epoch": ("training.updates:Updates._finish", seeded(7, 12), "after"),
    "with a gradient but no update": ("tinker.session:Session.optim_step", seeded(5, 18), "before"),
    "before a save is sent": ("tinker.session:Session.save_checkpoint", seeded(2, 8), "before"),
    "during a save": ("checkpoints.saving:Saver.offer", seeded(2, 8), "before"),
    "before the scores": ("checkpoints.saving:Saver.add_scores", seeded(2, 8), "before"),
    "during delivery": ("tracking.checkpoint_records:CheckpointRecords.offer", seeded(2, 4), "before"),
    "during a prune, withdrawn": ("checkpoints.retention:Retention.delete_weights", seeded(1, 3), "before"),
    "during a prune, deleted": ("checkpoints.retention:Retention.delete_weights", seeded(1, 3), "after"),
    "after the last save": ("run.record:RunRecord._close_accounts", 1, "before"),
}
# One for each promise: no batch is applied twice, no save is offered early, no deleted weights stay on offer.
QUICK = ("with a gradient but no update", "during a save", "during a prune, deleted")
_unbroken = {}


@pytest.fixture
def unbroken(lab):
    if not _unbroken:
        result = lab.train(*RUN, "name=unbroken")
        metrics = ("train/loss", "train/learning_rate", "tokens/train", "epoch/loss", "eval/loss")
        _unbroken.update(
            result=result,
            adapter=lab.adapter(result.checkpoints[0].name),
            histories={metric: lab.history(result.run_id, metric) for metric in metrics},
        )
    return _unbroken


@pytest.mark.parametrize(
    "moment", [pytest.param(name, marks=[pytest.mark.peers] * (name not in QUICK)) for name in MOMENTS]
)
def test_a_killed_run_resumes_to_the_same_adapter(lab, unbroken, moment):
    assert killed(*MOMENTS[moment], *lab.base, *RUN)
    run = lab.all_runs()[0]
    held = lab.on_service(run.id)
    assert all({found.state_path, found.sampler_path} <= set(held) for found in lab.store.offered(run))

    result = reported("resume", run.id)
    assert lab.adapter(result["checkpoints"][0]["name"]) == unbroken["adapter"]
    assert (result["run_id"], result["steps"], lab.run(run.id).status) == (run.id, 18, "FINISHED")
    for metric, history in unbroken["histories"].items():
        assert lab.history(run.id, metric) == history
    expected = unbroken["result"]
    assert [(found["step"], found["metrics"]) for found in result["checkpoints"]] == [
        (found.step, found.metrics) for found in expected.checkpoints
    ]
    assert (result["mean_loss"], result["train_tokens"]) == (expected.mean_loss, expected.train_tokens)
    repeated = (
        sum((event.get("name"), event.get("phase")) == ("forward_backward", "start") for event in lab.events(run.id))
        - 18
    )
    assert result["cost_usd"] >= expected.cost_usd + 50 * repeated
    assert reported("summary", run.id)["steps"] == 18
    lab.assert_agreement(run.id)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.peers)])
def test_a_signal_saves_and_a_live_run_cannot_be_resumed(lab, number):
    process = lab.start(*lab.base, *ENDLESS)
    run_id = wait_until(lambda: lab.events(kind="step"))[0]["run_id"]
    twice = command("resume", run_id)
    assert twice.status == 1 and "still running" in twice.err

    process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == 128 + number and f"resume {run_id}" in errors and "Traceback" not in errors
    last = max(lab.history(run_id, "train/loss"))
    assert lab.run(run_id).status == "KILLED" and max(record.step for record in lab.records(run_id)) == last
    assert reported("resume", run_id, f"trainer.max_steps={last + 1}")["steps"] == last + 1


def test_a_second_signal_leaves_at_once(lab):
    # Short sleeps, because Python handles a signal that lands just before a sleep only after it.
    (lab.folder / "stuck.py").write_text(
        "import time, crucible_hydra\n"
        "class Stuck(crucible_hydra.Callback):\n"
        "    def on_step_end(self, event, control):\n"
        "        while True:\n"
        "            time.sleep(0.05)\n"
    )
    process = lab.start(*lab.base, "trainer.callbacks=[stuck.Stuck]")
    run_id = wait_until(lambda: lab.events(kind="step"))[0]["run_id"]
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert command("sync").status == 0 and lab.run(run_id).status == "KILLED"


def test_extending_a_run_records_the_change_and_explains_the_schedule(lab):
    run_id = lab.train("optimizer.schedule=linear", "data.test=test.jsonl").run_id
    assert "raise trainer.epochs" in command("resume", run_id).err
    printed = command("resume", run_id, "trainer.epochs=2")
    assert printed.status == 0 and "now spans 12 steps, not 6" in printed.err
    run = lab.run(run_id)
    assert "at step 6: trainer.epochs: 1 -> 2" in run.tags.values()
    assert lab.store.runs.config(run).trainer.epochs == 2
    assert lab.history(run_id, "train/learning_rate")[7] == pytest.approx(0.005)
    assert list(lab.history(run_id, "test/loss")) == [0, 6, 12]


def test_early_stopping_survives_a_resume(lab):
    class Stop(Callback):
        def on_step_end(self, event, control):
            if event.step == 3:
                control.stop()

    overrides = ("trainer.epochs=5", "trainer.patience=3", "checkpoint.mode=max")
    broken = lab.train(*overrides, callbacks=[Stop()])
    resumed = reported("resume", broken.run_id)
    assert (broken.steps, resumed["steps"], resumed["outcome"]) == (5, 10, "early_stopped")
    assert "raise trainer.patience" in command("resume", broken.run_id, "trainer.epochs=9").err


def test_other_settings_or_data_are_refused_with_the_difference(lab):
    run_id = lab.train().run_id
    for override, difference in [("lora.rank=4", "lora.rank: 2 -> 4"), ("model.name=a/b", "-> 'a/b'")]:
        printed = command("resume", run_id, "trainer.epochs=2", override)
        assert printed.status == 2 and difference in printed.err
    write_rows(lab.folder / "train.jsonl", rows(0, 23))
    printed = command("resume", run_id, "trainer.epochs=2")
    assert printed.status == 2 and "22-rows" in printed.err and "23-rows" in printed.err
    assert lab.run(run_id).status == "FINISHED"

    write_rows(lab.folder / "moved.jsonl", rows(0, 22))
    moved = ("data.train=moved.jsonl", "data.eval=eval.jsonl")
    assert reported("resume", run_id, "trainer.max_steps=7", "trainer.epochs=2", *moved)["steps"] == 7


def test_rerun_repeats_a_run_and_says_when_the_data_has_changed(lab):
    first = lab.train("data.system='Say \\${x} and {y}'")
    again = reported("rerun", first.run_id)
    assert again["run_id"] != first.run_id and again["final_loss"] == first.final_loss
    assert lab.run(again["run_id"]).params["data.system"] == "Say ${x} and {y}"
    write_rows(lab.folder / "train.jsonl", rows(0, 23))
    printed = command("rerun", first.run_id, "lora=small", "trainer.max_steps=1")
    assert printed.status == 0 and "training data has changed" in printed.err
    assert lab.all_runs()[0].params["lora.rank"] == "4"


def test_init_from_starts_at_the_parent_and_inherits_its_settings(lab):
    parent = lab.train("data.system=Name it.", "lora.train_mlp=false").best
    own = ("service=tinker", "data.train=train.jsonl", "data.eval=eval.jsonl", "trainer.max_steps=1")
    for source in (parent.name, parent.state_path):
        child = reported(*own, f"trainer.init_from={source}")
        run = lab.run(child["run_id"])
        assert child["baseline"]["eval/loss"] == parent.metrics["eval/loss"]
        assert run.tags[Tag.PARENT_CHECKPOINT] == parent.name
        inherited = [run.params[key] for key in ("model.name", "lora.rank", "lora.train_mlp", "data.system")]
        assert inherited == [lab.model, "2", "false", "Name it."]

    elsewhere = reported(*own, f"trainer.init_from={parent.state_path}", "output_dir=other", "data.system=Name it.")
    assert elsewhere["baseline"]["eval/loss"] == parent.metrics["eval/loss"]
    assert "which has 2" in command(*own, f"trainer.init_from={parent.name}", "lora.rank=8").err
    assert "sampler" in command(*own, f"trainer.init_from={parent.sampler_path}").err
    assert "another service" in command(*own, f"trainer.init_from={parent.name}", "service=local").err


def test_the_config_that_began_a_run_resumes_it_though_best_has_changed(lab):
    parent = lab.train("lora.train_mlp=false").best
    child = lab.train("trainer.init_from=best")
    resumed = lab.train("trainer.init_from=best", "trainer.epochs=2", resume=child.run_id)
    assert resumed.steps == 12 and lab.store.runs.config(lab.run(child.run_id)).trainer.init_from == parent.name
    assert "other settings" in command("resume", child.run_id, f"trainer.init_from={resumed.best.name}").err
    for verb in ("resume", "rerun"):
        printed = command(verb, child.run_id, "trainer.epochs=3", "sweep.budget_usd=1")
        assert printed.status == 2 and "trainer.budget_usd" in printed.err


def test_a_stored_address_is_refused_until_the_user_gives_it(lab, monkeypatch):
    result = lab.train()
    monkeypatch.setenv("TINKER_BASE_URL", "http://127.0.0.1:9")
    for words in (
        ("resume", result.run_id, "trainer.epochs=2"),
        ("rerun", result.run_id),
        ("sample", "best", "Hi"),
        ("sample", "base", "Hi"),
        ("evaluate", "best"),
        ("checkpoints", "delete", result.best.name),
    ):
        printed = command(*words)
        assert printed.status == 2 and f"names the server {lab.service.base_url}" in printed.err, words
    assert command("sample", "best", "Hi", "--max-tokens", 2, "--base-url", lab.service.base_url).status == 0
    given = f"service.base_url={lab.service.base_url}"
    assert command("resume", result.run_id, "trainer.epochs=2", given).status == 0
    lab.assert_agreement(result.run_id)
