"""A proxy for a real service that records every request and can spoil the ones that a test picks."""

import http.client
import json
import random
import socket
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

DROP = None
"""As a reply: close the connection without a word."""


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None

    @property
    def json(self):
        return json.loads(self.body)


def answer(body, status=200, headers=None):
    return Reply(status, json.dumps(body).encode(), {"content-type": "application/json", **(headers or {})})


@dataclass
class Call:
    method: str
    path: str
    headers: dict
    body: bytes
    target: str
    client_port: int
    reply: Reply | None = None
    time: float = field(default_factory=time.monotonic)

    @property
    def route(self):
        return self.path.removeprefix("/api/v1/")

    @property
    def json(self):
        return json.loads(self.body)

    def matches(self, part):
        return part in self.route and (part, self.route) != ("retrieve_future", "retrieve_futures")

    def deliver(self, api_key=None):
        """Passes the request on and gives the service's reply."""
        headers = self.headers | ({"x-api-key": api_key} if api_key else {})
        with closing(http.client.HTTPConnection(urlsplit(self.target).netloc, timeout=120)) as connection:
            connection.request(self.method, self.path, self.body or None, headers)
            response = connection.getresponse()
            return Reply(response.status, response.read(), {k.lower(): v for k, v in response.getheaders()})


class Proxy:
    """A context manager with a `base_url`. `calls` holds what came, in order."""

    def __init__(self, target):
        self.target = target
        self.calls = []
        self.connections = set()
        self._rules = []
        self._lock = threading.Lock()

    def on(self, route, reply, times=None, skip=0):
        """Answers requests whose route holds `route` with `reply`, or with what it returns for the call."""
        self._rules.append({"route": route, "reply": reply, "times": times, "skip": skip})

    def seen(self, route):
        return [call for call in self.calls if call.matches(route)]

    def handle(self, call):
        reply = self._pick(call)
        return reply(call) if callable(reply) else reply

    def _pick(self, call):
        with self._lock:
            for rule in self._rules:
                if not call.matches(rule["route"]) or rule["times"] == 0:
                    continue
                if rule["skip"]:
                    rule["skip"] -= 1
                    continue
                rule["times"] = rule["times"] and rule["times"] - 1
                return rule["reply"]
        return Call.deliver

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy, self._server.connections = self, self.connections
        self.base_url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def drop_after_delivery(call):
    call.deliver()
    return DROP


def with_flags(**flags):
    """For `client/config`: the service's own answer, with some flags changed."""
    return lambda call: answer(call.deliver().json | flags)


class Clock:
    """Stands in for a module's `time`, so that minutes pass at no cost."""

    def __init__(self):
        self.skipped = 0.0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def time(self):
        return time.time() + self.skipped

    def for_five_minutes(self, reply, then=Call.deliver):
        """Gives `reply`, each time 20 s later, until five minutes have passed."""
        ends = self.skipped + 300

        def fail(call):
            if self.skipped > ends:
                return then(call)
            self.skipped += 20
            return reply

        return fail


def _delay(call):
    time.sleep(0.05)
    return call.deliver()


FAULTS = {
    "dropped before delivery": DROP,
    "dropped after delivery": drop_after_delivery,
    "429": answer({"detail": "slow down"}, 429, {"retry-after-ms": "5"}),
    "500": answer({"detail": "internal error"}, 500),
    "503": answer({"detail": "unavailable"}, 503, {"retry-after-ms": "5"}),
    "delayed": _delay,
}


class FaultProxy(Proxy):
    """Spoils a share of all requests. The seed fixes the fate of each route's nth request, whatever the threads do."""

    def __init__(self, target, seed, rate=0.2):
        super().__init__(target)
        self.faults = Counter()
        self._seed, self._rate = seed, rate
        self._counts = Counter()

    def _pick(self, call):
        kind = f"{call.method} {call.route.split('/')[0]}"
        with self._lock:
            self._counts[kind] += 1
            chance = random.Random(f"{self._seed} {kind} {self._counts[kind]}")
            if chance.random() < self._rate:
                name = chance.choice(list(FAULTS))
                self.faults[name] += 1
                return FAULTS[name]
        return super()._pick(call)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError, http.client.HTTPException):  # Either side may hang up at any time.
            super().handle()
        self.server.connections.discard(self.connection)

    def _relay(self):
        proxy = self.server.proxy
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.command, self.path, headers, self._read_body(headers), proxy.target, self.client_address[1])
        proxy.calls.append(call)
        call.reply = reply = proxy.handle(call)
        self.close_connection = reply is DROP or reply.cut_after is not None
        if reply is DROP:
            return
        self.send_response_only(reply.status)
        for name, value in {**reply.headers, "content-length": len(reply.body)}.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body[: reply.cut_after])

    def _read_body(self, headers):
        if headers.pop("transfer-encoding", None) != "chunked":
            return self.rfile.read(int(headers.get("content-length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    do_GET = do_POST = do_PUT = do_DELETE = _relay
