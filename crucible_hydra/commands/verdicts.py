"""Whether B is better than A on each metric, and whether that meets a requirement."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from crucible_hydra.checkpoints.ranking import natural_mode
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.fields import Mode
from crucible_hydra.errors import ConfigError, GateError, MetricNotFoundError
from crucible_hydra.evaluation.comparison import Difference, compare_results, shared_metrics
from crucible_hydra.evaluation.results import ExampleResult, scorer_names
from crucible_hydra.methods.criteria import directions_of

FEWEST_ROWS_FOR_NOISE = 20
"""On fewer, the interval is too wide for a fall within it to pass as no worse."""


def gate_directions(b: Weights, require: str | None, metric: str | None, mode: Mode | None) -> dict[str, Mode]:
    """Whether each metric is better low or high. Refuses, before anything is paid, a gate that cannot be judged."""
    directions = directions_of(b.config)
    if b.run and b.run.objective:
        directions[_bare(b.run.objective.metric).rpartition("/")[2]] = b.run.objective.mode
    if require not in (None, "better", "no-worse"):
        raise ConfigError(f"require={require} is unknown. Choose better or no-worse.")
    if mode not in (None, "min", "max"):
        raise ConfigError(f"mode={mode} is unknown. Choose min or max.")
    if mode and not metric:
        raise ConfigError("--mode says which way a metric is better. Add --metric.")
    if metric and mode:
        directions[metric.rpartition("/")[2]] = mode
    if metric and require and not natural_mode(metric, directions):
        raise _unknown_direction(metric)
    return directions


def check_metric(
    names: Sequence[str], directions: Mapping[str, Mode], b: Weights, require: str | None, metric: str | None
) -> None:
    """Before anything is paid for. `names` are the metrics that will be measured, the scorers first."""
    wanted = metric or _ranking_metric(b)
    if set(names) & {*wanted.split("/"), wanted.removeprefix("eval/")}:
        return
    if metric:
        raise MetricNotFoundError(
            f"{metric} would not be measured. Add it to --scorers, or choose from: {', '.join(names)}."
        )
    if require and not natural_mode(names[0], directions):
        raise _unknown_direction(names[0])


def verdicts(
    a: Sequence[ExampleResult],
    b: Sequence[ExampleResult],
    directions: Mapping[str, Mode],
    weights: Weights,
    metric: str | None,
) -> dict[str, Any]:
    """The leading metric is the one asked for, or else the one that ranks B's run, or else the first scorer."""
    # Each side may wrap a row in its own prompt template. That they are the same rows is known by now.
    unwrapped = [replace(result, prompt=None) for result in a]
    shared = [name for name in shared_metrics(unwrapped, b) if name.rpartition("/")[2] != "perplexity"]
    if not shared or (metric and _bare(metric) not in shared):
        raise MetricNotFoundError(f"Not both sides have {metric or 'a metric'}. They share: {', '.join(shared)}.")
    differences = {name: compare_results(unwrapped, b, name) for name in shared}
    wanted = _bare(metric or _ranking_metric(weights))
    leading = next(name for name in (wanted, *scorer_names(b), *shared) if name in shared)
    changed = [{"a": asdict(a[row]), "b": asdict(b[row])} for row in differences[leading].changed]
    gains = [_gain(a[row], b[row], leading, natural_mode(leading, directions)) for row in differences[leading].changed]
    return {
        "rows": len(a),
        "metric": leading,
        "differences": {
            name: {
                **{key: getattr(found, key) for key in ("a", "b", "difference", "low", "high", "within_noise")},
                "mode": natural_mode(name, directions),
                "verdict": _verdict(found, natural_mode(name, directions)),
                "changed": len(found.changed),
                "rows": found.examples,
            }
            for name, found in differences.items()
        },
        "changed": changed,
        "worse": [pair for pair, gain in zip(changed, gains, strict=True) if gain < 0],
        "better": [pair for pair, gain in zip(changed, gains, strict=True) if gain > 0],
    }


def gate(comparison: Mapping[str, Any], require: str) -> dict[str, Any]:
    metric = comparison["metric"]
    found = comparison["differences"][metric]
    if found["mode"] is None:
        raise _unknown_direction(metric)
    passed = found["verdict"] == "better" or (require == "no-worse" and found["verdict"] != "worse")
    standing = {"better": "better than", "worse": "worse than"}.get(found["verdict"], "within noise of")
    fell = found["difference"] * (1 if found["mode"] == "max" else -1) < 0
    if passed and fell and found["rows"] < FEWEST_ROWS_FOR_NOISE:
        passed, standing = False, "on too few rows to rule out that it is worse than"
    reason = (
        f"{comparison['b']} is {standing} {comparison['a']}: {metric} is {found['b']:.4f} against {found['a']:.4f} "
        f"on {found['rows']:,} {comparison['scored_on']} rows (95% interval {found['low']:+.4f} to "
        f"{found['high']:+.4f})."
    )
    return {"require": require, "metric": metric, "passed": passed, "reason": reason}


def enforce(comparison: Mapping[str, Any]) -> None:
    if (found := comparison.get("gate")) and not found["passed"]:
        raise GateError(f"{found['reason']} It had to be {found['require'].replace('-', ' ')}.")


def _unknown_direction(metric: str) -> ConfigError:
    return ConfigError(f"Is {metric} better when low or high? Give --metric {metric} with --mode min or max.")


def _ranking_metric(weights: Weights) -> str:
    return weights.run.objective.metric if weights.run and weights.run.objective else ""


def _bare(metric: str) -> str:
    return metric.removeprefix("eval/").removeprefix("test/")


def _verdict(difference: Difference, mode: Mode | None) -> str | None:
    """None for a real difference in a metric whose direction is not known."""
    if difference.within_noise:
        return "within noise"
    return mode and ("better" if (difference.difference > 0) == (mode == "max") else "worse")


def _gain(a: ExampleResult, b: ExampleResult, metric: str, mode: Mode | None) -> float:
    metric = metric.removeprefix(f"{b.set}/")
    return ((b.value(metric) or 0.0) - (a.value(metric) or 0.0)) * {"max": 1, "min": -1, None: 0}[mode]
