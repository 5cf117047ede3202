"""`predict`: an answer for every row of a file, a list or a DataFrame."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from crucible_hydra.checkpoints.weights import open_resolver
from crucible_hydra.config.predict import PredictOptions
from crucible_hydra.data.files.objects import is_instance
from crucible_hydra.data.files.sources import FileSource, Source, idle_settings, open_sources, rows_source
from crucible_hydra.errors import BudgetError, ConfigError, raise_problems
from crucible_hydra.inference.batch import AT_ONCE, OVER_BUDGET, REFUSED, Batch, OnProgress
from crucible_hydra.inference.journal import Journal, JournalError, open_journal
from crucible_hydra.inference.model import Model
from crucible_hydra.inference.prediction import FAILED, Prediction, Predictor
from crucible_hydra.inference.questions import questions_for, questions_in
from crucible_hydra.inference.selection import Selector
from crucible_hydra.inference.tables import TableWriter
from crucible_hydra.spending.money import money

log = logging.getLogger(__name__)


def predict(
    checkpoint: str,
    rows: Any,
    *,
    output_dir: str | Path = "outputs",
    tracking_uri: str | None = None,
    base_url: str | None = None,
    budget_usd: float | None = None,
    column: str = "prediction",
    overrides: Sequence[str] = (),
    details: bool = False,
    **options: Any,
) -> Any:
    """A list of texts gives a list of answers, with None where there is none. `options` are the command's.

    Rows give a list of dicts, and a DataFrame a copy, with `column` added, and `COLUMN_error` if an answer is missing
    or cut off. With `details`, texts give a dict each, with those two. With `samples`, `keep` or `min_confidence`,
    any of them gives the rows to train on, as dicts.
    """
    if isinstance(rows, str | bytes | Mapping | Path) or not isinstance(rows, Iterable):
        raise ConfigError("predict takes a list of prompts or of dicts, or a DataFrame. For a file, use the command.")
    chosen, is_frame = PredictOptions.checked(**options), is_instance(rows, "pandas", "DataFrame")
    rows = rows if hasattr(rows, "column_names") or is_frame else list(rows)
    are_texts = isinstance(rows, list) and not any(isinstance(row, Mapping | list) for row in rows)
    if are_texts and chosen.confidence and not (chosen.selects or details):
        raise ConfigError("A list of texts has no place for the confidence. Add details=True.")
    source = rows_source("The list of rows", rows)
    with open_resolver(output_dir, tracking_uri, base_url) as resolver, TemporaryFile() as scratch:
        model = Model(resolver, checkpoint, "predict", overrides, budget_usd)
        predictor, data, chat = Predictor(model, chosen), model.config.data, model.chat
        asked = questions_for(source.rows, data, chat) if are_texts else questions_in(source, data, chat)
        if not chosen.selects:  # The caller has the cells, which may be objects that cannot be pickled.
            asked = (one._replace(row=dict.fromkeys(one.row)) for one in asked)
        batch = Batch(predictor, asked, scratch)
        selector = selector_of(batch, column, "column=NAME")
        found = _answer_in_memory(batch, Path(output_dir).expanduser())
        if selector:
            return list(selector.rows(zip(batch.questions(), found, strict=True)))
    added = _added_columns(column, chosen, details or any(prediction.error for prediction in found))
    if are_texts:
        return [_cells(one, added) if details else one.text for one in found]
    if is_frame:
        return rows.assign(**{name: [getattr(one, field) for one in found] for name, field in added.items()})
    given = rows if isinstance(rows, list) else (row for _, row in source.records(None, log.warning))
    return [
        {**(row if isinstance(row, Mapping) else {"messages": row}), **_cells(one, added)}
        for row, one in zip(given, found, strict=True)
    ]


@contextmanager
def batch_of(predictor: Predictor, file: str, output: Path) -> Iterator[tuple[Batch, Sequence[Source]]]:
    data, chat = predictor.model.config.data, predictor.model.chat
    sources = open_sources("FILE", file, data)
    raise_problems(idle_settings(data, sources))
    if output.exists() and any(isinstance(source, FileSource) and output.samefile(source.path) for source in sources):
        raise ConfigError(f"{output} holds the rows to be answered. Give --output another file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=output.parent) as scratch:  # Not in /tmp, which may be held in memory.
        yield Batch(predictor, chain.from_iterable(questions_in(one, data, chat) for one in sources), scratch), sources


def predict_file(
    batch: Batch,
    sources: Sequence[Source],
    output: Path,
    *,
    column: str = "prediction",
    overwrite: bool = False,
    on_progress: OnProgress = lambda *_: None,
    stopping: threading.Event | None = None,
    before_closing: Callable[[Mapping[str, Any]], object] = lambda _: None,
) -> dict[str, Any]:
    """`before_closing` hears the result while the paid answers are still kept."""
    options, model = batch.predictor.options, batch.predictor.model
    selector, kept = selector_of(batch, column, "--column NAME"), output.with_name(f".{output.name}.answers")
    exists = ConfigError(f"{output} exists. Name another file, or replace it with --overwrite.")
    if output.exists() and not overwrite and not kept.exists():
        raise exists
    writer = TableWriter(output, batch.columns, batch.rows(), sources)
    with open_journal(kept, batch.keys()) as journal:
        if output.exists() and not overwrite and not journal.wrote(batch.digest, output):
            raise exists
        tally = _answer(batch, journal, on_progress, stopping)
        if selector:
            passed = selector.rows(zip(batch.questions(), batch.predictions(journal), strict=True))
            tally["kept"] = writer.write((row, {}) for row in passed)
        else:
            added = _added_columns(column, options, tally["answered"] - tally["cut_off"] < batch.count)
            cells = (_cells(found, added) for found in batch.predictions(journal))
            writer.write(zip(batch.rows(), cells, strict=True), added)
        done = {"checkpoint": model.name, "output": str(output), "rows": batch.count, **tally, **model.spending()}
        before_closing(done | {"job_cost_usd": journal.paid().cost(model.budget.price)})
        # With nothing kept, a looser rule can be tried without paying again.
        journal.keep = bool(tally["over_budget"] or tally["refused"] or tally.get("kept") == 0)
        if journal.keep:
            journal.note_output(batch.digest, output)
    return done


def _answer_in_memory(batch: Batch, output_dir: Path) -> list[Prediction]:
    """The same call finds the same journal. A short list needs none, and a read-only or busy folder gets none."""
    with ExitStack() as stack:
        journal, model = None, batch.predictor.model
        if model.budget.limit or batch.count > AT_ONCE:
            with suppress(OSError, JournalError):
                (folder := output_dir / "predictions").mkdir(parents=True, exist_ok=True)
                journal = stack.enter_context(open_journal(folder / f"{batch.digest}.answers", batch.keys()))
        journal = journal or stack.enter_context(open_journal(None, batch.keys()))
        tally = _answer(batch, journal, lambda *_: None, None)
        log.info("Used: %s", model.spending())
        if tally["over_budget"]:
            raise BudgetError(
                f"The budget ran out with {tally['over_budget']:,} of {batch.count:,} rows unanswered. "
                "Repeat the call with a higher budget_usd; the answers so far are kept."
            )
        journal.keep = bool(tally["refused"])
        found = list(batch.predictions(journal))
    if problem := next((prediction.problem for prediction in found if prediction.problem), None):
        log.warning("%d of %d rows have no answer. The first: %s", len(found) - tally["answered"], len(found), problem)
    if tally["cut_off"]:
        advice = "Raise max_tokens for more; details=True shows which."
        log.warning(
            "%d answers were cut off at %d tokens. %s", tally["cut_off"], batch.predictor.params.max_tokens, advice
        )
    return found


def _answer(
    batch: Batch, journal: Journal, on_progress: OnProgress, stopping: threading.Event | None
) -> dict[str, int]:
    """States the most that it can cost, asks what is left, and counts the rows by how they ended."""
    (remaining, most), model = batch.remaining(journal), batch.predictor.model
    log.info(
        "%s of %s answers to ask of %s: at most %s prompt tokens and %s generated. Cost at most %s (%s).",
        *(f"{remaining:,}", f"{batch.count:,}", model.name, f"{most.prefill:,}", f"{most.sample:,}"),
        *(money(most.cost(model.budget.price)), model.price_source),
    )
    batch.answer(journal, on_progress, stopping)
    counts = Counter(dict.fromkeys(("answered", "cut_off", "unreadable", "refused", "over_budget"), 0))
    for found in batch.predictions(journal):
        if found.problem is None:
            counts.update(answered=1, cut_off=int(found.cut_off))
        elif found.problem == OVER_BUDGET:
            counts["over_budget"] += 1
        else:
            counts["refused" if found.problem.startswith((REFUSED, FAILED)) else "unreadable"] += 1
    return dict(counts)


def _added_columns(column: str, options: PredictOptions, with_errors: bool) -> dict[str, str]:
    """By name, the field of a `Prediction` that each one shows."""
    shown = {"text": True, "confidence": options.confidence, "error": with_errors}
    return {column if field == "text" else f"{column}_{field}": field for field in shown if shown[field]}


def _cells(found: Prediction, added: Mapping[str, str]) -> dict[str, Any]:
    return {name: getattr(found, field) for name, field in added.items()}


def selector_of(batch: Batch, column: str = "prediction", fix: str = "") -> Selector | None:
    """None if every row is written with its answer, for which the new columns' names must be free."""
    predictor = batch.predictor
    if predictor.options.selects:
        if column != "prediction":
            raise ConfigError(f"Rows to train on have their answer where the run's rows did. Remove {fix}.")
        return Selector(predictor.model.config, predictor.options, predictor.params.max_tokens, batch.questions())
    for name in _added_columns(column, predictor.options, with_errors=True):
        if name in batch.columns:
            raise ConfigError(f"The rows already have a column {name!r}. Name the new one with {fix}.")
    return None
