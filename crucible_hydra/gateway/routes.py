"""Chat completions, plain completions and the model list, over HTTP."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from crucible_hydra.errors import CrucibleError, RefusedError
from crucible_hydra.gateway.choices import Generation
from crucible_hydra.gateway.failures import error_body, error_response, json_response
from crucible_hydra.gateway.model import Models
from crucible_hydra.gateway.requests import ChatCompletion, Completion, TextCompletion
from crucible_hydra.gateway.responses import ChatWriter, Json, TextWriter, Writer
from crucible_hydra.gateway.server import Guard, key_of, parse, read_limited

PREFIX = "/v1"
_PICTURE = re.compile(rb'"data:image[^"]*"')


def gateway_app(models: Models, api_key: str | None) -> ASGIApp:
    """A server of its own, with the routes under /v1."""
    return Guard(_app([Mount(PREFIX, openai_routes(models))]), api_key, error_response)


def openai_routes(models: Models) -> ASGIApp:
    async def list_models(request: Request) -> Response:
        listing = models.listing(key_of(request))
        return json_response({"object": "list", "data": [_model(name, created) for name, created in listing.items()]})

    async def describe_model(request: Request) -> Response:
        name = (await models.find(request.path_params["name"], key_of(request))).name
        return json_response(_model(name, models.listing(key_of(request)).get(name, 0)))

    async def complete_chat(request: Request) -> Response:
        body = parse(content := await read_limited(request), ChatCompletion)
        model, generation = await models.find(body.model, key_of(request)), _generation(request)
        model.check_size(len(_PICTURE.sub(b"", content)))
        return await _respond(request, ChatWriter(body, model.name, generation), model.complete_chat(body, generation))

    async def complete_text(request: Request) -> Response:
        body = parse(await read_limited(request), TextCompletion)
        model, generation = await models.find(body.model, key_of(request)), _generation(request)
        return await _respond(request, TextWriter(body, model.name, generation), model.complete_text(body, generation))

    return _app(
        [
            Route("/models", list_models),
            Route("/models/{name:path}", describe_model),
            Route("/chat/completions", complete_chat, methods=["POST"]),
            Route("/completions", complete_text, methods=["POST"]),
        ]
    )


def _app(routes: list[Any]) -> Starlette:
    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RefusedError(
                f"There is no {request.method} {request.scope['path']!r:.120}. This server has GET models, POST "
                "chat/completions and POST completions, under the base URL. For a client of the Responses API, "
                "choose its chat completions model.",
                error.status_code,
            )
        return error_response(request, error)

    expected = (CrucibleError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, explain))


def _generation(request: Request) -> Generation:
    return Generation(is_retry=request.headers.get("x-stainless-retry-count", "0") != "0")


async def _respond(request: Request, writer: Writer[Completion], work: Coroutine[Any, Any, None]) -> Response:
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: working.cancel())  # After the body, all that can come is a disconnect.
    working.add_done_callback(lambda _: leaving.cancel())
    working.add_done_callback(lambda _: writer.generation.changed.set())
    if not writer.body.stream:
        await asyncio.wait([working])
        _raise_failure(working)
        return json_response(writer.whole())
    pieces = _pieces(writer, working)
    first = await anext(pieces)  # Until the headers are sent, a refusal can have its own status.

    async def events() -> AsyncIterator[str]:
        try:
            yield _event(first)
            async with aclosing(pieces):
                async for piece in pieces:
                    yield _event(piece)
            if writer.body.stream_options.include_usage:
                yield _event(writer.response([]) | {"usage": writer.generation.usage})
        except (CrucibleError, ClientDisconnect) as error:
            yield _event(error_body(error))
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def _pieces(writer: Writer[Completion], working: asyncio.Task[None]) -> AsyncGenerator[Json, None]:
    try:
        while not working.done():
            await writer.generation.changed.wait()
            writer.generation.changed.clear()
            for piece in writer.pieces():
                yield piece
        _raise_failure(working)
        for piece in writer.pieces():
            yield piece
    finally:
        working.cancel()


def _raise_failure(working: asyncio.Task[None]) -> None:
    if working.cancelled():
        raise ClientDisconnect
    working.result()


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _model(name: str, created: float) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "local"}
