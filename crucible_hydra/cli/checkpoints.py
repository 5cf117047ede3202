"""`best` and the `checkpoints` commands."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.export.download import download_bare_adapter, read_manifest
from crucible_hydra.checkpoints.pruning import plan_pruning
from crucible_hydra.checkpoints.retention import Retention
from crucible_hydra.cli.flags import judging_of, resolver_of, selection_of, store_of
from crucible_hydra.cli.output import Shown, report, say, size, table
from crucible_hydra.cli.progress import download_progress
from crucible_hydra.commands import queries
from crucible_hydra.commands.checkpoints import CheckpointManager
from crucible_hydra.commands.connect import open_events
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError
from crucible_hydra.spending.money import money
from crucible_hydra.spending.prices import PRICE_DATE, storage_cost
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.checkpoint_records import Checkpoint

log = logging.getLogger(__name__)


def best(arguments: Namespace) -> None:
    store = store_of(arguments)
    scope = store.scope(selection_of(arguments))
    scope = scope.decisive or scope
    found = queries.best(store, scope, arguments.metric, arguments.mode)
    report(arguments.json, found, lambda _: _show_checkpoint(found, f"The best of {scope.label}:"))


def listing(arguments: Namespace) -> None:
    def show(found: Sequence[Checkpoint]) -> None:
        label = store_of(arguments).scope(selection_of(arguments)).label
        say(f"Live checkpoints of {label}: {len(found):,}. --run, --sweep and --experiment choose another scope.")
        _show_checkpoints(found)
        _show_storage(found, label)

    _manage(arguments, lambda manager: manager.list(), show)


def register(arguments: Namespace) -> None:
    def add(manager: CheckpointManager) -> dict[str, Any]:
        name, replaced = manager.get(arguments.ckpt).name, None
        with suppress(CheckpointNotFoundError):
            replaced = arguments.alias and manager.aliased(arguments.name, arguments.alias)
        address = manager.register(
            name, arguments.name, arguments.alias, if_better=arguments.if_better, **judging_of(arguments)
        )
        return {
            "checkpoint": name,
            "address": address,
            "alias": arguments.alias,
            "replaced": replaced and replaced.name,
        }

    def show(found: Mapping[str, Any]) -> None:
        alias = f" and models:/{arguments.name}@{arguments.alias}" if arguments.alias else ""
        say(f"Registered {found['checkpoint']} as {found['address']}{alias}. It is never pruned and does not expire.")
        if found["replaced"] not in (None, found["checkpoint"]):
            say(f"Until now {arguments.alias} meant {found['replaced']}, which stays registered.")

    _manage(arguments, add, show)


def details(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.get(arguments.ckpt), _show_checkpoint)


def pin(arguments: Namespace) -> None:
    _manage(arguments, lambda manager: manager.pin(arguments.ckpt), lambda found: say(f"Pinned {found.name}."))


def unpin(arguments: Namespace) -> None:
    def show(found: Checkpoint) -> None:
        kept = f" It is still kept, until {found.registered} is deleted from the registry." if found.registered else ""
        say(f"Unpinned {found.name}.{kept}")

    _manage(arguments, lambda manager: manager.unpin(arguments.ckpt), show)


def delete(arguments: Namespace) -> None:
    _manage(
        arguments,
        lambda manager: manager.delete(arguments.ckpt, local=arguments.local),
        lambda found: say(f"Deleted {found.name}."),
    )


def prune(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        store, ranking = resolver.store, (arguments.keep, arguments.metric, arguments.mode)
        plan = plan_pruning(store, resolver.selection, *ranking, mixed_data=arguments.mixed_data)
        retention = Retention(store.records, resolver.services, open_events(store))
        removed = plan.losers if arguments.dry_run else retention.prune(plan)

    def show(_: object) -> None:
        verb, freed = ("Would remove", "free") if arguments.dry_run else ("Removed", "freed")
        say(f"{verb} {len(removed)} from {plan.scope}, and {freed} {size(plan.freed_bytes(removed))}.")
        _show_checkpoints(removed)
        _show_storage(removed, "these")
        for found in plan.stranded:
            say(f"{verb} the weights of {found.name}, whose record was deleted in the MLflow UI.")
        for name, reason in plan.spared.items():
            say(f"Spared {name}: {reason}.")

    report(arguments.json, removed, show)


def download(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        foreign = resolver.is_foreign(arguments.ckpt)
    (_download_foreign if foreign else _download)(arguments)


def _download_foreign(arguments: Namespace) -> None:
    path, target = arguments.ckpt, Path(arguments.dir).expanduser().resolve()
    if arguments.merge or arguments.to_mlflow:
        raise ConfigError(
            f"No run in this store saved {path}, so only its adapter can be had. Remove --merge and --to-mlflow."
        )
    with resolver_of(arguments) as resolver, download_progress() as progress:
        weights = resolver.resolve(path)
        client, model = weights.client(resolver.services), weights.base_model
        for note in download_bare_adapter(client, model, path, target, arguments.overwrite, progress):
            log.warning("%s", note)
    found = {"name": path, "base_model": model, "local_path": str(target)}
    report(arguments.json, found, lambda _: say(f"Downloaded {path}, an adapter for {model}, to {target}."))


def _download(arguments: Namespace) -> None:
    def fetch(manager: CheckpointManager) -> Checkpoint:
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

    _manage(arguments, fetch, show)


def _manage(arguments: Namespace, ask: Callable[[CheckpointManager], Shown], show: Callable[[Shown], None]) -> None:
    with resolver_of(arguments) as resolver:
        result = ask(CheckpointManager(resolver, open_events(resolver.store)))
    report(arguments.json, result, show)


def _show_checkpoint(checkpoint: Checkpoint, title: str | None = None) -> None:
    if title:
        say(title)
    facts = checkpoint.to_json()
    rows = [*((name, value) for name, value in facts.items() if name != "metrics"), *sorted(checkpoint.metrics.items())]
    table(rows[0], rows[1:])


def _show_checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
    if not checkpoints:
        return
    names = {name for checkpoint in checkpoints for name in checkpoint.metrics}
    metrics = sorted(name for name in names if not name.endswith(("/perplexity", "/cut_off")))
    table(
        ["name", "step", *metrics, "size", "kept"],
        [
            [
                found.name,
                found.step,
                *map(found.metrics.get, metrics),
                size(found.size_bytes),
                _keeping(found),
            ]
            for found in checkpoints
        ],
    )


def _keeping(found: Checkpoint) -> str:
    reasons = ["pinned"] * found.pinned + [f"registered as {found.registered}"] * bool(found.registered)
    return ", ".join(reasons) or f"until {found.to_json()['expires_at'] or 'pruned'}"


def _show_storage(checkpoints: Sequence[Checkpoint], scope: str) -> None:
    known = [found for found in checkpoints if found.size_bytes is not None]
    hosted = sum(found.size_bytes or 0 for found in known if found.service == HOSTED_URL)
    cost = (
        f"an estimated {money(storage_cost(hosted))} a month at the prices of {PRICE_DATE}"
        if hosted
        else "no hosted storage cost"
    )
    if known:
        unknown = f" ({len(checkpoints) - len(known)} of unknown size)" if len(known) < len(checkpoints) else ""
        say(f"{size(sum(found.size_bytes or 0 for found in known))} in all for {scope}{unknown}; {cost}.")
