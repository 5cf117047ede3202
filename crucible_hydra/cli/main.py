"""The entry point: parse, dispatch, and turn an expected error into a few lines and an exit status."""

import gc
import io
import logging
import sys
import traceback
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NoReturn

from crucible_hydra.cli.output import lasting, printable
from crucible_hydra.cli.parser import COMMANDS, parse
from crucible_hydra.errors import BudgetError, CrucibleError, Interrupted
from crucible_hydra.redaction import redacted
from crucible_hydra.run.signals import handling_signals


class Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(prefix + printable(redacted(self.format(record))), file=sys.stderr)


def main(argv: Sequence[str]) -> int:
    logger, handler = logging.getLogger("crucible_hydra"), Stderr()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with handling_signals():
            command, arguments = parse(argv)
            resolve_name(f"crucible_hydra.cli.{COMMANDS[command].handler}")(arguments)
    except Interrupted as error:
        _explain(error, "")
        return 128 + error.signal_number
    except CrucibleError as error:
        _explain(error, "" if isinstance(error, BudgetError) else "error: ")
        return error.exit_status
    except OSError as error:
        _explain(error, "error: ")
        return 1
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def run() -> NoReturn:
    # Collections would take a fifth of the time to import MLflow, so the first is put off until after that.
    usual = gc.get_threshold()
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(*usual))
    sys.stdout, sys.stderr = lasting(sys.stdout), lasting(sys.stderr)
    if isinstance(sys.stdin, io.TextIOWrapper):  # A prompt that is not valid text then gets its own error.
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)
    sys.excepthook = lambda _, error, __: sys.stderr.write(redacted("".join(traceback.format_exception(error))))
    sys.exit(main(sys.argv[1:]))


def _explain(error: BaseException, prefix: str) -> None:
    print(prefix + printable(redacted("\n".join([str(error), *getattr(error, "__notes__", [])]))), file=sys.stderr)
