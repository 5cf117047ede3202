"""The fields that we read from the service's JSON replies, or from the SDK's objects. Others are ignored."""

from collections.abc import Callable
from typing import TypeVar

import httpx
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError


class JsonReply(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), defer_build=True, from_attributes=True)


AnyReply = TypeVar("AnyReply", bound=JsonReply)


def reader(shape: type[AnyReply]) -> Callable[[httpx.Response], AnyReply]:
    def read(response: httpx.Response) -> AnyReply:
        try:
            return shape.model_validate_json(response.content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(" ".join([*map(str, problem["loc"]), problem["msg"]])) from None

    return read


def text_field(name: str) -> Callable[[httpx.Response], str]:
    """A reader for a reply of which one field matters."""

    def read(response: httpx.Response) -> str:
        body = response.json()
        if not isinstance(body, dict) or not isinstance(text := body.get(name), str):
            raise ValueError(f"it has no {name}")
        return text

    return read


def ignore(_: httpx.Response) -> None:
    pass


class ClientConfig(JsonReply):
    pjwt_auth_enabled: bool = False
    credential_default_source: str = "api_key"
    sample_use_retrieve_futures: bool = False
    proto_compress_fwdbwd: bool = False
    parallel_fwdbwd_chunks: bool = True
    fwdbwd_max_chunk_len: PositiveInt = 1024
    fwdbwd_max_chunk_bytes_count: PositiveInt = 5_000_000
    sample_dispatch_bytes_semaphore_size: PositiveInt = 10 * 2**20
    sample_max_concurrent_requests: PositiveInt = 2000
    crucible_frees_samplers: bool = False
    """Our local service's own route, `DELETE samplers/{id}`. The protocol has no way to give a sampler back."""


class ServedModel(JsonReply):
    """A model that the service offers. A field is None if the service does not report it."""

    model_name: str | None = None
    max_context_length: int | None = None
    trainable: bool | None = None
    sampleable: bool | None = None


class Capabilities(JsonReply):
    supported_models: list[ServedModel]


class SessionCreated(JsonReply):
    session_id: str
    info_message: str | None = None
    warning_message: str | None = None
    error_message: str | None = None


class Stepped(JsonReply):
    metrics: dict[str, float | None] | None = None


class Completion(JsonReply):
    request_id: str


class Completions(JsonReply):
    completions: list[Completion]
    cursor: int


class ListedCheckpoint(JsonReply):
    tinker_path: str
    size_bytes: int | None = None


class Checkpoints(JsonReply):
    checkpoints: list[ListedCheckpoint]


class WeightsInfo(JsonReply):
    base_model: str
    lora_rank: int | None = None
    train_attn: bool | None = None
    train_mlp: bool | None = None
    train_unembed: bool | None = None


class DownloadUrls(JsonReply):
    urls: dict[str, str]
