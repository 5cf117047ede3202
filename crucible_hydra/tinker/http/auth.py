"""The short-lived token that some servers want in place of the API key."""

import base64
import json
import math
import re
import threading
import time
from collections.abc import Callable


class Tokens:
    def __init__(self, exchange: Callable[[], str]) -> None:
        self._exchange = exchange
        self._token = ""
        self._renew_at = -math.inf
        self._lock = threading.Lock()

    def current(self, rejected: str | None = None) -> str:
        """A token that is under half its life old. However many threads bring one `rejected`, it is replaced once."""
        with self._lock:
            if self._token == rejected or time.time() >= self._renew_at:
                self._token = self._exchange()
                self._renew_at = time.time() + _lifetime(self._token) / 2
            return self._token


def fits_a_header(credential: str) -> bool:
    """An HTTP library would refuse anything else, with an error that quotes it."""
    return re.fullmatch(r"[!-~]+", credential) is not None


def _lifetime(jwt: str) -> float:
    """Taken from the token's own two times, so that a wrong clock here does not matter."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
        return float(claims["exp"]) - float(claims.get("iat", time.time()))
    except (IndexError, KeyError, TypeError, ValueError):
        return math.inf  # It is then kept until the server rejects it.
