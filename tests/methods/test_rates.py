"""Each method has its own default learning rate, and stored work keeps the rate that it has."""

import pytest

from crucible_hydra import Config, load_config
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.stored import with_kept_defaults

HOSTED = ("service=tinker", "model=qwen3-8b")


def rate(config):
    return config.optimizer.learning_rate


@pytest.mark.parametrize(
    ("method", "small", "large"),
    [("sft", 5e-4, 7.5e-4), ("dpo", 2e-4, 1e-5), ("rl", 3e-4, 4e-5), ("distill", 3e-4, 1e-4)],
)
def test_each_method_has_its_own_rates(method, small, large):
    assert rate(load_config(f"method={method}")) == small
    assert rate(load_config(f"method={method}", *HOSTED, "optimizer=cosine")) == large


@pytest.mark.parametrize(
    ("method", "model", "service", "expected"),
    [
        ("sft", "moonshotai/Kimi-K2.6", "tinker", 5.1e-4),
        ("sft", "zai-org/GLM-5.3:peft:262144", "tinker", 3.45e-4),
        ("sft", "some/model", "tinker", 5e-4),
        ("dpo", "moonshotai/Kimi-K2.6", "tinker", 1e-5),
        ("dpo", "Qwen/Qwen2.5-7B-Instruct", "local", 1e-5),
        ("dpo", "Qwen/Qwen3-30B-A3B", "local", 1e-5),
        ("dpo", "Qwen/Qwen3-0.6B", "local", 2e-4),
        ("dpo", "HuggingFaceTB/SmolLM2-360M-Instruct", "tinker", 2e-4),
        ("dpo", "/disk-8b/tiny", "local", 2e-4),
    ],
)
def test_a_model_needs_no_preset(method, model, service, expected):
    config = Config.model_validate({"method": {"name": method}, "model": {"name": model}, "service": {"kind": service}})
    assert rate(config) == expected


def test_a_packaged_experiment_on_a_hosted_model_takes_the_hosted_rate():
    assert [rate(load_config(f"+experiment={name}", *HOSTED)) for name in ("preferences", "rewards")] == [1e-5, 4e-5]


def test_a_default_rate_follows_an_inherited_model_and_a_stated_one_stays(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/own.yaml").write_text("# @package _global_\noptimizer: {learning_rate: 2.0e-4}\n")
    inherited = {"model.name": "Qwen/Qwen3-8B"}
    assert rate(load_config("method=dpo").with_values(inherited)) == 1e-5
    for statement in ("optimizer.learning_rate=2e-4", "+experiment=own"):
        stated = load_config("method=dpo", statement, config_dir=str(tmp_path))
        assert rate(stated.with_values(inherited)) == rate(Composer().amend(stated, HOSTED)) == 2e-4


def test_a_stored_run_keeps_its_rate_until_its_method_or_model_changes():
    today = load_config("method=dpo", *HOSTED)
    stored = today.with_values({"optimizer.learning_rate": 7.5e-4})
    assert rate(Composer().amend(stored, ["trainer.epochs=2"])) == rate(with_kept_defaults(today, stored)) == 7.5e-4
    assert rate(Composer().amend(stored, ["model=qwen3.5-4b"])) == 1e-5
    assert rate(Composer().amend(load_config(*HOSTED), ["method=dpo"])) == 1e-5
    assert rate(Composer().amend(today, ["optimizer=cosine"])) == 1e-5
