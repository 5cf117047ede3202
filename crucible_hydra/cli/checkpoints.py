"""The `checkpoints` commands, and `sync`."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from crucible_hydra.checkpoints.export.download import download_bare_adapter, read_manifest
from crucible_hydra.checkpoints.pruning import plan_pruning
from crucible_hydra.cli.flags import judging_of, resolver_of
from crucible_hydra.cli.output import main_metrics, print_json, report, say, size, table
from crucible_hydra.cli.progress import download_progress
from crucible_hydra.cli.runs import show_checkpoint
from crucible_hydra.commands.checkpoints import CheckpointManager
from crucible_hydra.commands.sync import sync as deliver
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError
from crucible_hydra.spending.money import money
from crucible_hydra.spending.prices import PRICE_DATE, storage_cost
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.checkpoint_records import Checkpoint

log = logging.getLogger(__name__)


def listing(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = CheckpointManager(resolver).list()
    if arguments.json:
        print_json(found)
        return
    label = resolver.store.scope(resolver.selection).label
    say(f"Live checkpoints of {label}: {len(found):,}. --run, --sweep and --experiment choose another scope.")
    _show_checkpoints(found)
    _show_storage(found, label)


def register(arguments: Namespace) -> None:
    alias, replaced = arguments.alias, None
    with resolver_of(arguments) as resolver:
        manager = CheckpointManager(resolver)
        name = manager.get(arguments.ckpt).name
        with suppress(CheckpointNotFoundError):
            if alias and (current := manager.aliased(arguments.name, alias)):
                replaced = current.name
        address = manager.register(name, arguments.name, alias, if_better=arguments.if_better, **judging_of(arguments))
    also = f" and models:/{arguments.name}@{alias}" if alias else ""
    lines = [f"Registered {name} as {address}{also}. It is never pruned and does not expire."]
    if replaced not in (None, name):
        lines.append(f"Until now {alias} meant {replaced}, which stays registered.")
    found = {"checkpoint": name, "address": address, "alias": alias, "replaced": replaced}
    report(arguments.json, found, lambda _: say(*lines))


def details(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = CheckpointManager(resolver).get(arguments.ckpt)
    report(arguments.json, found, show_checkpoint)


def pin(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = CheckpointManager(resolver).pin(arguments.ckpt)
    report(arguments.json, found, lambda _: say(f"Pinned {found.name}."))


def unpin(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = CheckpointManager(resolver).unpin(arguments.ckpt)
    kept = f" It is still kept, until {found.registered} is deleted from the registry." if found.registered else ""
    report(arguments.json, found, lambda _: say(f"Unpinned {found.name}.{kept}"))


def delete(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = CheckpointManager(resolver).delete(arguments.ckpt, local=arguments.local)
    report(arguments.json, found, lambda _: say(f"Deleted {found.name}."))


def prune(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        ranking = arguments.keep, arguments.metric, arguments.mode
        plan = plan_pruning(resolver.store, resolver.selection, *ranking, mixed_data=arguments.mixed_data)
        removed = plan.losers if arguments.dry_run else CheckpointManager(resolver).retention.prune(plan)
    if arguments.json:
        print_json(removed)
        return
    verb, freed = ("Would remove", "free") if arguments.dry_run else ("Removed", "freed")
    say(f"{verb} {len(removed)} from {plan.scope}, and {freed} {size(plan.freed_bytes(removed))}.")
    _show_checkpoints(removed)
    _show_storage(removed, "these")
    for found in plan.stranded:
        say(f"{verb} the weights of {found.name}, whose record was deleted in the MLflow UI.")
    for name, reason in plan.spared.items():
        say(f"Spared {name}: {reason}.")


def download(arguments: Namespace) -> None:
    name, target = arguments.ckpt, Path(arguments.dir).expanduser().resolve()
    with resolver_of(arguments) as resolver, download_progress() as progress:
        if not resolver.is_foreign(name):
            options = {option: getattr(arguments, option) for option in ("merge", "overwrite", "to_mlflow")}
            found = CheckpointManager(resolver).download(name, target, on_progress=progress, **options).to_json()
            manifest = read_manifest(target)
            notes, text = manifest["notes"], f"Downloaded {found['name']} to {target}.\n  {manifest['vllm']}"
        elif arguments.merge or arguments.to_mlflow:
            raise ConfigError(
                f"No run in this store saved {name}, so only its adapter can be had. Remove --merge and --to-mlflow."
            )
        else:
            weights = resolver.resolve(name)
            client, model = weights.client(resolver.services), weights.base_model
            notes = download_bare_adapter(client, model, name, target, arguments.overwrite, progress)
            found = {"name": name, "base_model": model, "local_path": str(target)}
            text = f"Downloaded {name}, an adapter for {model}, to {target}."
    for note in notes:
        log.warning("%s", note)
    report(arguments.json, found, lambda _: say(text))


def sync(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        delivered = deliver(resolver)
    lines = [f"Delivered {run['records']:,} records of run {run['run_id']}." for run in delivered]
    report(arguments.json, delivered, lambda _: say(*lines or [f"Nothing waits in {resolver.store.output_dir}."]))


def _show_checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
    if not checkpoints:
        return
    metrics = sorted(main_metrics({name for checkpoint in checkpoints for name in checkpoint.metrics}))
    rows = [
        [found.name, found.step, *map(found.metrics.get, metrics), size(found.size_bytes), _keeping(found)]
        for found in checkpoints
    ]
    table(["name", "step", *metrics, "size", "kept"], rows)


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
