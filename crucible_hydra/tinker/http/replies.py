"""The fields that we read from the service's JSON replies. Others are ignored."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

import httpx
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError


class Reply(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


AnyReply = TypeVar("AnyReply", bound=Reply)


def reader(shape: type[AnyReply]) -> Callable[[httpx.Response], AnyReply]:
    def read(response: httpx.Response) -> AnyReply:
        try:
            return shape.model_validate_json(response.content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(" ".join([*map(str, problem["loc"]), problem["msg"]])) from None

    return read


def ignore(_: httpx.Response) -> None:
    pass


class ClientConfig(Reply):
    pjwt_auth_enabled: bool = False
    proto_compress_fwdbwd: bool = False
    parallel_fwdbwd_chunks: bool = True
    fwdbwd_max_chunk_len: PositiveInt = 1024
    fwdbwd_max_chunk_bytes_count: PositiveInt = 5_000_000
    sample_max_concurrent_requests: PositiveInt = 2000
    crucible_frees_samplers: bool = False
    """Our local service's own route, `DELETE samplers/{id}`. The protocol has no way to give a sampler back."""


class Token(Reply):
    jwt: str


class ServedModel(Reply):
    model_name: str | None = None


class Capabilities(Reply):
    supported_models: list[ServedModel]


class SessionCreated(Reply):
    session_id: str
    info_message: str | None = None
    warning_message: str | None = None
    error_message: str | None = None


class ModelCreated(Reply):
    model_id: str


class Stepped(Reply):
    metrics: dict[str, float | None] | None = None


class Saved(Reply):
    path: str


class SamplerOpened(Reply):
    sampling_session_id: str


class Checkpoint(Reply):
    tinker_path: str
    size_bytes: int | None = None
    expires_at: datetime | None = None


class Cursor(Reply):
    total_count: int


class CheckpointPage(Reply):
    checkpoints: list[Checkpoint]
    cursor: Cursor | None = None


class Weights(Reply):
    base_model: str
    lora_rank: int | None = None
    train_attn: bool | None = None
    train_mlp: bool | None = None
    train_unembed: bool | None = None


class DownloadUrls(Reply):
    urls: dict[str, str]
