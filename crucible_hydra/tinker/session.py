"""One model's life on a service, from creating or loading it to the end of its session."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.errors import CheckpointError, CheckpointNotFoundError, ConfigError, DataError, ServiceError
from crucible_hydra.events import EventStream, Operation, Sampled, SamplerCreated, SessionEnded, SessionStarted, Status
from crucible_hydra.redaction import redacted
from crucible_hydra.tinker.backlog import Backlog, Report
from crucible_hydra.tinker.failures import RequestFailedError, StatusError
from crucible_hydra.tinker.interface import (
    SCORING,
    Client,
    LossConfig,
    RemoteModel,
    RemoteSession,
    Sampler,
    SampleRequest,
)
from crucible_hydra.tinker.paths import TinkerPath, check_name, parse_path
from crucible_hydra.tinker.samplers import SamplerUses
from crucible_hydra.tinker.threads import Workers, resolved, then, transform
from crucible_hydra.tinker.values import (
    AdamParams,
    CheckpointPaths,
    Datum,
    Input,
    LossOutput,
    ModelInput,
    OptimOutput,
    SampledSequence,
    SamplingParams,
    TopLogprobs,
)

__all__ = ["Sampler", "Session"]

T = TypeVar("T")

_DEFAULT_LORA = LoraConfig()
_DEFAULT_SAMPLING = SamplingParams()


class Session:
    """A context manager. Entering creates the model, or loads `state_path`; with `lora=None` alone it only samples.

    No method waits for the network. Training requests and saves run in call order, and once one fails or is lost,
    every later one fails too. Leaving fails the futures that are still open.
    """

    def __init__(
        self,
        client: Client,
        base_model: str,
        lora: LoraConfig | None = _DEFAULT_LORA,
        *,
        seed: int | None = None,
        state_path: str | None = None,
        with_optimizer: bool = False,
        user_metadata: Mapping[str, str] | None = None,
        events: EventStream | None = None,
    ) -> None:
        if state_path is not None:
            parse_path(state_path, "weights")
        elif with_optimizer:
            raise ConfigError("with_optimizer needs a state_path to load the optimizer from.")
        elif lora is not None and not (lora.train_attn or lora.train_mlp or lora.train_unembed):
            raise ConfigError("Nothing would be trained. Set lora.train_attn, lora.train_mlp or lora.train_unembed.")
        self.base_model = base_model
        self._client = client
        self._lora = lora
        self._seed = seed
        self._state_path = state_path
        self._with_optimizer = with_optimizer
        self._metadata = dict(user_metadata) if user_metadata else None
        self._events = events or EventStream()
        self._phase: Status | None = "initializing"  # None while open, when the backlog knows the status.
        self._remote: RemoteSession  # Set with the backlog, on entering.
        self._backlog: Backlog | None = None
        self._model: RemoteModel | None = None
        self._saves: dict[str, Future[CheckpointPaths]] = {}
        self._samplers = SamplerUses()
        self._companions: dict[tuple[str, LoraConfig | None, str | None], Session] = {}
        self._shared_samplers: dict[str | None, Sampler] = {}
        self._has_stepped = False
        self._companion_lock = threading.Lock()
        self._openers = Workers("tinker-open", 4)
        self._status_lock = threading.Lock()

    @property
    def status(self) -> Status:
        if self._phase is not None:
            return self._phase
        return self._open_backlog().status

    def __enter__(self) -> Self:
        if self._phase != "initializing":
            raise ServiceError("A Session can be entered once. Create a new one.")
        self._publish_status()
        self._events.emit(SessionStarted(model=self.base_model))
        try:
            self._client.require_model(self.base_model, "train" if self._lora or self._state_path else "sample")
            self._remote = self._client.open_session(self._events.run_id)
            self._backlog = Backlog(self._client.waits, self._publish_status, self._remote.abandon)
            self._model = self._queue(lambda: self._openers.submit(self._open_model), "initializing").result()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        self._phase = None
        self._publish_status()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._backlog is not None:
            error = error or self._backlog.failure
            self._backlog.close()
            self._remote.abandon()
            self._remote.finish(
                "success" if error is None else "errored" if isinstance(error, Exception) else "interrupted"
            )
        self._phase = "completed" if error is None else "failed"
        for companion in list(self._companions.values()):
            companion.__exit__(kind, error, traceback)
        self._publish_status()
        self._events.emit(SessionEnded(error=None if error is None else redacted(str(error)) or type(error).__name__))

    def companion(self, base_model: str, lora: LoraConfig | None = None, *, state_path: str | None = None) -> "Session":
        """Another open session on the same client, such as a teacher's, which ends with this one and emits no events.

        The same arguments give the same session. The first call waits for the service.
        """
        key = base_model, lora, state_path
        with self._companion_lock:
            if self._phase is None and key not in self._companions:
                quiet = EventStream(self._events.run_id)
                options: dict[str, Any] = {"seed": self._seed, "user_metadata": self._metadata, "events": quiet}
                opened = Session(self._client, base_model, lora, state_path=state_path, **options).__enter__()
                self._companions[key] = opened
                if self._phase is not None:  # Another thread left meanwhile.
                    opened.__exit__(None, None, None)
            if self._phase is not None:
                raise ServiceError("The session is not open, so it can have no companion.")
            return self._companions[key]

    def is_at(self, state_path: str | None) -> bool:
        """Whether a pass queued now sees the weights at that path, or with None those of a new adapter."""
        return self._model is not None and not self._has_stepped and self._state_path == state_path

    def forward_backward(
        self, data: Sequence[Datum], loss_fn: str = "cross_entropy", loss_fn_config: LossConfig | None = None
    ) -> Future[LossOutput]:
        """Adds this batch's gradient to those since the last `optim_step`."""
        return self._operate("forward_backward", self._loss(data, loss_fn, loss_fn_config, forward_only=False))

    def forward(
        self, data: Sequence[Datum], loss_fn: str = "cross_entropy", loss_fn_config: LossConfig | None = None
    ) -> Future[LossOutput]:
        return self._queue(self._loss(data, loss_fn, loss_fn_config, forward_only=True), "evaluating")

    def optim_step(self, params: AdamParams) -> Future[OptimOutput]:
        model, self._has_stepped = self._trained_model, True
        return self._operate("optim_step", lambda: model.optim_step(params))

    def checkpoint_paths(self, name: str) -> CheckpointPaths:
        """Where `save_checkpoint(name)` will write."""
        return CheckpointPaths(str(self._path("weights", name)), str(self._path("sampler_weights", name)))

    def save_checkpoint(self, name: str, ttl_seconds: int | None = None) -> Future[CheckpointPaths]:
        """Saves the training state, and the weights for sampling."""
        paths = self.checkpoint_paths(name)
        # Only with fresh names does finding a checkpoint prove that a save whose reply was lost went through.
        if name in self._saves:
            raise CheckpointError(f"This session has already saved a checkpoint named {name}. Choose another name.")
        self._save(self._path("weights", name), ttl_seconds, None)
        self._saves[name] = self._save(self._path("sampler_weights", name), ttl_seconds, paths)
        return self._saves[name]

    def export_adapter(self, name: str, ttl_seconds: int | None = None) -> Future[str]:
        """Saves the adapter as files for download, and gives their path."""
        path = self._path("external_weights", name)
        return self._save(path, ttl_seconds, str(path))

    def create_sampler(self, checkpoint: str | None = None) -> Future[Sampler]:
        """For a sampler path, a name that this session has saved or queued, or else the weights at this point."""

        def report(sampler: Sampler | None, _: BaseException | None) -> None:
            if sampler is not None:
                self._events.emit(SamplerCreated(model=sampler.model))

        if checkpoint is None and self._model is not None:
            future = self._queue(self._model.snapshot_sampler, "evaluating", report)
        else:
            saved = self._sampler_path(checkpoint)
            future = self._queue(lambda: then(saved, self._open_sampler), "evaluating", report, ordered=False)
        self._samplers.latest = future
        return future

    def shared_sampler(self, checkpoint: str | None = None) -> Sampler:
        """For weights that never change: opened by the first call, which waits, and kept until the session ends."""
        with self._companion_lock:
            if checkpoint not in self._shared_samplers:
                self._shared_samplers[checkpoint] = self.create_sampler(checkpoint).result()
            return self._shared_samplers[checkpoint]

    def sample(
        self,
        prompt: Input,
        params: SamplingParams = _DEFAULT_SAMPLING,
        *,
        num_samples: int = 1,
        sampler: Sampler | None = None,
    ) -> Future[list[SampledSequence]]:
        """Uses the sampler that was created last, unless one is given."""
        source, began = self._samplers.choose(sampler), time.monotonic()
        asked = SampleRequest(ModelInput.of(prompt), _with_listed_stops(params), num_samples)

        def start() -> Future[list[SampledSequence]]:
            return transform(self._samplers.use(source, asked), lambda output: list(output.sequences))

        def report(sequences: list[SampledSequence] | None, _: BaseException | None) -> None:
            if sequences is not None:
                model, seconds = source.result().model, time.monotonic() - began
                read, generated = len(asked.prompt), sum(len(sequence.tokens) for sequence in sequences)
                self._events.emit(Sampled(model=model, seconds=seconds, prompt_tokens=read, tokens=generated))

        return self._queue(start, "evaluating", report, ordered=False)

    def logprobs(self, tokens: Input, *, sampler: Sampler | None = None) -> Future[NDArray[np.float32]]:
        """The sampler's log-probability of each token given those before it. The first is NaN."""
        return transform(self.top_logprobs(tokens, 0, sampler=sampler), lambda found: found.logprobs)

    def top_logprobs(self, tokens: Input, k: int, *, sampler: Sampler | None = None) -> Future[TopLogprobs]:
        """As `logprobs`, and the `k` likeliest tokens in each place."""
        source, asked = self._samplers.choose(sampler), SampleRequest(ModelInput.of(tokens), SCORING, top_k=k)

        def start() -> Future[TopLogprobs]:
            return transform(self._samplers.use(source, asked), lambda output: output.scores(len(asked.prompt), k))

        return self._queue(start, "evaluating", ordered=False)

    def release(self, sampler: Sampler) -> None:
        """Frees a sampler once its open requests have ended. A saved checkpoint stays. Never waits or raises."""
        self._samplers.release(sampler)

    def drain(self) -> None:
        """Waits until all queued training work has succeeded or failed."""
        if self._backlog is not None:
            self._backlog.drain()

    def _open_backlog(self) -> Backlog:
        if self._backlog is None:
            raise ServiceError("The session is not open. Use it as `with Session(...) as session:`.")
        return self._backlog

    @property
    def _trained_model(self) -> RemoteModel:
        self._open_backlog()
        if self._model is None:
            raise ServiceError("This session only samples. Give it a LoRA config or a state path to train.")
        return self._model

    def _open_model(self) -> RemoteModel | None:
        if self._state_path is None:
            if self._lora is None:
                return None
            return self._remote.create_model(self.base_model, self._lora, self._seed, self._metadata)
        try:
            return self._remote.load_model(self.base_model, self._state_path, self._with_optimizer, self._metadata)
        except (StatusError, RequestFailedError):
            self._client.weights_info(self._state_path)  # Servers word a missing checkpoint in many ways.
            raise

    def _open_sampler(self, path: str | None) -> Future[Sampler]:
        return self._openers.submit(lambda: self._remote.open_sampler(self.base_model, path))

    def _sampler_path(self, checkpoint: str | None) -> Future[str | None]:
        if checkpoint is None:
            return resolved(None)
        name = checkpoint
        if "/" in checkpoint:
            path = parse_path(checkpoint, "sampler_weights")
            if self._model is None or path.model_id != self._model.model_id or path.name not in self._saves:
                return resolved(checkpoint)
            name = path.name
        if name not in self._saves:
            known = ", ".join(list(self._saves)[-10:]) or "none"
            raise CheckpointNotFoundError(
                f"This session has saved no checkpoint named {name!r} (latest: {known}). Give a name or a sampler path."
            )
        return transform(self._saves[name], lambda paths: paths.sampler_path)

    def _path(self, kind: str, name: str) -> TinkerPath:
        check_name(name)
        return TinkerPath(self._trained_model.model_id, kind, name)

    def _save(self, path: TinkerPath, ttl_seconds: int | None, result: T) -> Future[T]:
        model = self._trained_model
        return self._queue(lambda: transform(model.save(path, ttl_seconds), lambda _: result), "training")

    def _loss(
        self, data: Sequence[Datum], loss_fn: str, config: LossConfig | None, *, forward_only: bool
    ) -> Callable[[], Future[LossOutput]]:
        model, batch = self._trained_model, list(data)
        if not batch:
            raise DataError("A batch needs at least one datum.")
        return lambda: model.compute_loss(batch, loss_fn, dict(config or {}), forward_only)

    def _operate(self, name: Literal["forward_backward", "optim_step"], start: Callable[[], Future[T]]) -> Future[T]:
        began = time.monotonic()

        def report(_: T | None, error: BaseException | None) -> None:
            ended = Operation(name=name, phase="stop", seconds=time.monotonic() - began)
            self._events.emit(ended if error is None else replace(ended, phase="error", error=str(error)))

        self._publish_status(starting="training")
        self._events.emit(Operation(name=name, phase="start"))
        return self._queue(start, "training", report)

    def _queue(
        self, start: Callable[[], Future[T]], status: Status, report: Report[T] | None = None, *, ordered: bool = True
    ) -> Future[T]:
        future = self._open_backlog().add(start, status, report, ordered=ordered)
        self._publish_status()
        return future

    def _publish_status(self, starting: Status = "ready") -> None:
        with self._status_lock:
            status = self.status
            self._events.status = starting if status == "ready" else status


def _with_listed_stops(params: SamplingParams) -> SamplingParams:
    """A lone string is one stop, not one per letter."""
    if params.stop is None:
        return params
    stops: Any = [params.stop] if isinstance(params.stop, str) else list(params.stop)
    return replace(params, stop=stops)
