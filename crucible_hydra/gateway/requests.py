"""The bodies of OpenAI's requests. A setting is honoured or refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from crucible_hydra.errors import RefusedError

MOST_ANSWERS = 1024

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
StopText = Annotated[str, Field(min_length=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""They ask for nothing in the answer."""
_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "store": False,
    "service_tier": "auto",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
"""Settings that Tinker's sampler lacks, each with the one value that asks for no change."""
_INSTEAD = {
    "functions": "Send tools instead.",
    "function_call": "Send tool_choice instead.",
    "response_format": "For structured output, give the schema as a tool and name it in tool_choice.",
}


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_settings(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        settings = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
        for name, value in settings.items():
            if name not in cls.model_fields and value != _NEUTRAL.get(name):
                raise RefusedError(f"The setting {name!r:.80} is not supported. {_INSTEAD.get(name, 'Remove it.')}")
        return settings


class StreamOptions(Body):
    include_usage: bool = False


class Completion(Body):
    model: str = ""
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] = Field(default_factory=list)
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def longest(self) -> int | None:
        return self.max_tokens


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ChatCompletion(Completion):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> "ChatCompletion":
        if self.top_logprobs and not self.logprobs:
            raise RefusedError("top_logprobs needs logprobs: true.")
        if self.add_generation_prompt is self.continue_final_message:
            raise RefusedError("add_generation_prompt must be the opposite of continue_final_message. Remove it.")
        if self.continue_final_message and self.messages[-1].get("role") != "assistant":
            raise RefusedError("continue_final_message needs a last message that is the assistant's.")
        return self

    @property
    def longest(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class TextCompletion(Completion):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    """How many alternatives to give beside each token's own."""

    @model_validator(mode="before")
    @classmethod
    def _false_is_unset(cls, given: Any) -> Any:
        return given | {"logprobs": None} if isinstance(given, dict) and given.get("logprobs") is False else given

    @model_validator(mode="after")
    def _within_limits(self) -> "TextCompletion":
        if len(self.prompts) * self.n > MOST_ANSWERS:
            raise RefusedError(f"A request may ask for {MOST_ANSWERS} answers at most. Send fewer prompts, or lower n.")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
