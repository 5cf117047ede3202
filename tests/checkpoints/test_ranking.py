"""What ranks a run when the user has not said."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from crucible_hydra import Checkpoint, load_config
from crucible_hydra.checkpoints.ranking import lack_of_gain, rank
from crucible_hydra.cli.reports import show_result
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.tracking.criterion import Criterion
from crucible_hydra.training.steering import EarlyStopping
from tests.lab import command, reported

LOSS = Criterion("eval/loss", "min")
MATCH = Criterion("eval/exact_match", "max", LOSS)


def scored(step, match, loss):
    texts = dict.fromkeys(("experiment", "run_id", "base_model", "service", "state_path", "sampler_path"), "")
    return Checkpoint(name=str(step), step=step, metrics={"eval/exact_match": match, "eval/loss": loss}, **texts)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, LOSS),
        ({"eval.scorers": ["mine.scorer", "exact_match", "macro_f1"]}, MATCH),
        ({"eval.scorers": ["exact_match"], "checkpoint.metric": "eval/loss"}, LOSS),
        ({"eval.scorers": ["exact_match"], "checkpoint.mode": "min"}, LOSS),
        ({"method.name": "rl"}, Criterion("eval/reward", "max")),
    ],
)
def test_the_first_built_in_scorer_ranks(values, expected):
    assert criterion_of(load_config().with_values(values)) == expected


def test_checkpoints_patience_and_optuna_agree_on_the_order():
    found = [scored(1, 0.125, 0.1), scored(2, 0.219, 9.0), scored(3, 0.219, 0.5), scored(4, 0.219, 0.501)]
    assert [one.step for one in rank(found, MATCH)] == [3, 4, 2, 1]
    assert sorted(found, key=lambda one: -MATCH.scalar(one.metrics)) == rank(found, MATCH)
    patience = EarlyStopping(1, MATCH)
    assert [patience.wants_stop(one.step, one.metrics) for one in found] == [False, False, False, True]


def test_a_run_is_ranked_by_its_scorer_and_resumes_with_the_same_patience(lab):
    """The tiny model never matches, so only the loss can tell its steps apart."""
    result = lab.train("eval.scorers=[exact_match]", "trainer.patience=1", "checkpoint=best_only")
    assert (result.outcome, result.best.step, result.best.metrics["eval/exact_match"]) == ("completed", 6, 0)
    assert lab.run(result.run_id).objective == MATCH and reported("best")["name"] == result.best.name
    assert reported("resume", result.run_id, "trainer.epochs=2", "trainer.max_steps=8")["steps"] == 8


def test_pass_at_k_can_rank_once_there_are_that_many_samples(lab):
    plan = ("plan", *lab.base, "eval.scorers=[exact_match]", "checkpoint.metric=eval/exact_match/pass_at_4")
    assert [command(*plan, *more).status for more in ([], ["eval.samples=4"])] == [2, 0]


def test_a_run_that_gained_nothing_says_so(lab, capsys):
    printed = command(*lab.base, "checkpoint.mode=max", "trainer.max_steps=2")
    assert "made the model worse: eval/loss was" in printed.out and "Best checkpoint" not in printed.out
    assert "made the model worse" in command("best").err

    start = scored(0, 0.5, 1.0)
    assert lack_of_gain(scored(1, 0.5, 0.9), MATCH, start.metrics) is None
    assert "changed nothing" in lack_of_gain(replace(start, step=1), MATCH, start.metrics)
    assert "exact_match was 0.5" in lack_of_gain(scored(1, 0.4, 0.1), MATCH, start.metrics)
    idle = SimpleNamespace(steps=3, train_tokens=0, cost_usd=0, outcome="completed", best=start)
    show_result(idle, lab.config())
    assert "No update was sent" in (out := capsys.readouterr().out) and "Best checkpoint" not in out
