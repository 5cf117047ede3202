import base64
import json
import time
from datetime import datetime
from types import SimpleNamespace

import httpx
import numpy as np

from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.tinker.values import AdamParams, Datum, SamplingParams
from tests.tinker.fault_proxy import answer

LORA = LoraConfig(rank=4)
ADAM = AdamParams(learning_rate=1e-2, eps=1e-8)
GREEDY = SamplingParams(max_tokens=4, temperature=0.0)
PROMPT = [11, 12, 13]


def batch(seed=0, rows=2, length=6):
    sequences = np.random.default_rng(seed).integers(10, 400, (rows, length + 1), dtype=np.int32)
    weights = np.full(length, 1 / (rows * length), np.float32)
    return [Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": weights}) for tokens in sequences]


def logprobs(future):
    return np.concatenate([output["logprobs"] for output in future.result().outputs]).tolist()


def queue_steps(session, steps, first=0, rows=2):
    """Queues everything before waiting for anything, as the trainer does."""
    return [
        (session.forward_backward(batch(step, rows)), session.optim_step(ADAM)) for step in range(first, first + steps)
    ]


def train(session, steps, first=0, rows=2):
    return [(logprobs(loss), step.result().grad_norm) for loss, step in queue_steps(session, steps, first, rows)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def held_by(service):
    """Every checkpoint on a local service by path, with `size_bytes`, and `expires_at` in seconds since the epoch."""
    url, headers = f"{service.base_url}/api/v1/checkpoints?limit=1000000", {"X-API-Key": service.api_key}
    listed = httpx.get(url, headers=headers, timeout=60, trust_env=False).raise_for_status().json()["checkpoints"]
    return {
        each["tinker_path"]: SimpleNamespace(
            size_bytes=each["size_bytes"],
            expires_at=(expiry := each.get("expires_at")) and datetime.fromisoformat(expiry).timestamp(),
        )
        for each in listed
    }


class TokenGate:
    """Makes a proxy ask for JWTs, which the local service does not."""

    def __init__(self, proxy, api_key, lifetime=3600, clock=time, **flags):
        self.issued, self.revoked = [], set()
        self._api_key, self._lifetime, self._clock = api_key, lifetime, clock
        proxy.on("client/config", answer({"pjwt_auth_enabled": True, **flags}))
        proxy.on("auth/token", self.issue)
        proxy.on("", self._check)

    def issue(self, call):
        if call.headers["x-api-key"] != self._api_key:
            return answer({"detail": "bad key"}, 401)
        claims = {"iat": self._clock.time(), "exp": self._clock.time() + self._lifetime, "n": len(self.issued)}
        parts = [base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims, "signed")]
        self.issued.append(".".join(part.decode().rstrip("=") for part in parts))
        return answer({"jwt": self.issued[-1]})

    def _check(self, call):
        token = call.headers.get("x-api-key")
        if token in self.issued and token not in self.revoked:
            return call.deliver(self._api_key)
        return answer({"detail": f"bad token {token}"}, 401, {"www-authenticate": 'Bearer error="invalid_token"'})
