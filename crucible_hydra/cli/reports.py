"""How results, plans and sweeps read in a terminal."""

from collections.abc import Mapping
from typing import Any

from crucible_hydra.checkpoints.ranking import lack_of_gain
from crucible_hydra.cli.output import figure, highlighted, main_metrics, printable, say, size, table
from crucible_hydra.config.schema import Config
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.run.advice import command_for
from crucible_hydra.run.labels import short_value
from crucible_hydra.run.record import TrainResult
from crucible_hydra.spending.money import money
from crucible_hydra.spending.prices import price_source

OUTCOMES = {"stopped": ", stopped on request", "early_stopped": ", stopped early by trainer.patience"}
PREVIEW_CHARACTERS = 600
SHOWN_CLASSES = 10


def show_result(result: TrainResult, config: Config) -> None:
    cost = "" if result.cost_usd == 0 else f"; cost {money(result.cost_usd)} ({price_source(config)})"
    say("", f"Trained {result.steps} steps on {result.train_tokens:,} tokens{OUTCOMES.get(result.outcome, '')}{cost}.")
    criterion = criterion_of(config)
    if not result.train_tokens:
        return say("No update was sent, since no batch had anything to learn from. The weights are as they began.")
    if result.best is None:
        return say(f"No checkpoint has a finite {criterion.metric}, so none is best.")
    _before_and_after(
        {**result.baseline, **result.test.get("base", {})},
        {**result.best.metrics, **result.test.get("best", {})},
        f"step {result.best.step}",
    )
    if lack := lack_of_gain(result.best, criterion, result.baseline):
        return say(lack, f"That is {result.best.name}. Check the data, or try another optimizer.learning_rate.")
    return say(
        f"Best checkpoint: {result.best.name}",
        f"  {command_for(config, 'sample', result.best.name, 'Your prompt')}",
        f"  {command_for(config, 'predict', result.best.name, 'FILE', '--output', 'answers.csv')}",
        f"  {command_for(config, 'ui')}",
    )


def show_plan(plan: Mapping[str, Any]) -> None:
    table(["model", plan["model"]], [*_data_lines(plan), *_work_lines(plan)])
    if len(sources := plan["sources"]) > 1:
        say("")
        table(
            ["source", "rows", "tokens", "share", "passes an epoch"],
            [
                [one["name"], one["rows"], one["tokens"], f"{one['share']:.0%}", f"{one['repeats']:.2f}"]
                for one in sources
            ],
        )
    if classes := [[label, count["train"], count["eval"]] for label, count in plan["classes"].items()]:
        count, half = len(classes), SHOWN_CLASSES // 2
        if count > SHOWN_CLASSES + 1:
            classes[half:-half] = [[f"({count - SHOWN_CLASSES} more)", "", ""]]
        say("")
        table([f"{count:,} classes", "train", "held out"], classes)
    say("", *(f"warning: {warning}" for warning in plan["warnings"]))
    _show_examples(plan)


def _data_lines(plan: Mapping[str, Any]) -> list[tuple[str, Any]]:
    images = plan["images"]
    images_cost = f", {money(images['cost_usd'])} to train on once" if images["cost_usd"] else ""
    lines = [
        ("rows", "{read:,} read = {train:,} train + {eval:,} held out + {dropped:,} dropped".format(**plan["rows"])),
        *(("", f"{count:,} dropped: {reason}") for reason, count in plan["drops"].items()),
        ("held-out sets", ", ".join(f"{name} {rows:,}" for name, rows in plan["eval_sets"].items())),
        ("test rows", plan["test_rows"]),
        ("tokens a row", ", ".join(f"{name} {value:,}" for name, value in plan["row_tokens"].items())),
        ("pictures", images["count"] and f"{images['count']:,}, with {images['tokens']:,} tokens{images_cost}"),
    ]
    return [(name, value) for name, value in lines if value]


def _work_lines(plan: Mapping[str, Any]) -> list[tuple[str, Any]]:
    every = f" (eval.every={plan['eval_every']})" if plan["evaluations"] > 2 and plan["runs"] == 1 else ""
    sampled = f"{plan['prefill_tokens']:,} in prompts, at most {plan['max_sample_tokens']:,} generated"
    purposes = {name: usd for name, usd in plan["cost_by_purpose"].items() if usd}
    may_end = plan["budget_usd"] and (plan["cost_usd"] or 0) > plan["budget_usd"]
    lines = {
        "trials": plan["runs"] > 1 and f"{plan['runs']}, totalled below with none pruned",
        "steps": f"{plan['steps']:,}, with {plan['evaluations']:,} evaluations{every}",
        "training tokens": plan["train_tokens"],
        "forward-only tokens": plan["forward_tokens"],
        "teacher tokens": plan["teacher_tokens"],
        "evaluation tokens": plan["eval_tokens"],
        "judge tokens": plan["judge_tokens"],
        "sampling tokens": plan["max_sample_tokens"] and sampled,
        "cost": f"{money(plan['cost_usd'])} ({plan['price_source']})",
        "": ", ".join(f"{name} {money(usd)}" for name, usd in purposes.items()),
        "budget": plan["budget_usd"] and money(plan["budget_usd"]) + (", which may end it early" if may_end else ""),
    }
    return [(name, value) for name, value in lines.items() if value]


def _show_examples(plan: Mapping[str, Any]) -> None:
    if any(part["trained"] for example in plan["examples"] for part in example):
        print(f"Only {highlighted('marked text')} is trained:")
    else:
        say("The model answers prompts such as these:")
    for source, label, example in zip(plan["example_sources"], plan["example_labels"], plan["examples"], strict=True):
        title = ", ".join(filter(None, (source if len(plan["sources"]) > 1 else None, label)))
        parts = ((highlighted if part["trained"] else printable)(_shortened(part["text"])) for part in example)
        print("\n" + (f"--- {printable(title)}\n" if title else "") + "".join(parts))


def show_sweep(report: Mapping[str, Any], config: Config) -> None:
    say("")
    trials, metric = report["trials"], report["metric"] or "value"
    table(
        ["trial", *(trials[0]["settings"] if trials else ()), "state", metric, "tokens"],
        [
            [
                row["number"],
                *map(short_value, row["settings"].values()),
                row["state"],
                row["value"],
                row["train_tokens"],
            ]
            for row in trials
        ],
    )
    if settings := report["settings"]:
        say("")
        table(
            [*settings[0]["settings"], f"mean {metric}", "std", "seeds"],
            [[*map(short_value, row["settings"].values()), row["mean"], row["std"], row["seeds"]] for row in settings],
        )
    say("", f"Trained on {report['train_tokens']:,} tokens; pruning saved {report['train_tokens_saved']:,}.")
    if report["cost_usd"] != 0:
        say(f"Cost {money(report['cost_usd'])}, saved {money(report['cost_usd_saved'])} ({report['price_source']}).")
    if report["test"]:
        _before_and_after(report["test"]["base"], report["test"]["best"], "winner")
    for warning in report["warnings"]:
        say(f"warning: {warning}")
    if report["checkpoint"]:
        winner = report["winner"]
        say(
            f"Winner: trial {winner['number']}, {metric} {figure(winner['value'])}, at {report['checkpoint']['name']}",
            f"  {report['repeat']}",
            f"  {command_for(config, 'best', '--sweep', report['name'])}",
        )
    if losers := report["losers"]:
        monthly = f", an estimated {money(losers['monthly_usd'])} a month" if losers["monthly_usd"] else ""
        held = f" ({size(losers['size_bytes'])}{monthly})" if losers["size_bytes"] else ""
        say(
            f"Losing checkpoints still stored: {losers['count']:,}{held}. To delete them:",
            f"  {losers['prune']}",
        )


def _before_and_after(before: Mapping[str, float], after: Mapping[str, float], label: str) -> None:
    if names := main_metrics(before):
        say("")
        table(["", "before", label], [[name, float(before[name]), after.get(name)] for name in names])
        say("")


def _shortened(text: str) -> str:
    half = PREVIEW_CHARACTERS // 2
    return text if len(text) <= PREVIEW_CHARACTERS else f"{text[:half]} (...) {text[-half:]}"
