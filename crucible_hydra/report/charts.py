"""Charts as `data:` addresses. An image cannot run a script, whatever text is drawn in it."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE, GREY = "#2458a6", "#8a8f98"


def curve(values: Mapping[int, float], marked_step: int) -> str:
    figure, axes = _axes()
    axes.plot(list(values), list(values.values()), color=BLUE, marker="." if len(values) <= 30 else "")
    axes.axvline(marked_step, color=GREY, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("training step")
    return _address(figure)


def scatter(points: Sequence[tuple[Any, float, bool]]) -> str:
    """Each point is a setting, a result, and whether the trial ran to its end."""
    figure, axes = _axes()
    settings: list[Any]
    try:
        settings = [float(setting) for setting, _, _ in points]
        if settings and 0 < 10 * min(settings) <= max(settings):
            axes.set_xscale("log")
    except ValueError:  # Matplotlib reads text between dollar signs as a formula.
        settings = [str(setting)[:20].replace("$", r"\$") for setting, _, _ in points]
    axes.scatter(settings, [value for _, value, _ in points], c=[BLUE if ended else GREY for _, _, ended in points])
    return _address(figure)


def _axes() -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.2, 2.5), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _address(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
