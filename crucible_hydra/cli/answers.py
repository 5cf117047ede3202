"""`sample`, `chat` and `predict`."""

import json
import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.cli.flags import resolver_of
from crucible_hydra.cli.output import printable, report, say
from crucible_hydra.cli.progress import row_progress
from crucible_hydra.commands import sample as replies
from crucible_hydra.commands.predict import predict_file
from crucible_hydra.data.files.rows import MAX_ROW_CHARS
from crucible_hydra.errors import BudgetError, ConfigError, DataError, ServiceError
from crucible_hydra.inference.model import Model
from crucible_hydra.spending.prices import Usage, money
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
    with _model(arguments, "sample") as (model, params):
        _note_temperature(params)
        reply = replies.sample(model, Path(arguments.messages) if prompt is None else prompt, params)
    report(arguments.json, reply, lambda found: say(found["text"]))
    if not arguments.json:
        _note_cut_off(reply)


def chat(arguments: Namespace) -> None:
    stdout = sys.stdout
    with _model(arguments, "chat") as (model, params):
        log.info(
            "Chatting with %s. %s starts again; %s or Ctrl-D ends.", model.name, replies.NEW_CHAT, replies.END_CHAT
        )
        _note_temperature(params)
        for reply in map(asdict, replies.chat(model, _typed_lines(), params)):
            print(json.dumps(reply) if arguments.json else printable(reply["text"]), file=stdout, flush=True)
            _note_cut_off(reply)


def predict(arguments: Namespace) -> None:
    with _model(arguments, "predict") as (model, params), row_progress() as on_progress:

        def state_cost(rows: int, remaining: int, most: Usage) -> None:
            log.info(
                "%s of %s rows to ask %s: %s prompt tokens and at most %s generated. Cost at most %s (%s).",
                *(f"{remaining:,}", f"{rows:,}", model.name, f"{most.prefill:,}", f"{most.sample:,}"),
                *(money(most.cost(model.budget.price)), model.price_source),
            )

        options = {name: vars(arguments)[name] for name in ("column", "overwrite")}
        output = Path(arguments.output).expanduser()
        done = predict_file(
            model, arguments.file, output, params, on_start=state_cost, on_progress=on_progress, **options
        )
    report(
        arguments.json,
        done,
        lambda _: say(f"Answered {done['answered']:,} of {done['rows']:,} rows in {shlex.quote(str(output))}."),
    )
    if done["cut_off"]:
        log.warning(
            "%d answers were cut off at %d tokens, as the column %s_error says. Raise --max-tokens for more.",
            done["cut_off"],
            params.max_tokens,
            arguments.column,
        )
    if missing := done["unreadable"] + done["refused"]:
        log.warning("%d rows could not be answered; the column %s_error says why.", missing, arguments.column)
    if done["over_budget"]:
        raise BudgetError(
            f"Stopped by the budget with {done['over_budget']:,} rows unanswered. "
            "Repeat the command with a higher --budget-usd; the answers so far are kept."
        )
    if done["refused"] and not done["answered"]:
        raise ServiceError("The service refused every row. Repeating the command asks again.")
    if done["unreadable"] and not done["answered"]:
        raise DataError("No row could be asked. Check that the checkpoint was trained on rows like these.")


@contextmanager
def _model(arguments: Namespace, command: str) -> Iterator[tuple[Model, SamplingParams]]:
    """Says what was spent, however the block ends."""
    overrides, budget_usd = vars(arguments).get("overrides", ()), vars(arguments).get("budget_usd")
    with resolver_of(arguments) as resolver:
        model = Model(resolver, arguments.ckpt, command, overrides, budget_usd)
        try:
            yield model, model.params(arguments.temperature, arguments.top_p, arguments.max_tokens)
        finally:
            if (cost := (used := model.budget.used).cost(model.budget.price)) != 0:
                tokens = f"{used.prefill:,} prompt tokens and {used.sample:,} generated"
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


def _note_temperature(params: SamplingParams) -> None:
    if params.temperature:
        log.info(
            "Sampling at temperature %g. Evaluation is greedy: add --temperature 0 for its answers.", params.temperature
        )


def _note_cut_off(reply: Mapping[str, Any]) -> None:
    if reply["stop_reason"] == "length":
        log.warning("The reply was cut off at %d tokens. Raise --max-tokens for more.", reply["tokens"])
