import numpy as np
import pytest

from tests.lab import command, reported
from tests.peers.skyrl import skyrl  # noqa: F401

pytestmark = pytest.mark.peers


def test_an_experiment_from_training_to_deletion(lab, skyrl, monkeypatch):  # noqa: F811
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("TINKER_BASE_URL", skyrl.base_url)
    monkeypatch.setenv("TINKER_API_KEY", skyrl.api_key)
    overrides = ("eval.every=3", "eval.scorers=[exact_match]")
    unbroken = lab.train(*overrides, "data.test=test.jsonl")
    assert unbroken.best.metrics["eval/loss"] < unbroken.baseline["eval/loss"]
    assert set(unbroken.test) == {"base", "best"}
    evaluated = reported("evaluate", unbroken.best.name)["metrics"]["eval/loss"]
    assert evaluated == pytest.approx(unbroken.best.metrics["eval/loss"], abs=1e-4)
    assert reported("sample", "best", "Hello", "--max-tokens", 3)["tokens"] == 3

    resumed = reported("resume", lab.train(*overrides, "trainer.max_steps=3").run_id, "trainer.max_steps=null")
    np.testing.assert_allclose(
        *(list(lab.history(run_id, "train/loss").values()) for run_id in (resumed["run_id"], unbroken.run_id)),
        atol=1e-3,
    )

    reported("checkpoints", "download", resumed["best"]["name"], "adapter")
    adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(lab.model), "adapter")
    assert any(weights.abs().max() > 0 for name, weights in adapter.named_parameters() if "lora_B" in name)
    assert command("checkpoints", "delete", unbroken.best.name).status == 0
    assert command(*lab.base, f"trainer.init_from={unbroken.best.state_path}").status == 1
