"""Chat completions, plain completions and the model list."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from numpy.typing import NDArray

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.data.shapes.messages import read_chat
from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server.bodies import parse, read_start, reply
from crucible_hydra.local.server.checks import checked_sampling
from crucible_hydra.local.server.messages import MOST_SAMPLES
from crucible_hydra.local.server.openai.formats import Formats, LoadFormat, in_thread, text_tokens
from crucible_hydra.local.server.openai.generation import Decode, Generation, TextPiece
from crucible_hydra.local.server.openai.requests import AnyCompletion, ChatCompletion, TextCompletion
from crucible_hydra.local.server.sampling_routes import saved_for_sampling
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.values import ModelLimits, SamplerWeights
from crucible_hydra.local.weights import Address, WeightStore

OPENAI_PREFIX = "/oai/api/v1"
BYTES_PER_TOKEN = 256
"""More than any token takes in JSON. A longer prompt is refused without the seconds that tokenizing it would take."""

Json = dict[str, Any]


class OpenAiRoutes:
    def __init__(self, worker: Worker, store: WeightStore, load_format: LoadFormat) -> None:
        self._worker, self._store, self._formats = worker, store, Formats(load_format)

    def add_to(self, router: APIRouter) -> None:
        router.get("/models")(self.list_models)
        router.get("/models/{name:path}")(self.describe_model)
        router.post("/chat/completions")(self.complete_chat)
        router.post("/completions")(self.complete_text)

    def list_models(self) -> Response:
        saved = [
            _model(str(each.address), each.created_at)
            for each in self._store.checkpoints()
            if each.address.kind == "sampler_weights" and each.base_model in self._worker.models
        ]
        return reply({"object": "list", "data": [*(_model(name, 0) for name in self._worker.models), *saved]})

    def describe_model(self, name: str) -> Response:
        is_saved = self._weights(name).adapter_dir is not None
        return reply(_model(name, self._store.get(Address.parse(name)).created_at if is_saved else 0))

    async def complete_chat(self, request: Request) -> Response:
        content = await read_start(request)
        body = parse(content, ChatCompletion)
        weights = self._weights(body.model)
        limits = await self._worker.loaded_limits(weights.base_model)
        _check_size(len(content), limits)
        origin = self._store.origin(Address.parse(body.model).model_id) if weights.adapter_dir else None
        metadata = (origin.user_metadata if origin else None) or {}
        chat = await self._formats.chat(weights.base_model, metadata, body.chat_template_kwargs or {})
        prompt = await in_thread(lambda: chat.prompt_tokens(*read_chat(body.messages, body.tools)))
        generation = self._plan(body, weights, limits, [prompt], chat, lambda _, ids: chat.reply(prompt, ids).text)
        if body.stream:
            return _stream(request, body, generation, "chat.completion.chunk", partial(_delta, set()))
        return await _whole(request, body, generation, "chat.completion", _message)

    async def complete_text(self, request: Request) -> Response:
        body = parse(await read_start(request), TextCompletion)
        weights, given = self._weights(body.model), body.prompts()
        limits = await self._worker.loaded_limits(weights.base_model)
        if len(given) * (body.n or 1) > MOST_SAMPLES:
            raise RefusedError(f"A request may ask for {MOST_SAMPLES} answers at most. Send fewer prompts, or lower n.")
        _check_size(max(map(len, given)), limits)
        plain = await self._formats.plain(weights.base_model)
        prompts = await in_thread(lambda: [text_tokens(plain, one) if isinstance(one, str) else one for one in given])
        generation = self._plan(body, weights, limits, prompts, plain, partial(_continuation, plain))
        if body.stream:
            return _stream(request, body, generation, "text_completion", _text)
        return await _whole(request, body, generation, "text_completion", _text)

    def _weights(self, name: str) -> SamplerWeights:
        weights = saved_for_sampling(self._store, name) if name.startswith("tinker://") else SamplerWeights(name, None)
        try:
            self._worker.require_served(weights.base_model)
        except RefusedError as error:
            raise RefusedError(str(error), 404) from None
        return weights

    def _plan(
        self,
        body: AnyCompletion,
        weights: SamplerWeights,
        limits: ModelLimits,
        prompts: Sequence[Sequence[int]],
        text_format: ChatFormat,
        decode: Decode,
    ) -> Generation:
        generation = Generation(self._worker, weights, decode, stream=bool(body.stream))
        for tokens in prompts:
            prompt, params = checked_sampling(tokens, body.settings(), limits)
            stops: list[Any] = [*text_format.stop_tokens, *(params.stop or ())]
            generation.add(prompt, replace(params, stop=stops), body.n or 1)
        return generation


def error_body(message: str, status: int) -> Json:
    return {"error": {"message": message, "type": "server_error" if status >= 500 else "invalid_request_error"}}


async def _whole(
    request: Request, body: AnyCompletion, generation: Generation, kind: str, write: Callable[[TextPiece], Json]
) -> Response:
    pieces = sorted([piece async for piece in generation.pieces(request.is_disconnected)], key=lambda one: one.choice)
    choices = [_choice(piece, write) for piece in pieces]
    return reply({**_heading(body, kind), "choices": choices, "usage": generation.usage})


def _stream(
    request: Request, body: AnyCompletion, generation: Generation, kind: str, write: Callable[[TextPiece], Json]
) -> Response:
    heading = _heading(body, kind)

    async def events() -> AsyncIterator[str]:
        try:
            async with aclosing(generation.pieces(request.is_disconnected)) as pieces:
                async for piece in pieces:
                    yield _event({**heading, "choices": [_choice(piece, write)]})
            if body.stream_options and body.stream_options.include_usage:
                yield _event({**heading, "choices": [], "usage": generation.usage})
        except Exception as error:  # The status has been sent, so the stream itself has to say it.
            yield _event(error_body(str(error), error.status if isinstance(error, RefusedError) else 500))
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _heading(body: AnyCompletion, kind: str) -> Json:
    return {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": body.model}


def _choice(piece: TextPiece, write: Callable[[TextPiece], Json]) -> Json:
    return {"index": piece.choice, **write(piece), "logprobs": None, "finish_reason": piece.finish_reason}


def _message(piece: TextPiece) -> Json:
    return {"message": {"role": "assistant", "content": piece.text}}


def _delta(begun: set[int], piece: TextPiece) -> Json:
    """Clients join the pieces of every field, so the role comes once."""
    role = {} if piece.choice in begun else {"role": "assistant"}
    begun.add(piece.choice)
    return {"delta": {**role, "content": piece.text}}


def _text(piece: TextPiece) -> Json:
    return {"text": piece.text}


def _model(name: str, created: float) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "local"}


def _continuation(plain: ChatFormat, prompt: NDArray[np.int32], tokens: Sequence[int]) -> str:
    """Decoded behind the end of the prompt, since SentencePiece drops a space at the start of a text."""
    before = prompt[-4:].tolist()
    written = tokens[:-1] if tokens[-1] in plain.stop_tokens else tokens
    return plain.decode([*before, *written])[len(plain.decode(before).rstrip("\ufffd")) :]


def _check_size(size: int, limits: ModelLimits) -> None:
    if size > limits.context * BYTES_PER_TOKEN:
        raise RefusedError(f"The prompt is far longer than the model's context of {limits.context} tokens. Shorten it.")
