"""A `predict` stage: it writes the rows that the next stage trains on, and is done once they are on disk."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.weights import BASE, Resolver, Weights
from crucible_hydra.commands.predict import batch_of, predict_file, selector_of
from crucible_hydra.config.schema import TEMPLATE_DATE, Config
from crucible_hydra.data.files.sources import Source
from crucible_hydra.errors import ConfigError, DataError, ServiceError
from crucible_hydra.files import check_format, write_atomically
from crucible_hydra.inference.batch import Batch
from crucible_hydra.inference.model import Model
from crucible_hydra.inference.prediction import Predictor
from crucible_hydra.pipeline.definition import Stage
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tracking.runs import Run
from crucible_hydra.tracking.store import Selection

FORMAT = 1
UNDATED = date(2026, 1, 1)
"""What a template tells an untuned model. With today's date, each new day would pay for the labels again."""


@dataclass(frozen=True)
class Labels:
    checkpoint: str | None
    """None while the stage that will give it is still to be trained."""
    file: str
    answers: int
    kept: int | None
    """None until all are answered."""
    cost_usd: float | None
    """What they cost. Before any is asked, the most that they can."""


def labels_of(stage: Stage, before: Config | None, best: str | None, budget_usd: float | None) -> Labels:
    """Free. `before` and `best` are the config and the best checkpoint of the stage before, as far as they exist."""
    assert stage.predict
    name = stage.predict.checkpoint or best
    like = Weights(before if before and not name else stage.config)
    with (
        Services(stage.config.weights_dir, stage.config.service) as services,
        _batch(stage, name or BASE, like, services, budget_usd) as (batch, _, file),
    ):
        if name and file.exists() and (note := file.with_suffix(".json")).exists():
            stored = json.loads(note.read_bytes())
            check_format(stored.pop("format"), FORMAT, note)
            return Labels(file=str(file), **stored)
        predictor = batch.predictor
        most = sum((predictor.most(one.prompt) for one in batch.questions() if not one.problem), Usage())
        return Labels(
            name and predictor.model.name, str(file), batch.count, None, most.cost(predictor.model.budget.price)
        )


def write_labels(
    stage: Stage, best: str | None, parent: Run, services: Services, budget_usd: float | None, stopping: threading.Event
) -> Labels:
    """If the budget or `stopping` ends it first, none is `kept` and the cost is that so far."""
    assert stage.predict
    facts: dict[str, Any] = {}

    def note(done: Mapping[str, Any]) -> None:
        kept = None if done["over_budget"] or done["refused"] else done["kept"]
        facts.update(checkpoint=done["checkpoint"], answers=done["rows"], kept=kept, cost_usd=done["job_cost_usd"])
        if kept:
            write_atomically(file.with_suffix(".json"), json.dumps({"format": FORMAT, **facts}))

    name, like = stage.predict.checkpoint or str(best), Weights(stage.config, run=parent)
    with _batch(stage, name, like, services, budget_usd) as (batch, sources, file):
        done = predict_file(batch, sources, file, overwrite=True, stopping=stopping, before_closing=note)
    labels = Labels(file=str(file), **facts)
    if labels.kept or done["over_budget"]:
        return labels
    if done["refused"]:
        raise ServiceError(
            f"The service refused {done['refused']:,} rows for {stage}. Run it again, or lower max_tokens."
        )
    raise DataError(
        f"None of the {done['rows']:,} answers for {stage} passed ({done['cut_off']:,} were cut off). "
        "Loosen keep or min_confidence, or raise max_tokens."
    )


@contextmanager
def _batch(
    stage: Stage, name: str, like: Weights, services: Services, budget_usd: float | None
) -> Iterator[tuple[Batch, Sequence[Source], Path]]:
    """The file is named by all that decides its rows, so other weights, rows or options give another."""
    assert stage.predict
    config, options = stage.config, stage.predict.model_copy(update={"samples": stage.predict.samples or 1})
    if name in ("best", "latest"):
        raise ConfigError(
            f"The {name} checkpoint changes as stages end. Leave it out for the stage before, or name one."
        )
    like = replace(like, config=like.config.with_values({TEMPLATE_DATE: config.model.template_date or UNDATED}))
    resolver = Resolver(config.output_dir, config.tracking.uri, services, Selection())
    predictor = Predictor(Model(resolver, name, "predict", options.overrides, budget_usd, like), options)
    folder = Path(config.output_dir, "predictions")
    with batch_of(predictor, options.predict, folder / "rows.jsonl") as (batch, sources):
        selector_of(batch)
        if not any(question.problem is None for question in batch.questions()):
            raise DataError(f"No row of {options.predict} can be asked. `predict` on it says why.")
        digest = hashlib.sha256(repr((batch.digest, options.keep, options.min_confidence, options.confidence)).encode())
        for row in batch.rows():
            digest.update(repr(row).encode(errors="backslashreplace"))
        yield batch, sources, folder / f"{digest.hexdigest()[:32]}.jsonl"
