import json
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from crucible_hydra.methods.rl.batches import Batch, State
from crucible_hydra.methods.rl.episodes import Episode, Turn
from crucible_hydra.methods.rl.losses import PolicyLoss
from crucible_hydra.methods.rl.traces import advantages_of, penalize_drift, traces_of
from crucible_hydra.spending.budget import Budget
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import LossOutput, SampledSequence


def episode(*turns):
    played = [
        Turn(prompt, SampledSequence(own, [-token / 100 for token in own], "stop"), None) for prompt, own in turns
    ]
    return Episode(None, played, None)


def test_only_sampled_tokens_carry_an_advantage_and_a_side_chat_does_not_break_the_sequence():
    side, joined = traces_of(episode(([1, 2], [3]), ([1, 9], [7]), ([1, 2, 3, 4], [5, 6])), 0.5)
    datum = joined.datum(logprobs=joined.logprobs, advantages=joined.advantages)
    assert (datum.tokens.tolist(), datum.loss_inputs["target_tokens"].tolist()) == ([1, 2, 3, 4, 5], [2, 3, 4, 5, 6])
    assert datum.loss_inputs["advantages"].tolist() == [0, 0.5, 0, 0.5, 0.5]
    assert datum.loss_inputs["logprobs"].tolist() == pytest.approx([0, -0.03, 0, -0.05, -0.06])
    assert penalize_drift([joined, side], [np.array([1.0, 1, 1]), np.array([5.0])], 0.1) == 2
    assert (joined.advantages, side.advantages) == (pytest.approx([0.6] * 3), pytest.approx([0.2]))


def test_advantages_are_centred_or_standardized_as_in_trl():
    import torch
    from trl.trainer.utils import nanstd

    assert advantages_of([1, 0, None, 2]) == [0, -1, None, 1]
    assert advantages_of([0.1, 0.1, 0.1, None], standardized=True) == [0, 0, 0, None]
    rewards = torch.tensor([1, 0, torch.nan, 0.25])
    expected = (rewards - rewards.nanmean()) / (nanstd(rewards) + 1e-4)
    assert advantages_of([1, 0, 0.25], standardized=True) == pytest.approx(expected[[0, 1, 3]].tolist())


class Service:
    """The local service's own loss functions, on log-probabilities that are the parameters."""

    def __init__(self, logprobs):
        self.logprobs = logprobs

    def forward(self, data):
        return resolved(LossOutput([{"logprobs": row.detach().numpy()} for row in self.logprobs], {}))

    def forward_backward(self, data, name="cross_entropy", config=None):
        import torch

        from crucible_hydra.local.engine.losses import make_loss

        for datum, row in zip(data, self.logprobs, strict=True):
            inputs = {key: torch.from_numpy(value) for key, value in datum.loss_inputs.items()}
            make_loss(name, config or {})(row, inputs).sum().backward()
        return self.forward(data)


@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        (PolicyLoss(), {"loss_type": "dapo", "epsilon_low": 1, "epsilon_high": 1e9}),
        (PolicyLoss("ppo", 0.8, 1.28), {"loss_type": "dapo", "epsilon_low": 0.2, "epsilon_high": 0.28}),
        (PolicyLoss("cispo", 0, 1.2), {"loss_type": "cispo", "epsilon_low": 1, "epsilon_high": 1.2}),
        (
            PolicyLoss("gspo", 0.9, 1.1),
            {"loss_type": "grpo", "epsilon_low": 0.1, "epsilon_high": 0.1, "importance_sampling_level": "sequence"},
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_loss_and_its_gradient_are_those_of_trl(loss, theirs):
    """TRL takes the mean where the service sums: over tokens, or for GSPO over sequences."""
    import torch
    from trl import GRPOTrainer

    random = np.random.default_rng(0)
    advantages = random.normal(size=12).astype(np.float32)
    # Two turns, with a tool's result of varying length between them.
    turns = [(([1], [20, 30]), ([1, 20, 30, *[2] * gap], [40] * (5 - gap))) for gap in [1, 2, 3] * 4]
    traces = [trace for pair, x in zip(turns, advantages, strict=True) for trace in traces_of(episode(*pair), x)]
    mask, sampled = (
        torch.tensor(np.stack([trace.datum(x=trace.logprobs if real else 1.0).loss_inputs["x"] for trace in traces]))
        for real in (False, True)
    )
    own = (sampled + torch.tensor(random.normal(0, 0.3, sampled.shape), dtype=torch.float32)).requires_grad_()
    figures = loss.figures(traces, loss.queue(Service(own), Budget(), traces).result())

    logprobs = own.detach().clone().requires_grad_()
    settings = {"importance_sampling_level": "token", "beta": 0.0, "top_entropy_quantile": 1.0, "use_vllm": False}
    settings |= {"off_policy_mask_threshold": None, "_entropy_bonus_enabled": False, "aux_loss_enabled": False}
    trainer = MagicMock(**settings | theirs, current_gradient_accumulation_steps=1)
    trainer.args, trainer._metrics = (
        MagicMock(delta=None, steps_per_generation=1),
        defaultdict(lambda: defaultdict(list)),
    )
    trainer.accelerator = SimpleNamespace(num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x)
    trainer._get_per_token_logps_and_entropies.return_value = logprobs, torch.zeros_like(mask), None
    prompts, whole = torch.ones(len(traces), 1), torch.ones_like(mask)
    inputs = {"prompt_ids": prompts, "prompt_mask": prompts, "completion_ids": whole, "completion_mask": whole}
    inputs |= {"tool_mask": mask, "old_per_token_logps": sampled, "num_items_in_batch": mask.sum()}
    expected = GRPOTrainer._compute_loss(trainer, None, inputs | {"advantages": torch.from_numpy(advantages)})
    expected.backward()

    count = len(traces) if loss.name == "gspo" else mask.sum()
    assert figures["loss"] == pytest.approx(expected.item(), abs=1e-6) and 0 < figures.get("clipped", 0.5) < 1
    assert torch.allclose(own.grad / count, logprobs.grad, atol=1e-7) and own.grad.any()


def test_a_batch_is_stored_as_arrays_and_one_of_the_last_release_still_opens():
    traces = traces_of(episode(([1, 2], [3]), ([1, 9, 9], [7, 8])), 0.5)
    lists = [{name: values.tolist() for name, values in list(vars(trace).items())[:4]} for trace in traces]
    fields = {"metrics": {"reward": 0.25}, "shown": [{"answer": "é"}]}
    earlier = json.dumps({"format": 1, "step": 3, "traces": lists, **fields})
    for stored in (earlier, State(0, 3, Batch(traces, **fields)).dump()):
        state = State.load(stored)
        assert (state.step, state.batch.metrics, state.batch.shown) == (3, *fields.values())
        assert [
            {name: values.tolist() for name, values in list(vars(t).items())[:4]} for t in state.batch.traces
        ] == lists
    for trace in traces:
        trace.top_tokens = np.arange(3 * len(trace.sampled)).reshape(-1, 3)
    assert State.load(State(0, 3, Batch(traces, **fields)).dump()).batch.traces[1].top_tokens.tolist() == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    for state in (State(7), State(7, 3, Batch([], {}, [], "no cause"))):
        assert State.load(state.dump()) == state
