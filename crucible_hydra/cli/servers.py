"""`ui` and `serve`. Each imports only what it needs, since `serve` has no use for MLflow."""

import sys
from argparse import Namespace
from pathlib import Path


def ui(arguments: Namespace) -> None:
    from crucible_hydra.cli.flags import resolver_of
    from crucible_hydra.commands.ui import serve_ui

    stdout = sys.stdout
    with resolver_of(arguments) as resolver:
        serve_ui(resolver, arguments.port or 5000, lambda url: print(f"The MLflow UI: {url}", file=stdout, flush=True))


def serve(arguments: Namespace) -> None:
    from crucible_hydra.chat.chat_format import load_chat_format
    from crucible_hydra.local.serve import serve as serve_models

    port = 8000 if arguments.port is None else arguments.port
    weights = Path(arguments.output_dir, "weights").absolute()
    serve_models(arguments.model, weights, arguments.host, port, device=arguments.device, chat_format=load_chat_format)
