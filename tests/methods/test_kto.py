from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from crucible_hydra import Config, load_config, run_pipeline
from crucible_hydra.methods.kto import Kto, KtoConfig
from crucible_hydra.methods.two_pass import Scores
from crucible_hydra.run.plan import make_plan
from tests.lab import ANIMALS, command, reported, rows, write_rows

KTO = ("method=kto", "model.price.train=1e6")


@pytest.fixture
def lab(lab):
    for name, found in {"train": rows(0, 6), "eval": rows(100, 3)}.items():
        bad = [row | {"completion": ANIMALS[ANIMALS.index(row["completion"]) - 1] + " perhaps"} for row in found]
        labelled = [row | {"label": True} for row in found] + [row | {"label": False} for row in bad]
        write_rows(lab.folder / f"{name}.jsonl", labelled)
    return lab


def loss_in_trl(settings, logprobs, mask, mismatched, reference, labels):
    from trl import KTOTrainer

    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", gather_for_metrics=lambda x: x),
        model=SimpleNamespace(training=False),
        beta=settings.beta,
        desirable_weight=settings.good_weight,
        undesirable_weight=settings.bad_weight,
        loss_type="kto",
        calculate_KL=True,
        precompute_ref_logps=True,
        aux_loss_enabled=False,
        _compute_kl_logps=lambda *_: mismatched,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
    )
    outputs = SimpleNamespace(log_probs=logprobs * mask[:, 1:], entropy=logprobs, mean_logits=logprobs)
    inputs = {"input_ids": mask, "completion_mask": mask, "label": labels}
    inputs |= {"ref_logps": reference[:, 0], "ref_KL_logps": reference[:, 1]}
    return KTOTrainer._compute_loss(trainer, lambda **_: outputs, inputs, False), trainer._metrics["eval"]


@pytest.mark.parametrize(("labels", "drift"), [([1, 0, 0, 1, 1], 3), ([0, 1, 0, 0, 1], -3), ([1] * 5, 1), ([0] * 5, 1)])
def test_the_loss_and_its_gradient_match_trl(labels, drift):
    import torch

    random, settings = np.random.default_rng(0), KtoConfig(beta=0.3, good_weight=1.5, bad_weight=0.7)
    mask = torch.tensor([[0] + [1] * length + [0] * (8 - length) for length in random.integers(1, 8, 5)])
    logprobs = torch.tensor(-random.exponential(2, (5, 8)), requires_grad=True)
    reference = -random.exponential(8, (5, 2))
    mismatched = reference[:, 1] + drift + random.normal(size=5)
    theirs = torch.tensor(mismatched), torch.tensor(reference), torch.tensor(labels, dtype=bool)
    expected, metrics = loss_in_trl(settings, logprobs, mask, *theirs)
    expected.backward()

    policy = np.stack([(logprobs * mask[:, 1:]).sum(1).detach().numpy(), mismatched], axis=1)
    ours = Kto.losses(Config(method=settings), Scores(policy, reference, None, None, np.array(labels, float)))
    assert ours.figures["loss"].mean() == pytest.approx(expected.item(), rel=1e-12)
    np.testing.assert_allclose(ours.gradients / 5 * mask[:, 1:].numpy(), logprobs.grad.numpy(), rtol=1e-10, atol=1e-15)
    for name, other in {"kl": "kl", "good_reward": "rewards/chosen", "bad_reward": "rewards/rejected"}.items():
        found = np.ma.compressed(ours.figures[name])
        assert [found.mean()] == pytest.approx(metrics[other]) if len(found) else not metrics[other]


def test_the_mismatched_sequences_are_those_of_trls_collator(lab):
    from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

    method = make_plan(load_config(*lab.base, *KTO)).method
    batch = method.batches.rows(2).tolist()
    own = [method.data.train.examples(row)[0] for row in batch]
    prompts, answers = ([e.tokens[e.weights == weight].tolist() for e in own] for weight in (0, 1))
    given = [
        {"prompt_ids": prompts[at], "completion_ids": answers[at], "KL_completion_ids": answers[at - 1], "label": True}
        for at in range(len(batch))
    ]
    theirs = DataCollatorForUnpairedPreference(pad_token_id=0)(given)
    for at, row in enumerate(batch):
        ours, kept = method.reference.rows.examples(row)[1], theirs["KL_attention_mask"][at] == 1
        assert ours.tokens.tolist() == theirs["KL_input_ids"][at][kept].tolist()
        assert ours.weights.tolist() == theirs["KL_completion_mask"][at][kept].tolist()


def test_a_run_sends_its_plan_learns_resumes_and_is_ranked(lab, sent):
    overrides = (*KTO, "trainer.epochs=3")
    plan = reported("plan", *lab.base, *overrides)
    result = lab.train(*overrides, f"trainer.budget_usd={plan['cost_usd']}")
    assert lab.history(result.run_id, "train/loss")[1] == pytest.approx(0.5, abs=1e-5)
    assert result.baseline["eval/accuracy"] == 0.5 and result.best.metrics["eval/loss"] < 0.49
    assert result.best.metrics["eval/good_reward"] > result.best.metrics["eval/bad_reward"]
    assert plan["train_tokens"] == sent["forward_backward"] and plan["example_labels"][0] in ("good", "bad")
    assert plan["forward_tokens"] + plan["eval_tokens"] == sent["forward"]
    assert plan["cost_usd"] == pytest.approx(result.cost_usd)
    assert reported("best")["name"] == result.best.name
    assert reported("compare", "base", "best")["differences"]["loss"]["difference"] < 0

    resumed = reported("resume", lab.train(*overrides, "trainer.max_steps=2").run_id, "trainer.max_steps=null")
    assert resumed["mean_loss"] == result.mean_loss
    assert lab.adapter(resumed["checkpoints"][0]["name"]) == lab.adapter(result.checkpoints[0].name)


def test_as_a_later_stage_its_reference_is_the_stage_before(lab):
    write_rows(lab.folder / "answers.jsonl", rows(0, 6))
    (folder := lab.folder / "own/experiment").mkdir(parents=True)
    (folder / "plain.yaml").write_text("# @package _global_\ntrainer: {max_steps: 1}\n")
    first = "{experiment:plain,overrides:['data.train=answers.jsonl','data.eval_fraction=0.3']}"
    second = "{experiment:plain,overrides:['method=kto','data.train=train.jsonl','data.eval=eval.jsonl']}"
    shared = [word for word in lab.base if not word.startswith("data.")]
    stages = run_pipeline(
        *shared, f"pipeline.stages=[{first},{second}]", "method.bad_weight=3", config_dir="own"
    ).stages
    assert stages[1].result.baseline["eval/loss"] == pytest.approx(1, abs=1e-5)


def test_data_and_settings_that_cannot_work_are_refused_and_an_imbalance_is_named(lab):
    assert "trainer.batch_size to 2" in command("plan", *lab.base, *KTO, "trainer.batch_size=1").err
    for good, status, message in ((8, 2, "Every training answer is labelled good"), (6, 0, "good_weight=0.33")):
        write_rows(lab.folder / "train.jsonl", [row | {"label": at < good} for at, row in enumerate(rows(0, 8))])
        printed = command("plan", *lab.base, *KTO)
        assert printed.status == status and message in printed.err + printed.out


def test_a_scorer_that_needs_a_reference_judges_the_rows_of_good_answers(lab):
    marked = [row | {"label": at % 4 == 0} for at, row in enumerate(rows(100, 8))]
    write_rows(lab.folder / "eval.jsonl", marked)
    lab.train(*KTO, "eval.scorers=[exact_match,macro_f1]", "trainer.max_steps=1")
    found = reported("compare", "base", "best")["differences"]
    assert {name: found[name]["rows"] for name in ("loss", "exact_match")} == {"loss": 8, "exact_match": 2}
    write_rows(lab.folder / "eval.jsonl", [row | {"label": False} for row in marked])
    assert "needs a reference" in command("plan", *lab.base, *KTO, "eval.scorers=[exact_match]").err
