import shlex

import pytest

from crucible_hydra import ConfigError, load_config
from crucible_hydra.config.compose import PACKAGED_CONF
from crucible_hydra.prices import HOSTED_PRICES
from tests.lab import command

SHIPPED = sorted(file.relative_to(PACKAGED_CONF) for file in PACKAGED_CONF.glob("*/*.yaml"))
EXTENDS = "# @package _global_\n# My own.\ndefaults:\n  - quickstart\n  - _self_\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize("file", SHIPPED, ids=str)
def test_every_shipped_config_composes(file):
    from crucible_hydra.config.compose import Composer

    config = Composer().load([f"{file.parent}={file.stem}"], trial=True)
    if file.parent.name == "model":
        assert config.model.name.lower().partition("/")[2].startswith(file.stem)
        assert config.model.name in HOSTED_PRICES or "SmolLM2" in config.model.name
    assert config.name == (file.stem if file.parent.name == "experiment" else "default")


def test_all_problems_are_reported_together():
    with pytest.raises(ConfigError) as raised:
        load_config("lora.rnk=8", "lora.rank=0", "optimizer.schedule=cubic", "data.train=no.jsonl", "lora.alpha=8")
    for part in ("5 problems", "Did you mean lora.rank", "lora.rank=0", "'cosine'", "no.jsonl", "no LoRA alpha"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+experiment=quickstar", "Did you mean quickstart"),
        ("model=llama", "qwen3-8b"),
        ("+lora.dropout=0.1", "no LoRA alpha, dropout"),
        ("lora.rank=true", "lora.rank=True"),
        ("optimizer.learning_rate=nan", "finite"),
        ("checkpoint.ttl_seconds=60", "3600"),
        ("checkpoint.metric=eval/mine", "checkpoint.mode=min or max"),
        ("service.base_url=http://127.0.0.1:1", "Add service=tinker"),
        ("service=tinker service.base_url=http://me:secret@127.0.0.1", "no user name, password"),
        ("lora.train_attn=false lora.train_mlp=false", "No layer"),
        ("+experiment=quickstart data.eval_fraction=0.2", "data.eval=null"),
        ("trainer.patience=2 checkpoint.every=0", "needs a checkpoint"),
        ("sweep=asha", "Add -m"),
        ("lora.rank=4,8", "Add -m"),
        ("data.system=${nothing}", "write \\${...}"),
        ("bset", "neither a command nor"),
    ],
)
def test_a_bad_setting_names_its_fix(overrides, message):
    with pytest.raises(ConfigError) as raised:
        load_config(*overrides.split())
    assert message in str(raised.value) and "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "text", ["Hello, world", "Q: {question}", "a[1].jsonl", 'say "hi" (now)', "it's ${x} = 1\\", "é; à"]
)
def test_the_quoting_that_an_error_shows_gives_the_text(text):
    with pytest.raises(ConfigError) as raised:
        load_config(f"data.system={text}")
    (hint,) = shlex.split(str(raised.value).rpartition("like this: ")[2])
    assert load_config(hint).data.system == text


@pytest.mark.parametrize("text", ["007", "1.10", "true", "[a]", "1e3"])
def test_text_is_not_retyped(text):
    config = load_config(f"data.system={text}", f"name={text}", f"tracking.tags.new={text}")
    assert (config.data.system, config.name, config.tracking.tags) == (text, text, {"new": text})


def test_new_template_args_need_no_plus():
    config = load_config("model=qwen3-8b", "model.template_args.style=terse")
    assert config.model.template_args == {"enable_thinking": False, "style": "terse"}


def test_overriding_the_training_file_drops_what_belonged_to_the_preset(folder):
    data = load_config("+experiment=quickstart", "data.train=mine.jsonl").data
    assert (data.train, data.eval, data.test, data.system) == (str(folder / "mine.jsonl"), None, None, None)
    assert load_config("+experiment=quickstart", "data.train=mine.jsonl", "data.system=Mine").data.system == "Mine"
    assert load_config("+experiment=quickstart", "data=gsm8k").data.system is None
    shown = command("+experiment=quickstart", "--cfg", "job", "data.train=mine.jsonl").out
    assert "system: null" in shown and "name: quickstart" in shown


def test_a_users_experiment_extends_a_packaged_one(folder):
    (folder / "conf/experiment/same.yaml").write_text(EXTENDS + "lora:\n  rank: 3\n")
    (folder / "conf/experiment/own.yaml").write_text(EXTENDS + "data:\n  train: mine.jsonl\n  prompt_field: prompt\n")
    same, own = load_config("+experiment=same"), load_config("+experiment=own")
    assert (same.name, same.lora.rank, same.data) == ("same", 3, load_config("+experiment=quickstart").data)
    assert (own.eval.scorers, own.data.prompt_field) == (["exact_match"], "prompt")
    assert (own.data.eval, own.data.system) == (None, None)
    assert "My own." in command().out


def test_a_clash_of_names_and_broken_yaml_are_reported(folder):
    (folder / "conf/experiment/quickstart.yaml").write_text("# @package _global_\nseed: 5\n")
    with pytest.raises(ConfigError, match="Rename yours"):
        load_config("+experiment=quickstart")
    for text, message in [("lora: [", "broken.yaml"), ("# @package _global_\nlora:\n  rnk: 1", "lora.rank")]:
        (folder / "conf/experiment/broken.yaml").write_text(text)
        with pytest.raises(ConfigError, match=message):
            load_config("+experiment=broken")


def test_a_file_without_its_package_line_is_explained(folder):
    (folder / "conf/experiment/bare.yaml").write_text("lora:\n  rank: 3\n")
    with pytest.raises(ConfigError, match="# @package _global_"):
        load_config("+experiment=bare")
