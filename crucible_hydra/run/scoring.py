"""Scoring saved weights in a session of their own, and `data.test` on a winner."""

from dataclasses import dataclass

from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.results import Evaluation
from crucible_hydra.evaluation.stored import store_examples
from crucible_hydra.methods.method import Method
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import mlflow_key
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Run, Runs, Tag


def score_weights(
    client: Client, config: Config, evaluator: Evaluator, weights: Checkpoint | Weights, budget: Budget
) -> Evaluation:
    """An untuned model is evaluated through a new adapter that changes nothing."""
    checkpoint = weights.checkpoint if isinstance(weights, Weights) else weights
    state_path, metadata = weights.state_path, {TRAINED_LOGPROBS_ONLY: "1"}
    lora = config.lora if evaluator.pass_usage or state_path else None  # Not every model can be trained.
    with Session(client, config.model.name, lora, state_path=state_path, user_metadata=metadata) as session:
        return evaluator.evaluate(session, budget, weights.sampler_path, checkpoint.step if checkpoint else 0)


def stored_metrics(runs: Runs, run: Run, prefix: str, step: int) -> dict[str, float]:
    histories = {name: runs.history(run, name) for name in run.metrics if name.startswith(prefix)}
    return {name: values[step] for name, values in histories.items() if step in values}


@dataclass
class TestScores:
    """What a run or a sweep has scored on `data.test`. Picking a winner flatters it, so each is scored only once."""

    __test__ = False  # Not a test case, whatever pytest makes of the name.
    base: dict[str, float]
    """The scores of the weights that training started from."""
    winner: dict[str, float]
    winner_name: str | None

    @classmethod
    def stored(cls, runs: Runs, run: Run) -> "TestScores":
        name, _, step = run.tags.get(Tag.TESTED, "").partition(" ")
        winner = stored_metrics(runs, run, "test/", int(step)) if step else {}
        return cls(stored_metrics(runs, run, "test/", 0), winner, name or None)

    def complete(self, client: Client, method: Method, winner: Checkpoint, recorder: Recorder, budget: Budget) -> bool:
        """Score what is missing. Returns False, having sent nothing, if the budget does not cover that."""
        assert method.test
        missing: list[Checkpoint | None] = [] if self.base else [None]
        missing += [winner] if self.winner_name != winner.name else []
        if missing and not budget.reserve(sum(method.test.once().values(), Usage()) + method.test.usage * len(missing)):
            return False
        for checkpoint in missing:
            weights = checkpoint or method.setup.start
            evaluation = score_weights(client, method.config, method.test, weights, budget)
            step, scores = checkpoint.step if checkpoint else 0, evaluation.named("test")
            record = recorder.metrics(step, scores)
            store_examples(recorder, "test", step, evaluation)
            scores = {mlflow_key(name): value for name, value in scores.items()}
            if checkpoint:
                self.winner, self.winner_name = scores, checkpoint.name
                recorder.test_scores(checkpoint.name, record)
                recorder.describe({Tag.TESTED: f"{checkpoint.name} {step}"})
            else:
                self.base = scores
        return True
