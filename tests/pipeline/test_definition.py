import pytest

from crucible_hydra import ConfigError, load_config, train
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.commands.resume import StoredRun
from crucible_hydra.pipeline.definition import DEFINITION_FILE, compose_pipeline, stored_pipeline
from crucible_hydra.pipeline.procedure import run_pipeline
from crucible_hydra.run.sizing import is_open
from crucible_hydra.tracking.runs import Tag
from tests.lab import command
from tests.pipeline.conftest import experiment

BOTH = "+experiment=both"


def composed(*overrides):
    composer = checking_composer()
    return compose_pipeline(composer, overrides, composer.load(overrides))


def values(pipeline, key):
    return [stage.config.flatten().get(key) for stage in pipeline.stages]


def test_each_layer_of_settings_beats_the_one_below(lab):
    experiment("own", {"seed": 1, "optimizer": {"beta1": 0.1, "beta2": 0.1, "eps": 0.1}, "lora": {"rank": 2}})
    stage = {"experiment": "own", "overrides": ["optimizer.beta2=0.3", "optimizer.eps=0.3"]}
    shared = {"optimizer": {"beta1": "${vars.x}", "beta2": 0.2, "eps": 0.2}, "vars": {"x": 0.2}}
    shared |= {"data": {"system": 'Say "a, b"\nand \\${stop}.'}}
    experiment("both", lab.shared | shared | {"pipeline": {"stages": [stage, "choices"]}})
    pipeline = composed(BOTH, "optimizer.eps=0.4", "trainer.init_from=tinker://a/weights/b")
    expected = {
        "seed": [1, 0],
        "optimizer.beta1": [0.2, 0.2],
        "optimizer.beta2": [0.3, 0.2],
        "optimizer.eps": [0.4, 0.4],
        "data.system": ['Say "a, b"\nand ${stop}.'] * 2,
        "service.kind": ["tinker"] * 2,
        "name": ["both"] * 2,
        "lora.rank": [2, 2],
        "trainer.init_from": ["tinker://a/weights/b", None],
    }
    assert {key: values(pipeline, key) for key in expected} == expected
    assert "Stage 2 (choices) inherits from stage 1: lora.rank=2." in pipeline.notes


def test_a_method_setting_goes_to_the_stages_that_can_use_it(lab):
    stages = "pipeline.stages=[answers,choices,{experiment:answers,overrides:['method=rl']}]"
    pipeline = composed(BOTH, stages, "method.beta=0.3", "method.loss=ppo")
    assert values(pipeline, "method.beta") == [None, 0.3, None]
    assert values(pipeline, "method.loss") == [None, "dpo", "ppo"]
    assert "method.beta applies only to stage 2." in pipeline.notes


@pytest.mark.parametrize(
    ("second", "override", "message"),
    [
        (
            {"lora": {"rank": 16}},
            "seed=0",
            r"Stage 2 \(second\): lora.rank must be the same as in stage 1.*16 and not 2",
        ),
        ({"output_dir": "elsewhere"}, "seed=0", "output_dir must be the same"),
        ({"trainer": {"init_from": "best"}}, "seed=0", "trainer.init_from has no effect"),
        ({"pipeline": {"stages": ["answers"]}}, "seed=0", "A stage is one run"),
        ({"data": {"train": "absent.jsonl"}}, "seed=0", r"Stage 2 \(second\).*absent.jsonl"),
        ({"data": {"train": "pairs.jsonl"}}, "seed=0", r"(?s)Stage 2 \(second\).*method=dpo"),
        ({}, "method.beta=0.3", "method.beta has no effect with method=sft"),
        ({}, "pipeline.budget_usd=1", "does not cover the first step"),
        ({}, "pipeline.stages=[answers,secnod]", "Did you mean second"),
    ],
)
def test_no_stage_starts_unless_all_pass_their_checks(lab, second, override, message):
    experiment("second", {"data": {"train": "train.jsonl"}} | second)
    with pytest.raises(ConfigError, match=message):
        run_pipeline(BOTH, "pipeline.stages=[answers,second]", override)
    assert not lab.all_runs()


def test_a_pipeline_and_a_run_are_not_mistaken_for_each_other(lab):
    with pytest.raises(ConfigError, match="run_pipeline"):
        train(load_config(BOTH))
    with pytest.raises(ConfigError, match=r"Use trainer\.budget_usd"):
        load_config("+experiment=answers", "pipeline.budget_usd=1")


@pytest.mark.parametrize("override", ["method.teacher=x", "pipeline.stages=[answers,nope]"])
def test_cfg_refuses_the_stages_that_plan_refuses(lab, override):
    assert [command(BOTH, *words, "--cfg", "job").status for words in ([], [override])] == [0, 2]


def test_a_file_that_states_the_default_evaluation_interval_has_set_it(lab):
    experiment("answers", {"eval": {"every": 20}})
    assert not is_open(load_config("+experiment=answers"), "eval.every")
    assert is_open(load_config("+experiment=choices"), "eval.every")


def test_the_packaged_stages_share_their_model_and_their_scorer():
    pipeline = composed("+experiment=router")
    assert values(pipeline, "method.name") == ["sft", "dpo"]
    assert values(pipeline, "eval.scorers") == [["exact_match"]] * 2
    assert not pipeline.notes


@pytest.mark.parametrize("exists", [True, False])
def test_a_pipeline_from_a_store_elsewhere_keeps_its_folder_only_if_that_can_be_written(lab, monkeypatch, exists):
    theirs, mine = lab.folder / "theirs", lab.folder / "mine"
    parent = lab.store.runs.create("both", None, {Tag.PIPELINE: "format 2"})
    (lab.folder / DEFINITION_FILE).write_text(composed(BOTH, f"output_dir={theirs}").dump())
    lab.store.runs.store_files(parent.id, [lab.folder / DEFINITION_FILE], "")
    for folder in (mine, theirs)[: 1 + exists]:
        folder.mkdir()
    monkeypatch.chdir(mine)
    stored = StoredRun(checking_composer(), parent.id, [f"tracking.uri=sqlite:///{lab.outputs}/mlflow.db"])
    assert values(stored_pipeline(stored), "output_dir") == [str(theirs if exists else mine / "outputs")] * 2


def test_a_stored_pipeline_refuses_a_sweeps_budget(lab):
    parent = lab.store.runs.create("both", None, {Tag.PIPELINE: "format 2"})
    printed = command("resume", parent.id, "sweep.budget_usd=1")
    assert printed.status == 2 and "budget is pipeline.budget_usd" in printed.err
