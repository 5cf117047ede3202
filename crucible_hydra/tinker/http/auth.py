"""The short-lived token that some servers want in place of the API key."""

import base64
import json
import logging
import math
import threading
import time
from collections.abc import Callable

RENEWAL_RETRY_S = 10.0

log = logging.getLogger(__name__)


class AccessTokens:
    """Renews the token in the background from half its life on, so a failing renewal holds up nothing until it ends."""

    def __init__(self, exchange: Callable[[], str]) -> None:
        self._exchange = exchange
        self._token = ""
        self._renew_at = self._spent_at = -math.inf
        self._exchanging = threading.Lock()

    def current(self, rejected: str | None = None) -> str:
        """However many threads bring one `rejected` token, it is replaced once."""
        if not self._is_usable(rejected):
            with self._exchanging:
                if not self._is_usable(rejected):
                    self._replace()
        elif time.time() >= self._renew_at and self._exchanging.acquire(blocking=False):
            threading.Thread(target=self._renew, name="tinker-token", daemon=True).start()
        return self._token

    def _is_usable(self, rejected: str | None) -> bool:
        return time.time() < self._spent_at and self._token != rejected

    def _replace(self) -> None:
        self._token = self._exchange()
        now, lifetime = time.time(), _lifetime(self._token)
        self._renew_at, self._spent_at = now + lifetime * 0.5, now + lifetime * 0.95

    def _renew(self) -> None:
        try:
            self._replace()
        except Exception as error:  # If it lasts, the request that finds the token spent reports it.
            log.debug("The token was not renewed: %s", error)
            self._renew_at = time.time() + RENEWAL_RETRY_S
        finally:
            self._exchanging.release()


def _lifetime(jwt: str) -> float:
    """Taken from the token's own two times, so that a wrong clock here does not matter."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
        return float(claims["exp"]) - float(claims.get("iat", time.time()))
    except (IndexError, KeyError, TypeError, ValueError):
        return math.inf  # It is then kept until the server rejects it.
