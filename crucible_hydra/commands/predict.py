"""`predict`: an answer for every row of a file, a list or a DataFrame."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from crucible_hydra.checkpoints.weights import open_resolver
from crucible_hydra.data.files.objects import is_instance
from crucible_hydra.data.files.sources import FileSource, idle_settings, open_sources, rows_source
from crucible_hydra.errors import BudgetError, ConfigError, raise_problems
from crucible_hydra.inference.batch import AT_ONCE, OVER_BUDGET, REFUSED, Batch, OnProgress
from crucible_hydra.inference.journal import Journal, JournalError, Prediction, open_journal
from crucible_hydra.inference.model import Model
from crucible_hydra.inference.questions import questions_for, questions_in
from crucible_hydra.inference.tables import TableWriter, check_output
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.values import SamplingParams

log = logging.getLogger(__name__)


def predict(
    checkpoint: str,
    rows: Any,
    *,
    output_dir: str | Path = "outputs",
    tracking_uri: str | None = None,
    base_url: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    max_tokens: int | None = None,
    budget_usd: float | None = None,
    column: str = "prediction",
    overrides: Sequence[str] = (),
) -> Any:
    """A list of texts gives a list of answers, with None where there is none.

    Rows give a list of dicts, and a DataFrame a copy, with `column` added, and `COLUMN_error` if an answer is missing
    or cut off.
    """
    if isinstance(rows, str | bytes | Mapping | Path) or not isinstance(rows, Iterable):
        raise ConfigError(
            "predict takes a list of prompts, a list of dicts or a DataFrame. For a file, use the command."
        )
    is_frame = is_instance(rows, "pandas", "DataFrame")
    rows = rows if hasattr(rows, "column_names") or is_frame else list(rows)
    are_texts = isinstance(rows, list) and not any(isinstance(row, Mapping | list) for row in rows)
    source = rows_source("The list of rows", rows)
    with open_resolver(output_dir, tracking_uri, base_url) as resolver, TemporaryFile() as scratch:
        model = Model(resolver, checkpoint, "predict", overrides, budget_usd)
        params, data = model.params(temperature, top_p, max_tokens), model.config.data
        asked = questions_for(source.rows, data, model.chat) if are_texts else questions_in(source, data, model.chat)
        # The caller has the cells, which may be objects that cannot be pickled.
        batch = Batch(model, params, (one._replace(row=dict.fromkeys(one.row)) for one in asked), scratch)
        _require_free(column, batch, "column=NAME")
        found = _answer_in_memory(model, batch, Path(output_dir).expanduser())
    if are_texts:
        return [prediction.text for prediction in found]
    names = _added_columns(column, any(prediction.error for prediction in found))
    cells = [(prediction.text, prediction.error) for prediction in found]
    if is_frame:
        return rows.assign(**{name: [one[index] for one in cells] for index, name in enumerate(names)})
    given = rows if isinstance(rows, list) else (row for _, row in source.records(None, log.warning))
    return [
        {**(row if isinstance(row, Mapping) else {"messages": row}), **dict(zip(names, one, strict=False))}
        for row, one in zip(given, cells, strict=True)
    ]


def predict_file(
    model: Model,
    file: str,
    output: Path,
    params: SamplingParams,
    *,
    column: str,
    overwrite: bool,
    on_start: Callable[[int, int, Usage], object],
    on_progress: OnProgress,
) -> dict[str, Any]:
    """`on_start` hears the rows in all, those still to be asked, and the most that they can use."""
    check_output(output)
    kept = output.with_name(f".{output.name}.answers")
    data = model.config.data
    sources = open_sources("FILE", file, data)
    raise_problems(idle_settings(data, sources))
    if output.exists() and any(isinstance(source, FileSource) and output.samefile(source.path) for source in sources):
        raise ConfigError(f"{output} holds the rows to be answered. Give --output another file.")
    exists = ConfigError(f"{output} exists. Name another file, or replace it with --overwrite.")
    if output.exists() and not overwrite and not kept.exists():
        raise exists
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=output.parent) as scratch:  # Not in /tmp, which may be held in memory.
        questions = chain.from_iterable(questions_in(source, data, model.chat) for source in sources)
        batch = Batch(model, params, questions, scratch)
        _require_free(column, batch, "--column NAME")
        writer = TableWriter(output, batch.columns, batch.rows(), sources)
        with open_journal(kept) as journal:
            if output.exists() and not overwrite and not journal.wrote(batch.digest, output):
                raise exists
            on_start(batch.count, *(remaining := batch.remaining(journal)))
            if remaining[0]:
                batch.answer(journal, on_progress)
            tally = _tally(batch, journal)
            names = _added_columns(column, tally["answered"] - tally["cut_off"] < batch.count)
            writer.write(
                batch.rows(), names, ((found.text, found.error)[: len(names)] for found in batch.predictions(journal))
            )
            journal.keep = bool(tally["over_budget"] or tally["refused"])
            if journal.keep:
                journal.note_output(batch.digest, output)
    return {"checkpoint": model.name, "output": str(output), "rows": batch.count, **tally, **model.spending()}


def _answer_in_memory(model: Model, batch: Batch, output_dir: Path) -> list[Prediction]:
    """The same call finds the same journal. A short list needs none, and a read-only or busy folder gets none."""
    with ExitStack() as stack:
        journal = None
        if model.budget.limit or batch.count > AT_ONCE:
            with suppress(OSError, JournalError):
                (folder := output_dir / "predictions").mkdir(parents=True, exist_ok=True)
                journal = stack.enter_context(open_journal(folder / f"{batch.digest}.answers"))
        journal = journal or stack.enter_context(open_journal(None))
        count, most = batch.remaining(journal)
        if count:
            log.info("Asking %d rows. At most: %s", count, model.spending(most))
            batch.answer(journal, lambda *_: None)
            log.info("Used: %s", model.spending())
        tally = _tally(batch, journal)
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
        log.warning("%d answers were cut off. Raise max_tokens for more.", tally["cut_off"])
    return found


def _tally(batch: Batch, journal: Journal) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("answered", "cut_off", "unreadable", "refused", "over_budget"), 0))
    for _, problem, cut_off in batch.predictions(journal):
        if problem is None:
            counts.update(answered=1, cut_off=int(cut_off))
        else:
            counts[
                "over_budget" if problem == OVER_BUDGET else "refused" if problem.startswith(REFUSED) else "unreadable"
            ] += 1
    return dict(counts)


def _added_columns(column: str, with_errors: bool) -> list[str]:
    return [column, f"{column}_error"][: 1 + with_errors]


def _require_free(column: str, batch: Batch, fix: str) -> None:
    for name in _added_columns(column, with_errors=True):
        if name in batch.columns:
            raise ConfigError(f"The rows already have a column {name!r}. Name the new one with {fix}.")
