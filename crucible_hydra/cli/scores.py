"""`evaluate`, `compare` and `report`."""

import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crucible_hydra.cli.flags import judging_of, overrides_of, resolver_of
from crucible_hydra.cli.output import clipped, figure, report, say, table
from crucible_hydra.commands.compare import Request, compare_weights
from crucible_hydra.commands.evaluate import evaluate_weights
from crucible_hydra.commands.verdicts import enforce
from crucible_hydra.spending.money import money

SHOWN_ROWS = 10
TITLES = {
    "macro_f1": "Classes, the worst first",
    "classes": "Classes, the worst first",
    "confusions": "Confusions, the commonest first",
    "automation": "Rows that `predict --min-confidence` would keep",
    "mistakes": "Mistakes",
}


def evaluate(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = evaluate_weights(resolver, arguments.ckpt, arguments.data or (), overrides_of(arguments))
    report(arguments.json, found, _show_evaluation)


def compare(arguments: Namespace) -> None:
    with resolver_of(arguments) as resolver:
        found = compare_weights(resolver, arguments.a, arguments.b, Request(**judging_of(arguments)))
    report(arguments.json, found, _show_comparison)
    enforce(found)


def write_report(arguments: Namespace) -> None:
    from crucible_hydra.report.page import write_page

    output = Path(arguments.output)
    with resolver_of(arguments) as resolver:
        found = write_page(
            resolver, arguments.ckpt or "best", arguments.baseline, output, arguments.overwrite, judging_of(arguments)
        )
    report(arguments.json, found, lambda _: say(f"Wrote {output}. {found['headline']}"))
    if found["tokens"] and not arguments.json:
        _show_spending(found)


def _show_evaluation(found: Mapping[str, Any]) -> None:
    table([found["checkpoint"], f"{found['rows']:,} rows"], found["metrics"].items())
    for name, rows in found["tables"].items():
        set_name, _, kind = name.rpartition("/")
        more = f" ({SHOWN_ROWS} of {len(rows):,}; --json has all)" if len(rows) > SHOWN_ROWS else ""
        say("", f"{TITLES.get(kind, kind)}{f', in {set_name}' if set_name else ''}{more}:")
        cells = [[clipped(x, 64) if isinstance(x, str) else x for x in row.values()] for row in rows[:SHOWN_ROWS]]
        table(list(rows[0]), cells)
    _show_spending(found)


def _show_comparison(found: Mapping[str, Any]) -> None:
    if found["note"]:
        say(found["note"], "")
    counted = f"{found['rows']:,} {'test rows' if found['scored_on'] == 'test' else 'rows'}"
    table(
        [counted, found["a"], found["b"], "difference", "95% interval", ""],
        [
            [
                name if row["rows"] == found["rows"] else f"{name} ({row['rows']:,} rows)",
                row["a"],
                row["b"],
                f"{row['difference']:+.4f}",
                f"{row['low']:+.4f} to {row['high']:+.4f}",
                row["verdict"] or "",
            ]
            for name, row in found["differences"].items()
        ],
    )
    if found["settings"]:
        say("")
        settings = [[key, *map(_setting, sides.values())] for key, sides in found["settings"].items()]
        table(["settings that differ", found["a"], found["b"]], settings)
    kinds = (
        {"got worse": "worse", "got better": "better"} if found["worse"] or found["better"] else {"changed": "changed"}
    )
    for verb, key in kinds.items():
        if changed := [(pair["a"], pair["b"]) for pair in found[key]]:
            say("", f"{len(changed):,} examples {verb} on {found['metric']}; the first of them (--json has all):")
            rows = [
                [a["row"], clipped(a["prompt"]), clipped(a["reference"], 20), _outcome(a), _outcome(b)]
                for a, b in changed[: SHOWN_ROWS // len(kinds)]
            ]
            table(["row", "prompt", "reference", found["a"], found["b"]], rows)
    if any(costs := found["cost_per_1000_usd"].values()):
        say("", "1,000 answers cost {} and {}.".format(*map(money, costs)))
    if found.get("gate", {}).get("passed"):
        say("", found["gate"]["reason"])
    _show_spending(found)


def _show_spending(found: Mapping[str, Any]) -> None:
    if not found["tokens"]:
        say("", "These are the runs' own results, so nothing was spent.")
        return
    tokens = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in found["tokens"].items())
    say("", f"Tokens: {tokens}. Cost {money(found['cost_usd'])} ({found['price_source']}).")


def _setting(value: Any) -> str:
    """A long value keeps both ends, since paths differ at the end and prompts at the start."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:22]}...{text[-35:]}"


def _outcome(example: Mapping[str, Any]) -> str:
    return f"loss {figure(example['loss'])}" if example["answer"] is None else clipped(example["answer"], 24)
