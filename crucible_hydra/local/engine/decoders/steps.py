"""One decoding step over a fixed cache: run as it is, or captured once as a CUDA graph and replayed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.decoders.cache import FixedCache, FlashStepLayout, StepLayout
from crucible_hydra.local.engine.lora import LoraFactors
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.packing import Indices

Row = tuple[int, int, int, int, int]
"""The new token, its index, its rotary position, the row's first slot, and its seat."""
_KEPT_ADAPTER_SHAPES = 3
_LEAST_WIDTH = 64


class Steps:
    def __init__(self, model: BaseModel, cache: FixedCache, layout: type[StepLayout]) -> None:
        self.model, self.cache, self._layout = model, cache, layout

    def use(self, factors: Mapping[str, LoraFactors]) -> None:
        """Says which adapter is active from now on."""

    def size_for(self, rows: int) -> int:
        return rows

    def logits(self, rows: list[Row], size: int) -> Tensor:
        """[size, vocabulary], with padding after the rows. The next call may overwrite it."""
        longest = max(index for _, index, *_ in rows) + 1
        # Flash attention's work does not depend on the width, so there one graph serves every length.
        is_flash = self._layout is FlashStepLayout
        width = self.model.limits.context if is_flash else max(_LEAST_WIDTH, _next_power_of_two(longest))
        return self._run(self._padded(rows, size), width)

    def _padded(self, rows: list[Row], size: int) -> Indices:
        padding = (0, 0, 0, self.cache.slots, self.cache.seats)
        return np.array([*rows, *[padding] * (size - len(rows))], np.int64).T.copy()

    def _run(self, inputs: Indices, width: int) -> Tensor:
        return self._step(self.model.tensor(inputs), width)

    def _step(self, inputs: Tensor, width: int) -> Tensor:
        tokens, indices, positions, starts, seats = inputs
        layout = self._layout(self.cache, indices, starts, seats, width)
        return self.model.logits(self.model.states_of(tokens, positions, layout))


@dataclass
class _Captures:
    """The graphs for adapters of one shape. They read `factors`, into which each such adapter is copied."""

    factors: dict[str, LoraFactors]
    graphs: dict[tuple[int, int], tuple[Any, Tensor, Tensor]] = field(default_factory=dict)


class GraphSteps(Steps):
    """A step launches thousands of small kernels, which takes the host longer than they take the card."""

    def __init__(self, model: BaseModel, cache: FixedCache, layout: type[StepLayout]) -> None:
        super().__init__(model, cache, layout)
        self._by_shape: dict[Hashable, _Captures] = {}
        self.use({})

    def use(self, factors: Mapping[str, LoraFactors]) -> None:
        shape = tuple((path, len(each.a), each.scale) for path, each in factors.items())
        if captures := self._by_shape.pop(shape, None):
            for path, each in factors.items():
                captures.factors[path].a.copy_(each.a)
                captures.factors[path].b.copy_(each.b)
        else:
            captures = _Captures({path: replace(x, a=x.a.clone(), b=x.b.clone()) for path, x in factors.items()})
        self._captures = self._by_shape[shape] = captures
        if len(self._by_shape) > _KEPT_ADAPTER_SHAPES:
            del self._by_shape[next(iter(self._by_shape))]

    def size_for(self, rows: int) -> int:
        return _next_power_of_two(rows)

    def _run(self, inputs: Indices, width: int) -> Tensor:
        graphs, size = self._captures.graphs, inputs.shape[1]
        if (size, width) not in graphs:
            fixed = self.model.tensor(self._padded([], size))  # Capturing runs the step, which must advance no row.
            sibling = next((graph for graph, _, _ in graphs.values()), None)
            with self.model.adapted(self._captures.factors):
                graph, logits = capture(partial(self._step, fixed, width), sibling)
            graphs[size, width] = graph, fixed, logits
        graph, fixed, logits = graphs[size, width]
        fixed.copy_(torch.from_numpy(inputs))
        graph.replay()
        return logits


def capture(step: Callable[[], Tensor], sibling: Any) -> tuple[Any, Tensor]:
    """A graph, and the tensor in which each replay leaves its result. It shares its working memory with `sibling`."""
    step()  # Kernels load, and some compile, at their first call.
    # A capture that fails half way can leave the card unusable, so a step that waits for it is found out before.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=sibling and sibling.pool(), capture_error_mode="thread_local"):
        return graph, step()


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
