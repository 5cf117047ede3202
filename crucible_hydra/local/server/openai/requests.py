"""The bodies of OpenAI's requests. A setting that would change the answer and is not offered is refused."""

from typing import Annotated, Any, Literal

from pydantic import Field

from crucible_hydra.local.server.messages import MOST_SAMPLES, Natural, Rate, RequestBody, SamplingSettings, Seed

Length = Annotated[Natural, Field(ge=1)]
Unset = Annotated[float, Field(ge=0, le=0)] | None


class StreamOptions(RequestBody):
    include_usage: bool = False


class PlainFormat(RequestBody):
    type: Literal["text"]


class AnyCompletion(RequestBody):
    model: str
    max_tokens: Length | None = None
    temperature: Rate | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: Seed | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: Literal[False] | None = None
    presence_penalty: Unset = None
    frequency_penalty: Unset = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    response_format: PlainFormat | None = None

    def settings(self) -> SamplingSettings:
        return SamplingSettings(**self.model_dump(include=set(SamplingSettings.model_fields), exclude_none=True))


class ChatCompletion(AnyCompletion):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["auto"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def settings(self) -> SamplingSettings:
        return super().settings().model_copy(update={"max_tokens": self.max_completion_tokens or self.max_tokens})


class TextCompletion(AnyCompletion):
    prompt: str | list[Natural] | list[str] | list[list[Natural]]
    max_tokens: Length | None = 16
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
