"""What a run is doing, on stderr: a bar on a terminal, and plain lines in a pipe."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from crucible_hydra.cli.output import figure, main_metrics, printable
from crucible_hydra.config.schema import Config
from crucible_hydra.events import Evaluated, Event, SessionEnded, SessionStarted, StepEnded, Subscriber
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.training.inspections import ScoringStarted

PLAIN_LINE_EVERY_S = 10.0


def _bar(*columns: object) -> Progress:
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty())  # type: ignore[arg-type]


class _Display:
    """Shows a run's progress in step order: a line waits until the scores of earlier steps have arrived."""

    def __init__(self, bar: Progress, ranked_by: str) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._candidates = [*reversed(ranked_by.split("/")[1:]), "loss"]
        self._last_line = 0.0
        self._steps = self._seconds = self._tokens = 0.0
        self._being_scored: set[int] = set()
        self._held: deque[tuple[int, str]] = deque()

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self._show_step(event)
        elif isinstance(event, Evaluated):
            self._show_evaluation(event)
        elif isinstance(event, ScoringStarted):
            self._being_scored.add(event.step)
        elif isinstance(event, SessionStarted):
            self._steps = self._seconds = self._tokens = 0.0
            _line(f"Run {event.run_id} on {event.model}")
        elif isinstance(event, SessionEnded):
            self._being_scored.clear()
        while self._held and self._held[0][0] <= min(self._being_scored, default=math.inf):
            _line(self._held.popleft()[1])

    def _show_evaluation(self, event: Evaluated) -> None:
        cut_off = event.metrics.get("eval/cut_off")
        figures = "".join(f"  {name} {figure(event.metrics[name])}" for name in main_metrics(event.metrics))
        self._being_scored.discard(event.step)
        line = f"step {event.step}{figures}" + (f"  ({cut_off:.0f} cut off by eval.max_tokens)" if cut_off else "")
        self._held = deque(sorted([*self._held, (event.step, line)], key=lambda held: held[0]))

    def _show_step(self, event: StepEnded) -> None:
        self._steps += 1
        self._seconds += event.seconds
        self._tokens += event.metrics.get("train/tokens_per_second", 0.0) * event.seconds
        left = timedelta(seconds=round(self._seconds / self._steps * (event.total_steps - event.step)))
        name = next((name for name in self._candidates if f"train/{name}" in event.metrics), None)
        measured = f"{name} {figure(event.metrics[f'train/{name}'])}" if name else "nothing to learn"
        text = f"{measured}  {self._tokens / (self._seconds or 1):,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=event.step, total=event.total_steps, description=text)
        due = time.monotonic() - self._last_line > PLAIN_LINE_EVERY_S or event.step == event.total_steps
        if self._bar.disable and due:
            self._last_line = time.monotonic()
            self._held.append((event.step, f"step {event.step}/{event.total_steps}  {text}"))


def _line(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def training_progress(config: Config) -> Iterator[Subscriber]:
    """A step shows the training figure that matches a metric which ranks the run, or else its loss."""
    criterion = criterion_of(config)
    with _bar(BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")) as bar:
        yield _Display(bar, (criterion.tie_break or criterion).metric)


@contextmanager
def row_progress() -> Iterator[Callable[[int, int], None]]:
    last_line = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last_line
        bar.update(task, completed=done, total=total, description="answering")
        if bar.disable and time.monotonic() - last_line > PLAIN_LINE_EVERY_S:
            last_line = time.monotonic()
            _line(f"row {done:,}/{total:,}")

    with _bar(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task("reading", total=None)
        yield show


@contextmanager
def download_progress() -> Iterator[Callable[[int, int | None], None]]:
    with _bar(TextColumn("downloading"), BarColumn(), DownloadColumn()) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
