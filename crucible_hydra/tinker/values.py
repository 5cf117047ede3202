"""What goes to a Tinker service and what comes back, free of any wire format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import DataError
from crucible_hydra.tinker.images import ImageChunk, ImageStart

# Keys of a model's `user_metadata` that the local service acts on when their value is "1". Other servers ignore them.
TRAINED_LOGPROBS_ONLY = "crucible.trained_logprobs_only"
"""Log-probabilities may be 0 wherever the weight is 0."""
GRADIENT_STATISTICS = "crucible.gradient_statistics"
"""`optim_step` also returns `layer/<module path>/<norm|mean|std|min|max|sparsity>`, over a module's A and B."""

CHAT_SETTINGS = "crucible.chat"
"""A key of `user_metadata` under which `serve` finds how a run wrote its chats. `chat_metadata` gives the entry."""

# The hosted service is reported to return the gradient norm only when clipping is on. No gradient reaches this norm.
NO_CLIPPING = 1e12
EMPTY_LOGPROB = -99999.0
"""With token 0, it fills a cell of `TopLogprobs` that has no entry."""


@dataclass(frozen=True)
class TextChunk:
    tokens: NDArray[Any]

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class ModelInput:
    """What a model reads, as chunks in order."""

    chunks: Sequence[TextChunk | ImageChunk]

    @classmethod
    def of(cls, given: "Input") -> "ModelInput":
        """Cuts a list of ids at its images. Any other negative id stays in the text, which every server refuses."""
        if isinstance(given, ModelInput):
            return given
        if isinstance(given, np.ndarray):
            return cls([TextChunk(given)])
        tokens, done = np.array(given, np.int64), 0
        chunks: list[TextChunk | ImageChunk] = []
        for at in np.flatnonzero(tokens < 0).tolist():
            if isinstance(start := given[at], ImageStart):
                if list(given[at : at + len(start.image)]) != start.image.ids():
                    raise DataError("The tokens hold only part of an image. Keep it whole, or leave it out.")
                chunks += [TextChunk(tokens[done:at]), start.image]
                done = at + len(start.image)
        return cls([chunk for chunk in (*chunks, TextChunk(tokens[done:])) if len(chunk) or not chunks])

    def __len__(self) -> int:
        """The positions that it takes."""
        return sum(map(len, self.chunks))

    @property
    def tokens(self) -> NDArray[Any]:
        """An id for each position; an image's are negative."""
        parts = [one.tokens if isinstance(one, TextChunk) else np.array(one.ids(), np.int32) for one in self.chunks]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int32), *parts])


Input = ModelInput | Sequence[int] | NDArray[Any]
"""Token ids stand for text, and in a list also for images."""


@dataclass(frozen=True, init=False)
class Datum:
    """One sequence. For `cross_entropy`, `loss_inputs` holds `target_tokens` and `weights`, shifted by the caller."""

    model_input: ModelInput
    loss_inputs: Mapping[str, NDArray[Any]]

    def __init__(self, tokens: Input, loss_inputs: Mapping[str, NDArray[Any]]) -> None:
        vars(self).update(model_input=ModelInput.of(tokens), loss_inputs=loss_inputs)

    @property
    def tokens(self) -> NDArray[Any]:
        return self.model_input.tokens


@dataclass(frozen=True)
class LossOutput:
    outputs: Sequence[Mapping[str, NDArray[Any]]]
    """One mapping per datum, in order; `cross_entropy` gives `logprobs`."""
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class AdamParams:
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class OptimOutput:
    grad_norm: float | None
    """Before clipping; None when the service did not return it."""
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class CheckpointPaths:
    state_path: str
    sampler_path: str


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int = 512
    temperature: float = 0.7
    top_p: float = 0.95
    top_k: int = -1
    seed: int | None = None
    stop: Sequence[int] | Sequence[str] | None = None


@dataclass(frozen=True)
class SampledSequence:
    tokens: Sequence[int]
    logprobs: Sequence[float] | None
    stop_reason: Literal["stop", "length"]
    cached_tokens: int = field(default=0, compare=False)
    """How many tokens of its prompt the service had in its cache, and bills at a lower price."""


@dataclass(frozen=True)
class TopLogprobs:
    """A row for each token of a sequence. Nothing predicts the first, so its row is empty and its `logprobs` NaN."""

    logprobs: NDArray[np.float32]
    top_tokens: NDArray[np.int32]
    """The k likeliest tokens in that place, the likeliest first."""
    top_logprobs: NDArray[np.float32]


def chat_metadata(model: ModelConfig) -> dict[str, str]:
    settings = model.model_dump(mode="json", include={"template_args", "template_date"})
    return {CHAT_SETTINGS: json.dumps(settings | {"own_template": model.chat_template is not None})}
