"""Turns what a server said into an error that names the cause and the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from crucible_hydra.errors import AuthenticationError, CheckpointNotFoundError, ServiceError

_LONGEST_QUOTE = 500
_KEY = re.compile(r"\btml-[\w-]{8,}")
_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")
_VERSION_REFUSAL = re.compile(r"(?=.*\bversion)(?=.*(no longer supported|not supported|unsupported|upgrade))", re.I)


class StatusError(ServiceError):
    """The service answered with an HTTP error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class RequestFailedError(ServiceError):
    """The service ran a request, and it failed."""


class ResultLostError(ServiceError):
    """The service no longer knows whether a request ran."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message or "The service lost a request's result. Resume the run from its latest checkpoint.")


def is_refusal(error: BaseException) -> bool:
    """Whether the service turned down one request, and may take the next."""
    return isinstance(error, RequestFailedError) or (isinstance(error, StatusError) and error.status in (400, 413, 422))


def quote(text: object, api_key: str) -> str:
    """A server's words as one short line, with control characters escaped and any echoed credential taken out."""
    # A key of a few letters is a placeholder for an open server, and hiding it would garble the words.
    hidden = str(text).replace(api_key, "[API key]") if len(api_key) > 4 else str(text)
    line = " ".join(_KEY.sub("[API key]", _JWT.sub("[token]", hidden)).split())
    printable = "".join(each if each.isprintable() else repr(each)[1:-1] for each in line[:_LONGEST_QUOTE])
    return printable + ("..." if len(line) > _LONGEST_QUOTE else "")


def is_html(response: httpx.Response) -> bool:
    start = response.content[:100].lstrip().lower()
    return "text/html" in response.headers.get("content-type", "") or start.startswith((b"<!doctype html", b"<html"))


def describe(response: httpx.Response, api_key: str) -> str:
    status = f"HTTP {response.status_code}"
    if is_html(response):
        title = re.search(r"<title[^>]*>([^<]*)", response.text, re.I)
        named = f' titled "{quote(title[1], api_key)}"' if title else ""
        return f"{status} with an HTML page{named}, so a proxy or a web site answered in the service's place"
    detail: Any = response.text
    with suppress(ValueError):
        detail = _detail(response.json())
    return f"{status}: {quote(detail, api_key)}" if detail else status


def _detail(body: Any) -> Any:
    if isinstance(body, list):
        return "; ".join(str(_detail(item)) for item in body)
    if isinstance(body, dict) and isinstance(body.get("loc"), list):
        return f"{'.'.join(map(str, body['loc']))}: {body.get('msg')}"
    if isinstance(body, dict):
        return next((_detail(body[key]) for key in ("detail", "error", "message") if body.get(key)), body)
    return body


def refusal(response: httpx.Response, base_url: str, api_key: str) -> ServiceError:
    status, said = response.status_code, describe(response, api_key).rstrip(".")
    route = response.request.url.path.rpartition("/api/v1/")[2]
    if is_html(response) and not 300 <= status < 400:
        return ServiceError(f"{base_url} answered {route} with {said}. Check service.base_url and your proxy.")
    if status in (401, 403):
        return AuthenticationError(
            f"{base_url} rejected the API key ({said}). Set TINKER_API_KEY to a valid key with access to {route}."
        )
    message = f"{base_url} refused {route} ({said})."
    if 300 <= status < 400:
        message = (
            f"{base_url} redirected {route} (HTTP {status}), and the API key is never sent on to another address. "
            "Set service.base_url to the service's final address."
        )
    elif status in (400, 426) and _VERSION_REFUSAL.match(said):
        message += (
            " Use service.client=sdk with the newest SDK (`pip install --upgrade tinker`),"
            " or declare a newer version with service.sdk_version."
        )
    elif status == 404 and route == "client/config":
        message += " Check that service.base_url is a Tinker service's address, without /api/v1."
    return StatusError(message, status)


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except StatusError as error:
        if error.status not in statuses:
            raise


@contextmanager
def looking_for(path: str | None) -> Iterator[None]:
    """Reads a 404 as the absence of this checkpoint."""
    try:
        yield
    except StatusError as error:
        if error.status != 404 or path is None:
            raise
        raise not_found(path) from error


def not_found(path: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"The service has no checkpoint {path}. It may have expired or been deleted; see `checkpoints list`."
    )
