"""The commands that take Hydra overrides. Heavy modules are imported late, so that a bad override fails fast."""

import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

from crucible_hydra.cli import pipeline, reports
from crucible_hydra.cli.output import print_json, say, table
from crucible_hydra.cli.parser import COMMANDS, flags_of, parser_of
from crucible_hydra.commands.configure import checking_composer
from crucible_hydra.config import app
from crucible_hydra.config.completion import complete
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.overrides import as_override
from crucible_hydra.config.schema import Config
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
        pipeline.refuse_sweep(composer, arguments.overrides)
        return _sweep(composer, arguments)
    config = composer.load(arguments.overrides)
    if config.pipeline.stages:
        return app.run_task(
            composer, arguments.overrides, lambda: pipeline.train(composer, arguments.overrides, arguments)
        )
    if config.data.train is None:
        return _list_experiments(composer, arguments)
    return app.run_task(composer, arguments.overrides, lambda: _run(arguments, config))


def resume(arguments: Namespace) -> None:
    from crucible_hydra.commands.resume import to_resume

    composer = _composer(arguments)
    if pipeline.continued(composer, arguments.overrides, arguments, anew=False):
        return
    config, run = to_resume(composer, arguments.run_id, arguments.overrides)
    _run(arguments, config, resumes=run.id)


def rerun(arguments: Namespace) -> None:
    from crucible_hydra.commands.resume import to_rerun

    composer = _composer(arguments)
    if pipeline.continued(composer, arguments.overrides, arguments, anew=True):
        return
    config, run = to_rerun(composer, arguments.run_id, arguments.overrides)
    _run(arguments, config, repeats=run)


def plan(arguments: Namespace) -> None:
    from crucible_hydra.run.plan import describe, make_plan

    composer = _composer(arguments)
    if arguments.multirun:
        from crucible_hydra.sweep.design import Design

        pipeline.refuse_sweep(composer, arguments.overrides)
        plans = Design.of(composer, arguments.overrides).plans()
    elif (config := composer.load(arguments.overrides)).pipeline.stages:
        return pipeline.plan(composer, arguments.overrides, arguments)
    else:
        plans = [make_plan(config)]
    return (print_json if arguments.json else reports.show_plan)(describe(plans))


def init(arguments: Namespace) -> None:
    from crucible_hydra.commands.init import write_from_run, write_starter
    from crucible_hydra.run.advice import PROGRAM
    from crucible_hydra.tracking.store import Store

    if (arguments.file is None) == (arguments.from_run is None):
        raise ConfigError("Give either a data FILE or --from RUN_ID.")
    if arguments.file is None:
        path = write_from_run(Store(arguments.output_dir, arguments.tracking_uri), arguments.from_run, arguments.name)
    else:
        path = write_starter(arguments.file, arguments.name, arguments.overrides)
    place = [word for word in _place(arguments) if word != "output_dir=outputs"]
    say(
        f"Wrote {path}. Check it, then train:",
        *(f"  {PROGRAM} {shlex.join([*verb, f'+experiment={path.stem}', *place])}" for verb in (["plan"], [])),
    )


def _composer(arguments: Namespace) -> Composer:
    """Also adds the flags of `_place` to the overrides."""
    arguments.overrides = [*arguments.overrides, *_place(arguments)]
    return checking_composer(arguments.config_dir)


def _place(arguments: Namespace) -> list[str]:
    """The flags that say where the store and the server are, as the overrides that mean the same."""
    given = {
        "output_dir": arguments.output_dir,
        "tracking.uri": arguments.tracking_uri,
        "service.base_url": arguments.base_url,
    }
    return [as_override(key, value) for key, value in given.items() if value is not None]


def _run(arguments: Namespace, config: Config, **options: Any) -> None:
    from crucible_hydra.cli.progress import training_progress
    from crucible_hydra.commands.train import run_to_end
    from crucible_hydra.run.procedure import Job
    from crucible_hydra.training.steering import Requests

    # Whatever users' callbacks print must not end up inside the JSON.
    with (
        training_progress(config) as progress,
        redirect_stdout(sys.stderr if arguments.json else sys.stdout),
    ):
        result = run_to_end(Job(config, subscribers=[progress], **options), Requests())
    print_json(result.to_json()) if arguments.json else reports.show_result(result, config)


def _sweep(composer: Composer, arguments: Namespace) -> None:
    from crucible_hydra.sweep.trial import run_launched_trial

    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = app.run_sweep(composer, arguments.overrides, run_launched_trial)
    print_json(result.report) if arguments.json else reports.show_sweep(result.report, result.config)
    if result.shortfall:
        raise result.shortfall


def _show(composer: Composer, arguments: Namespace) -> None:
    overrides, sweeping = arguments.overrides, arguments.multirun
    if arguments.cfg:
        app.show_config(composer, overrides, arguments.cfg, arguments.package, arguments.resolve, sweeping)
        if sweeping:
            from crucible_hydra.sweep.design import Design

            Design.of(composer, overrides)
        elif composer.load(overrides).pipeline.stages:
            pipeline.check(composer, overrides)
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
