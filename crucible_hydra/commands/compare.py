"""`compare`: two checkpoints, measured in one way on the same rows."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from crucible_hydra.checkpoints.weights import BASE, Resolver, Weights
from crucible_hydra.commands.evaluate import Measurement, adjusted, spending
from crucible_hydra.config.keys import Trait, is_under
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.data.kinds import PAIRS, PROMPTS
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.evaluation.comparison import compare_results, metrics_of, shared_metrics
from crucible_hydra.evaluation.judge import uses_judge
from crucible_hydra.evaluation.results import ExampleResult, scorer_names
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.tracking.runs import Run, Tag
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


def compare(
    resolver: Resolver, first: str, second: str, data: Sequence[str] = (), overrides: Sequence[str] = ()
) -> dict[str, Any]:
    if first == BASE:
        b = resolver.resolve(second)
        a = resolver.resolve(first, like=b)
    else:
        a = resolver.resolve(first)
        b = resolver.resolve(second, like=a)
    aligned = _aligned(a, b)
    results = None if data or overrides or aligned.note else _recorded(resolver.store, a, b)
    measurements = [] if results else _measurements(resolver, a, b, aligned, data, overrides)
    results = results or [measurement.take().examples for measurement in measurements]
    return {
        "a": a.name,
        "b": b.name,
        **_differences(*results),
        "settings": _differing_settings(a.config, b.config),
        "note": aligned.note,
        **spending(measurements[1].evaluator.config if measurements else b.config, [m.budget for m in measurements]),
    }


def _differences(a: Results, b: Results) -> dict[str, Any]:
    # Each side may wrap a row in its own prompt template. That they are the same rows is known by now.
    unwrapped = [replace(result, prompt=None) for result in a]
    shared = [name for name in shared_metrics(unwrapped, b) if name.rpartition("/")[2] != "perplexity"]
    differences = {metric: compare_results(unwrapped, b, metric) for metric in shared}
    leading = next((differences[name] for name in (*scorer_names(b), *shared) if name in differences), None)
    return {
        "rows": len(a),
        "differences": {
            metric: {
                **{name: getattr(found, name) for name in ("a", "b", "difference", "low", "high", "within_noise")},
                "changed": len(found.changed),
                "rows": found.examples,
            }
            for metric, found in differences.items()
        },
        "changed": [{"a": asdict(a[row]), "b": asdict(b[row])} for row in (leading.changed if leading else ())],
    }


def _differing_settings(a: Config, b: Config) -> dict[str, dict[str, Any]]:
    """Apart from those that cannot change a result, such as prices, tags and the sweep's own."""
    first, second = a.flatten(), b.flatten()
    return {
        key: {"a": first.get(key), "b": second.get(key)}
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
    only_scorers = a.model.name != b.model.name and (bool(unlike) or method.rows == PAIRS)
    scorers = [*a.eval.scorers, *b.eval.scorers] if same_method or only_scorers else b.eval.scorers
    keys = ["eval.max_tokens"] * bool(scorers or method.rows == PROMPTS)
    unlike += [key for key in differing if is_under(key, *keys, *["eval.judge"] * (uses_judge(a) and uses_judge(b)))]

    both: dict[str, Any] = {
        "eval.scorers": list(dict.fromkeys(scorers)),
        "eval.max_tokens": b.eval.max_tokens,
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


def _recorded(store: Store, a: Weights, b: Weights) -> list[Results] | None:
    """What the runs measured themselves, if that is the same metrics on the same rows."""
    if not (a.run and b.run) or a.run.tags.get(Tag.HELD_OUT) != b.run.tags.get(Tag.HELD_OUT):
        return None
    first, second = _recorded_for(store, a, a.run), _recorded_for(store, b, b.run)
    return [first, second] if first and second and set(metrics_of(first)) == set(metrics_of(second)) else None


def _recorded_for(store: Store, weights: Weights, run: Run) -> Results | None:
    if weights.checkpoint is None and weights.config.trainer.init_from:
        return None  # Its step 0 is a checkpoint, and `base` is the untuned model.
    return stored_examples(store.runs, run.id, weights.checkpoint.step if weights.checkpoint else 0)


def _measurements(
    resolver: Resolver, a: Weights, b: Weights, aligned: Alignment, data: Sequence[str], overrides: Sequence[str]
) -> list[Measurement]:
    found = []
    for weights, measuring in ((a, aligned.a), (b, aligned.b)):
        config = adjusted(measuring, overrides, data)
        only_scorers = aligned.only_scorers or a.only_samples or b.only_samples
        if only_scorers and not config.eval.scorers:
            why = aligned.note or "A sampler's path gives no loss."
            raise ConfigError(f"{why} Add --scorers, such as --scorers token_f1.")
        found.append(Measurement(resolver, "compare", weights, config, data, only_scorers=only_scorers))
    first, second = (measurement.evaluator for measurement in found)
    same_template = first.config.data.prompt_template == second.config.data.prompt_template
    rows = {tuple((row.reference, same_template and row.prompt) for row in side.blanks) for side in (first, second)}
    if len(rows) > 1:
        fix = "Give both the same data.* settings as overrides." if data else "Score both on one file with --data FILE."
        raise DataError(f"{a.name} and {b.name} have different held-out rows. {fix}")
    if first.chat.tokenizer_fingerprint != second.chat.tokenizer_fingerprint and not aligned.only_scorers:
        aligned = replace(aligned, only_scorers=True, note="The two sides use different tokenizers.")
        return _measurements(resolver, a, b, aligned, data, overrides)
    for warning in second.warnings():
        log.warning("%s", warning)
    return found
