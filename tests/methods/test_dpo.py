import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from crucible_hydra import Config
from crucible_hydra.methods.dpo import DpoConfig, Preferences
from crucible_hydra.methods.two_pass import Scores
from crucible_hydra.tinker.http.session import HttpSession
from tests.commands.killed_run import killed
from tests.lab import ANIMALS, command, reported, rows, write_rows

DPO = ("method=dpo", "model.price.train=1e6")


@pytest.fixture
def lab(lab):
    for name, found in {"train": rows(0, 10), "eval": rows(100, 4)}.items():
        wrong = [ANIMALS[ANIMALS.index(row["completion"]) - 1] + " perhaps" for row in found]
        pairs = [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other}
            for row, other in zip(found, wrong, strict=True)
        ]
        write_rows(lab.folder / f"{name}.jsonl", pairs)
    return lab


def loss_in_trl(settings, logprobs, mask, reference):
    """TRL's own code on these log-probabilities: the chosen answers' rows, then the rejected ones'."""
    from trl import DPOTrainer
    from trl.experimental.cpo import CPOTrainer

    accelerator = SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x)
    shared = {"accelerator": accelerator, "beta": settings.beta, "label_smoothing": 0.0}
    if settings.loss == "simpo":
        trainer = SimpleNamespace(**shared, alpha=0.0, loss_type="simpo", simpo_gamma=settings.gamma)
        means = (logprobs * mask[:, 1:]).sum(1) / mask.sum(1)
        return CPOTrainer.cpo_loss(trainer, *means.chunk(2))[0].mean(), None
    trainer = SimpleNamespace(
        **shared,
        model=SimpleNamespace(training=False),
        loss_types=[{"dpo": "sigmoid"}.get(settings.loss, settings.loss), "sft"],
        loss_weights=[1.0, settings.sft_weight],
        f_divergence_type="reverse_kl",
        precompute_ref_logps=True,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
        **dict.fromkeys(("aux_loss_enabled", "ld_alpha", "use_weighting")),
    )
    outputs = SimpleNamespace(
        log_probs=logprobs * mask[:, 1:], entropy=logprobs, mean_logits=logprobs, is_top1=mask[:, 1:] > 0
    )
    inputs = {
        "input_ids": mask,
        "completion_mask": mask,
        "ref_chosen_logps": reference[:, 0],
        "ref_rejected_logps": reference[:, 1],
    }
    return DPOTrainer._compute_loss(trainer, lambda **_: outputs, inputs, False), trainer._metrics["eval"]


@pytest.mark.parametrize(("loss", "sft_weight"), [("dpo", 0), ("dpo", 0.3), ("ipo", 0), ("ipo", 2), ("simpo", 0)])
def test_losses_and_gradients_match_trl(loss, sft_weight):
    import torch

    random, pairs = np.random.default_rng(0), 5
    settings = DpoConfig(loss=loss, beta=0.3, sft_weight=sft_weight)
    lengths = random.integers(1, 8, 2 * pairs)
    mask = torch.tensor([[0] + [1] * length + [0] * (8 - length) for length in lengths])
    logprobs = torch.tensor(-random.exponential(2, (2 * pairs, 8)), requires_grad=True)
    reference = -random.exponential(8, (pairs, 2)) * (loss != "simpo")
    expected, metrics = loss_in_trl(settings, logprobs, mask, torch.tensor(reference))
    expected.backward()

    scores = (logprobs * mask[:, 1:]).sum(1).detach().numpy().reshape(2, pairs).T
    given = Scores(scores, reference, lengths.reshape(2, pairs).T.astype(float), lengths[:pairs].mean(), labels=None)
    ours = Preferences.losses(Config(method=settings), given)
    assert ours.figures["loss"].mean() == pytest.approx(expected.item(), rel=1e-12)
    per_token = ours.gradients.T.reshape(-1, 1) / pairs * mask[:, 1:].numpy()
    np.testing.assert_allclose(per_token, logprobs.grad.numpy(), rtol=1e-10, atol=1e-15)
    for name, theirs in {"margin": "rewards/margins", "accuracy": "rewards/accuracies"}.items() if metrics else ():
        assert ours.figures[name].mean() == pytest.approx(metrics[theirs][0])


def test_a_run_starts_at_ln_2_sends_its_plan_and_pays_for_the_reference_once(lab, sent):
    overrides = (*DPO, "trainer.epochs=2")
    plan = reported("plan", *lab.base, *overrides)
    result = lab.train(*overrides, f"trainer.budget_usd={plan['cost_usd']}")
    assert lab.history(result.run_id, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert result.baseline["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (result.baseline["eval/accuracy"], result.best.metrics["eval/accuracy"]) == (0.5, 1)
    assert plan["train_tokens"] == sent["forward_backward"] == result.train_tokens
    assert plan["forward_tokens"] == plan["train_tokens"] * 3 // 2
    assert plan["forward_tokens"] + plan["eval_tokens"] == sent["forward"]
    assert plan["cost_usd"] == pytest.approx(result.cost_usd)
    assert plan["example_labels"][:2] == ["chosen", "rejected"]

    again = reported("plan", *lab.base, *overrides, "seed=5", "trainer.batch_size=3")
    assert again["forward_tokens"] == again["train_tokens"]
    evaluated = reported("evaluate", "best")["metrics"]
    assert evaluated == {name: value for name, value in result.best.metrics.items() if name.startswith("eval/")}
    assert reported("compare", "base", "best")["differences"]["margin"]["difference"] > 0


def test_parallel_trials_share_the_reference_and_need_one_training_client_each(lab, sent, monkeypatch):
    created, create = [], HttpSession.create_model
    monkeypatch.setattr(HttpSession, "create_model", lambda *given: created.append(given) or create(*given))
    words = ("-m", *lab.base, *DPO, "method.beta=0.1,0.5", "sweep.parallel=2")
    plan = reported("plan", *words)
    report = reported(*words, f"sweep.budget_usd={plan['cost_usd']}")
    assert len(created) == 2
    assert plan["forward_tokens"] + plan["eval_tokens"] == sent["forward"]
    assert plan["cost_usd"] == pytest.approx(report["cost_usd"])


def test_the_reference_is_the_checkpoint_that_training_starts_from(lab):
    parent = lab.train("data.completion_field=chosen").best
    result = lab.train(*DPO, f"trainer.init_from={parent.name}", "trainer.max_steps=1")
    assert result.final_loss == pytest.approx(math.log(2), abs=1e-5)
    untuned = lab.train(*DPO, "method.loss=simpo", "trainer.max_steps=1")
    assert result.baseline["eval/chosen_logprob"] > untuned.baseline["eval/chosen_logprob"]


def test_a_killed_run_and_the_official_sdk_end_in_the_same_weights(lab):
    overrides = (*DPO, "trainer.epochs=3", "method.sft_weight=0.1")
    # The 11th request is the first half of step 6, so the kill leaves half a gradient behind.
    assert killed("tinker.session:Session.forward_backward", 11, "after", *lab.base, *overrides)
    resumed = reported("resume", lab.all_runs()[0].id)["checkpoints"][0]["name"]
    for file in (lab.outputs / "cache").glob("*.reference"):
        file.unlink()
    unbroken, through_sdk = lab.train(*overrides), lab.train(*overrides, "service.client=sdk")
    assert lab.adapter(resumed) == lab.adapter(unbroken.checkpoints[0].name)
    assert lab.adapter(through_sdk.checkpoints[0].name) == lab.adapter(unbroken.checkpoints[0].name)


def test_losses_on_different_scales_are_not_ranked_together(lab):
    sweep = ("-m", *lab.base, *DPO, "trainer.max_steps=1", "method.beta=0.01,0.5")
    refused = command(*sweep, "checkpoint.metric=eval/loss")
    assert refused.status == 2 and "method.beta changes the scale of eval/loss" in refused.err
    assert reported(*sweep)["metric"] == "eval/accuracy" and "Left out" not in command("best").err
    assert "change what eval/loss means" in command("best", "--metric", "eval/loss").err
    prune = ("checkpoints", "prune", "--experiment", "default", "--keep", 1, "--dry-run")
    assert [len(reported(*prune, *more)) for more in ([], ["--metric", "eval/loss"])] == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=dpo", "method.loss=ppo"], "method.loss=dpo or ipo or simpo"),
        (["method=dpo", "method.gamma=1"], "method.loss=simpo"),
        (["method=dpo", "method.group_size=4"], "no effect with method=dpo"),
        (["method.beta=0.2"], "no effect with method=sft"),
        ([], "method=dpo"),
    ],
)
def test_settings_that_cannot_work_are_refused(lab, overrides, message):
    printed = command("plan", *lab.base, *overrides)
    assert printed.status == 2 and message in printed.err
