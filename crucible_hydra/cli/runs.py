"""`runs`, `summary`, `best` and `stop`. They need only the store, and import little so that they start fast."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from crucible_hydra.cli.flags import selection_of, store_of
from crucible_hydra.cli.output import figure, print_json, report, say, table
from crucible_hydra.cli.parser import place_of
from crucible_hydra.commands import queries
from crucible_hydra.commands.stop import stop as stop_run
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError
from crucible_hydra.spending.money import money
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Selection

LABELS = {"final_loss": "last batch's loss", "best_loss": "lowest loss of a batch", "best": "best checkpoint"}
RUNNING_TOTALS = ("tokens/", "cost/", "pipeline/cost")


def runs(arguments: Namespace) -> None:
    selection, by = selection_of(arguments), arguments.by
    if arguments.all and selection != Selection():
        raise ConfigError("--all covers every experiment. Remove it, or remove --run, --sweep and --experiment.")
    if (arguments.since or by) and (selection.run or selection.sweep):
        raise ConfigError("--since and --by total whole experiments. Use them alone, or with --experiment.")
    keys = list(dict.fromkeys(key.strip() for key in by.split(","))) if by is not None else []
    if unknown := [key for key in keys if key not in queries.GROUPINGS]:
        raise ConfigError(f"--by cannot group by {unknown[0]!r}. Give some of {','.join(queries.GROUPINGS)}.")
    since, store = _moment(arguments.since), store_of(arguments)
    scope = None if arguments.all or (keys and selection == Selection()) else store.scope(selection)
    if scope and not (arguments.since or keys):
        label = f"{scope.label} (--all lists every experiment)"
        return report(arguments.json, queries.list_runs(store, scope), lambda found: _show_runs(found, label))
    label = (scope.label if scope else "every experiment") + (f" since {arguments.since}" if arguments.since else "")
    if keys:
        costs = queries.cost_by(store, scope, since, keys)
        return report(arguments.json, costs, lambda found: _show_groups(found, keys, label))
    return report(arguments.json, queries.runs_since(store, scope, since), lambda found: _show_spending(found, label))


def summary(arguments: Namespace) -> None:
    report(arguments.json, queries.summary(store_of(arguments), arguments.run_id), _show_summary)


def best(arguments: Namespace) -> None:
    store = store_of(arguments)
    scope = store.scope(selection_of(arguments))
    scope = scope.decisive or scope
    found = queries.best(store, scope, arguments.metric, arguments.mode)
    if not arguments.json:
        say(f"The best of {scope.label}:")
    report(arguments.json, found, show_checkpoint)


def show_checkpoint(checkpoint: Checkpoint) -> None:
    facts = [(name, value) for name, value in checkpoint.to_json().items() if name != "metrics"]
    table(facts[0], [*facts[1:], *sorted(checkpoint.metrics.items())])


def stop(arguments: Namespace) -> None:
    from crucible_hydra.run.advice import command_for  # It imports Hydra.

    store = store_of(arguments)
    run = stop_run(store, arguments.run_id)
    outcome = run.tags.get(Tag.OUTCOME)
    if arguments.json:
        print_json({"run_id": run.id, "outcome": outcome, "step": run.step})
    elif {Tag.SWEEP_NAME, Tag.PARENT_RUN} & run.tags.keys() or outcome != "interrupted":
        say(f"Run {run.id} has ended ({outcome or 'died'}).")
    else:
        config, where = (Config(), "") if Tag.PIPELINE in run.tags else (store.runs.config(run), f" at step {run.step}")
        resume = command_for(config.with_values(place_of(arguments)), "resume", run.id)
        say(f"Run {run.id} is saved{where}. Continue with: {resume}")


def _moment(text: str | None) -> float:
    """In local time, unless the text has an offset."""
    try:
        return datetime.fromisoformat(text).timestamp() if text else 0.0
    except (ValueError, OverflowError):
        raise ConfigError(f"--since {text} is no date. Write it like 2026-03-31 or 2026-03-31T14:00.") from None


def _show_runs(found: Sequence[Mapping[str, Any]], label: str) -> None:
    say(f"Runs of {label}: {len(found):,}.")
    several = len({run["experiment"] for run in found}) > 1
    columns = ("run_id", *["experiment"] * several, "name", "started_at", "outcome", "model")
    rows = [
        [
            *map(run.get, columns),
            f"{run['step']}/{run['total_steps']}" if run["total_steps"] else run["step"] or None,
            None if run["best_value"] is None else f"{run['metric']} {figure(run['best_value'])}",
            run["best"],
            money(run["latest"]["cost/usd"]) if "cost/usd" in run["latest"] else None,
        ]
        for run in found
    ]
    if rows:
        table([*columns, "step", "ranked by", "best checkpoint", "cost"], rows)


def _show_spending(found: Mapping[str, Any], label: str) -> None:
    _show_runs(found["runs"], label)
    parts: defaultdict[str, float] = defaultdict(float)
    for expense in found["expenses"]:
        parts["deleted runs" if expense["deleted"] else expense["command"]] += expense["cost_usd"]
    split = f" ({', '.join(f'{name} {money(usd)}' for name, usd in parts.items())})" if parts else ""
    say("", f"Spent in {label}: an estimated {money(found['cost_usd'])}{split}.")
    if unpriced := sum(bool(run["step"]) and "cost/usd" not in run["latest"] for run in found["runs"]):
        say(f"That leaves out {unpriced:,} of these runs, whose prices are not known.")


def _show_groups(found: Mapping[str, Any], keys: Sequence[str], label: str) -> None:
    table(
        [*keys, "runs", "cost"], [[*map(one.get, keys), one["runs"], money(one["cost_usd"])] for one in found["groups"]]
    )
    say("", f"Spent in {label}: an estimated {money(found['cost_usd'])}.")
    if found["unpriced_runs"]:
        say(f"That leaves out {found['unpriced_runs']:,} of its runs, whose prices are not known.")


def _show_summary(found: Mapping[str, Any]) -> None:
    totals = {name: value for name, value in found["latest"].items() if name.startswith(RUNNING_TOTALS)}
    shown = {name: value for name, value in found.items() if not isinstance(value, Mapping) and name != "step"}
    facts = [(LABELS.get(name, name), value) for name, value in shown.items()]
    facts += [(name, money(value) if name.endswith("usd") else round(value)) for name, value in totals.items()]
    table(facts[0], facts[1:])
    metrics = {name: figures for name, figures in found["metrics"].items() if name not in totals}
    for title, figures in (("metric", metrics), ("model", found["inference"])):
        if figures:
            columns = list(max(figures.values(), key=len))
            say("")
            table([title, *columns], [[name, *map(row.get, columns)] for name, row in figures.items()])
