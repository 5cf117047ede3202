"""The commands as they apply to a pipeline, and how its plan and result read.

`whole` is the config that the command's overrides load as.
"""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from crucible_hydra.cli import reports
from crucible_hydra.cli.output import keeping_json_clean, report, say, table
from crucible_hydra.cli.progress import training_progress
from crucible_hydra.commands.resume import StoredRun
from crucible_hydra.config.app import run_task
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import raise_problems
from crucible_hydra.pipeline.definition import Pipeline, compose_pipeline, stored_pipeline
from crucible_hydra.pipeline.procedure import run_stages
from crucible_hydra.pipeline.results import PipelineResult, describe_pipeline
from crucible_hydra.pipeline.status import status_of
from crucible_hydra.run.settings import config_problems
from crucible_hydra.spending.money import money

DONE = {"reuse": "reused", "resume": "resumed", "train": "trained"}


def train(arguments: Namespace, composer: Composer, whole: Config) -> None:
    pipeline = compose_pipeline(composer, arguments.overrides, whole)  # Before Hydra's job changes the folder.
    run_task(composer, arguments.overrides, lambda: _run(pipeline, arguments))


def resume(arguments: Namespace, stored: StoredRun, *, anew: bool) -> None:
    _run(stored_pipeline(stored), arguments, within=stored.run, anew=anew)


def plan(arguments: Namespace, composer: Composer, whole: Config) -> None:
    status = status_of(compose_pipeline(composer, arguments.overrides, whole), will_train=False)
    report(arguments.json, describe_pipeline(status), _show_plan)


def check(arguments: Namespace, composer: Composer, whole: Config) -> None:
    """The checks that read no data."""
    stages = compose_pipeline(composer, arguments.overrides, whole).stages
    raise_problems([f"{stage}: {problem}" for stage in stages for problem in config_problems(stage.config)])


def _run(pipeline: Pipeline, arguments: Namespace, **options: Any) -> None:
    with keeping_json_clean(arguments.json):
        result = run_stages(pipeline, training_progress, **options)
    report(arguments.json, result, lambda _: _show_result(result, pipeline))


def _show_plan(plan: Mapping[str, Any]) -> None:
    rows = []
    for stage in plan["stages"]:
        own = stage["plan"] or {"steps": 0, "train_tokens": 0, "cost_usd": 0.0}
        name = f"{stage['stage']} {stage['experiment']}"
        rows.append([name, stage["method"], stage["action"], own["steps"], own["train_tokens"], money(own["cost_usd"])])
        if stage["plan"]:
            again = f", trained again because {'; '.join(stage['reasons'])}" if stage["reasons"] else ""
            say(f"Stage {stage['stage']} ({stage['experiment']}){again}")
            reports.show_plan(own)
            say("")
    total = ["total", "", "", plan["steps"], plan["train_tokens"], money(plan["cost_usd"])]
    table(["stage", "method", "action", "steps", "training tokens", "cost"], [*rows, total])
    for number, labels in plan["labels"].items():
        state = f"kept {labels['kept']:,} of" if labels["kept"] else "asks for"
        cost = f"{'' if labels['kept'] else 'at most '}{money(labels['cost_usd'])}"
        say(f"Before stage {number}, predict {state} {labels['answers']:,} answers, at a cost of {cost}.")
    if plan["waiting"]:
        say(f"{plan['waiting'][0]} and any after it can be planned only once predict has written its rows.")
    if budget := plan["budget_usd"]:
        is_short = plan["cost_usd"] is None or plan["spent_usd"] + plan["cost_usd"] > budget
        spent = f", of which {money(plan['spent_usd'])} is spent" if plan["spent_usd"] else ""
        say(f"The budget is {money(budget)}{spent}." + " It may end the pipeline early." * is_short)
    if plan["notes"]:
        say(*plan["notes"])


def _show_result(result: PipelineResult, pipeline: Pipeline) -> None:
    rows = []
    for stage, defined in zip(result.stages, pipeline.stages, strict=True):
        assert stage.result.best
        if labels := stage.labels:
            say(f"Stage {stage.stage} trained on the {labels.kept:,} of {labels.answers:,} answers in {labels.file}.")
        rows.append([defined.name, DONE[stage.action], *stage.figures(defined.config), stage.result.best.name])
    say("")
    table(["stage", "", "steps", "metric", "before", "best", "checkpoint"], rows)
    cost = "" if result.cost_usd == 0 else f"; all stages cost {money(result.cost_usd)}"
    say("", f"Pipeline {result.run_id}{cost}. Its last stage:")
    reports.show_result(result.stages[-1].result, pipeline.stages[-1].config)
