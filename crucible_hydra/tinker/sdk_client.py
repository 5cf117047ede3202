"""The same interface over the official SDK, for when the hosted protocol has moved past our own client."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import httpx
import tinker

from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.errors import ConfigError, CrucibleError, ServiceError
from crucible_hydra.tinker.codec import CodecError, SampleOutput, with_cached_tokens
from crucible_hydra.tinker.credentials import FROM_COMMAND, HOSTED_URL
from crucible_hydra.tinker.failures import (
    RequestFailedError,
    ResultLostError,
    StatusError,
    ignoring,
    looking_for,
    quote,
    refusal,
)
from crucible_hydra.tinker.interface import (
    GRAD_NORM,
    Client,
    LossConfig,
    RemoteModel,
    RemoteSession,
    Sampler,
    SampleRequest,
    session_metadata,
)
from crucible_hydra.tinker.paths import TinkerPath, parse_path, segment
from crucible_hydra.tinker.replies import Capabilities, ServedModel, WeightsInfo
from crucible_hydra.tinker.retries import Waits
from crucible_hydra.tinker.threads import Workers, flatten, transform, when_done
from crucible_hydra.tinker.values import (
    AdamParams,
    Datum,
    LossOutput,
    ModelInput,
    OptimOutput,
    SampledSequence,
    TextChunk,
)

FAREWELL_S = 3.0

log = logging.getLogger(__name__)


class SdkClient(Client):
    def __init__(self, base_url: str, api_key: str, waits: Waits) -> None:
        if not api_key.startswith(("tml-", "eyJ", FROM_COMMAND)):
            raise ConfigError("The official SDK takes only keys that start with tml-. Check TINKER_API_KEY.")
        super().__init__(base_url, waits)
        if base_url != HOSTED_URL:  # That one issued the key.
            _guarded_addresses().add(httpx.URL(base_url))
        self._api_key = "" if api_key == FROM_COMMAND else api_key  # Given none, the SDK runs the command.
        self._callers = Workers("tinker-sdk", 16)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """The SDK's errors are not chained, since they hold requests and so the key."""
        try:
            yield
        except CrucibleError:
            raise
        except CancelledError:
            raise ServiceError("The session ended before this request finished.") from None
        except Exception as error:
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> ServiceError:
        cause = error if isinstance(error, tinker.APIStatusError) else error.__cause__
        if isinstance(cause, tinker.APIStatusError):
            lost = cause.status_code in (404, 410) and cause is not error
            return ResultLostError() if lost else refusal(cause.response, self.base_url, self._api_key)
        said = quote(error, self._api_key)
        if isinstance(error, tinker.RequestFailedError):
            return RequestFailedError(f"The service failed a request: {said}")
        return ServiceError(f"The official SDK failed on {self.base_url} ({type(error).__name__}: {said}).")

    def _rest(self, ask: Callable[[Any], Any]) -> Any:
        """The SDK may wait for ever, so it does so on another thread."""
        connect = partial(tinker.RestClient, base_url=self.base_url, api_key=self._api_key or None)
        future = self._callers.submit(lambda: ask(connect()).result())
        if not wait([future], min(self.waits.stall_timeout_s, threading.TIMEOUT_MAX)).done:
            raise self.waits.stalled()
        with self.translating():
            return future.result()

    def served_models(self) -> Sequence[ServedModel]:
        return Capabilities.model_validate(self._rest(lambda rest: rest.get_server_capabilities())).supported_models

    def open_session(self, run_id: str | None) -> RemoteSession:
        service = tinker.ServiceClient(session_metadata(run_id), base_url=self.base_url, api_key=self._api_key or None)
        return _SdkSession(self, service)

    def checkpoint_sizes(self, model_id: str) -> dict[str, int | None]:
        with ignoring(404):
            listed = self._rest(lambda rest: rest.list_checkpoints(segment(model_id)))
            return {checkpoint.tinker_path: checkpoint.size_bytes for checkpoint in listed.checkpoints}
        return {}

    def weights_info(self, path: str) -> WeightsInfo:
        parse_path(path)
        with looking_for(path):
            return WeightsInfo.model_validate(self._rest(lambda rest: rest.get_weights_info_by_tinker_path(path)))

    def delete_checkpoint(self, path: str) -> None:
        with ignoring(404):
            self._rest(lambda rest: rest.delete_checkpoint_from_tinker_path(_escaped(path)))

    def knows_run(self, model_id: str) -> bool:
        with ignoring(404):
            return bool(self._rest(lambda rest: rest.get_training_run(segment(model_id))).training_run_id == model_id)
        return False

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        with looking_for(path):
            self._rest(lambda rest: rest.set_checkpoint_ttl_from_tinker_path(_escaped(path), ttl_seconds))

    def download_urls(self, path: str) -> Mapping[str, str]:
        with looking_for(path):
            return dict(self._rest(lambda rest: rest.get_external_weights_urls(_escaped(path))).urls)

    def close(self) -> None:
        """The SDK shares its sessionless connections within a process, and keeps them."""


class _SdkSession(RemoteSession):
    def __init__(self, client: SdkClient, service: Any) -> None:
        self.client = client
        self._service = service
        self._open: set[Future[Any]] = set()

    def follow(self, start: Callable[[], Any]) -> Future[Any]:
        """One of the SDK's futures as a plain one, with our errors."""

        def read(done: Future[Any]) -> Any:
            self._open.discard(done)
            with self.client.translating():
                return done.result()

        with self.client.translating():
            future = start().future()
        self._open.add(future)
        return when_done(future, read)

    def create_model(
        self, base_model: str, lora: LoraConfig, seed: int | None, metadata: dict[str, str] | None
    ) -> RemoteModel:
        create = self._service.create_lora_training_client
        trainer = self.follow(lambda: create(base_model, seed=seed, user_metadata=metadata, **lora.model_dump()))
        return _SdkModel(self, trainer.result(), base_model)

    def load_model(
        self, base_model: str, path: str, with_optimizer: bool, metadata: dict[str, str] | None
    ) -> RemoteModel:
        load = self._service.create_training_client_from_state
        if with_optimizer:
            load = self._service.create_training_client_from_state_with_optimizer
        trainer = self.follow(lambda: load(path, base_model=base_model, user_metadata=metadata))
        return _SdkModel(self, trainer.result(), base_model)

    def open_sampler(self, base_model: str, path: str | None) -> Sampler:
        source = {"model_path": path} if path else {"base_model": base_model}
        with looking_for(path):
            sampling = self.follow(lambda: self._service.create_sampling_client(**source)).result()
        return self.sampler(path or base_model, sampling)

    def sampler(self, model: str, sampling: Any) -> Sampler:
        def start(asked: SampleRequest) -> Any:
            scoring = {"include_prompt_logprobs": asked.top_k is not None, "topk_prompt_logprobs": asked.top_k or 0}
            params = tinker.SamplingParams(**asdict(asked.params))
            return sampling.sample(_sdk_input(asked.prompt), asked.samples, params, **scoring)

        def submit(asked: SampleRequest) -> Future[SampleOutput]:
            return transform(self.follow(partial(start, asked)), partial(_read_samples, asked))

        return Sampler(model, submit)

    def abandon(self) -> None:
        for future in self._open.copy():
            future.cancel()

    def finish(self, reason: str) -> None:
        try:
            self._service.close(reason).result(FAREWELL_S)
        except Exception as error:
            log.debug("The SDK did not finish its session (%s).", type(error).__name__)


class _SdkModel(RemoteModel):
    def __init__(self, session: _SdkSession, trainer: Any, base_model: str) -> None:
        self.model_id = trainer.model_id
        self._session = session
        self._trainer = trainer
        self._base_model = base_model
        self._confirmers = Workers("tinker-sdk-save", 1)

    def compute_loss(
        self, data: Sequence[Datum], loss_fn: str, config: LossConfig, forward_only: bool
    ) -> Future[LossOutput]:
        run = self._trainer.forward if forward_only else self._trainer.forward_backward
        output = self._session.follow(lambda: run([_to_sdk(datum) for datum in data], loss_fn, config or None))
        return transform(output, _read_loss)

    def optim_step(self, params: AdamParams) -> Future[OptimOutput]:
        stepped = self._session.follow(lambda: self._trainer.optim_step(tinker.AdamParams(**asdict(params))))
        return transform(stepped, lambda step: OptimOutput((step.metrics or {}).get(GRAD_NORM), step.metrics or {}))

    def save(self, path: TinkerPath, ttl_seconds: int | None) -> Future[None]:
        save = {
            "weights": self._trainer.save_state,
            "sampler_weights": self._trainer.save_weights_for_sampler,
            "external_weights": self._trainer.save_weights_external,
        }[path.kind]
        saved = self._session.follow(lambda: save(path.name, ttl_seconds=ttl_seconds))
        return flatten(when_done(saved, lambda done: self._confirmers.submit(partial(self._confirm, path, done))))

    def snapshot_sampler(self) -> Future[Sampler]:
        sampling = self._session.follow(self._trainer.save_weights_and_get_sampling_client)
        return transform(sampling, partial(self._session.sampler, self._base_model))

    def _confirm(self, path: TinkerPath, saved: Future[Any]) -> None:
        """The SDK repeats a save whose reply was lost, and gives up if that conflicts with its own first try."""
        try:
            saved.result()
        except StatusError as error:
            if error.status != 409 or str(path) not in self._session.client.checkpoint_sizes(self.model_id):
                raise


@cache
def _guarded_addresses() -> set[httpx.URL]:
    """The SDK follows no redirect from the addresses in this set. It has no such setting, and would pass the key on."""
    addresses: set[httpx.URL] = set()
    internals: Any = getattr(tinker, "_base_client", None)
    if (connect := getattr(internals, "AsyncHttpxClientWrapper", None)) is None:
        raise ConfigError("This SDK cannot be kept from passing the API key on in a redirect. Use service.client=http.")

    def connect_safely(**options: Any) -> Any:
        guarded = httpx.URL(str(options["base_url"]).rstrip("/")) in addresses
        # Its own transport follows redirects too.
        return connect(**options | ({"follow_redirects": False, "transport": None} if guarded else {}))

    internals.AsyncHttpxClientWrapper = connect_safely
    return addresses


def _escaped(path: str) -> str:
    """The SDK puts a path's parts into a URL as they are."""
    parsed = parse_path(path)
    return str(TinkerPath(segment(parsed.model_id), parsed.kind, segment(parsed.name)))


def _sdk_input(model_input: ModelInput) -> Any:
    chunks: list[Any] = []
    for chunk in model_input.chunks:
        if isinstance(chunk, TextChunk):
            chunks.append(tinker.EncodedTextChunk(tokens=chunk.tokens.tolist()))
        else:
            content, kind = chunk.file()
            chunks.append(tinker.types.ImageChunk(data=content, format=kind, expected_tokens=len(chunk)))
    return tinker.ModelInput(chunks=chunks)


def _to_sdk(datum: Datum) -> Any:
    inputs = {name: tinker.TensorData.from_numpy(array) for name, array in datum.loss_inputs.items()}
    return tinker.Datum(model_input=_sdk_input(datum.model_input), loss_fn_inputs=inputs)


def _read_loss(output: Any) -> LossOutput:
    outputs = [{name: tensor.to_numpy() for name, tensor in each.items()} for each in output.loss_fn_outputs]
    return LossOutput(outputs, dict(output.metrics))


def _read_samples(asked: SampleRequest, response: Any) -> SampleOutput:
    sequences = [SampledSequence(each.tokens, each.logprobs, each.stop_reason) for each in response.sequences]
    sequences = with_cached_tokens(sequences, response.prompt_cache_hit_tokens)
    top = response.topk_prompt_logprobs_np
    output = SampleOutput(sequences, response.prompt_logprobs_np, top and (top.token_ids, top.logprobs))
    try:
        return asked.checked(output)
    except CodecError as error:
        raise ServiceError(f"The service sent a malformed reply: {error}.") from None
