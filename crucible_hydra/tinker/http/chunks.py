"""Cuts a batch to the server's limits, and joins the pieces' results."""

from collections.abc import Callable, Sequence

from crucible_hydra.tinker.codec import wire_size
from crucible_hydra.tinker.values import Datum, LossOutput


def split_batch(data: Sequence[Datum], max_datums: int, max_bytes: int) -> list[list[Datum]]:
    """A datum is never divided, so one that is over `max_bytes` travels alone."""
    chunks: list[list[Datum]] = []
    filled = 0
    for datum in data:
        size = wire_size(datum)
        if not chunks or len(chunks[-1]) == max_datums or filled + size > max_bytes:
            chunks.append([])
            filled = 0
        chunks[-1].append(datum)
        filled += size
    return chunks


def _mean(values: Sequence[float], counts: Sequence[int]) -> float:
    return sum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)


_REDUCTIONS: dict[str, Callable[[Sequence[float], Sequence[int]], float]] = {
    "sum": lambda values, _: sum(values),
    "min": lambda values, _: min(values),
    "max": lambda values, _: max(values),
    "mean": _mean,
    "slack": lambda values, counts: max(values) - _mean(values, counts),
    "hash2": lambda values, _: sum(map(int, values)) % 2**64,
}


def join_outputs(chunks: Sequence[LossOutput]) -> LossOutput:
    """A metric's suffix says how to merge it. One that cannot be merged is left out rather than guessed."""
    counts = [len(chunk.outputs) for chunk in chunks]
    metrics: dict[str, float] = {}
    for name in chunks[0].metrics:
        if any(name not in chunk.metrics for chunk in chunks):
            continue
        values = [chunk.metrics[name] for chunk in chunks]
        reduction = name.partition(":")[2]
        if reduction == "unique":
            metrics.update({f"{name}_{index}" if index else name: value for index, value in enumerate(values)})
        elif reduction in _REDUCTIONS:
            metrics[name] = _REDUCTIONS[reduction](values, counts)
    return LossOutput([output for chunk in chunks for output in chunk.outputs], metrics)
