"""What the page says, gathered from a comparison and from MLflow."""

import json
from collections.abc import Mapping
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from crucible_hydra.checkpoints.weights import BASE, Resolver, Weights
from crucible_hydra.commands.compare import Request, compare_weights
from crucible_hydra.config.data import SCHEMES, source_list
from crucible_hydra.config.fields import Paths
from crucible_hydra.errors import ConfigError
from crucible_hydra.files import write_atomically
from crucible_hydra.redaction import redacted
from crucible_hydra.report.charts import curve, scatter
from crucible_hydra.run.advice import command_for
from crucible_hydra.spending.money import money
from crucible_hydra.spending.prices import price_source
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store

SHARES = {
    "exact_match": "Answers that are exactly right",
    "numeric": "Answers with the right number",
    "math": "Answers with the right result",
    "accuracy": "Times that it prefers the better answer",
}
"""Figures that read best as a percentage, in plain words."""
MEANINGS = SHARES | {
    "loss": "Error on answers that it has not seen",
    "macro_f1": "How well it tells all classes apart, from 0 to 1",
    "token_f1": "Overlap with the expected wording, from 0 to 1",
    "reward": "The reward that it earns",
    "judge": "Marks from the judging model",
    "kl": "Distance from its teacher",
}
HEADLINES = {
    "better": "The trained model does better than {}.",
    "worse": "The trained model does worse than {}.",
    "within noise": "There is no clear difference between the trained model and {}.",
    None: "The trained model differs from {}.",
}


def write_page(
    resolver: Resolver, name: str, baseline: str | None, output: Path, overwrite: bool, judging: Mapping[str, Any]
) -> dict[str, Any]:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise ConfigError(f"--output must name a file that ends in .html, and {output} does not.")
    if output.exists() and not overwrite:
        raise ConfigError(f"{output} exists. Name another file, or replace it with --overwrite.")
    weights = resolver.resolve(name)
    if not (weights.run and weights.checkpoint):
        raise ConfigError(f"A report describes a run's checkpoint, and {name} is none. Give it as --baseline.")
    output.parent.mkdir(parents=True, exist_ok=True)
    run, config, comparison = weights.run, weights.config, None
    start = config.trainer.init_from or BASE
    baseline = baseline or (start if resolver.named(start) or start.startswith("tinker://") else BASE)
    others = {BASE: "the untuned model", start: "the same model before training"}
    other = others.get(baseline, baseline.removeprefix(f"{BASE}:"))
    headline = "No examples were held back from training, so nothing shows whether it helped."
    if Tag.HELD_OUT in run.tags or config.data.test or "data" in judging:
        comparison = compare_weights(resolver, baseline, weights.name, Request(prefer_test=True, **judging))
        headline = HEADLINES[comparison["differences"][comparison["metric"]]["verdict"]].format(other)
    again = ["report", weights.name, "--baseline", comparison["a"] if comparison else baseline, "--output", output.name]
    again += _as_flags(judging)
    facts = {
        "headline": headline,
        "comparison": comparison,
        "is_start": baseline == start,
        "checkpoint": weights.checkpoint,
        "run": run,
        "day": f"{datetime.fromtimestamp(run.started_at):%Y-%m-%d}",
        "config": config,
        "price_source": price_source(config),
        "curves": _curves(resolver.store, weights, run),
        "data": _data(weights, run),
        "sweep": _sweep(resolver.store, run),
        "commands": [*map(redacted, (command_for(config, "rerun", run.id), command_for(config, *again)))],
    }
    write_atomically(output, _template().render(facts).encode(errors="backslashreplace"))
    spent = {key: comparison[key] if comparison else None for key in ("tokens", "cost_usd", "price_source")}
    return {"checkpoint": weights.name, "output": str(output), "headline": headline, **spent}


def _as_flags(judging: Mapping[str, Any]) -> list[str]:
    """The only override that `report` can have is the one that stands for --scorers."""
    flags = [("--data", file) for file in judging.get("data", ())]
    flags += [(f"--{name}", judging[name]) for name in ("metric", "mode") if name in judging]
    flags += [("--scorers", ",".join(json.loads(word.partition("=")[2]))) for word in judging.get("overrides", ())]
    return [word for flag in flags for word in flag]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"money": money, "figure": _figure, "meaning": _meaning, "setting": _setting}
    return environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))


def _figure(value: Any, metric: str = "", sign: str = "") -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:{sign}.1%}" if metric.rpartition("/")[2] in SHARES else f"{value:{sign}.3f}"


def _meaning(metric: str) -> str:
    part, _, bare = metric.rpartition("/")
    return MEANINGS[bare] + (f" ({part})" if part else "") if bare in MEANINGS else metric


def _setting(value: Any) -> str:
    return redacted(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _curves(store: Store, weights: Weights, run: Run) -> list[tuple[str, str]]:
    assert weights.checkpoint
    wanted = [
        run.objective.metric if run.objective else "",
        *(f"eval/{name}" for name in MEANINGS),
        "train/reward",
        "train/loss",
    ]
    return [
        (metric, curve(store.runs.history(run, metric), weights.checkpoint.step))
        for metric in dict.fromkeys(wanted)
        if metric in run.metrics
    ]


def _data(weights: Weights, run: Run) -> list[tuple[str, str, str]]:
    """Each use of data, with its number of rows and its files. Folders are left out, since the page is passed on."""

    def names(paths: Paths) -> list[str]:
        return [
            path if path.startswith(SCHEMES) else Path(path).name
            for path in ([paths] if isinstance(paths, str) else paths)
        ]

    data = weights.config.data
    uses = [
        ("Trained on", run.tags.get(Tag.TRAIN_DATA), data.train),
        ("Held out to choose the checkpoint", run.tags.get(Tag.HELD_OUT), data.eval or data.train),
        ("Kept for the final test", "" if data.test else None, data.test),
    ]
    return [
        (
            use,
            identity.partition("-")[0],
            ", ".join(name for one in source_list(given or []) for name in names(one.path)),
        )
        for use, identity, given in uses
        if identity is not None
    ]


def _sweep(store: Store, run: Run) -> dict[str, Any] | None:
    """The table that a sweep stored for its trials, and their results against each setting."""
    text = Tag.TRIAL in run.tags and store.runs.read_artifact(run.tags[Tag.PARENT_RUN], "trials.json")
    if not text:
        return None
    columns, rows = (table := json.loads(text))["columns"], table["data"]
    state = columns.index("state")
    scored = [row for row in rows if row[state + 1] is not None]
    charts = [
        (columns[place], scatter([(row[place], row[state + 1], row[state] == "finished") for row in scored]))
        for place in range(1, state)
    ]
    own = next((row for row in rows if run.id in row), None)
    return {"columns": columns[: state + 2], "rows": [(row[: state + 2], row is own) for row in rows], "charts": charts}
