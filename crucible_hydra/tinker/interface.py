"""What a client must offer. Our own HTTP client and the adapter over the official SDK both do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, Self

from crucible_hydra.config.schema import Config, LoraConfig
from crucible_hydra.errors import ServiceError
from crucible_hydra.tinker.codec import CodecError, SampleOutput
from crucible_hydra.tinker.failures import quote
from crucible_hydra.tinker.paths import TinkerPath
from crucible_hydra.tinker.replies import ServedModel, WeightsInfo
from crucible_hydra.tinker.retries import Waits
from crucible_hydra.tinker.values import AdamParams, Datum, LossOutput, ModelInput, OptimOutput, SamplingParams

GRAD_NORM = "unclipped_grad_l2:mean"
SCORING = SamplingParams(max_tokens=1, temperature=1.0, top_p=1.0)
"""The protocol scores a prompt only while it samples from it."""
LossConfig = Mapping[str, float | str]


@dataclass(frozen=True)
class SampleRequest:
    prompt: ModelInput
    params: SamplingParams
    samples: int = 1
    top_k: int | None = None
    """With a number, even 0, the prompt is scored, with that many alternatives in each place."""

    def checked(self, output: SampleOutput) -> SampleOutput:
        """Raises `CodecError` unless the output holds all that was asked for."""
        if len(output.sequences) != self.samples:
            raise CodecError(f"{len(output.sequences)} sequences for {self.samples} samples")
        if self.top_k is not None:
            output.scores(len(self.prompt), self.top_k)
        return output


@dataclass(frozen=True, eq=False)
class Sampler:
    """Fixed weights to sample from, until they are released or the session that created them ends."""

    model: str
    """The checkpoint's path, or else the base model's name."""
    submit: Callable[[SampleRequest], Future[SampleOutput]] = field(repr=False)
    free: Callable[[], object] = field(default=lambda: None, repr=False)
    """Gives the weights back where the service allows it. Never waits and never raises."""


class RemoteModel(ABC):
    """An adapter in training. The service runs its requests in call order, and no call waits for the network."""

    model_id: str

    @abstractmethod
    def compute_loss(
        self, data: Sequence[Datum], loss_fn: str, config: LossConfig, forward_only: bool
    ) -> Future[LossOutput]: ...

    @abstractmethod
    def optim_step(self, params: AdamParams) -> Future[OptimOutput]: ...

    @abstractmethod
    def save(self, path: TinkerPath, ttl_seconds: int | None) -> Future[None]: ...

    @abstractmethod
    def snapshot_sampler(self) -> Future[Sampler]: ...


class RemoteSession(ABC):
    """A session on the service, kept alive until `finish`. All but `abandon` wait for the service."""

    @abstractmethod
    def create_model(
        self, base_model: str, lora: LoraConfig, seed: int | None, metadata: dict[str, str] | None
    ) -> RemoteModel: ...

    @abstractmethod
    def load_model(
        self, base_model: str, path: str, with_optimizer: bool, metadata: dict[str, str] | None
    ) -> RemoteModel: ...

    @abstractmethod
    def open_sampler(self, base_model: str, path: str | None) -> Sampler: ...

    @abstractmethod
    def abandon(self) -> None:
        """Stops sending and polling."""

    @abstractmethod
    def finish(self, reason: str) -> None:
        """Tries briefly and never raises: a session that is not finished ends when its heartbeat stops."""


class Client(ABC):
    """One service and one key. Safe to share between threads."""

    def __init__(self, base_url: str, waits: Waits) -> None:
        self.base_url = base_url
        self.waits = waits
        self._served: dict[str, ServedModel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def require_model(self, name: str, use: Literal["train", "sample"]) -> None:
        """A model that the service lists can be used, unless it says otherwise."""

        def suits(model: ServedModel | None) -> bool:
            return model is not None and (model.trainable if use == "train" else model.sampleable) is not False

        if not suits(self._served.get(name)):
            self._refresh_served()
        if not suits(self._served.get(name)):
            others = ", ".join(quote(each, "") for each in sorted(self._served) if suits(self._served[each])) or "none"
            fault = f"cannot {use}" if name in self._served else "does not serve"
            raise ServiceError(f"{self.base_url} {fault} {name}. Choose one of the models that it can {use}: {others}.")

    def context_length(self, model: str) -> int | None:
        """None when the service does not say. The local one says only once the model has loaded."""
        if model not in self._served or self._served[model].max_context_length is None:
            self._refresh_served()
        return self._served[model].max_context_length if model in self._served else None

    def _refresh_served(self) -> None:
        self._served = {model.model_name: model for model in self.served_models() if model.model_name}

    @abstractmethod
    def served_models(self) -> Sequence[ServedModel]: ...

    @abstractmethod
    def open_session(self, run_id: str | None) -> RemoteSession: ...

    @abstractmethod
    def checkpoint_sizes(self, model_id: str) -> dict[str, int | None]:
        """A model's checkpoints by path, each with its size in bytes where the service says it."""

    @abstractmethod
    def weights_info(self, path: str) -> WeightsInfo: ...

    @abstractmethod
    def delete_checkpoint(self, path: str) -> None:
        """One that is already gone, or was never written, counts as deleted."""

    @abstractmethod
    def knows_run(self, model_id: str) -> bool: ...

    @abstractmethod
    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        """None keeps the checkpoint for good. Does nothing on a server without expiry."""

    @abstractmethod
    def download_urls(self, path: str) -> Mapping[str, str]:
        """Freshly signed addresses by file name: of an export, or of a sampler checkpoint where there are none."""

    def setting_problems(self, config: Config) -> list[str]:
        """The settings of a new run that this server would ignore or misapply."""
        return []

    def supports_ttl(self) -> bool:
        return True

    def supports_export(self) -> bool:
        return True

    @abstractmethod
    def close(self) -> None: ...


def session_metadata(run_id: str | None) -> dict[str, str]:
    """Lets a bill be traced to its run."""
    return {"mlflow_run_id": run_id} if run_id else {}
