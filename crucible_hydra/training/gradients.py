"""One step's gradient figures, as a service reports them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Literal, Self

from crucible_hydra.tinker.values import OptimOutput

Grouping = Literal["model", "block", "module"]
BLOCK_PREFIX = "block_"

_BLOCK_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


@dataclass(frozen=True)
class LayerStatistics:
    """One adapted module's gradient figures. A and B count together, since A's gradient starts at zero."""

    norm: float
    mean: float
    std: float
    min: float
    max: float
    sparsity: float


@dataclass(frozen=True)
class Gradients:
    step: int
    norm: float | None
    """The norm before clipping; None when the service did not return it."""
    layers: Mapping[str, LayerStatistics]
    """The figures of each module, by its path. Empty on a service that gives only the global norm."""

    @classmethod
    def from_output(cls, step: int, output: OptimOutput) -> Self:
        figures: dict[str, dict[str, float]] = {}
        for key, value in output.metrics.items():
            if key.startswith("layer/"):
                path, _, statistic = key.removeprefix("layer/").rpartition("/")
                figures.setdefault(path, {})[statistic] = value
        names = [field.name for field in fields(LayerStatistics)]
        layers = {
            path: LayerStatistics(*(found[name] for name in names))
            for path, found in figures.items()
            if found.keys() >= set(names)
        }
        return cls(step, output.grad_norm, layers)

    def grouped(self, by: Grouping) -> dict[str, LayerStatistics]:
        """The layers pooled into groups, from the input's side to the output's."""
        groups: dict[str, list[LayerStatistics]] = {}
        for path in sorted(self.layers, key=lambda path: (_depth(path), path)):
            block = path if _depth(path) == math.inf else f"{BLOCK_PREFIX}{_depth(path):02}"
            groups.setdefault({"model": "model", "block": block, "module": path}[by], []).append(self.layers[path])
        return {name: _pooled(layers) for name, layers in groups.items()}


def _depth(path: str) -> float:
    """The transformer block's number. The unembedding has none, and comes last."""
    match = _BLOCK_NUMBER.search(path)
    return int(match[1]) if match else math.inf


def _pooled(layers: Sequence[LayerStatistics]) -> LayerStatistics:
    if len(layers) == 1:
        return layers[0]
    # No sizes are reported, but norm² = size * (mean² + std²). An all-zero layer hides its size, and counts as average.
    scales = [math.hypot(layer.mean, layer.std) for layer in layers]
    known = [(layer.norm / scale) ** 2 if scale else 0.0 for layer, scale in zip(layers, scales, strict=True)]
    average = fmean([size for size in known if size] or [1.0])
    sizes = [size or average for size in known]

    def weighted(values: Sequence[float]) -> float:
        return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)

    mean = weighted([layer.mean for layer in layers])
    return LayerStatistics(
        norm=math.hypot(*(layer.norm for layer in layers)),
        mean=mean,
        std=math.sqrt(weighted([layer.std**2 + (layer.mean - mean) ** 2 for layer in layers])),
        min=min(layer.min for layer in layers),
        max=max(layer.max for layer in layers),
        sparsity=weighted([layer.sparsity for layer in layers]),
    )
