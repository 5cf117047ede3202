"""`sample`, `chat` and `predict`."""

import csv
import json
import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from crucible_hydra.cli.flags import resolver_of
from crucible_hydra.cli.output import printable, report, say
from crucible_hydra.cli.progress import row_progress
from crucible_hydra.commands import sample as replies
from crucible_hydra.commands.predict import batch_of, predict_file
from crucible_hydra.config.predict import PredictOptions
from crucible_hydra.data.files.rows import MAX_ROW_CHARS
from crucible_hydra.errors import BudgetError, ConfigError, DataError, ServiceError
from crucible_hydra.inference.model import Answer, Model
from crucible_hydra.inference.prediction import Predictor
from crucible_hydra.inference.tables import check_output
from crucible_hydra.spending.money import money
from crucible_hydra.tinker.values import SamplingParams

log = logging.getLogger(__name__)


def sample(arguments: Namespace) -> None:
    prompt = arguments.prompt
    if prompt == "-" or (prompt is None and not arguments.messages and not sys.stdin.isatty()):
        prompt = sys.stdin.read(MAX_ROW_CHARS + 1).removeprefix("\ufeff").strip() or None
    if (prompt is None) == (arguments.messages is None):
        raise ConfigError("Give either a PROMPT, which may come on stdin, or --messages FILE.")
    if len(prompt or "") > MAX_ROW_CHARS:
        raise ConfigError(f"The prompt is over the limit of {MAX_ROW_CHARS:,} characters. For many, use `predict`.")
    with metered_model(arguments, "sample") as model:
        params = _params(model, arguments)
        reply = replies.sample(model, Path(arguments.messages) if prompt is None else prompt, params)
    report(arguments.json, reply, lambda found: say(found["text"]))
    if not arguments.json:
        _note_cut_off(reply)


def chat(arguments: Namespace) -> None:
    stdout = sys.stdout
    with metered_model(arguments, "chat") as model:
        log.info(
            "Chatting with %s. %s starts again; %s or Ctrl-D ends.", model.name, replies.NEW_CHAT, replies.END_CHAT
        )
        for reply in map(Answer.to_json, replies.chat(model, _typed_lines(), _params(model, arguments))):
            print(json.dumps(reply) if arguments.json else printable(reply["text"]), file=stdout, flush=True)
            _note_cut_off(reply)


def predict(arguments: Namespace) -> None:
    given = {name: vars(arguments)[name] for name in PredictOptions.model_fields}
    if arguments.choices not in (None, "auto"):
        given["choices"] = next(csv.reader([arguments.choices], skipinitialspace=True), [])
    options, output = PredictOptions.checked(**given), Path(arguments.output)
    check_output(output, selecting=options.selects)
    with metered_model(arguments, "predict") as model, row_progress() as on_progress:
        predictor, place = Predictor(model, options), {"column": arguments.column, "overwrite": arguments.overwrite}
        with batch_of(predictor, arguments.file, output) as (batch, sources):
            done = predict_file(batch, sources, output, on_progress=on_progress, **place)
    summary = "Kept {kept:,} of {rows:,} answers" if options.selects else "Answered {answered:,} of {rows:,} rows"
    report(arguments.json, done, lambda _: say(f"{summary.format(**done)} in {shlex.quote(str(output))}."))
    where = "They are left out" if options.selects else f"The column {arguments.column}_error says which"
    if cut := done["cut_off"]:
        longest = predictor.params.max_tokens
        log.warning("%d answers were cut off at %d tokens. %s. Raise --max-tokens for more.", cut, longest, where)
    if missing := done["unreadable"] + done["refused"]:
        log.warning("%d rows could not be answered. %s.", missing, where)
    if done["over_budget"]:
        raise BudgetError(
            f"Stopped by the budget with {done['over_budget']:,} rows unanswered. "
            "Repeat the command with a higher --budget-usd; the answers so far are kept."
        )
    if done["refused"] and not done["answered"]:
        raise ServiceError("Every row was refused or failed. Repeating the command asks again.")
    if done["unreadable"] and not done["answered"]:
        raise DataError("No row could be asked. Check that the checkpoint was trained on rows like these.")
    if done.get("kept") == 0:
        raise DataError("No answer passed. Loosen --keep or --min-confidence; the answers so far are kept.")


def _params(model: Model, arguments: Namespace) -> SamplingParams:
    longest = max(512, model.chat.max_tokens(None)) if arguments.max_tokens is None else arguments.max_tokens
    params = model.params(arguments.temperature, arguments.top_p, longest)
    if params.temperature:
        log.info(
            "Sampling at temperature %g. Evaluation is greedy: add --temperature 0 for its answers.", params.temperature
        )
    return params


@contextmanager
def metered_model(arguments: Namespace, command: str) -> Iterator[Model]:
    """Says what was spent, however the block ends."""
    with resolver_of(arguments) as resolver:
        model = Model(resolver, arguments.ckpt, command, arguments.overrides, arguments.budget_usd)
        try:
            yield model
        finally:
            if (cost := (used := model.budget.used).cost(model.budget.price)) != 0:
                tokens = f"{used.prefill + used.cached:,} prompt tokens and {used.sample:,} generated"
                log.info("Used %s; cost %s (%s).", tokens, money(cost), model.price_source)


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing.
    with suppress(EOFError):
        while True:
            # Only on the real stdout does `input` edit lines, and a prompt must not reach a pipe.
            with redirect_stdout(sys.__stdout__ if os.isatty(1) else sys.stderr):
                line = input("> ")
            yield line


def _note_cut_off(reply: Mapping[str, Any]) -> None:
    if reply["stop_reason"] == "length":
        log.warning("The reply was cut off at %d tokens. Raise --max-tokens for more.", reply["tokens"])
