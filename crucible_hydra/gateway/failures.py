"""Errors in OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from crucible_hydra.errors import BudgetError, RefusedError, ServiceError
from crucible_hydra.tinker.failures import is_refusal


class TooLongError(RefusedError):
    """Agent frameworks shorten their history when they see this error's code."""


_CODES = {TooLongError: "context_length_exceeded", BudgetError: "insufficient_quota"}


def error_response(_: Request, error: Exception) -> Response:
    # Clients repeat a request after a 5xx, but our own client has already retried whatever may pass.
    return json_response(error_body(error), _status(error), {"x-should-retry": "false"})


def error_body(error: Exception) -> dict[str, Any]:
    kind = "server_error" if _status(error) >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "code": _CODES.get(type(error))}}


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _status(error: Exception) -> int:
    if isinstance(error, RefusedError):
        return error.status
    if isinstance(error, BudgetError):
        return 402
    return 502 if isinstance(error, ServiceError) and not is_refusal(error) else 400
