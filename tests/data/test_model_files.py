"""Fetching a model's files from a mirror of the hub on loopback, into a cache that is empty, full or half-filled."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import ConfigError

COMMIT = "a" * 40
TOKENIZER = Tokenizer(models.WordLevel({"?": 0, "<end>": 1, "<also>": 2}, "?"))
TOKENIZER.add_special_tokens(["<end>", "<also>"])
FILES = {
    "config.json": "{}",
    "generation_config.json": '{"eos_token_id": [1, 2]}',
    "tokenizer_config.json": '{"eos_token": "<end>"}',
    "tokenizer.json": TOKENIZER.to_str(),
    "chat_template.jinja": "{% for message in messages %}{{ message.content }}<end>{% endfor %}",
    "model.safetensors": "weights",
}


class Mirror(BaseHTTPRequestHandler):
    """Answers a missing file with a plain 404, without the headers by which the hub says what is missing."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0]
        status, headers, body = 200, {}, FILES.get(path.rpartition("/")[2])
        if "/gated" in path or "/unknown" in path:
            status, error = (403, "GatedRepo") if "/gated" in path else (404, "RepoNotFound")
            headers, body = {"X-Error-Code": error}, ""
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(t.encode()), "oid": sha1(t)} for n, t in FILES.items()]
            body = json.dumps(entries)
        elif path.startswith("/api/models/org/model"):
            body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
        elif body is None:
            status, body = 404, ""
        else:
            headers = {"X-Repo-Commit": COMMIT, "ETag": sha1(body)}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body.encode())}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body.encode()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.repository = [], tmp_path / "hub" / "models--org--model"
        server.snapshot = server.repository / "snapshots" / COMMIT
        # The library has read HF_ENDPOINT and the like into these.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        urls = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", urls)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    for name, text in FILES.items():
        (tmp_path / "model" / name).write_text(text)
    return str(tmp_path / "model")


def load(name="org/model", **settings):
    chat = load_chat_format(ModelConfig(name=name, **settings))
    assert chat.stop_tokens == (1, 2) and not chat.is_plain
    return chat.fingerprint


def forget_the_listing(hub):
    """Leaves the cache as fetching its files one by one from the hub does."""
    shutil.rmtree(hub.repository / "trees")
    absent = hub.repository / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "special_tokens_map.json").touch()


def test_an_empty_cache_is_filled_without_the_weights(hub, folder):
    assert load() == load(folder)
    assert {file.name for file in hub.snapshot.iterdir()} == FILES.keys() - {"model.safetensors"}


@pytest.mark.parametrize("listed", [True, False])
def test_a_full_cache_needs_no_hub(hub, listed):
    first = load()
    if not listed:
        forget_the_listing(hub)
    hub.requests.clear()
    assert load() == first
    assert not hub.requests


def test_a_full_cache_that_cannot_prove_it_works_offline(hub, monkeypatch):
    first = load()
    shutil.rmtree(hub.repository / "trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load() == first


@pytest.mark.parametrize(
    ("lost", "listed"),
    [("generation_config.json", True), ("generation_config.json", False), ("chat_template.jinja", True)],
)
def test_a_half_filled_cache_is_refused_offline_and_completed_online(hub, monkeypatch, lost, listed):
    first = load()
    (hub.snapshot / lost).unlink()
    if not listed:
        forget_the_listing(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=f"not wholly cached.*{lost}"):
        load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load() == first


def test_a_hosted_variant_or_another_source_gives_the_tokenizer(hub, folder):
    assert load("org/model:peft:262144") == load("org/gated", tokenizer="org/model") == load("x", tokenizer=folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "org/gated"}, "model.name: .* is gated.*HF_TOKEN.*model.tokenizer"),
        ({"name": "org/unknown"}, "model.name: .* neither a folder nor a model"),
        ({"name": "./no/such folder"}, "model.name: .* neither a folder nor a model"),
        ({"tokenizer": "org/unknown"}, "model.tokenizer: .* neither a folder nor a model"),
    ],
)
def test_a_refusal_is_explained(hub, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(**settings)
