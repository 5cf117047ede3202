"""The commands that work on what runs have stored."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from crucible_hydra.checkpoints.export.download import read_manifest
from crucible_hydra.cli.output import clipped, figure, money, print_json, say, size, table
from crucible_hydra.cli.progress import download_progress
from crucible_hydra.commands import evaluate as evaluation
from crucible_hydra.commands import queries, upkeep
from crucible_hydra.commands.sample import sample as sample_reply
from crucible_hydra.commands.ui import serve_ui
from crucible_hydra.commands.workspace import Workspace, open_workspace, service_at
from crucible_hydra.prices import PRICE_DATE, storage_cost
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.store import Selection

SHOWN_CHANGES = 10

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def best(arguments: Namespace) -> None:
    _report(arguments, lambda space: queries.best(space, arguments.metric, arguments.mode), _show_checkpoint)


def checkpoints_list(arguments: Namespace) -> None:
    _report(arguments, lambda space: space.checkpoints.list(), _show_checkpoints)


def checkpoints_show(arguments: Namespace) -> None:
    _report(arguments, lambda space: space.checkpoints.get(arguments.ckpt), _show_checkpoint)


def checkpoints_pin(arguments: Namespace) -> None:
    _report(arguments, lambda space: space.checkpoints.pin(arguments.ckpt), lambda found: say(f"Pinned {found.name}."))


def checkpoints_unpin(arguments: Namespace) -> None:
    _report(
        arguments, lambda space: space.checkpoints.unpin(arguments.ckpt), lambda found: say(f"Unpinned {found.name}.")
    )


def checkpoints_delete(arguments: Namespace) -> None:
    _report(
        arguments,
        lambda space: space.checkpoints.delete(arguments.ckpt, local=arguments.local),
        lambda found: say(f"Deleted {found.name}."),
    )


def checkpoints_prune(arguments: Namespace) -> None:
    def show(removed: Sequence[Checkpoint]) -> None:
        say(f"{'Would remove' if arguments.dry_run else 'Removed'} {len(removed)}.")
        if removed:
            _show_checkpoints(removed)

    options = (arguments.keep, arguments.metric, arguments.mode)
    _report(arguments, lambda space: upkeep.prune(space, *options, dry_run=arguments.dry_run), show)


def checkpoints_download(arguments: Namespace) -> None:
    def download(space: Workspace) -> Checkpoint:
        options = {name: getattr(arguments, name) for name in ("merge", "overwrite", "to_mlflow")}
        with download_progress() as progress:
            found = space.checkpoints.download(arguments.ckpt, arguments.dir, on_progress=progress, **options)
        for note in read_manifest(Path(str(found.local_path)))["notes"]:
            log.warning("%s", note)
        return found

    def show(found: Checkpoint) -> None:
        say(
            f"Downloaded {found.name} to {found.local_path}.", f"  {read_manifest(Path(str(found.local_path)))['vllm']}"
        )

    _report(arguments, download, show)


def sample(arguments: Namespace) -> None:
    def show(reply: Mapping[str, Any]) -> None:
        say(reply["text"])
        if reply["stop_reason"] == "length":
            log.warning("The reply was cut off at %d tokens. Raise --max-tokens for more.", reply["tokens"])

    options = {name: getattr(arguments, name) for name in ("temperature", "top_p", "max_tokens")}
    messages = Path(arguments.messages) if arguments.messages else None
    _report(arguments, lambda space: sample_reply(space, arguments.ckpt, arguments.prompt, messages, **options), show)


def evaluate(arguments: Namespace) -> None:
    def show(found: Mapping[str, Any]) -> None:
        table([found["checkpoint"], f"{found['rows']:,} rows"], found["metrics"].items())
        for rows in found["tables"].values():
            say("")
            table(list(rows[0]), [list(row.values()) for row in rows])

    _report(arguments, lambda space: evaluation.evaluate(space, arguments.ckpt, arguments.data), show)


def compare(arguments: Namespace) -> None:
    _report(
        arguments, lambda space: evaluation.compare(space, arguments.a, arguments.b, arguments.data), _show_comparison
    )


def runs(arguments: Namespace) -> None:
    def show(found: Sequence[Mapping[str, Any]]) -> None:
        columns = ("run_id", "name", "started_at", "outcome", "model")
        metrics = ("train/loss", "eval/loss", "cost/usd")
        table([*columns, *metrics], [[*map(run.get, columns), *map(run["latest"].get, metrics)] for run in found])

    _report(arguments, queries.list_runs, show)


def summary(arguments: Namespace) -> None:
    def show(found: Mapping[str, Any]) -> None:
        facts = [(name, value) for name, value in found.items() if not isinstance(value, Mapping)]
        table(facts[0], facts[1:])
        for title, figures in (("metric", found["metrics"]), ("model", found["inference"])):
            if figures:
                columns = list(max(figures.values(), key=len))
                say("")
                table([title, *columns], [[name, *map(row.get, columns)] for name, row in figures.items()])

    _report(arguments, lambda space: queries.summary(space, arguments.run_id), show)


def sync(arguments: Namespace) -> None:
    def show(delivered: Sequence[Mapping[str, Any]]) -> None:
        say(
            *[f"Delivered {run['records']:,} records of run {run['run_id']}." for run in delivered]
            or ["Nothing waits."]
        )

    _report(arguments, upkeep.sync, show)


def ui(arguments: Namespace) -> None:
    with _workspace(arguments) as space:
        serve_ui(space, arguments.port or 5000, lambda url: print(f"The MLflow UI: {url}", flush=True))


def serve(arguments: Namespace) -> None:
    from crucible_hydra.local.serve import serve as serve_models

    port = 8000 if arguments.port is None else arguments.port
    serve_models(arguments.model, Path(arguments.output_dir, "weights").absolute(), arguments.host, port)


def _workspace(arguments: Namespace) -> AbstractContextManager[Workspace]:
    given = vars(arguments)
    selection = Selection(given.get("run"), given.get("sweep"), given.get("experiment"))
    service = service_at(arguments.base_url, given.get("client", "http"))
    return open_workspace(arguments.output_dir, arguments.tracking_uri, service, selection)


def _report(arguments: Namespace, ask: Callable[[Workspace], Result], show: Callable[[Result], None]) -> None:
    with _workspace(arguments) as space, redirect_stdout(sys.stderr):
        result = ask(space)
    print_json(_jsonable(result)) if arguments.json else show(result)


def _jsonable(result: Any) -> Any:
    if isinstance(result, list):
        return [_jsonable(item) for item in result]
    return result.to_json() if isinstance(result, Checkpoint) else result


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


def _show_comparison(found: Mapping[str, Any]) -> None:
    table(
        [f"{found['rows']:,} rows", found["a"], found["b"], "difference", "95% interval", ""],
        [
            [
                name,
                row["a"],
                row["b"],
                f"{row['difference']:+.4f}",
                f"{row['low']:+.4f} to {row['high']:+.4f}",
                "within noise" if row["within_noise"] else "",
            ]
            for name, row in found["differences"].items()
        ],
    )
    changed = [(pair["a"], pair["b"]) for pair in found["changed"]]
    if changed:
        say("", f"{len(changed):,} examples changed; the first of them (--json has all):")
        table(
            ["row", "prompt", "reference", found["a"], found["b"]],
            [
                [a["row"], clipped(a["prompt"]), clipped(a["reference"], 20), _outcome(a), _outcome(b)]
                for a, b in changed[:SHOWN_CHANGES]
            ],
        )


def _outcome(example: Mapping[str, Any]) -> str:
    return f"loss {figure(example['loss'])}" if example["answer"] is None else clipped(example["answer"], 24)
