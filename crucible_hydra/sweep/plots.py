"""The plots of a sweep's parent run."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from crucible_hydra.run.labels import short_name
from crucible_hydra.sweep.space import Dimension
from crucible_hydra.sweep.standings import TrialRow

LABELLED_CURVES = 8


def plot_curves(rows: Sequence[TrialRow], curves: Mapping[int, Mapping[int, float]], metric: str) -> bytes:
    figure = _figure(8)
    axes = figure.subplots()
    for place, row in enumerate(rows):
        curve = curves.get(row.number, {})
        leads = row.state == "finished" and place < LABELLED_CURVES
        style = {"label": _plain(short_name(row.settings)), "marker": "."} if leads else {"color": "0.75", "zorder": 0}
        axes.plot(list(curve), list(curve.values()), **style)
    axes.set(xlabel="step", ylabel=_plain(metric), title="Leading trials; the others and the pruned in grey")
    _scale_values(axes, [value for curve in curves.values() for value in curve.values()])
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")
    return _png(figure)


def plot_parameters(rows: Sequence[TrialRow], dimensions: Sequence[Dimension], metric: str) -> bytes:
    figure = _figure(4.5 * len(dimensions))
    for axes, dimension in zip(figure.subplots(1, len(dimensions), squeeze=False)[0], dimensions, strict=True):
        read = float if dimension.is_numeric else _plain
        scored = [(read(row.settings[dimension.name]), row.value, row.state) for row in rows if row.value is not None]
        for state, marker, color in (("finished", "o", "C0"), ("pruned", "x", "0.6")):
            if points := [(x, y) for x, y, found in scored if found == state]:
                axes.scatter(*zip(*points, strict=True), marker=marker, color=color, label=state)
                axes.legend(fontsize="small")
        if dimension.is_numeric and _spans_decades([float(x) for x, _, _ in scored]):
            axes.set_xscale("log")
        _scale_values(axes, [y for _, y, _ in scored])
        axes.set(xlabel=_plain(dimension.name), ylabel=_plain(metric))
    return _png(figure)


def _scale_values(axes: Any, values: Sequence[float]) -> None:
    if _spans_decades(values):
        axes.set_yscale("log")


def _spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) >= 10 * min(values)


def _plain(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _figure(width: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, 4.5), layout="constrained")


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
