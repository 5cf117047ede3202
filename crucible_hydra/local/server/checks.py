"""Refuses work that the model could not run, before it is queued."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.values import LOSS_INPUTS, LOSS_SETTINGS, ModelLimits, SampleJob, SamplerWeights, images_of
from crucible_hydra.tinker.codec import LossRequest
from crucible_hydra.tinker.values import Datum, Input, ModelInput, SamplingParams, TextChunk


def check_loss_request(request: LossRequest, limits: ModelLimits) -> None:
    if request.loss_fn not in LOSS_INPUTS:
        raise RefusedError(f"Unknown loss {request.loss_fn!r}. This service has: {', '.join(LOSS_INPUTS)}.")
    settings = LOSS_SETTINGS.get(request.loss_fn, {})
    for name, value in request.loss_fn_config.items():
        if name not in settings:
            raise RefusedError(f"{request.loss_fn} has no setting {name!r}. It takes: {', '.join(settings) or 'none'}.")
        if isinstance(value, str) or math.isnan(value):
            raise RefusedError(f"The setting {name} must be a number, not {value!r}.")
    if not request.data:
        raise RefusedError("The request holds no data. Send at least one sequence.")
    for index, datum in enumerate(request.data):
        _check_datum(f"Datum {index}", datum, LOSS_INPUTS[request.loss_fn], limits)
    counts = {datum.loss_inputs["target_tokens"].shape[1:] for datum in request.data}
    if len(counts) > 1 or (counts != {()} and request.loss_fn != "cross_entropy"):
        raise RefusedError("Only cross_entropy takes several targets for a token, and equally many in every datum.")


def _check_datum(label: str, datum: Datum, needed: tuple[str, ...], limits: ModelLimits) -> None:
    _check_input(label, datum.model_input, limits.context, limits)
    if set(datum.loss_inputs) != set(needed):
        raise RefusedError(f"{label} has the loss inputs {sorted(datum.loss_inputs)}, but needs {sorted(needed)}.")
    shape = (len(datum.model_input), *datum.loss_inputs["target_tokens"].shape[1:2])
    for name, values in datum.loss_inputs.items():
        if values.shape != shape or not values.size:
            raise RefusedError(
                f"{label}: {name} has shape {list(values.shape)}, but the input's length is {len(datum.model_input)}. "
                "Give one value per input token, or in every loss input an equally long row of them."
            )
        if not np.isfinite(values).all():
            raise RefusedError(f"{label}: {name} holds a value that is not finite.")
    _check_token_ids(f"{label}: target_tokens", datum.loss_inputs["target_tokens"], limits)


def checked_job(weights: SamplerWeights, tokens: Input, params: SamplingParams, limits: ModelLimits) -> SampleJob:
    """A job for one answer, with `max_tokens` cut to the room that the context leaves."""
    model_input = ModelInput.of(tokens)
    _check_input("The prompt", model_input, limits.context - 1, limits)
    prompt = model_input.tokens.astype(np.int32)
    if prompt[-1] < 0:
        raise RefusedError("The prompt ends with a picture. It must end with text.")
    if params.stop and "" in params.stop:
        raise RefusedError("A stop string is empty. Remove it.")
    params = replace(params, max_tokens=min(params.max_tokens, limits.context - len(prompt)))
    return SampleJob(weights, prompt, params, images=images_of(model_input))


def _check_input(label: str, model_input: ModelInput, longest: int, limits: ModelLimits) -> None:
    if (length := len(model_input)) == 0:
        raise RefusedError(f"{label} is empty. Send at least one token.")
    if length > longest:
        raise RefusedError(f"{label} has {length} tokens, but the model's context has room for {longest}. Shorten it.")
    for chunk in model_input.chunks:
        if isinstance(chunk, TextChunk):
            _check_token_ids(label, chunk.tokens, limits)
        elif not limits.reads_images:
            raise RefusedError(
                f"{label} holds a picture, but this model reads no images here. Use SmolVLM or a Qwen-VL."
            )


def _check_token_ids(label: str, tokens: NDArray[Any], limits: ModelLimits) -> None:
    if tokens.dtype.kind != "i":
        raise RefusedError(f"{label} must hold integers, not {tokens.dtype}.")
    outside = tokens[(tokens < 0) | (tokens >= limits.vocabulary)]
    if len(outside):
        raise RefusedError(
            f"{label} holds the token id {outside[0]}, out of the range 0 to {limits.vocabulary - 1}. "
            "Use this model's tokenizer."
        )
