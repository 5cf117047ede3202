"""A method that exists only in this file gets plans, budgets, resumes and sweeps from the shared loop."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest

from crucible_hydra import Datum
from crucible_hydra.config.fields import Adjustable, Count
from crucible_hydra.config.method import MethodConfig
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.methods.method import Method
from crucible_hydra.spending.prices import Usage
from crucible_hydra.training.learner import Learner, QueuedStep, StepResult
from tests.lab import command, reported

TOY = (f"method.name={__name__}.Opening", "checkpoint.metric=eval/likelihood", "model.price.train=1e6")
LENGTH = 6
breaking_steps = set()


def opening(split, row):
    tokens = split.examples(row)[0].tokens[-LENGTH - 1 :]
    return Datum(tokens[:-1], {"target_tokens": tokens[1:].astype(np.int64), "weights": np.ones(LENGTH, np.float32)})


class Likelihood(Evaluator):
    pass_metrics = ("likelihood",)
    pass_usage = property(lambda self: Usage(eval=LENGTH * len(self.split)))

    def queue_pass(self, session, budget):
        budget.charge(self.pass_usage)
        output = session.forward([opening(self.split, row) for row in range(len(self.split))])

        def finish():
            values = [float(found["logprobs"].sum()) for found in output.result().outputs]
            rows = [replace(blank, scores={"likelihood": x}) for blank, x in zip(self.blanks, values, strict=True)]
            return Evaluation({"likelihood": float(np.mean(values))}, rows)

        return finish


class Skipping(Learner):
    """Has nothing to learn at every third step."""

    def __init__(self, method, session, budget):
        self.method, self.session, self.budget = method, session, budget

    def usage(self, step):
        return self.method.usage(step)

    def queue(self, step):
        if step in breaking_steps:
            raise RuntimeError("the method broke")
        if step % self.method.config.method.skip_every == 0:
            return QueuedStep(Usage(), lambda: StepResult(None, {"skipped": 1}))
        self.budget.charge(self.usage(step))
        data = [opening(self.method.data.train, row) for row in self.method.batches.rows(step)]
        output = self.session.forward_backward(data)
        return QueuedStep(self.usage(step), lambda: StepResult(output.result().metrics["loss:sum"], {"skipped": 0}))


class OpeningConfig(MethodConfig):
    skip_every: Count = 3
    note: Adjustable[str] = ""


class Opening(Method):
    config_class = OpeningConfig
    directions: ClassVar = {"likelihood": "max"}

    @classmethod
    def evaluator(cls, setup, split):
        return Likelihood(setup, split)

    def usage(self, step):
        return Usage(train=LENGTH * len(self.batches.rows(step)))

    def open(self, session, budget, state):
        return Skipping(self, session, budget)


def test_it_plans_trains_ranks_and_compares(lab):
    plan, result = reported("plan", *lab.base, *TOY), lab.train(*TOY)
    assert (plan["train_tokens"], plan["eval_tokens"]) == (22 * LENGTH, 4 * 8 * LENGTH)
    assert (result.train_tokens, result.cost_usd) == (16 * LENGTH, (16 + 4 * 8) * LENGTH)
    assert lab.history(result.run_id, "tokens/eval")[6] == plan["eval_tokens"]
    assert list(lab.history(result.run_id, "train/loss")) == [1, 2, 4, 5]
    assert sum(event.get("name") == "optim_step" and event["phase"] == "start" for event in lab.events()) == 4
    curve = lab.history(result.run_id, "eval/likelihood")
    assert (
        reported("best", "--metric", "eval/likelihood")["metrics"]["eval/likelihood"] == max(curve.values()) > curve[0]
    )
    assert reported("evaluate", "best")["metrics"] == {"eval/likelihood": max(curve.values())}
    assert reported("compare", "base", "best")["differences"]["likelihood"]["difference"] > 0
    assert reported("summary", result.run_id)["steps"] == 6


def test_an_error_while_queueing_keeps_the_steps_before_it_and_the_run_resumes(lab, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the method broke"):
        patch.setitem(globals(), "breaking_steps", {4})
        lab.train(*TOY, "trainer.lookahead=4")
    (run,) = lab.all_runs()
    assert sorted(found.step for found in lab.store.offered(run)) == [2, 3]
    resumed, unbroken = reported("resume", run.id, "method.note=mended"), lab.train(*TOY)
    assert (resumed["mean_loss"], resumed["train_tokens"]) == (unbroken.mean_loss, unbroken.train_tokens)
    assert lab.adapter(resumed["checkpoints"][0]["name"]) == lab.adapter(unbroken.checkpoints[0].name)


def test_it_sweeps_in_its_own_direction(lab):
    report = reported("-m", *lab.base, *TOY, "trainer.max_steps=2", "optimizer.learning_rate=1e-6,1e-2")
    assert report["winner"]["value"] == max(trial["value"] for trial in report["trials"])
    assert float(report["winner"]["settings"]["optimizer.learning_rate"]) == 1e-2


def test_something_that_is_no_method_is_refused(lab):
    printed = command("plan", *lab.base, "method.name=json.loads")
    assert printed.status == 2 and "is not a training method" in printed.err
