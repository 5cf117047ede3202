"""`ui` and `serve`. Each imports only what it needs, since `serve` has no use for MLflow."""

from argparse import Namespace
from pathlib import Path


def ui(arguments: Namespace) -> None:
    from crucible_hydra.cli.flags import selection_of, store_of
    from crucible_hydra.commands.connect import open_services
    from crucible_hydra.commands.ui import serve_ui

    def announce(url: str) -> None:
        print(f"The MLflow UI: {url}", flush=True)

    serve_ui(
        store_of(arguments),
        lambda: open_services(arguments.output_dir, arguments.base_url),
        selection_of(arguments),
        arguments.port or 5000,
        announce,
    )


def serve(arguments: Namespace) -> None:
    from crucible_hydra.chat.chat_format import load_chat_format
    from crucible_hydra.local.serve import serve as serve_models

    port = 8000 if arguments.port is None else arguments.port
    weights = Path(arguments.output_dir, "weights").absolute()
    serve_models(arguments.model, weights, arguments.host, port, device=arguments.device, chat_format=load_chat_format)
