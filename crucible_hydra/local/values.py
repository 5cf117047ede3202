"""What the server and the engine hand to each other."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.errors import RefusedError
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.tinker.values import ModelInput, SamplingParams

LOSS_INPUTS = {
    "cross_entropy": ("target_tokens", "weights"),
    "importance_sampling": ("target_tokens", "logprobs", "advantages"),
    "ppo": ("target_tokens", "logprobs", "advantages"),
    "cispo": ("target_tokens", "logprobs", "advantages"),
}
LOSS_SETTINGS = {
    "ppo": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2},
    "cispo": {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0},
}


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context: int
    reads_images: bool


@dataclass(frozen=True)
class LoraShape:
    rank: int
    train_attn: bool | None = None
    train_mlp: bool | None = None
    train_unembed: bool | None = None


@dataclass(frozen=True)
class SamplerWeights:
    base_model: str
    adapter_dir: Path | None


@dataclass(frozen=True)
class SampleJob:
    weights: SamplerWeights
    prompt: NDArray[np.int32]
    params: SamplingParams
    num_samples: int = 1
    prompt_logprobs: bool = False
    future: Future[bytes] = field(default_factory=Future)
    on_token: Callable[[int, int], object] | None = None
    """Called on the engine's thread with a sample's index and each new token, before the future has its result."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to name at each place of the prompt."""
    images: Sequence[ImageChunk] = ()
    """Those whose negative ids the prompt holds, in order."""


def images_of(model_input: ModelInput) -> list[ImageChunk]:
    return [chunk for chunk in model_input.chunks if isinstance(chunk, ImageChunk)]


def without_frames(error: Exception) -> Exception:
    """Logs an unexpected error, and frees the tensors that its tracebacks would keep alive inside a future."""
    if not isinstance(error, RefusedError):
        logging.getLogger(__name__).error("A request failed.", exc_info=error)
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
