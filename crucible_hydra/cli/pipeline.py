"""The commands as they apply to a pipeline, and how its plan and result read. Heavy modules are imported late."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from crucible_hydra.cli import reports
from crucible_hydra.cli.output import print_json, say, table
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.stages import swept_pipeline
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.run.settings import config_problems
from crucible_hydra.spending.money import money

if TYPE_CHECKING:
    from crucible_hydra.pipeline.definition import Pipeline
    from crucible_hydra.pipeline.results import PipelineResult

DONE = {"reuse": "reused", "resume": "resumed", "train": "trained"}


def train(composer: Composer, overrides: Sequence[str], arguments: Namespace) -> None:
    _run(_composed(composer, overrides), arguments)


def plan(composer: Composer, overrides: Sequence[str], arguments: Namespace) -> None:
    from crucible_hydra.pipeline.results import describe_pipeline
    from crucible_hydra.pipeline.survey import survey_of

    survey = survey_of(_composed(composer, overrides), will_train=False)
    (print_json if arguments.json else _show_plan)(describe_pipeline(survey))


def check(composer: Composer, overrides: Sequence[str]) -> None:
    """The checks that read no data."""
    stages = _composed(composer, overrides).stages
    raise_problems([f"{stage}: {problem}" for stage in stages for problem in config_problems(stage.config)])


def continued(composer: Composer, overrides: Sequence[str], arguments: Namespace, *, anew: bool) -> bool:
    """`resume`, or with `anew` `rerun`. Returns False, having done nothing, if the run is no pipeline's parent."""
    from crucible_hydra.pipeline.definition import stored_pipeline

    if found := stored_pipeline(composer, arguments.run_id, overrides):
        _run(found[0], arguments, within=found[1], anew=anew)
    return found is not None


def refuse_sweep(composer: Composer, overrides: Sequence[str]) -> None:
    """Returns if the sweep is not over a pipeline."""
    if found := swept_pipeline(composer, overrides):
        from crucible_hydra.pipeline.advice import sweep_advice

        raise ConfigError(sweep_advice(composer, *found))


def _composed(composer: Composer, overrides: Sequence[str]) -> "Pipeline":
    from crucible_hydra.pipeline.definition import compose_pipeline

    return compose_pipeline(composer, overrides, composer.load(overrides))


def _run(pipeline: "Pipeline", arguments: Namespace, **options: Any) -> None:
    from crucible_hydra.cli.progress import training_progress
    from crucible_hydra.pipeline.procedure import run_stages

    # Whatever users' callbacks print must not end up inside the JSON.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = run_stages(pipeline, training_progress, **options)
    print_json(result.to_json()) if arguments.json else _show_result(result, pipeline)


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


def _show_result(result: "PipelineResult", pipeline: "Pipeline") -> None:
    from crucible_hydra.methods.criteria import criterion_of

    rows = []
    for stage, defined in zip(result.stages, pipeline.stages, strict=True):
        own, metric = stage.result, criterion_of(defined.config).metric
        assert own.best
        if labels := stage.labels:
            say(f"Stage {stage.stage} trained on the {labels.kept:,} of {labels.answers:,} answers in {labels.file}.")
        figures = [metric, own.baseline.get(metric), own.best.metric(metric)]
        rows.append([f"{stage.stage} {stage.experiment}", DONE[stage.action], own.steps, *figures, own.best.name])
    say("")
    table(["stage", "", "steps", "metric", "before", "best", "checkpoint"], rows)
    cost = "" if result.cost_usd == 0 else f"; all stages cost {money(result.cost_usd)}"
    say("", f"Pipeline {result.run_id}{cost}. Its last stage:")
    reports.show_result(result.stages[-1].result, pipeline.stages[-1].config)
