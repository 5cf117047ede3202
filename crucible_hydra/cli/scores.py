"""`evaluate` and `compare`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from crucible_hydra.cli.flags import selection_of, services_of, store_of
from crucible_hydra.cli.output import clipped, figure, report, say, table
from crucible_hydra.commands import evaluate as evaluation

SHOWN_CHANGES = 10


def evaluate(arguments: Namespace) -> None:
    with services_of(arguments) as services:
        found = evaluation.evaluate(
            store_of(arguments), services, selection_of(arguments), arguments.ckpt, arguments.data
        )
    report(arguments.json, found, _show_evaluation)


def compare(arguments: Namespace) -> None:
    store, selection = store_of(arguments), selection_of(arguments)
    with services_of(arguments) as services:
        found = evaluation.compare(store, services, selection, arguments.a, arguments.b, arguments.data)
    report(arguments.json, found, _show_comparison)


def _show_evaluation(found: Mapping[str, Any]) -> None:
    table([found["checkpoint"], f"{found['rows']:,} rows"], found["metrics"].items())
    for rows in found["tables"].values():
        say("")
        table(list(rows[0]), [list(row.values()) for row in rows])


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
