"""`compare`: two checkpoints, measured in one way on the same rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.checkpoints.weights import BASE, Resolver, Weights, open_resolver
from crucible_hydra.commands.evaluate import SAMPLING_KEYS, Measurement, adjusted, as_list, spending
from crucible_hydra.commands.verdicts import check_metric, enforce, gate, gate_directions, verdicts
from crucible_hydra.config.fields import Mode
from crucible_hydra.config.keys import Trait, is_under, public
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.data.kinds import PROMPTS
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.evaluation.classifier import classifier_tables
from crucible_hydra.evaluation.comparison import metrics_of
from crucible_hydra.evaluation.judge import uses_judge
from crucible_hydra.evaluation.results import ExampleResult
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.methods.two_pass import TwoPass
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store

Results = Sequence[ExampleResult]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Alignment:
    """The configs that measure A and B alike."""

    a: Config
    b: Config
    only_scorers: bool
    note: str | None
    """Why a side is not measured as its own run did, if it is not."""


@dataclass(frozen=True)
class Request:
    """How to compare. Its fields are the command's flags."""

    data: Sequence[str] = ()
    overrides: Sequence[str] = ()
    a_overrides: Sequence[str] = ()
    b_overrides: Sequence[str] = ()
    require: str | None = None
    metric: str | None = None
    mode: Mode | None = None
    prefer_test: bool = False

    def __post_init__(self) -> None:
        for name in ("data", "overrides", "a_overrides", "b_overrides"):
            object.__setattr__(self, name, as_list(getattr(self, name)))


def compare(
    a: str,
    b: str,
    *,
    data: str | Sequence[str] = (),
    overrides: Sequence[str] = (),
    a_overrides: Sequence[str] = (),
    b_overrides: Sequence[str] = (),
    require: Literal["better", "no-worse"] | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    output_dir: str | Path = "outputs",
    tracking_uri: str | None = None,
    base_url: str | None = None,
) -> dict[str, Any]:
    """What `compare --json` prints. Raises `GateError` if B is not as required."""
    request = Request(data, overrides, a_overrides, b_overrides, require, metric, mode)
    with open_resolver(output_dir, tracking_uri, base_url) as resolver:
        found = compare_weights(resolver, a, b, request)
    enforce(found)
    return found


def compare_weights(resolver: Resolver, first: str, second: str, request: Request) -> dict[str, Any]:
    a, b = _resolved(resolver, first, second)
    aligned = _aligned(a, b)
    directions = gate_directions(b, request.require, request.metric, request.mode)
    own = [*request.a_overrides, *request.b_overrides]
    is_given = bool(request.data) or any(is_under(key, "data.eval") for key in _keys(request.overrides))
    on_test = bool((request.require or request.prefer_test) and not is_given and aligned.b.data.test)
    is_as_run = not (request.data or request.overrides or own or aligned.note)
    results = _recorded(resolver, a, b, "test" if on_test else "eval") if is_as_run else None
    measurements, configs, costs = [], [a.config, b.config], list[float | None]((None, None))
    if results is None:
        measurements = _measurements(resolver, a, b, aligned, request, on_test)
        check_metric(measurements[1].metrics, directions, b, request.require, request.metric)
        results = [side.take().examples for side in measurements]
        configs = [side.evaluator.config for side in measurements]
        costs = [side.cost_of_1000(rows) for side, rows in zip(measurements, results, strict=True)]
    rows_a, rows_b = results
    found = {
        "a": a.name,
        "b": b.name,
        "scored_on": "given" if is_given else "test" if on_test else "held-out",
        **verdicts(rows_a, rows_b, directions, b, request.metric),
        "tables": {name: rows for name, rows in classifier_tables(rows_b).items() if not name.endswith("mistakes")},
        "settings": _differing_settings(a.config, b.config)
        | {key: sides for key, sides in _differing_settings(*configs).items() if is_under(key, *_keys(own))},
        "note": aligned.note,
        "cost_per_1000_usd": dict(zip("ab", costs, strict=True)),
        **spending(_priced_by(measurements) or b.config, [measurement.budget for measurement in measurements]),
    }
    return found | ({"gate": gate(found, request.require)} if request.require else {})


def _priced_by(measurements: Sequence[Measurement]) -> Config | None:
    """The side whose price explains the total: one that has none, or else the dearer."""
    costs = [(side.budget.used.cost(side.budget.price), side.evaluator.config) for side in measurements]
    return max(costs, key=lambda pair: (pair[0] is None, pair[0] or 0.0), default=(None, None))[1]


def _keys(overrides: Sequence[str]) -> list[str]:
    return [word.lstrip("+").partition("=")[0] for word in overrides]


def _resolved(resolver: Resolver, first: str, second: str) -> tuple[Weights, Weights]:
    """A side that has no run takes its data and prompt from the other."""
    if first.partition(":")[0] == BASE or resolver.is_foreign(first):
        b = resolver.resolve(second)
        return resolver.resolve(first, like=b), b
    a = resolver.resolve(first)
    return a, resolver.resolve(second, like=a)


def _differing_settings(a: Config, b: Config) -> dict[str, dict[str, Any]]:
    """Apart from those that cannot change a result, such as prices, tags and the sweep's own."""
    first, second = a.flatten(), b.flatten()
    shown = {"a": public(first), "b": public(second)}
    return {
        key: {side: values.get(key) for side, values in shown.items()}
        for key in first | second
        if first.get(key) != second.get(key) and not has_trait(key, Trait.SWEEP_MAY_CHANGE)
        if not is_under(key, "name", "sweep")
    }


def _aligned(weights_a: Weights, weights_b: Weights) -> Alignment:
    """B's way of measuring decides. A method's own figures may not carry over to another base model."""
    a, b = weights_a.config, weights_b.config
    method, differing, same_method = method_of(b), _differing_settings(a, b), a.method.name == b.method.name
    keys = [*method.measuring_keys(a), *method.measuring_keys(b)] if same_method else ["method.name"]
    unlike = [key for key in differing if is_under(key, *keys)]
    only_scorers = a.model.name != b.model.name and (bool(unlike) or issubclass(method, TwoPass))
    scorers = [*a.eval.scorers, *b.eval.scorers] if same_method or only_scorers else b.eval.scorers
    keys = [*SAMPLING_KEYS] * bool(scorers or method.rows == PROMPTS)
    unlike += [key for key in differing if is_under(key, *keys, *["eval.judge"] * (uses_judge(a) and uses_judge(b)))]

    both: dict[str, Any] = {
        "eval.scorers": list(dict.fromkeys(scorers)),
        **{key: b.flatten()[key] for key in SAMPLING_KEYS},
        "eval.judge": (b if uses_judge(b) else a).eval.judge,
    }
    as_b: dict[str, Any] = {"method": b.method, "trainer.init_from": b.trainer.init_from}
    as_b |= {} if same_method else {"data": b.data, "model.max_length": b.model.max_length}
    # A run trains on the rows over its cap, so only those under the lower one were held out by both.
    caps = [b.eval.max_rows, a.eval.max_rows if same_method or a.data.train == b.data.train else None]
    both["eval.max_rows"] = min(filter(None, caps), default=None)
    reasons = ", ".join([*["model.name"] * only_scorers, *unlike])
    how = "only the scorers compare them" if only_scorers else f"both are measured as the run of {weights_b.name} does"
    note = f"The runs differ in {reasons}, so {how}." if reasons else None
    return Alignment(a.with_values(both | as_b), b.with_values(both), only_scorers, note)


def _recorded(resolver: Resolver, a: Weights, b: Weights, prefix: str) -> list[Results] | None:
    """What the runs measured themselves, if that is the same metrics on the same rows."""
    if not (a.run and b.run) or a.run.tags.get(Tag.HELD_OUT) != b.run.tags.get(Tag.HELD_OUT):
        return None
    first, second = (_recorded_for(resolver.store, side, prefix) for side in (a, b))
    if first and second and set(metrics_of(first)) == set(metrics_of(second)):
        return [first, second] if prefix == "eval" or _texts(first) == _texts(second) else None
    return None


def _recorded_for(store: Store, weights: Weights, prefix: str) -> Results | None:
    assert weights.run
    if weights.checkpoint:
        return stored_examples(store.runs, weights.run.id, weights.checkpoint.step, prefix)
    is_step_0 = weights.name == BASE and not weights.config.trainer.init_from
    return stored_examples(store.runs, weights.run.id, 0, prefix) if is_step_0 else None


def _texts(results: Results, *, prompts: bool = True) -> list[tuple[str | None, str | None]]:
    return [(result.reference, result.prompt if prompts else None) for result in results]


def _measurements(
    resolver: Resolver, a: Weights, b: Weights, aligned: Alignment, request: Request, on_test: bool
) -> list[Measurement]:
    only_scorers, configs = aligned.only_scorers or a.only_samples or b.only_samples, []
    test = {"data.eval": aligned.b.model_dump()["data"]["test"], "eval.max_rows": None} if on_test else {}
    for config, own in ((aligned.a, request.a_overrides), (aligned.b, request.b_overrides)):
        configs.append(adjusted(config.with_values(test), [*request.overrides, *own], request.data))
    only_scorers |= len({load_chat_format(config.model).tokenizer_fingerprint for config in configs}) > 1
    if only_scorers and not configs[1].eval.scorers:
        why = aligned.note or "These two have no loss in common."
        raise ConfigError(f"{why} Add --scorers, such as --scorers token_f1.")
    found = [
        Measurement(resolver, "compare", weights, config, request.data, only_scorers=only_scorers)
        for weights, config in zip((a, b), configs, strict=True)
    ]
    first, second = (measurement.evaluator for measurement in found)
    same_template = first.config.data.prompt_template == second.config.data.prompt_template
    if _texts(first.blanks, prompts=same_template) != _texts(second.blanks, prompts=same_template):
        fix = "Give both the same data.* settings." if request.data else "Score both on one file with --data FILE."
        raise DataError(f"{a.name} and {b.name} have different held-out rows. {fix}")
    for warning in second.warnings():
        log.warning("%s", warning)
    return found
