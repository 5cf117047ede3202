"""What a run would do and cost, found without a key or a service."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Example
from crucible_hydra.methods.method import Method
from crucible_hydra.prices import Usage, price_source
from crucible_hydra.run.checks import check, prepare, warnings_of
from crucible_hydra.run.start import pinned, resolve_start

PREVIEWED_ROWS = 2


@dataclass(frozen=True)
class Plan:
    """Generations count at their longest."""

    method: Method
    training: Usage
    evaluations: int
    warnings: Sequence[str]

    @property
    def steps(self) -> int:
        return self.method.schedule.total_steps

    @property
    def evaluation(self) -> Usage:
        return self.method.held_out.usage * self.evaluations if self.method.held_out else Usage()

    @property
    def once(self) -> Mapping[Hashable, Usage]:
        return {**self.method.once(self.steps), **(self.method.held_out.once() if self.method.held_out else {})}

    def cost(self, usage: Usage) -> float | None:
        return usage.cost(self.method.price(self.method.config, self.method.materials.weights))


def make_plan(config: Config, *, will_train: bool = False) -> Plan:
    config, _, notes = resolve_start(pinned(config), None)
    method = prepare(config, check(config, will_train=will_train)[0])
    steps = range(method.schedule.total_steps + 1)
    evaluations = sum(map(method.schedule.evaluates, steps)) if method.held_out else 0
    return Plan(method, sum(map(method.usage, steps[1:]), Usage()), evaluations, [*notes, *warnings_of(method)])


def describe(plans: Sequence[Plan]) -> dict[str, Any]:
    """The totals of one run or of a sweep's trials. Rows and examples are those of the first."""
    first = plans[0].method
    report = first.data.report
    once = {identity: (plan, usage) for plan in plans for identity, usage in plan.once.items()}
    parts = [(plans[0], first.test_usage), *((plan, plan.training + plan.evaluation) for plan in plans), *once.values()]
    usage = sum((part for _, part in parts), Usage())
    costs = [plan.cost(part) for plan, part in parts]
    previews = [preview for row in range(min(PREVIEWED_ROWS, len(first.data.train))) for preview in first.preview(row)]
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
        "forward_tokens": usage.forward,
        "eval_tokens": usage.eval,
        "teacher_tokens": usage.teacher,
        "prefill_tokens": usage.prefill,
        "max_sample_tokens": usage.sample,
        "cost_usd": None if None in costs else sum(cost or 0.0 for cost in costs),
        "price_source": price_source(first.config),
        "budget_usd": _budget(plans),
        "warnings": list(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
        "examples": [_stretches(first, example) for _, example in previews],
        "example_labels": [label for label, _ in previews],
    }


def _budget(plans: Sequence[Plan]) -> float | None:
    """The most that all the runs together may spend."""
    own = sum(plan.method.config.trainer.budget_usd or math.inf for plan in plans)
    limit = min(own, plans[0].method.config.sweep.budget_usd or math.inf)
    return limit if limit < math.inf else None


def _stretches(method: Method, example: Example) -> list[dict[str, Any]]:
    """An example as its stretches of text, trained or not."""
    pairs = zip(example.tokens.tolist(), example.weights > 0, strict=True)
    return [
        {"text": method.chat.decode([token for token, _ in stretch]), "trained": bool(trained)}
        for trained, stretch in groupby(pairs, key=lambda pair: pair[1])
    ]
