"""`ui` and `serve`. Each imports only what it needs, since `serve --model` has no use for MLflow."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from crucible_hydra.errors import ConfigError

_FOR_A_CHECKPOINT = ("budget_usd", "tracking_uri", "base_url", "run", "sweep", "experiment")


def ui(arguments: Namespace) -> None:
    from crucible_hydra.cli.flags import resolver_of
    from crucible_hydra.commands.ui import serve_ui

    stdout = sys.stdout
    with resolver_of(arguments) as resolver:
        serve_ui(resolver, arguments.port or 5000, lambda url: print(f"The MLflow UI: {url}", file=stdout, flush=True))


def serve(arguments: Namespace) -> None:
    port = 8000 if arguments.port is None else arguments.port
    if bool(arguments.ckpt) == bool(arguments.model):
        raise ConfigError("Give either a CKPT, to serve it to OpenAI clients, or --model NAME, for the local service.")
    unused = ("device", "dtype") if arguments.ckpt else _FOR_A_CHECKPOINT
    if given := [name for name in unused if vars(arguments)[name] not in (None, "auto")]:
        form = "CKPT" if arguments.ckpt else "--model"
        raise ConfigError(f"--{given[0].replace('_', '-')} has no effect on `serve {form}`. Remove it.")
    if arguments.ckpt:
        from crucible_hydra.cli.answers import metered_model
        from crucible_hydra.commands.serve import serve_checkpoint

        announce = partial(print, file=sys.stdout, flush=True)
        with metered_model(arguments, "serve") as model:
            serve_checkpoint(model, arguments.host, port, announce)
    else:
        from crucible_hydra.local.serve import serve as serve_models

        weights = Path(arguments.output_dir, "weights").absolute()
        serve_models(arguments.model, weights, arguments.host, port, arguments.device, arguments.dtype)
