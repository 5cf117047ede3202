"""How results, plans and sweeps read in a terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from crucible_hydra.cli.output import figure, highlighted, money, printable, say, table
from crucible_hydra.config.schema import Config

if TYPE_CHECKING:
    from crucible_hydra.run.record import TrainResult

OUTCOMES = {"stopped": ", stopped on request", "early_stopped": ", stopped early by trainer.patience"}
PREVIEW_CHARACTERS = 600


def show_result(result: "TrainResult", config: Config) -> None:
    from crucible_hydra.prices import price_source
    from crucible_hydra.run.advice import command_for

    cost = "" if result.cost_usd == 0 else f"; cost {money(result.cost_usd)} ({price_source(config)})"
    say("", f"Trained {result.steps} steps on {result.train_tokens:,} tokens{OUTCOMES.get(result.outcome, '')}{cost}.")
    if result.best is None:
        return
    _before_and_after(
        {**result.baseline, **result.test.get("base", {})},
        {**result.best.metrics, **result.test.get("best", {})},
        f"step {result.best.step}",
    )
    say(
        f"Best checkpoint: {result.best.name}",
        f"  {command_for(config, 'sample', result.best.name, 'Your prompt')}",
        f"  {command_for(config, 'predict', result.best.name, 'FILE', '--output', 'answers.csv')}",
        f"  {command_for(config, 'ui')}",
    )


def show_plan(plan: Mapping[str, Any]) -> None:
    rows, lengths = plan["rows"], plan["row_tokens"]
    sampled = f"{plan['prefill_tokens']:,} in prompts, at most {plan['max_sample_tokens']:,} generated"
    lines = [
        ("rows", "{read:,} read = {train:,} train + {eval:,} held out + {dropped:,} dropped".format(**rows)),
        *(("", f"{count:,} dropped: {reason}") for reason, count in plan["drops"].items()),
        *([("test rows", plan["test_rows"])] if plan["test_rows"] else []),
        ("tokens a row", ", ".join(f"{name} {value:,}" for name, value in lengths.items())),
        *([("trials", f"{plan['runs']}, totalled below with none pruned")] if plan["runs"] > 1 else []),
        ("steps", f"{plan['steps']:,}, with {plan['evaluations']:,} evaluations"),
        ("training tokens", plan["train_tokens"]),
        *([("forward-only tokens", plan["forward_tokens"])] if plan["forward_tokens"] else []),
        *([("teacher tokens", plan["teacher_tokens"])] if plan["teacher_tokens"] else []),
        ("evaluation tokens", plan["eval_tokens"]),
        *([("judge tokens", plan["judge_tokens"])] if plan.get("judge_tokens") else []),
        *([("sampling tokens", sampled)] if plan["max_sample_tokens"] else []),
        ("cost", f"{money(plan['cost_usd'])} ({plan['price_source']})"),
    ]
    if plan["budget_usd"]:
        is_short = plan["cost_usd"] > plan["budget_usd"]
        lines.append(("budget", money(plan["budget_usd"]) + (", which may end it early" if is_short else "")))
    table(["model", plan["model"]], lines)
    say(*(f"warning: {warning}" for warning in plan["warnings"]))
    print(f"Only {highlighted('marked text')} is trained:")
    for label, example in zip(plan["example_labels"], plan["examples"], strict=True):
        parts = ((highlighted if part["trained"] else printable)(_shortened(part["text"])) for part in example)
        print("\n" + (f"--- {printable(label)}\n" if label else "") + "".join(parts))


def show_sweep(report: Mapping[str, Any], config: Config) -> None:
    from crucible_hydra.run.advice import command_for
    from crucible_hydra.sweep.standings import short_value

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


def _before_and_after(before: Mapping[str, float], after: Mapping[str, float], label: str) -> None:
    names = [name for name in before if not name.endswith(("/perplexity", "/cut_off"))]
    if names:
        say("")
        table(["", "before", label], [[name, before[name], after.get(name)] for name in names])
        say("")


def _shortened(text: str) -> str:
    half = PREVIEW_CHARACTERS // 2
    return text if len(text) <= PREVIEW_CHARACTERS else f"{text[:half]} (...) {text[-half:]}"
