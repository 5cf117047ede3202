"""Reads request bodies, compressed or not, and writes replies."""

import io
import json
from contextlib import suppress
from typing import TypeVar

import zstandard
from fastapi import Request, Response
from pydantic import ValidationError

from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway.server import MAX_BODY_BYTES, parse, read_limited
from crucible_hydra.local.server.messages import InOrder, RequestBody

M = TypeVar("M", bound=RequestBody)


async def read_start(request: Request) -> bytes:
    """The decompressed body, cut off just past the limit so that `require_whole` can tell."""
    body = await read_limited(request)
    encoding = request.headers.get("content-encoding", "identity")
    if encoding == "identity":
        return body
    if encoding != "zstd":
        raise RefusedError(f"Content-Encoding {encoding!r} is not supported. Use zstd or none.", 415)
    try:
        plain = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except zstandard.ZstdError as error:
        raise RefusedError(f"The body is not valid zstd: {error}") from error
    return plain.ljust(len(body), b"\0") if len(body) > MAX_BODY_BYTES else plain


async def read(request: Request, message: type[M]) -> M:
    return parse(await read_start(request), message)


def place_in_order(body: bytes) -> InOrder | None:
    """The model and number of a training request that may be invalid in every other way."""
    with suppress(ValidationError):
        return InOrder.model_validate_json(body)
    # Protobuf writers put fields 1 (the id, short enough for a one-byte length) and 2 (a varint) first.
    with suppress(IndexError, ValueError):
        end = 2 + body[1]
        if body[0] == 0x0A and body[end] == 0x10:
            digits = body[end + 1 : end + 6]
            length = [digit < 0x80 for digit in digits].index(True) + 1
            seq_id = sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits[:length]))
            return InOrder(model_id=body[2:end].decode(), seq_id=seq_id)
    return None


def reply(content: object, status: int = 200) -> Response:
    if isinstance(content, bytes):
        return Response(content, status, media_type="application/x-protobuf")
    # Unlike FastAPI's encoder this keeps NaN, which is how a client learns that training diverged.
    return Response(json.dumps(content), status, media_type="application/json")
