"""The commands that take Hydra overrides. Heavy modules are imported late, so that a bad override fails fast."""

from argparse import Namespace
from importlib.metadata import version
from typing import Any

from crucible_hydra.cli.output import keeping_json_clean, print_json, report, say, table
from crucible_hydra.cli.parser import COMMANDS, flags_of, parser_of, place_of
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config import app
from crucible_hydra.config.completion import complete
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.overrides import as_override
from crucible_hydra.config.schema import Config
from crucible_hydra.config.stages import swept_pipeline
from crucible_hydra.errors import ConfigError


def train(arguments: Namespace) -> None:
    if arguments.version:
        return say(f"crucible_hydra {version('crucible-hydra')}")
    if arguments.shell_completion:
        return print(complete(arguments.shell_completion, {name: flags_of(name) for name in COMMANDS}))
    composer = _composer(arguments)
    if arguments.cfg or arguments.info or arguments.hydra_help:
        return _show(composer, arguments)
    if arguments.resolve or arguments.package:
        raise ConfigError("--resolve and --package go with --cfg. Add --cfg job.")
    if arguments.multirun:
        return _sweep(composer, arguments)
    config = composer.load(arguments.overrides)
    if config.pipeline.stages:
        from crucible_hydra.cli import pipeline

        return pipeline.train(arguments, composer, config)
    if config.data.train is None:
        return _list_experiments(composer, arguments)
    return app.run_task(composer, arguments.overrides, lambda: _run(arguments, config))


def resume(arguments: Namespace, *, anew: bool = False) -> None:
    from crucible_hydra.cli import pipeline
    from crucible_hydra.commands.resume import StoredRun

    composer = _composer(arguments)
    stored = StoredRun(composer, arguments.run_id, arguments.overrides)
    if stored.is_pipeline:
        pipeline.resume(arguments, stored, anew=anew)
    elif anew:
        _run(arguments, stored.to_rerun(), repeats=stored.run)
    else:
        _run(arguments, stored.to_resume(), resumes=stored.run.id)


def rerun(arguments: Namespace) -> None:
    resume(arguments, anew=True)


def plan(arguments: Namespace) -> None:
    from crucible_hydra.cli.reports import show_plan
    from crucible_hydra.run.plan import describe, make_plan

    composer = _composer(arguments)
    if arguments.multirun:
        from crucible_hydra.sweep.design import Design

        _refuse_swept_pipeline(composer, arguments)
        plans = Design.of(composer, arguments.overrides).plans()
    elif (config := composer.load(arguments.overrides)).pipeline.stages:
        from crucible_hydra.cli import pipeline

        return pipeline.plan(arguments, composer, config)
    else:
        plans = [make_plan(config)]
    return report(arguments.json, describe(plans), show_plan)


def init(arguments: Namespace) -> None:
    from crucible_hydra.cli.flags import store_of
    from crucible_hydra.commands.init import write_from_run, write_starter
    from crucible_hydra.run.advice import command_for

    if (arguments.file is None) == (arguments.from_run is None):
        raise ConfigError("Give either a data FILE or --from RUN_ID.")
    if arguments.file is None:
        path = write_from_run(store_of(arguments), arguments.from_run, arguments.name)
    else:
        path = write_starter(arguments.file, arguments.name, arguments.overrides)
    place = Config().with_values(place_of(arguments))
    words = [f"+experiment={path.stem}", *(["service=tinker"] if arguments.base_url else [])]
    say(f"Wrote {path}. Check it, then train:", *(f"  {command_for(place, *verb, *words)}" for verb in (["plan"], [])))


def _composer(arguments: Namespace) -> Composer:
    """Also adds the flags of `place_of` to the overrides."""
    arguments.overrides = [*arguments.overrides, *(as_override(*pair) for pair in place_of(arguments).items())]
    return checking_composer(arguments.config_dir)


def _run(arguments: Namespace, config: Config, **options: Any) -> None:
    from crucible_hydra.cli.progress import training_progress
    from crucible_hydra.cli.reports import show_result
    from crucible_hydra.commands.train import run_to_end
    from crucible_hydra.run.procedure import Job
    from crucible_hydra.training.steering import Requests

    with training_progress(config) as progress, keeping_json_clean(arguments.json):
        result = run_to_end(Job(config, subscribers=[progress], **options), Requests())
    report(arguments.json, result, lambda _: show_result(result, config))


def _sweep(composer: Composer, arguments: Namespace) -> None:
    _refuse_swept_pipeline(composer, arguments)
    from crucible_hydra.cli.reports import show_sweep
    from crucible_hydra.sweep.trial import run_launched_trial

    with keeping_json_clean(arguments.json):
        result = app.run_sweep(composer, arguments.overrides, run_launched_trial)
    report(arguments.json, result.report, lambda found: show_sweep(found, result.config))
    if result.shortfall:
        raise result.shortfall


def _refuse_swept_pipeline(composer: Composer, arguments: Namespace) -> None:
    if found := swept_pipeline(composer, arguments.overrides):
        from crucible_hydra.pipeline.advice import sweep_advice

        raise ConfigError(sweep_advice(composer, *found))


def _show(composer: Composer, arguments: Namespace) -> None:
    overrides, sweeping = arguments.overrides, arguments.multirun
    if arguments.cfg:
        app.show_config(composer, overrides, arguments.cfg, arguments.package, arguments.resolve, sweeping)
        if sweeping:
            from crucible_hydra.sweep.design import Design

            Design.of(composer, overrides)
        elif (config := composer.load(overrides)).pipeline.stages:
            from crucible_hydra.cli import pipeline

            pipeline.check(arguments, composer, config)
    elif arguments.hydra_help:
        app.show_hydra_help(composer, parser_of(""))
    else:
        app.show_info(composer, overrides, arguments.info)


def _list_experiments(composer: Composer, arguments: Namespace) -> None:
    experiments = composer.experiments()
    if arguments.overrides:
        raise ConfigError(f"There is no training data. Add data.train=FILE, or +experiment={' or '.join(experiments)}.")
    if arguments.json:
        return print_json(experiments)
    table(["experiment", ""], experiments.items())
    return say("", "Train one with +experiment=NAME, or on your own file with data.train=FILE. See --help for more.")
