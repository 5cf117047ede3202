"""Our advantages and training data beside tinker-cookbook's, on the same episodes."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from crucible_hydra.methods.rl.episodes import Episode, Turn
from crucible_hydra.methods.rl.traces import advantages_of, penalize_drift, traces_of
from crucible_hydra.tinker.values import SampledSequence

pytestmark = pytest.mark.peers


def random_turns(draw):
    """A turn's prompt usually continues the last one, and sometimes rewrites it."""
    turns, history = [], []
    for _ in range(draw.randint(1, 4)):
        prompt = (history if draw.random() < 0.7 else []) + draw.choices(range(50), k=draw.randint(1, 5))
        answer = draw.choices(range(50), k=draw.randint(1, 5))
        turns.append(Turn(prompt, SampledSequence(answer, [-draw.random() - 0.01 for _ in answer], "stop"), None))
        history = prompt + answer
    return turns


def reference_logprobs(tokens):
    return np.array([np.nan, *(-token / 25 for token in tokens[1:])], np.float32)


@pytest.mark.parametrize("kl_coef", [0, 0.2])
def test_the_data_equal_the_cookbooks(kl_coef, monkeypatch):
    import tinker
    from tinker_cookbook.completers import TokensWithLogprobs
    from tinker_cookbook.rl import metrics
    from tinker_cookbook.rl.data_processing import assemble_training_data, compute_advantages
    from tinker_cookbook.rl.types import Trajectory, TrajectoryGroup, Transition

    def trajectory(turns):
        steps = [
            Transition(
                tinker.ModelInput.from_ints(t.prompt), TokensWithLogprobs(t.answer.tokens, t.answer.logprobs), 0, False
            )
            for t in turns
        ]
        return Trajectory(steps, tinker.ModelInput.empty())

    async def scored(_, sequences):
        return [reference_logprobs(sequence.to_ints()).tolist() for sequence in sequences], SimpleNamespace()

    draw = random.Random(0)
    groups = [([random_turns(draw) for _ in range(4)], [draw.random() for _ in range(4)]) for _ in range(25)]
    their_groups = [TrajectoryGroup(list(map(trajectory, played)), rewards, [{}] * 4) for played, rewards in groups]
    theirs, _ = assemble_training_data(their_groups, compute_advantages(their_groups))
    traces = [
        trace
        for played, rewards in groups
        for turns, advantage in zip(played, advantages_of(rewards), strict=True)
        for trace in traces_of(Episode(None, turns, None), advantage)
    ]
    if kl_coef:
        monkeypatch.setattr(metrics, "score_sequences", scored)
        asyncio.run(metrics.incorporate_kl_penalty(theirs, None, kl_coef, 0))
        drifts = [trace.logprobs - trace.at_sampled(reference_logprobs(trace.tokens)[1:]) for trace in traces]
        penalize_drift(traces, drifts, kl_coef)

    assert len(traces) == len(theirs) > 100
    data = [trace.datum(logprobs=trace.logprobs, advantages=trace.advantages) for trace in traces]
    # Within an episode, ours come shortest first.
    data.sort(key=lambda datum: datum.loss_inputs["logprobs"].tolist())
    theirs.sort(key=lambda datum: datum.loss_fn_inputs["logprobs"].to_numpy().astype(np.float32).tolist())
    for ours, expected in zip(data, theirs, strict=True):
        assert ours.tokens.tolist() == expected.model_input.to_ints()
        for name, values in ours.loss_inputs.items():
            np.testing.assert_allclose(values, expected.loss_fn_inputs[name].to_numpy(), atol=1e-6)
