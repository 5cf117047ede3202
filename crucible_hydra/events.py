"""What happens during a run, as one stream of typed events."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

Status = Literal["initializing", "ready", "training", "evaluating", "completed", "failed"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Event:
    """The stream fills in `run_id` and `status`, the session's status at that moment."""

    type: ClassVar[str]
    run_id: str | None = None
    status: Status | None = None
    timestamp: float = field(default_factory=time.time)

    def to_json(self) -> dict[str, Any]:
        return {"type": self.type, **vars(self)}


@dataclass(frozen=True, kw_only=True)
class SessionStarted(Event):
    type = "session_started"
    model: str


@dataclass(frozen=True, kw_only=True)
class SessionEnded(Event):
    type = "session_ended"
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Operation(Event):
    type = "operation"
    name: Literal["forward_backward", "optim_step"]
    phase: Literal["start", "stop", "error"]
    seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Waiting(Event):
    """The service paused us: a full queue, a rate limit or billing."""

    type = "waiting"
    reason: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class StepEnded(Event):
    type = "step"
    step: int
    total_steps: int
    epoch: int
    loss: float | None
    """None when the batch had nothing to learn."""
    grad_norm: float | None
    seconds: float
    metrics: Mapping[str, float]
    hooks: Mapping[str, Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class EpochEnded(Event):
    type = "epoch"
    step: int
    epoch: int
    loss: float | None


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    type = "evaluation"
    step: int
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class SamplerCreated(Event):
    type = "sampler_created"
    model: str


@dataclass(frozen=True, kw_only=True)
class Sampled(Event):
    type = "sample"
    model: str
    seconds: float
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class CheckpointChanged(Event):
    type = "checkpoint"
    action: Literal["created", "downloaded", "pruned", "deleted"]
    name: str
    step: int


Subscriber = Callable[[Event], None]
AnyEvent = TypeVar("AnyEvent", bound=Event)


class EventStream:
    """Hands each event to every subscriber, one event at a time, on the thread that emits it."""

    def __init__(self, run_id: str | None = None) -> None:
        self.run_id = run_id
        self.status: Status | None = None
        self._subscribers: list[Subscriber] = []
        self._lock = threading.RLock()

    def subscribe(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers.append(subscriber)

    def emit(self, event: AnyEvent) -> AnyEvent:
        event = replace(event, run_id=event.run_id or self.run_id, status=self.status)
        with self._lock:
            for subscriber in self._subscribers:
                try:
                    subscriber(event)
                except Exception:  # An observer must not end a paid run.
                    log.exception("A subscriber failed on a %s event; the run goes on.", event.type)
        return event
