"""What a run would do and cost, found without a key or a service."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from crucible_hydra.commands.inheritance import resolve_start
from crucible_hydra.commands.preparation import Additions, Prepared, check, pinned, prepare, warnings_of
from crucible_hydra.config.schema import Config
from crucible_hydra.prices import Usage, price_of, price_source

PREVIEWED_ROWS = 2


@dataclass(frozen=True)
class Plan:
    prepared: Prepared
    usage: Usage
    """Training and held-out evaluation, with generations at their longest."""
    evaluations: int
    warnings: Sequence[str]

    @property
    def steps(self) -> int:
        return self.prepared.schedule.total_steps

    def cost(self, usage: Usage) -> float | None:
        return usage.cost(price_of(self.prepared.config))


def make_plan(config: Config, *, will_train: bool = False) -> Plan:
    start = resolve_start(pinned(config), None)
    prepared = prepare(start.config, Additions(), check(start.config, Additions(), will_train=will_train))
    steps = range(prepared.schedule.total_steps + 1)
    usage = Usage(train=sum(prepared.step_usage(step).train for step in steps[1:]))
    evaluations = 0
    if prepared.evaluator:
        evaluations = sum(map(prepared.schedule.evaluates, steps))
        usage += prepared.evaluator.usage * evaluations
    return Plan(prepared, usage, evaluations, [*start.notes, *warnings_of(prepared)])


def describe(plans: Sequence[Plan]) -> dict[str, Any]:
    """The totals of one run or of a sweep's trials. Rows and examples are those of the first."""
    first = plans[0].prepared
    report = first.data.report
    usage = sum((plan.usage for plan in plans), first.test_usage)
    costs = [plans[0].cost(first.test_usage), *(plan.cost(plan.usage) for plan in plans)]
    lengths = np.percentile(first.data.train.sent_tokens, [0, 50, 95, 100], method="nearest").tolist()
    return {
        "model": first.config.model.name,
        "runs": len(plans),
        "rows": {"read": report.read, "train": report.train, "eval": report.eval, "dropped": report.dropped},
        "test_rows": len(first.data.test or ()),
        "drops": dict(report.drops),
        "row_tokens": dict(zip(("min", "median", "p95", "max"), lengths, strict=True)),
        "steps": sum(plan.steps for plan in plans),
        "evaluations": sum(plan.evaluations for plan in plans),
        "train_tokens": usage.train,
        "eval_tokens": usage.forward,
        "prefill_tokens": usage.prefill,
        "max_sample_tokens": usage.sample,
        "cost_usd": None if None in costs else sum(cost or 0.0 for cost in costs),
        "price_source": price_source(first.config),
        "budget_usd": _budget(plans),
        "warnings": list(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
        "examples": _examples(first),
    }


def _budget(plans: Sequence[Plan]) -> float | None:
    """The most that all the runs together may spend."""
    own = sum(plan.prepared.config.trainer.budget_usd or math.inf for plan in plans)
    limit = min(own, plans[0].prepared.config.sweep.budget_usd or math.inf)
    return limit if limit < math.inf else None


def _examples(prepared: Prepared) -> list[list[dict[str, Any]]]:
    """Each example as its stretches of text, trained or not."""
    split, previews = prepared.data.train, []
    for row in range(min(PREVIEWED_ROWS, len(split))):
        for example in split.examples(row):
            stretches = groupby(
                zip(example.tokens.tolist(), example.weights > 0, strict=True), key=lambda pair: pair[1]
            )
            previews.append(
                [
                    {"text": prepared.chat.decode([token for token, _ in pairs]), "trained": bool(trained)}
                    for trained, pairs in stretches
                ]
            )
    return previews
