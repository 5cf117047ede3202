import importlib
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore

import crucible_hydra
from crucible_hydra import Config, ConfigError, load_config
from crucible_hydra.config.app import run_task
from crucible_hydra.config.completion import candidates, complete
from crucible_hydra.config.compose import PACKAGED_CONF, Composer
from crucible_hydra.config.hosted import hosted_problems
from crucible_hydra.spending.prices import HOSTED_PRICES
from tests.lab import command

SHIPPED = sorted(file.relative_to(PACKAGED_CONF) for file in PACKAGED_CONF.glob("*/*.yaml"))
GLOBAL = "# @package _global_\n"
EXTENDS = "# @package _global_\n# My own.\ndefaults:\n  - quickstart\n  - _self_\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize("file", SHIPPED, ids=str)
def test_every_shipped_config_composes(file):
    config = Composer().load([f"{file.parent}={file.stem}"], trial=True)
    if file.parent.name == "model":
        assert config.model.name.lower().partition("/")[2].startswith(file.stem)
        assert config.model.name in HOSTED_PRICES or "/Smol" in config.model.name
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
        ("eval.scorers=exact_match", "Write eval.scorers=[exact_match]"),
        ("data.train=???", "Add data.train=VALUE"),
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


@pytest.mark.parametrize("text", ["007", "0123", "12:30", "no", "ON", "1.10", "true", "1e3", "2024_01", "0x1F", "+1"])
def test_text_is_not_retyped(folder, text):
    def texts(config):
        data, ((tag, value),) = config.data, config.tracking.tags.items()
        return {config.name, data.system, data.train.prompt_field, *data.ignore_fields, value}, tag

    source = f"{{path: mine.jsonl, prompt_field: {text}}}"
    write(folder, "data/mine", f"system: &same {text}  # Mine.\nignore_fields: [{text}, *same]\ntrain: {source}\n")
    own = f"defaults:\n  - override /data: mine\nname: {text}\ntracking:\n  tags:\n    {text}: {text}\n"
    write(folder, "experiment/mine", GLOBAL + own)
    assert texts(Composer().load(["+experiment=mine"])) == ({text}, text)
    typed = (f"data.system={text}", f"name={text}", f"data.ignore_fields=[{text}, {text}]", f"data.train={source}")
    assert texts(Composer().load([*typed, f"tracking.tags={{new: {text}}}"])) == ({text}, "new")


def test_text_stays_text_in_a_sweep_and_where_it_looks_like_a_list():
    from crucible_hydra.sweep.design import Design

    design = Design.of(Composer(), ["data.system=1.10,1.1,true", "name=[a]"])
    assert {design.config(point).data.system for point in design.space.grid()} == {"1.10", "1.1", "true"}
    assert design.first.name == "[a]"


def test_values_with_no_type_are_numbers_unless_they_cannot_be(folder):
    write(folder, "experiment/mine", GLOBAL + "seed: 010\ndata: {shuffle: no}\nvars: {no: [007, 12:30, 0.50, 1_000]}\n")
    config = load_config("+experiment=mine")
    assert (config.seed, config.data.shuffle, config.vars) == (10, False, {"no": ["007", "12:30", 0.5, 1000]})
    write(folder, "experiment/mine", GLOBAL + "trainer:\n  callbacks: [{name: a.B, label: no}]\n")
    with pytest.raises(ConfigError, match=r"mine.yaml, trainer.callbacks.label: no may be text or a truth value"):
        load_config("+experiment=mine")


def test_a_packaged_group_may_have_a_plus():
    assert load_config("+method=dpo", "+lora=small").flatten() == load_config("method=dpo", "lora=small").flatten()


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


def write(folder, name, text):
    file = folder / "conf" / f"{name}.yaml"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())


def amended(stored, *overrides):
    """As a later command reads it: without the list of what was overridden."""
    return Composer().amend(Config.model_validate(stored.model_dump()), overrides)


def test_a_callers_config_store_is_left_alone(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    for name in ("schema", "config"):
        store.store(name, {"theirs": 1})
    assert load_config("lora.rank=3").lora.rank == 3
    assert store.load("schema.yaml").node == {"theirs": 1}


def test_a_users_file_may_name_the_schema(folder):
    write(folder, "experiment/mine", GLOBAL + "defaults:\n  - /schema@_here_\n  - _self_\nseed: 4\n")
    assert load_config("+experiment=mine").seed == 4


def test_only_one_module_uses_private_names_of_hydra():
    package = Path(crucible_hydra.__file__).parent
    users = [file.name for file in package.rglob("*.py") if "hydra._" in file.read_text()]
    assert users == ["hydra_internals.py"]


def test_the_files_that_hydra_merged_are_known(folder):
    """This fails if Hydra stops calling the private method that `FileLoader` overrides."""
    write(folder, "lora/mine", "rank: 3\n")
    layers = {layer.path: layer for layer in Composer().composition(["lora=mine"]).layers}
    assert (layers["lora/mine"].packaged, layers["lora/mine"].values) == (False, {"lora.rank": 3})
    assert layers["service/local"].packaged


@pytest.mark.parametrize("override", [{"lora.rank": 4}, ["lora.rank=4"], 4])
def test_an_override_that_is_no_string_is_refused(override):
    with pytest.raises(ConfigError, match=f"a string, not a {type(override).__name__}"):
        load_config(override)


@pytest.mark.parametrize(
    "content",
    [
        f"---\n{GLOBAL}seed: 7\n...\n".encode(),
        f"%YAML 1.1\n--- {GLOBAL}seed: 7\n".encode(),
        f"# Mine.\n\n{GLOBAL}seed: 7\n".encode(),
        f"{GLOBAL}seed: 7\n".replace("\n", "\r\n").encode("utf-8-sig"),
        f"{GLOBAL}seed: 7\n".encode("utf-16"),
    ],
)
def test_an_experiment_reads_the_same_however_it_was_saved(folder, content):
    write(folder, "experiment/mine", content)
    assert load_config("+experiment=mine").seed == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{GLOBAL}name: café\n".encode("cp1252"), "mine.yaml is not YAML text.*Save it as UTF-8"),
        (f"{GLOBAL}trainer:\nseed: 1\n", "trainer is empty"),
        (f"{GLOBAL}5\n", "mine.yaml holds one value"),
        (f"{GLOBAL}seed:\xa01\nname: a\n", r"(?s)mine.yaml is not valid YAML.*line 2: 'seed:\\xa01'"),
        (f"{GLOBAL}name: costs ${{5\n", "mine.yaml, name: .* as text"),
        (f"{GLOBAL}lora.rank: 4\n", "Indent `rank:` below `lora:`"),
        (f"{GLOBAL}model: qwen3-8b\n", "override /model: qwen3-8b"),
        (f"{GLOBAL}data:\n  prompt_template: {{question}}\n", "Put it in quotes"),
        (f"{GLOBAL}model:\n  template_date: 04/03/2026\n", "template_date=2026-12-31"),
        (f"{GLOBAL}rate: 5\n", "goes in vars.rate"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(folder, content, message):
    write(folder, "experiment/mine", content)
    with pytest.raises(ConfigError, match=message):
        load_config("+experiment=mine")


def test_an_override_leaves_the_users_own_settings(folder):
    own = "train: old.jsonl\neval: mine.jsonl\nsystem: Route it.\nprompt_field: prompt\n"
    write(folder, "data/own", own)
    write(folder, "experiment/own", EXTENDS + "data:\n" + textwrap.indent(own, "  "))
    write(folder, "model/own", "name: a/b\nprice:\n  train: 1\n")
    (folder / "old.jsonl").touch()
    for choice in ("data=own", "+experiment=own"):
        stored, fresh = load_config(choice), load_config(choice, "data.train=mine.jsonl")
        expected = stored.data.model_copy(update={"train": str(folder / "mine.jsonl")})
        assert fresh.data == amended(stored, "data.train=mine.jsonl").data == expected
        assert (expected.system, expected.test) == ("Route it.", None)
    assert load_config("model=own", "model.name=c/d").model.price.train == 1
    assert amended(load_config("model=own"), "model.name=c/d").model.price.train == 1


def test_a_stored_run_gives_up_only_what_its_packaged_preset_set():
    data = amended(load_config("+experiment=quickstart", "data.system=Mine"), "data.train=mine.jsonl").data
    assert (data.eval, data.test, data.system) == (None, None, "Mine")


def test_stored_text_is_not_interpolated():
    stored = Config().with_values({"data.system": "a ${b} \\${c} ${ ??? \\", "tracking.tags": {"a.b": "${x}"}})
    config = amended(stored, "lora.rank=3", "trainer.epochs=${lora.rank}")
    assert (config.data.system, config.tracking.tags) == (stored.data.system, stored.tracking.tags)
    assert config.trainer.epochs == 3


def test_a_hosted_preset_gives_its_rate_unless_the_user_set_one(folder):
    def rate(config):
        return config.optimizer.learning_rate

    write(folder, "optimizer/mine", "learning_rate: 1e-5\n")
    qwen, own = load_config("model=qwen3-8b"), load_config("optimizer=mine", "model=qwen3-8b")
    assert (rate(qwen), rate(own), rate(load_config("+experiment=gsm8k"))) == (7.5e-4, 1e-5, 7.5e-4)
    assert rate(load_config("model=qwen3-8b", "model.name=a/b")) == rate(amended(qwen, "model.name=a/b")) == 5e-4
    assert rate(amended(qwen, "optimizer=cosine")) == rate(amended(load_config(), "model=qwen3-8b")) == 7.5e-4
    assert (rate(amended(qwen, "model=qwen3.5-4b")), rate(amended(qwen, "model=smollm2-360m"))) == (3.375e-4, 5e-4)
    assert rate(amended(own, "model=qwen3.5-4b")) == 1e-5


def test_hosted_limits_and_retirement(caplog):
    assert hosted_problems(load_config("model=gpt-oss-20b", "lora.rank=32")) == []
    assert "lora.rank=32" in hosted_problems(Composer().load(["model=gpt-oss-120b", "lora=large"]))[0]
    load_config("service=tinker", "model=deepseek-v3.1")
    assert "probably retired" in caplog.text


def test_choosing_a_method_moves_the_settings_that_its_file_makes_elsewhere():
    def facts(config):
        return config.method.name, config.checkpoint.metric, config.eval.max_tokens

    plain, words = Composer().load([]), ["method=rl", "method.max_tokens=5"]
    rl = amended(plain, *words)
    assert rl.flatten() == Composer().load(words).flatten() and facts(rl) == ("rl", "auto", 5)
    assert facts(amended(rl, "method.max_tokens=6", "checkpoint=best_only")) == ("rl", "auto", 6)
    assert facts(amended(rl, "method=distill", "method.max_tokens=7")) == ("distill", "auto", 7)
    assert amended(rl, "method=sft").flatten() == plain.flatten()
    assert facts(amended(plain.with_values({"eval.max_tokens": 9}), "method=rl")) == ("rl", "auto", 9)


def test_sources_compose_as_mappings_and_lists_with_absolute_paths(folder):
    def load(*overrides):
        return Composer().load(overrides)

    mine, other = str(folder / "mine.jsonl"), str(folder / "other.jsonl")
    shutil.copy(mine, other)
    named = load("+experiment=quickstart", "data.eval={math: mine.jsonl, support: other.jsonl}")
    assert named.data.eval == {"math": mine, "support": other}
    assert load("+experiment=quickstart", "data.eval.math=mine.jsonl").data.eval == {"math": mine}
    assert amended(named, "data.eval.math=other.jsonl").data.eval == {"math": other, "support": other}
    assert amended(named, "data.eval={a: mine.jsonl}").data.eval == {"a": mine}
    assert amended(named, "data.eval=[mine.jsonl]").data.eval == [mine]
    mixed = load("data.train=[{path: mine.jsonl, name: a, weight: 1}, {path: other.jsonl, weight: 3}]")
    sources = amended(mixed, "data.train.0.weight=2").data.train
    assert [(source.path, source.name, source.weight) for source in sources] == [(mine, "a", 2), (other, None, 3)]
    with pytest.raises(ConfigError, match="no setting wieght"):
        load("data.train={path: mine.jsonl, wieght: 1}")


def test_vars_and_the_users_own_groups(folder):
    write(folder, "prompt/terse", "text: Be brief.\n")
    write(folder, "prompt/2024", "text: Be kind.\n")
    write(folder, "trainer/long", "epochs: 9\n")
    body = "vars:\n  rank: 2\nlora:\n  rank: ${vars.rank}\ndata:\n  system: ${prompt.text}\n"
    write(folder, "experiment/mine", f"{GLOBAL}defaults:\n  - /prompt: terse\n{body}")
    config = load_config("+experiment=mine", "vars.rank=5", "prompt=2024", "trainer=long")
    assert (config.lora.rank, config.data.system, config.trainer.epochs) == (5, "Be kind.", 9)
    assert config.vars == {"rank": 5, "prompt": {"text": "Be kind."}}
    assert load_config("prompt=terse", "prompt.text=Hi", "data.system=${vars.prompt.text}").data.system == "Hi"
    assert load_config("+experiment=mine", "+prompt=terse").data.system == "Be brief."
    for idle in ("vars.rank=3", "prompt=terse"):
        with pytest.raises(ConfigError, match="has no effect here"):
            amended(config, idle)
    assert amended(config, "prompt=terse", "data.system=${prompt.text}").data.system == "Be brief."


def test_a_sweep_varies_vars_own_groups_and_files_and_keeps_the_rest(folder):
    from crucible_hydra.sweep.design import Design

    shutil.copy("mine.jsonl", "other.jsonl")
    write(folder, "data/own", "system: ${prompt.text} ${vars.n}\n")
    for name in "ab":
        write(folder, f"prompt/{name}", f"text: {name}\n")
    design = Design.of(Composer(), ["data=own", "prompt=a,b", "vars.n=1,2", "data.train=mine.jsonl,other.jsonl"])
    found = [design.config(point).data for point in design.space.grid()]
    assert sorted(data.system for data in found) == sorted(2 * ["a 1", "a 2", "b 1", "b 2"])
    assert len({data.train for data in found}) == 2


def test_hydra_callbacks_in_a_file_are_called_or_refused(folder, monkeypatch):
    (folder / "listener.py").write_text(
        "from hydra.experimental.callback import Callback\nheard = []\nclass Listener(Callback):\n"
        "    def on_job_start(self, config, **_):\n        heard.append(config.name)\n"
    )
    monkeypatch.syspath_prepend(folder)
    write(folder, "experiment/mine", GLOBAL + "hydra:\n  callbacks:\n    one:\n      _target_: listener.Listener\n")
    heard = importlib.import_module("listener").heard
    run_task(Composer(), ["+experiment=mine"], lambda: heard.append("task"))
    assert heard == ["mine", "task"]
    with pytest.raises(ConfigError, match="cannot be made"):
        run_task(Composer(), ["+experiment=mine", "hydra.callbacks.one._target_=listener.Nobody"], heard.clear)
    with pytest.raises(ConfigError, match="only on the command line"):
        Composer().load(["+experiment=mine"], outside_hydra=True)


@pytest.mark.parametrize("override", ["lora.rank=0", "+nothing=1", "sweep=asha"])
def test_showing_a_config_refuses_what_loading_it_would(override):
    with pytest.raises(ConfigError) as loading:
        Composer().load([override])
    shown = command(override, "--cfg", "job")
    assert (shown.status, shown.err) == (2, f"error: {loading.value}\n") and "rank:" in shown.out


FLAGS = {"": ["--json", "--config-dir"], "plan": ["--config-dir"], "checkpoints pin": ["--run"], "best": ["--metric"]}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("pl", "plan"),
        ("check", "checkpoint. checkpoint= checkpoints"),
        ("checkpoints ", "pin"),
        ("best --m", "--metric"),
        ("best lo", ""),
        ("plan lora.r", "lora.rank="),
        ("seed=1 +exp", "+experiment="),
        ("+experiment=m", "+experiment=mine"),
        ("optimizer.schedule=c", "optimizer.schedule=constant optimizer.schedule=cosine"),
        ("checkpoint.mode=ma", "checkpoint.mode=max"),
        ("data.train=", ""),
    ],
)
def test_completion(folder, typed, expected):
    write(folder, "experiment/mine", GLOBAL)
    for program in ("crucible-hydra", "python -m crucible_hydra"):
        assert candidates(f"{program} {typed}", FLAGS) == expected.split()


@pytest.mark.parametrize(
    ("line", "replies"),
    [("python -m crucible_hydra lora=s", "small"), ("crucible-hydra lo", "lora=small"), ("python other.py ", "")],
)
def test_bash_takes_the_completions_of_our_command_only(line, replies):
    program = '{ [[ "$*" == *"-sc query=bash" && $COMP_LINE == "$LINE" ]] && echo lora=small; }'
    script = [
        f"python() {program}; crucible-hydra() {program}",
        complete("install=bash", FLAGS),
        'COMP_WORDBREAKS=" =" COMP_LINE=$LINE COMP_POINT=${#LINE} COMP_WORDS=($LINE)',
        '_crucible_hydra; echo "${COMPREPLY[@]}"',
        complete("uninstall=bash", FLAGS),
    ]
    done = subprocess.run(["bash", "-c", "\n".join(script)], env={"LINE": line}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, replies, "")


@pytest.mark.parametrize("override", ["hydra.job.chdir=true", "hydra/launcher=submitit_local"])
def test_a_stored_config_refuses_hydras_own_settings(override):
    with pytest.raises(ConfigError, match="no effect on a stored run"):
        Composer().amend(load_config("+experiment=quickstart"), [override])


def test_a_single_run_needs_no_sweeper():
    assert load_config("+experiment=quickstart", "hydra.sweeper=null").name == "quickstart"
