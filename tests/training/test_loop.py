import math
import threading
import time
from concurrent.futures import Future

import pytest

from crucible_hydra import Callback, CheckpointError, ConfigError, ServiceError, Trainer, load_config
from crucible_hydra.errors import DivergedError
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.events import StepEnded
from crucible_hydra.methods import sft
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.learner import QueuedStep, StepResult
from crucible_hydra.training.schedule import Schedule
from tests.lab import reported, rows, wait_until

KEEP_ALL = "checkpoint.keep_best=99"


def length(answer, reference):
    return len(answer)


def constant(answer, reference):
    return 1.0


class At(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, event, control):
        if event.step == self.step:
            self.act(control)


def test_lookahead_changes_no_result(lab):
    lockstep, ahead = (lab.train("trainer.epochs=2", f"trainer.lookahead={steps}", KEEP_ALL) for steps in (0, 5))
    for metric in ("train/loss", "train/grad_norm", "eval/loss", "epoch/loss", "tokens/train"):
        assert lab.history(lockstep.run_id, metric) == lab.history(ahead.run_id, metric)
    assert list(lab.history(ahead.run_id, "eval/loss")) == [0, 2, 4, 6, 8, 10, 12]
    assert lab.adapter(lockstep.checkpoints[2].name) == lab.adapter(ahead.checkpoints[2].name)


def test_a_checkpoint_holds_exactly_its_step(lab):
    result = lab.train(KEEP_ALL, "trainer.lookahead=4")
    logged = lab.history(result.run_id, "eval/loss")
    assert [checkpoint.step for checkpoint in result.checkpoints] == [6, 4, 2]
    for checkpoint in result.checkpoints:
        again = reported("evaluate", checkpoint.name)["metrics"]["eval/loss"]
        assert again == logged[checkpoint.step] == checkpoint.metrics["eval/loss"]
    assert reported("evaluate", "base")["metrics"]["eval/loss"] == logged[0]
    assert lab.adapter(result.checkpoints[1].name) == lab.adapter(lab.train("trainer.max_steps=4").best.name)


def test_the_step_loss_is_the_mean_per_trained_token(lab):
    result = lab.train("data.eval=train.jsonl", "data.overlap=keep", "trainer.batch_size=22")
    assert result.final_loss == pytest.approx(result.baseline["eval/loss"], rel=1e-6)


def test_the_result_and_the_epochs(lab):
    result = lab.train("trainer.epochs=3", "trainer.max_steps=14", "eval.every=5", "checkpoint.every=0")
    losses = list(lab.history(result.run_id, "train/loss").values())
    assert (result.steps, result.epochs, result.final_loss) == (14, 3, losses[-1])
    assert result.mean_loss == pytest.approx(sum(losses) / 14)
    assert lab.history(result.run_id, "epoch/loss") == pytest.approx(
        {6: sum(losses[:6]) / 6, 12: sum(losses[6:12]) / 6}
    )
    assert list(lab.history(result.run_id, "eval/loss")) == [0, 5, 10, 14]
    assert [checkpoint.step for checkpoint in result.checkpoints] == [14]
    tokens = lab.history(result.run_id, "tokens/train")
    assert tokens[12] == 2 * tokens[6]
    assert result.cost_usd is None and lab.history(result.run_id, "cost/usd") == {}


def test_later_steps_are_queued_before_a_result_is_used(lab):
    result = lab.train("trainer.lookahead=3", "trainer.epochs=2")
    losses = list(lab.history(result.run_id, "train/loss").values())
    by_epoch = [event["loss"] for event in lab.events(result.run_id) if event["type"] == "epoch"]
    assert by_epoch == pytest.approx([sum(losses[:6]) / 6, sum(losses[6:]) / 6])
    queued, seen = 0, {}
    for event in lab.events(result.run_id):
        queued += (event.get("name"), event.get("phase")) == ("optim_step", "start")
        if event["type"] == "step":
            seen[event["step"]] = queued
    assert seen == {step: min(step + 3, 12) for step in range(1, 13)}


@pytest.mark.parametrize("lookahead", [0, 2])
def test_requests_land_at_the_step_plus_lookahead(lab, lookahead):
    callbacks = [At(1, lambda control: control.save_checkpoint("mine")), At(5, lambda control: control.stop())]
    result = lab.train("trainer.epochs=2", f"trainer.lookahead={lookahead}", callbacks=callbacks)
    named = next(checkpoint for checkpoint in result.checkpoints if checkpoint.name.endswith("-mine"))
    assert (result.outcome, result.steps, result.checkpoints[0].step) == ("stopped", 5 + lookahead, 5 + lookahead)
    assert (named.step, named.pinned) == (1 + lookahead, True)
    assert named.metrics["eval/loss"] == lab.history(result.run_id, "eval/loss")[named.step]
    lab.assert_agreement(result.run_id)


def test_a_save_asked_for_at_the_last_step_is_made(lab):
    result = lab.train(callbacks=[At(6, lambda control: control.save_checkpoint("end"))])
    assert {checkpoint.name.partition("-")[2] for checkpoint in result.checkpoints} >= {"end", "000006"}


@pytest.mark.parametrize("delay", [0, 0.05])
def test_a_stop_decided_from_a_scorer_lands_at_the_next_evaluation(lab, delay):
    def flat(answer, reference):
        time.sleep(delay)
        return 1.0

    overrides = ("trainer.epochs=5", "eval.every=4", "trainer.patience=1", "checkpoint.mode=max")
    result = lab.train(*overrides, "checkpoint.metric=eval/flat", scorers=[flat])
    assert (result.outcome, result.steps, result.best.step) == ("early_stopped", 12, 4)


def test_patience_on_the_loss_keeps_the_best(lab):
    result = lab.train("trainer.epochs=5", "trainer.patience=2", "checkpoint.mode=max", "trainer.lookahead=1")
    assert (result.outcome, result.steps, result.best.step) == ("early_stopped", 7, 2)
    assert lab.run(result.run_id).status == "FINISHED"


def test_generation_does_not_hold_up_training_and_retention_waits_for_it(lab):
    trained = threading.Event()

    def blocked(answer, reference):
        assert trained.wait(60)
        return 1.0

    def release(event):
        if isinstance(event, StepEnded) and event.step == 6:
            run_id = event.run_id
            threading.Thread(target=lambda: (wait_until(lambda: len(offered(run_id)) == 3), trained.set())).start()

    def offered(run_id):
        return [record for record in lab.records(run_id) if record.state == "offered" and record.awaits_scores]

    overrides = ("checkpoint.keep_best=1", "checkpoint.metric=eval/blocked", "checkpoint.mode=max")
    result = lab.train(*overrides, scorers=[blocked], subscribers=[release])
    assert [(checkpoint.step, checkpoint.metrics["eval/blocked"]) for checkpoint in result.checkpoints] == [
        (6, 1),
        (2, 1),
    ]


def test_callbacks_hear_everything_in_order(lab):
    heard = []

    class Listener(Callback):
        def on_step_end(self, event, control):
            heard.append(("step", event.step))
            assert event.grad_norm > 0 and event.seconds >= 0 and event.hooks["norm"]["global"] == event.grad_norm

        def on_epoch_end(self, event, control):
            heard.append(("epoch", event.epoch))

        def on_evaluation(self, event, control):
            heard.append(("evaluation", event.step))
            assert {"eval/loss", "eval/length"} <= set(event.metrics)

        def on_checkpoint(self, event, control):
            heard.append(("checkpoint", event.step))

    overrides = ("eval.every=3", "trainer.lookahead=0", "trainer.gradient_hooks=[norm,flow]")
    result = lab.train(*overrides, callbacks=[Listener()], scorers=[length])
    assert heard == [
        *[("step", 1), ("step", 2), ("step", 3), ("checkpoint", 3), ("evaluation", 0)],
        *[("step", 4), ("step", 5), ("step", 6), ("epoch", 1), ("checkpoint", 6), ("evaluation", 3), ("evaluation", 6)],
    ]
    events = lab.events(result.run_id)
    kinds = {
        "session_started",
        "session_ended",
        "operation",
        "step",
        "epoch",
        "evaluation",
        "sampler_created",
        "sample",
    }
    assert {event["type"] for event in events} == kinds | {"checkpoint", "scoring"}
    assert all(event["run_id"] == result.run_id and event["status"] and event["timestamp"] for event in events)
    assert len(lab.history(result.run_id, "grad/norm/global")) == 6
    assert "gradient_flow.png" in lab.store.runs.artifacts(result.run_id, "")
    examples = stored_examples(lab.store.runs, result.run_id, 0)
    assert [example.scores["length"] for example in examples] == [len(example.answer.strip()) for example in examples]
    assert lab.history(result.run_id, "eval/cut_off")[0] == sum(example.cut_off for example in examples) == 8


def test_another_thread_saves_and_stops_a_run_on_rows_in_memory(lab):
    found = [{"input": row["prompt"], "output": row["completion"]} for row in rows(0, 20)]
    trainer = Trainer(lab.config("data.train=null", "trainer.epochs=9999", "eval.every=0"), rows=found)
    saved = Future()

    def steer():
        wait_until(lambda: trainer.metrics().get("step", 0) >= 2)
        saved.set_result(trainer.save_checkpoint("by-hand").result())
        trainer.stop()

    threading.Thread(target=steer).start()
    result = trainer.train()
    assert result.outcome == "stopped" and 2 <= saved.result().step <= result.steps
    assert trainer.metrics()["train/loss"] == result.final_loss
    assert trainer.collector.training_summary()["steps"] == result.steps
    with pytest.raises(CheckpointError, match="has ended"):
        trainer.save_checkpoint("late")
    with pytest.raises(ConfigError, match="runs once"):
        trainer.train()


@pytest.mark.parametrize("name", ["../up", "000004", "", "a b"])
def test_a_bad_checkpoint_name_is_refused(lab, name):
    with pytest.raises(CheckpointError, match="cannot name a checkpoint"):
        Trainer(lab.config()).save_checkpoint(name)


def test_a_loss_that_is_not_finite_discards_later_work(lab, monkeypatch):
    real, calls = sft.CrossEntropy.queue, iter(range(1, 99))

    def queue(*found):
        queued = real(*found)
        return QueuedStep(queued.usage, lambda: StepResult(math.nan)) if next(calls) == 3 else queued

    monkeypatch.setattr(sft.CrossEntropy, "queue", queue)
    with pytest.raises(DivergedError, match="nan at step 3"):
        lab.train("trainer.lookahead=3", scorers=[constant])
    (run,) = lab.all_runs()
    assert run.status == "FAILED" and list(lab.history(run.id, "train/loss")) == [1, 2]
    assert [(record.step, record.metrics["eval/constant"]) for record in lab.records(run.id)] == [(2, 1.0)]
    lab.assert_agreement(run.id)


def test_a_real_divergence_fails_the_run(lab):
    with pytest.raises(DivergedError):
        lab.train("optimizer.learning_rate=1e30")
    assert lab.all_runs()[0].status == "FAILED"


def test_a_failed_step_offers_nothing_later_and_the_run_resumes(lab, monkeypatch):
    real, calls = Session.forward_backward, iter(range(1, 99))
    with monkeypatch.context() as patch:
        patch.setattr(Session, "forward_backward", lambda *found: real(*found, *["unknown"] * (next(calls) == 4)))
        with pytest.raises(ServiceError) as raised:
            lab.train("trainer.lookahead=3")
    (run,) = lab.all_runs()
    assert f"resume {run.id}" in raised.value.__notes__[-1]
    assert run.status == "FAILED" and [record.step for record in lab.store.offered(run)] == [2]
    assert reported("resume", run.id)["final_loss"] == lab.train().final_loss
    lab.assert_agreement(run.id)


def test_with_no_held_out_data_the_latest_is_best(lab):
    overrides = ("data.eval=null", "data.eval_fraction=0")
    assert lab.train(*overrides).best.step == reported("best")["step"] == 6
    for needs_it in ("trainer.patience=1", "eval.scorers=[exact_match]"):
        with pytest.raises(ConfigError, match="needs held-out data"):
            lab.train(*overrides, needs_it)


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(name, factors):
    config = load_config(f"optimizer.schedule={name}", "optimizer.warmup_steps=2", "optimizer.learning_rate=2")
    rates = [Schedule(config, 6).adam_params(step).learning_rate for step in range(1, 7)]
    assert rates == pytest.approx([2 * factor for factor in factors], abs=1e-5)
