import json
import shutil

import pytest

from crucible_hydra import CheckpointError, ConfigError, Trainer
from crucible_hydra.events import StepEnded
from tests.lab import command, reported
from tests.methods.test_rl import PRICES, count_calls

DISTILL = ("method=distill", "method.max_tokens=3", "method.group_size=4", "trainer.max_steps=4", *PRICES)


def test_a_checkpoint_teaches_at_its_own_price_and_is_kept_meanwhile(lab):
    teacher = lab.train("optimizer.learning_rate=3e-2").best
    overrides = (*DISTILL, "method.teacher=best", "method.teacher_price=3e6", "method.lag=1", "eval.scorers=[contains]")
    plan, refusals = reported("plan", *lab.base, *overrides), []

    def delete_teacher(event):
        if isinstance(event, StepEnded) and event.step == 1:
            refusals.append(command("checkpoints", "delete", teacher.name))

    result = Trainer(lab.config(*overrides), subscribers=[delete_teacher]).train()
    run = lab.run(result.run_id)
    assert run.params["method.teacher"] == teacher.name and refusals[0].status == CheckpointError.exit_status
    paid = (
        sum(run.metrics[f"tokens/{kind}"] for kind in ("train", "prefill", "sample"))
        + 3 * run.metrics["tokens/teacher"]
    )
    assert result.cost_usd == pytest.approx(paid) and 0.9 * plan["cost_usd"] < result.cost_usd <= plan["cost_usd"]
    assert min(lab.history(run.id, "train/kl").values()) > 0
    assert reported("evaluate", result.best.name)["metrics"]["eval/kl"] == result.best.metrics["eval/kl"]


def test_a_student_that_is_its_teacher_has_no_divergence(lab):
    teacher = lab.train().best
    result = lab.train(*DISTILL, f"method.teacher={teacher.sampler_path}", f"trainer.init_from={teacher.name}")
    assert result.baseline["eval/kl"] == pytest.approx(0, abs=1e-5)


def test_a_teacher_with_its_own_prompt_gives_its_top_tokens_as_the_model_itself_does(lab, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = ("method.teacher_system=Be brief.", "method.teacher_prompt_template='{prompt} Say {reference}.'")
    overrides = (*DISTILL, *prompt, "method.teacher=base", "method.top_k=3", "method.lag=1", "data.shuffle=false")
    plan, sent = reported("plan", *lab.base, *overrides), count_calls(monkeypatch, "forward_backward")
    result = lab.train(*overrides)
    assert 0.9 * plan["cost_usd"] < result.cost_usd <= plan["cost_usd"] and result.baseline["eval/kl"] > 0

    datum = sent[0][0][0]
    targets, weights = (datum.loss_inputs[name][-3:] for name in ("target_tokens", "weights"))
    assert not datum.loss_inputs["weights"][:-3].any()
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Which animal is number 0 Say cat."},
    ]
    read = AutoTokenizer.from_pretrained(lab.model).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    logits = AutoModelForCausalLM.from_pretrained(lab.model)(torch.tensor([[*read, *datum.tokens[-2:]]])).logits
    top = logits[0, -3:].detach().topk(3)
    assert targets.tolist() == top.indices.tolist() and weights == pytest.approx(
        top.values.softmax(1).numpy(), abs=1e-4
    )


@pytest.mark.peers
def test_the_local_service_holds_a_different_teacher(lab):
    import torch
    from safetensors.torch import load_file, save_file

    teacher = shutil.copytree(lab.model, lab.folder / "teacher")
    weights = load_file(teacher / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full((32,), 2.0)}, teacher / "model.safetensors", {"format": "pt"})
    result = lab.train(*DISTILL, "service=local", f"method.teacher={teacher}", "trainer.max_steps=1")
    assert result.baseline["eval/kl"] > 0.1 and result.train_tokens > 0


def test_a_teacher_that_cannot_work_is_refused_for_free(lab):
    other = shutil.copytree(lab.model, lab.folder / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for overrides, message in [
        ([], "needs a teacher"),
        (["method.teacher=base"], "the student itself"),
        (["method.teacher=base", "method.teacher_prompt_template='{hint}'"], "{hint}, which is missing on row 0"),
        ([f"method.teacher={other}"], "another tokenizer.*2 tokens differ"),
        ([f"method.teacher={other}", "trainer.budget_usd=1e9"], "method.teacher_price"),
    ]:
        with pytest.raises(ConfigError, match=message):
            lab.train(*DISTILL, *overrides)
    assert lab.all_runs() == []
