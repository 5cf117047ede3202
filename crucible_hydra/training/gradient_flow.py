"""The `flow` hook: gradient norm by depth, and its plot."""

import io
from collections.abc import Mapping

import numpy as np

from crucible_hydra.training.gradients import BLOCK_PREFIX, Gradients

MOST_STEPS_KEPT = 256
_LINES = 5


class Flow:
    def __init__(self) -> None:
        self.history: dict[int, Mapping[str, float]] = {}
        """Evenly spaced steps and the latest; the spacing doubles whenever they grow too many."""
        self._spacing = 1
        self._seen = 0

    def __call__(self, gradients: Gradients) -> dict[str, float]:
        norms = {name: group.norm for name, group in gradients.grouped("block").items()}
        self._remember(gradients.step, norms)
        blocks = [norm for name, norm in norms.items() if name.startswith(BLOCK_PREFIX)]
        return {**norms, "first_to_last": blocks[0] / blocks[-1]} if blocks and blocks[-1] else norms

    def plot(self) -> bytes:
        """A PNG: the norm by depth at a few steps, and at every kept step as a heat map."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        steps = list(self.history)
        names = list(self.history[steps[-1]])
        norms = np.array([[row.get(name, np.nan) for name in names] for row in self.history.values()])
        norms[~np.isfinite(norms) | (norms <= 0)] = np.nan  # These have no place on a log scale.
        scale = "linear" if np.isnan(norms).all() else "log"
        depths = range(len(names))
        ticks = depths[:: -max(1, len(names) // 7)]
        labels = [str(int(n.removeprefix(BLOCK_PREFIX))) if n.startswith(BLOCK_PREFIX) else n for n in names]

        figure = Figure(figsize=(11, 4.2), layout="constrained")
        lines, heat = figure.subplots(1, 2)
        for index in np.unique(np.linspace(0, len(steps) - 1, _LINES).round().astype(int)):
            color = colormaps["Blues"](0.35 + 0.65 * (index + 1) / len(steps))
            lines.plot(depths, norms[index], marker=".", color=color, label=f"step {steps[index]}")
        lines.set(title="Gradient norm by depth", xlabel="block", ylabel="norm", yscale=scale)
        lines.set_xticks(ticks, [labels[tick] for tick in ticks])
        lines.legend(frameon=False)

        edges = [steps[0] - 0.5, *(step + 0.5 for step in steps)]
        mesh = heat.pcolormesh(edges, np.arange(len(names) + 1) - 0.5, norms.T, norm=scale)
        heat.set(title="Through the run", xlabel="step", ylabel="block")
        heat.set_yticks(ticks, [labels[tick] for tick in ticks])
        heat.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        figure.colorbar(mesh, label="norm")

        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
        return png.getvalue()

    def _remember(self, step: int, norms: Mapping[str, float]) -> None:
        if (self._seen - 1) % self._spacing:  # The previous step was kept only for being the latest.
            self.history.popitem()
        if len(self.history) >= MOST_STEPS_KEPT:
            self.history = dict(list(self.history.items())[::2])
            self._spacing *= 2
        self.history[step] = norms
        self._seen += 1
