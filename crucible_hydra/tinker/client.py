"""Opens the client that the config asks for."""

from importlib.util import find_spec

import httpx

from crucible_hydra.config.schema import ServiceConfig
from crucible_hydra.errors import ConfigError
from crucible_hydra.events import EventStream
from crucible_hydra.tinker.credentials import fits_a_header
from crucible_hydra.tinker.http.client import HttpClient
from crucible_hydra.tinker.interface import Client
from crucible_hydra.tinker.retries import Waits

__all__ = ["Client", "open_client", "require_client"]

_DEFAULT_SERVICE = ServiceConfig()


def open_client(
    base_url: str, api_key: str, service: ServiceConfig = _DEFAULT_SERVICE, events: EventStream | None = None
) -> Client:
    """Nothing is sent until the client is first used."""
    base_url = _checked_url(base_url)
    require_client(service)
    if not fits_a_header(api_key):
        raise ConfigError("The API key is empty, or holds a space or a character outside ASCII. Check TINKER_API_KEY.")
    waits = Waits(service.stall_timeout_s, events)
    if service.client == "http":
        return HttpClient(base_url, api_key, service.sdk_version, waits)
    from crucible_hydra.tinker.sdk_client import SdkClient

    return SdkClient(base_url, api_key, waits)


def require_client(service: ServiceConfig) -> None:
    if service.client == "sdk" and find_spec("tinker") is None:
        raise ConfigError("service.client=sdk needs the official SDK. Run: pip install 'crucible-hydra[sdk]'")
    if service.client == "sdk" and service.sdk_version is not None:
        raise ConfigError(
            "The official SDK declares its own version. Remove service.sdk_version or service.client=sdk."
        )


def _checked_url(base_url: str) -> str:
    try:
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query or url.fragment):
            return base_url.rstrip("/")
    except httpx.InvalidURL:
        pass
    # The address stays out of the message, since a password or a query may be what is wrong with it.
    raise ConfigError(
        "The service's address must look like https://HOST[:PORT][/PATH]. Check service.base_url and TINKER_BASE_URL."
    )
