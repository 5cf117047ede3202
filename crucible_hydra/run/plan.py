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
from crucible_hydra.run.checks import check, prepare, warnings_of
from crucible_hydra.run.sizing import choice, choice_notes
from crucible_hydra.run.start import new_start, pinned
from crucible_hydra.spending.prices import Usage, price_source, total_cost

PURPOSES = ("training", "evaluation", "test")


@dataclass(frozen=True)
class Plan:
    """One run's work, with every generation counted at its longest."""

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
    def once(self) -> Mapping[tuple[str, Hashable], Usage]:
        """Work whose result all runs share, by its purpose and identity."""
        held_out = self.method.held_out
        parts = {"training": self.method.once(self.steps), "evaluation": held_out.once() if held_out else {}}
        return {(purpose, identity): usage for purpose, part in parts.items() for identity, usage in part.items()}


def make_plan(config: Config, *, will_train: bool = False, size_evaluation: bool = True) -> Plan:
    """`size_evaluation` chooses `eval.every` and `eval.max_rows` as a new run would; see `plan.method.config`."""
    start = new_start(pinned(config))
    method = prepare(start, check(start.config, will_train=will_train)[0], size_evaluation=size_evaluation)
    training = sum(map(method.usage, range(1, method.schedule.total_steps + 1)), Usage())
    warnings = [*start.notes, *choice_notes(choice(start.config, method.config)), *warnings_of(method)]
    return Plan(method, training, method.schedule.evaluations if method.held_out else 0, warnings)


def describe(plans: Sequence[Plan]) -> dict[str, Any]:
    """The totals of one run or of a sweep's trials. Rows and examples are those of the first."""
    first = plans[0].method
    report, parts = first.data.report, _parts(plans)
    usages = {purpose: sum((part for _, part in parts[purpose]), Usage()) for purpose in PURPOSES}
    usage = sum(usages.values(), Usage())
    costs = {purpose: total_cost([plan.method.cost(part) for plan, part in parts[purpose]]) for purpose in PURPOSES}
    lengths = np.percentile(first.data.train.sent_tokens, [0, 50, 95, 100], method="nearest").tolist()
    image_cost = first.cost(Usage(train=report.image_tokens))  # Of training on each picture once.
    return {
        "model": first.config.model.name,
        "runs": len(plans),
        "rows": {"read": report.read, "train": report.train, "eval": report.eval, "dropped": report.dropped},
        "test_rows": len(first.data.test or ()),
        "drops": dict(report.drops),
        "row_tokens": dict(zip(("min", "median", "p95", "max"), lengths, strict=True)),
        "images": {"count": report.images, "tokens": report.image_tokens, "cost_usd": image_cost},
        "steps": sum(plan.steps for plan in plans),
        "evaluations": sum(plan.evaluations for plan in plans),
        "train_tokens": usage.train,
        "forward_tokens": usage.forward,
        "eval_tokens": usage.eval,
        "teacher_tokens": usage.teacher,
        "judge_tokens": usage.judge_prefill + usage.judge_sample,
        "prefill_tokens": usage.prefill,
        "max_sample_tokens": usage.sample,
        "cost_usd": total_cost(list(costs.values())),
        "cost_by_purpose": costs,
        "tokens_by_purpose": {purpose: sum(vars(part).values()) for purpose, part in usages.items()},
        "eval_every": first.config.eval.every,
        "eval_max_rows": first.config.eval.max_rows,
        "price_source": price_source(first.config),
        "budget_usd": _budget(plans),
        "warnings": list(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
        **_data(first),
    }


def _parts(plans: Sequence[Plan]) -> dict[str, list[tuple[Plan, Usage]]]:
    """By purpose. Only the winner of several runs is tested."""
    parts = {
        "training": [(plan, plan.training) for plan in plans],
        "evaluation": [(plan, plan.evaluation) for plan in plans],
        "test": [(plans[0], plans[0].method.test_usage)],
    }
    for (purpose, _), part in {key: (plan, usage) for plan in plans for key, usage in plan.once.items()}.items():
        parts[purpose].append(part)
    return parts


def _data(method: Method) -> dict[str, Any]:
    data = method.data
    previews = [(row, *preview) for row in data.preview_rows() for preview in method.preview(row)]
    return {
        "sources": [vars(source) | {"rows": len(source.rows)} for source in data.sources],
        "eval_sets": {name: len(rows) for name, rows in data.eval.sets.items()} if data.eval else {},
        "classes": {label: count._asdict() for label, count in data.report.classes.items()},
        "examples": [_stretches(method, example) for _, _, example in previews],
        "example_labels": [label for _, label, _ in previews],
        "example_sources": [data.sources[data.train.source_numbers[row]].name for row, _, _ in previews],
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
