"""What a run is doing, on stderr: a bar on a terminal, and plain lines in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn

from crucible_hydra.cli.output import figure, printable
from crucible_hydra.events import Evaluated, Event, SessionStarted, StepEnded, Subscriber, Waiting

PLAIN_LINE_EVERY_S = 10.0


def _bar(*columns: object) -> Progress:
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty())  # type: ignore[arg-type]


class _Display:
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._last_line = 0.0
        self._steps = self._seconds = self._tokens = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self._show_step(event)
        elif isinstance(event, Evaluated):
            shown = {name: value for name, value in event.metrics.items() if name != "eval/perplexity"}
            cut_off = shown.pop("eval/cut_off", 0)
            figures = "".join(f"  {name} {figure(value)}" for name, value in shown.items())
            _line(f"step {event.step}{figures}" + (f"  ({cut_off:.0f} cut off by eval.max_tokens)" if cut_off else ""))
        elif isinstance(event, SessionStarted):
            _line(f"Run {event.run_id} on {event.model}")
        elif isinstance(event, Waiting):
            _line(f"Waiting for the service, {event.seconds:.0f} s so far: {event.reason}")

    def _show_step(self, event: StepEnded) -> None:
        self._steps += 1
        self._seconds += event.seconds
        self._tokens += event.metrics.get("train/tokens_per_second", 0.0) * event.seconds
        left = timedelta(seconds=round(self._seconds / self._steps * (event.total_steps - event.step)))
        text = f"loss {figure(event.loss)}  {self._tokens / (self._seconds or 1):,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=event.step, total=event.total_steps, description=text)
        due = time.monotonic() - self._last_line > PLAIN_LINE_EVERY_S or event.step == event.total_steps
        if self._bar.disable and due:
            self._last_line = time.monotonic()
            _line(f"step {event.step}/{event.total_steps}  {text}")


def _line(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def training_progress() -> Iterator[Subscriber]:
    with _bar(BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")) as bar:
        yield _Display(bar)


@contextmanager
def download_progress() -> Iterator[Callable[[int, int | None], None]]:
    with _bar(TextColumn("downloading"), BarColumn(), DownloadColumn()) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
