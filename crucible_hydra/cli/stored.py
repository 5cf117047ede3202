"""The commands that work on what runs have stored."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.export.download import read_manifest
from crucible_hydra.checkpoints.manager import CheckpointManager
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.checkpoints.targets import find_target
from crucible_hydra.cli.flags import selection_of, services_of, store_of
from crucible_hydra.cli.output import Shown, money, report, say, size, table
from crucible_hydra.cli.progress import download_progress
from crucible_hydra.commands import queries, upkeep
from crucible_hydra.commands.connect import open_events
from crucible_hydra.commands.sample import sample as sample_reply
from crucible_hydra.commands.ui import serve_ui
from crucible_hydra.prices import PRICE_DATE, storage_cost
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.checkpoint_records import Checkpoint

log = logging.getLogger(__name__)


def best(arguments: Namespace) -> None:
    found = queries.best(store_of(arguments), selection_of(arguments), arguments.metric, arguments.mode)
    report(arguments.json, found, _show_checkpoint)


def checkpoints_list(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.list(), _show_checkpoints)


def checkpoints_show(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.get(arguments.ckpt), _show_checkpoint)


def checkpoints_pin(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.pin(arguments.ckpt), lambda found: say(f"Pinned {found.name}."))


def checkpoints_unpin(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.unpin(arguments.ckpt), lambda found: say(f"Unpinned {found.name}."))


def checkpoints_delete(arguments: Namespace) -> None:
    _manage(
        arguments,
        lambda manager: manager.delete(arguments.ckpt, local=arguments.local),
        lambda found: say(f"Deleted {found.name}."),
    )


def checkpoints_prune(arguments: Namespace) -> None:
    def show(removed: Sequence[Checkpoint]) -> None:
        say(f"{'Would remove' if arguments.dry_run else 'Removed'} {len(removed)}.")
        if removed:
            _show_checkpoints(removed)

    options = (arguments.keep, arguments.metric, arguments.mode)
    store = store_of(arguments)
    with services_of(arguments) as services:
        retention = Retention(store.records, services, open_events(store))
        removed = upkeep.prune(store, retention, selection_of(arguments), *options, dry_run=arguments.dry_run)
    report(arguments.json, removed, show)


def checkpoints_download(arguments: Namespace) -> None:
    def download(manager: CheckpointManager) -> Checkpoint:
        options = {name: getattr(arguments, name) for name in ("merge", "overwrite", "to_mlflow")}
        with download_progress() as progress:
            found = manager.download(arguments.ckpt, arguments.dir, on_progress=progress, **options)
        for note in read_manifest(Path(str(found.local_path)))["notes"]:
            log.warning("%s", note)
        return found

    def show(found: Checkpoint) -> None:
        say(
            f"Downloaded {found.name} to {found.local_path}.", f"  {read_manifest(Path(str(found.local_path)))['vllm']}"
        )

    _manage(arguments, download, show)


def sample(arguments: Namespace) -> None:
    def show(reply: Mapping[str, Any]) -> None:
        say(reply["text"])
        if reply["stop_reason"] == "length":
            log.warning("The reply was cut off at %d tokens. Raise --max-tokens for more.", reply["tokens"])

    options = {name: getattr(arguments, name) for name in ("temperature", "top_p", "max_tokens")}
    messages = Path(arguments.messages) if arguments.messages else None
    with services_of(arguments) as services:
        target = find_target(store_of(arguments), services, selection_of(arguments), arguments.ckpt)
        reply = sample_reply(services, target, arguments.prompt, messages, **options)
    report(arguments.json, reply, show)


def runs(arguments: Namespace) -> None:
    def show(found: Sequence[Mapping[str, Any]]) -> None:
        columns = ("run_id", "name", "started_at", "outcome", "model")
        metrics = ("train/loss", "eval/loss", "cost/usd")
        table([*columns, *metrics], [[*map(run.get, columns), *map(run["latest"].get, metrics)] for run in found])

    report(arguments.json, queries.list_runs(store_of(arguments), selection_of(arguments)), show)


def summary(arguments: Namespace) -> None:
    def show(found: Mapping[str, Any]) -> None:
        facts = [(name, value) for name, value in found.items() if not isinstance(value, Mapping)]
        table(facts[0], facts[1:])
        for title, figures in (("metric", found["metrics"]), ("model", found["inference"])):
            if figures:
                columns = list(max(figures.values(), key=len))
                say("")
                table([title, *columns], [[name, *map(row.get, columns)] for name, row in figures.items()])

    report(arguments.json, queries.summary(store_of(arguments), arguments.run_id), show)


def sync(arguments: Namespace) -> None:
    def show(delivered: Sequence[Mapping[str, Any]]) -> None:
        say(
            *[f"Delivered {run['records']:,} records of run {run['run_id']}." for run in delivered]
            or ["Nothing waits."]
        )

    store = store_of(arguments)
    with services_of(arguments) as services:
        delivered = upkeep.sync(store, Retention(store.records, services, open_events(store)))
    report(arguments.json, delivered, show)


def ui(arguments: Namespace) -> None:
    serve_ui(
        store_of(arguments),
        selection_of(arguments),
        arguments.port or 5000,
        lambda url: print(f"The MLflow UI: {url}", flush=True),
    )


def serve(arguments: Namespace) -> None:
    from crucible_hydra.local.serve import serve as serve_models

    port = 8000 if arguments.port is None else arguments.port
    serve_models(arguments.model, Path(arguments.output_dir, "weights").absolute(), arguments.host, port)


def _manage(arguments: Namespace, ask: Callable[[CheckpointManager], Shown], show: Callable[[Shown], None]) -> None:
    store = store_of(arguments)
    with services_of(arguments) as services:
        result = ask(CheckpointManager(store, services, selection_of(arguments), open_events(store)))
    report(arguments.json, result, show)


def _show_checkpoint(checkpoint: Checkpoint) -> None:
    facts = checkpoint.to_json()
    rows = [*((name, value) for name, value in facts.items() if name != "metrics"), *sorted(checkpoint.metrics.items())]
    table(rows[0], rows[1:])


def _show_checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
    names = {name for checkpoint in checkpoints for name in checkpoint.metrics}
    metrics = sorted(name for name in names if not name.endswith(("/perplexity", "/cut_off")))
    table(
        ["name", "step", *metrics, "size", "expires"],
        [
            [
                found.name,
                found.step,
                *map(found.metrics.get, metrics),
                size(found.size_bytes),
                "pinned" if found.pinned else found.to_json()["expires_at"] or "never",
            ]
            for found in checkpoints
        ],
    )
    known = [found for found in checkpoints if found.size_bytes is not None]
    hosted = sum(found.size_bytes or 0 for found in known if found.service == HOSTED_URL)
    cost = (
        f"an estimated {money(storage_cost(hosted))} a month at the prices of {PRICE_DATE}"
        if hosted
        else "no hosted storage cost"
    )
    if known:
        unknown = f" ({len(checkpoints) - len(known)} of unknown size)" if len(known) < len(checkpoints) else ""
        say(f"{size(sum(found.size_bytes or 0 for found in known))} in all{unknown}; {cost}.")
