"""Metrics kept in memory, to query while a run goes on or after it."""

import logging
import math
import numbers
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from crucible_hydra.errors import ConfigError
from crucible_hydra.events import CheckpointChanged, EpochEnded, Evaluated, Event, Sampled, StepEnded

MetricRecord = dict[str, Any]
"""`type`, `timestamp` (seconds since 1970) and the recorded values."""

log = logging.getLogger(__name__)

_REQUIRED = {
    "step": ("step", "loss", "epoch"),
    "checkpoint": ("name", "step"),
    "inference": ("model", "latency_s", "tokens"),
}
_KEPT_BY_FLUSH = ("checkpoint", "inference")
_INFINITE = 1.797e308  # MLflow stores infinity as the largest float.


@dataclass(frozen=True, slots=True)
class _Stored:
    """A record in a third of a dict's memory: records with equal keys share them, and floats are packed."""

    type: str
    timestamp: float
    names: tuple[str, ...]
    values: Sequence[Any]

    def unpack(self) -> MetricRecord:
        record = dict(zip(self.names, self.values, strict=True))
        if self.type == "step":
            record.update(step=int(record["step"]), epoch=int(record["epoch"]))
        return {**record, "type": self.type, "timestamp": self.timestamp}


class MetricsCollector:
    """Thread-safe, with constant time per record. Subscribe it to an event stream, or call `record` yourself.

    `on_flush` receives what each `flush` clears. With `flush_interval_s`, a thread flushes until `close`.
    """

    def __init__(
        self, flush_interval_s: float | None = None, on_flush: Callable[[list[MetricRecord]], object] | None = None
    ) -> None:
        if flush_interval_s is not None and not 0 < flush_interval_s < math.inf:
            raise ConfigError(f"flush_interval_s is {flush_interval_s}. Give a positive number of seconds, or None.")
        self._on_flush = on_flush
        self._lock = threading.Lock()
        self._flushing = threading.RLock()  # Keeps batches in order without making `record` wait for `on_flush`.
        self._closed = threading.Event()
        self._subscribers: tuple[Callable[[MetricRecord], object], ...] = ()
        self._records: list[_Stored] = []
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._losses: dict[int, float | None] = {}
        self._epochs: set[int] = set()
        self._checkpoints: set[str] = set()
        if flush_interval_s is not None:
            arguments = (weakref.ref(self), flush_interval_s, self._closed)
            threading.Thread(target=_flush_on_interval, args=arguments, name="metrics-flush", daemon=True).start()

    def __call__(self, event: Event) -> None:
        values: Mapping[str, Any]
        match event:
            case StepEnded():
                values = {"step": event.step, "epoch": event.epoch, "seconds": event.seconds}
                values |= {} if event.loss is None else {"loss": event.loss}
                self._add("step", {**event.metrics, **values}, event.timestamp)
            case CheckpointChanged(action="created"):
                self.record_checkpoint(event.name, event.step, timestamp=event.timestamp)
            case Sampled():
                values = {"prompt_tokens": event.prompt_tokens, "timestamp": event.timestamp}
                self.record_inference(event.model, event.seconds, event.tokens, **values)
            case Evaluated():
                self._add(event.type, {**event.metrics, "step": event.step}, event.timestamp)
            case EpochEnded():  # Not "loss", which would count among the steps' losses.
                values = {} if event.loss is None else {"epoch/loss": event.loss}
                self._add(event.type, {"step": event.step, "epoch": event.epoch, **values}, event.timestamp)

    def record(self, type: str, **values: Any) -> None:
        """Records any typed event. Here and below, `timestamp=` stands in for the present."""
        timestamp = values.pop("timestamp", None)
        if missing := [name for name in _REQUIRED.get(type, ()) if values.get(name) is None]:
            raise ConfigError(f"A {type} record needs {', '.join(missing)}. Use record_{type}, or another type.")
        self._add(type, values, time.time() if timestamp is None else timestamp)

    def record_step(self, step: int, loss: float | None, epoch: int = 1, **metrics: float) -> None:
        """A step with nothing to learn has no loss."""
        if loss is None:
            timestamp = metrics.pop("timestamp", time.time())
            self._add("step", {"step": step, "epoch": epoch, **metrics}, timestamp)
        else:
            self.record("step", step=step, loss=loss, epoch=epoch, **metrics)

    def record_checkpoint(self, name: str, step: int, **values: Any) -> None:
        self.record("checkpoint", name=name, step=step, **values)

    def record_inference(self, model: str, latency_s: float, tokens: int, **values: Any) -> None:
        self.record("inference", model=model, latency_s=latency_s, tokens=tokens, **values)

    def subscribe(self, subscriber: Callable[[MetricRecord], object]) -> None:
        """`subscriber` hears of each later record, on the thread that makes it."""
        with self._lock:
            self._subscribers += (subscriber,)

    def query(
        self,
        type: str | None = None,
        *,
        epoch: int | None = None,
        since: float | None = None,
        until: float | None = None,
    ) -> list[MetricRecord]:
        """Newest first. `since` and `until` are timestamps, and both are inclusive."""
        with self._lock:
            stored = self._records[::-1]
        start, end = -math.inf if since is None else since, math.inf if until is None else until
        records = (item.unpack() for item in stored if type in (None, item.type) and start <= item.timestamp <= end)
        matching = (record for record in records if epoch is None or record.get("epoch") == epoch)
        return sorted(matching, key=lambda record: -record["timestamp"])

    def aggregate(self, metric: str, type: str | None = None, **filters: Any) -> dict[str, float]:
        """Figures over the finite values of `metric` in the records that `query` would list."""
        return aggregate(record.get(metric) for record in self.query(type, **filters))

    def training_summary(self) -> dict[str, Any]:
        """Covers flushed steps too. A step recorded twice counts once, with its later loss."""
        with self._lock:
            losses, epochs, checkpoints = dict(self._losses), len(self._epochs), len(self._checkpoints)
        learnt = {step: loss for step, loss in losses.items() if loss is not None}
        finite = {step: loss for step, loss in learnt.items() if abs(loss) < _INFINITE}
        return {
            "steps": len(losses),
            "epochs": epochs,
            "checkpoints": checkpoints,
            "final_loss": finite.get(max(learnt, default=0)),
            "best_loss": min(finite.values(), default=None),
        }

    def inference_stats(self) -> dict[str, dict[str, float]]:
        """By model."""
        calls: dict[str, list[MetricRecord]] = {}
        for record in self.query("inference"):
            calls.setdefault(record["model"], []).append(record)
        return {model: _inference_figures(records) for model, records in sorted(calls.items())}

    def flush(self) -> list[MetricRecord]:
        """Hands over and clears step and generic records, oldest first. If `on_flush` raises, they are kept."""
        with self._flushing:
            with self._lock:
                leaving = [item for item in self._records if item.type not in _KEPT_BY_FLUSH]
                self._records = [item for item in self._records if item.type in _KEPT_BY_FLUSH]
            records = [item.unpack() for item in leaving]
            try:
                if records and self._on_flush:
                    self._on_flush(records)
            except BaseException:
                with self._lock:
                    self._records[:0] = leaving
                raise
            return records

    def reset(self) -> None:
        """Clears every record and the summary. Subscribers stay."""
        with self._lock:
            for held in (self._records, self._names, self._losses, self._epochs, self._checkpoints):
                held.clear()

    def close(self) -> None:
        """Ends flushing on an interval, and hands `on_flush` what is left."""
        self._closed.set()
        if self._on_flush:
            self.flush()

    def _add(self, type: str, values: Mapping[str, Any], timestamp: float) -> None:
        names, packed = tuple(values), _pack(values) if type == "step" else tuple(values.values())
        with self._lock:
            stored = _Stored(type, timestamp, self._names.setdefault(names, names), packed)
            if type == "step":
                self._losses[values["step"]] = float(values["loss"]) if "loss" in values else None
                self._epochs.add(values["epoch"])
            elif type == "checkpoint":
                self._checkpoints.add(values["name"])
            self._records.append(stored)
        for subscriber in self._subscribers:
            try:
                subscriber(stored.unpack())
            except Exception:
                log.exception("A metrics subscriber failed on a %s record; recording goes on.", type)


def aggregate(found: Iterable[Any]) -> dict[str, float]:
    values = [float(value) for value in found if isinstance(value, numbers.Real) and abs(float(value)) < _INFINITE]
    if not values:
        return {"count": 0}
    percentiles = dict(zip(("p50", "p95", "p99"), np.percentile(values, [50, 95, 99]).tolist(), strict=True))
    mean = math.fsum(value / len(values) for value in values) if max(map(abs, values)) > 1e290 else fmean(values)
    return {"count": len(values), "mean": mean, "min": min(values), "max": max(values), **percentiles}


def _pack(values: Mapping[str, Any]) -> Sequence[Any]:
    try:
        return array("d", list(values.values()))
    except TypeError:  # Some value is not a number.
        return tuple(values.values())


def _inference_figures(records: Sequence[MetricRecord]) -> dict[str, float]:
    latencies = [float(record["latency_s"]) for record in records]
    tokens = sum(int(record["tokens"]) for record in records)
    return {
        "count": len(records),
        "mean_latency_s": fmean(latencies),
        "min_latency_s": min(latencies),
        "max_latency_s": max(latencies),
        "total_tokens": tokens,
        "mean_tokens": tokens / len(records),
    }


def _flush_on_interval(reference: weakref.ref[MetricsCollector], seconds: float, closed: threading.Event) -> None:
    # The reference is weak so that the thread ends with a collector that was dropped but never closed.
    while not closed.wait(seconds) and (collector := reference()):
        try:
            collector.flush()
        except Exception:
            log.exception("on_flush failed; its records wait for the next flush.")
        del collector
