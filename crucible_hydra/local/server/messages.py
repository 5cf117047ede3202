"""The JSON bodies that the service reads. Fields that change nothing here are ignored."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

MOST_SAMPLES = 1024

Natural = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Ttl = Annotated[int, Field(ge=1, le=10 * 366 * 86_400)]
Rate = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class RequestBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=(), defer_build=True)


class InSession(RequestBody):
    session_id: str


class BaseModels(RequestBody):
    names: list[str]


class OfModel(RequestBody):
    model_id: str


class InOrder(OfModel):
    seq_id: Annotated[Natural, Field(ge=1)]


class Lora(RequestBody):
    rank: Annotated[int, Field(ge=1, le=1024)]
    seed: Seed | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class Optimizer(RequestBody):
    type: Literal["adamw"] = "adamw"


class NewModel(InSession):
    model_seq_id: Natural
    optimizer_config: Optimizer | None = None
    user_metadata: dict[str, Any] | None = None


class CreateModel(NewModel):
    base_model: str
    lora_config: Lora


class LoadWeights(NewModel):
    path: str
    optimizer: bool = False
    base_model: str | None = None


class Adam(RequestBody):
    learning_rate: Rate = 1e-4
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    eps: Annotated[float, Field(gt=0)] = 1e-12
    weight_decay: Rate = 0.0
    grad_clip_norm: Rate = 0.0


class OptimStep(InOrder):
    adam_params: Adam


class Save(InOrder):
    path: str | None = None
    overwrite: bool = False
    ttl_seconds: Ttl | None = None
    user_metadata: dict[str, str] | None = None
    sampling_session_seq_id: Natural | None = None
    age_encryption_recipients: Annotated[list[str], Field(max_length=0)] | None = None


class CreateSampler(InSession):
    sampling_session_seq_id: Natural
    base_model: str | None = None
    model_path: str | None = None


class TextChunk(RequestBody):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[Natural]


class ImageChunk(RequestBody):
    type: Literal["image"]
    data: Base64Bytes
    expected_tokens: Annotated[Natural, Field(ge=1)]


class Prompt(RequestBody):
    chunks: list[TextChunk | ImageChunk]


class SamplingSettings(RequestBody):
    max_tokens: Annotated[Natural, Field(ge=1)] | None = None
    temperature: Rate = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    seed: Seed | None = None
    stop: str | list[Natural] | list[str] | None = None


class Sample(RequestBody):
    sampling_session_id: str
    seq_id: Annotated[int, Field(ge=0, lt=2**63)]
    prompt: Prompt
    sampling_params: SamplingSettings
    num_samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    prompt_logprobs: bool | None = None
    topk_prompt_logprobs: Annotated[int, Field(ge=0, le=128)] = 0
    # Not offered. Refusing them is better than answering without what was asked for.
    topk_sample_logprobs: Literal[0] = 0
    prompt_alt_tokens_k: Literal[0] = 0
    target_prompt_logprobs: None = None
    prompt_logprobs_last_n: None = None


class Retrieve(RequestBody):
    request_id: str


class SamplerClone(RequestBody):
    type: Literal["sampling_session"] = "sampling_session"
    sampling_session_id: str
    cloned_sampler_id: int = 0


class RetrieveMany(RequestBody):
    target: SamplerClone
    prev_cursor: int = 0
    timeout: Rate | None = None
    retrieved_request_ids: list[str] = []


class OfCheckpoint(RequestBody):
    tinker_path: str


class SetTtl(RequestBody):
    ttl_seconds: Ttl | None = None
