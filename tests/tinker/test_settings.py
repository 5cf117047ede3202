import json
import traceback

import pytest

from crucible_hydra.config.schema import ServiceConfig
from crucible_hydra.errors import CheckpointError, ConfigError
from crucible_hydra.tinker import client
from crucible_hydra.tinker.credentials import HOSTED_URL, default_base_url, find_api_key
from crucible_hydra.tinker.paths import TinkerPath, parse_path

URL = "http://127.0.0.1:9"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".tinker").mkdir()
    return tmp_path / ".tinker" / "credentials.json"


def test_the_environment_wins_over_a_key_that_the_sdk_stored(stored, monkeypatch):
    from tinker.lib.credentials import JsonCredentialStore, ManualKey

    with pytest.raises(ConfigError, match="Set TINKER_API_KEY"):
        find_api_key()
    store = JsonCredentialStore(stored)
    for name in ("a", "b"):
        store.add_key(name, ManualKey(key=f"tml-{name}", name=name))
    store.set_default("b")
    assert find_api_key() == "tml-b"
    monkeypatch.setenv("TINKER_API_KEY", "tml-env\n")
    assert find_api_key() == "tml-env"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"keys": {"a": {"key": "tml-secret"', "not a readable"),
        ('["tml-secret"]', "not a readable"),
        (json.dumps({"default": "a", "keys": {"a": "tml-secret"}}), "not a readable"),
        (json.dumps({"version": 2, "key": "tml-secret"}), "newer format"),
        (json.dumps({"default": None, "keys": {"a": {"key": "tml-secret"}}}), "No Tinker API key"),
    ],
)
def test_an_unusable_credentials_file_is_explained_without_being_quoted(stored, content, cause):
    stored.write_text(content)
    with pytest.raises(ConfigError, match=cause) as caught:
        find_api_key()
    assert "tml-secret" not in "".join(traceback.format_exception(caught.value))


def test_the_address_comes_from_the_environment_or_is_the_hosted_one(monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", f"{URL}/prefix/")
    assert default_base_url() == f"{URL}/prefix"
    monkeypatch.setenv("TINKER_BASE_URL", "")
    assert default_base_url() == HOSTED_URL


@pytest.mark.parametrize(
    ("url", "key", "settings", "cause"),
    [
        ("localhost:9", "tml-a", {}, "address must look like"),
        ("http://user:secret@127.0.0.1:9", "tml-a", {}, "address must look like"),
        ("http://127.0.0.1:x", "tml-a", {}, "address must look like"),
        (URL, "tml-secret\nx", {}, "Check TINKER_API_KEY"),
        (URL, "", {}, "Check TINKER_API_KEY"),
        (URL, "secret", {"client": "sdk"}, "start with tml-"),
        (URL, "tml-a", {"client": "sdk", "sdk_version": "1.0"}, "declares its own version"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_quoting_secrets(url, key, settings, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        client.open_client(url, key, ServiceConfig(**settings))
    assert "secret" not in str(caught.value)


def test_the_sdk_client_names_its_extra(monkeypatch):
    monkeypatch.setattr(client, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"crucible-hydra\[sdk\]"):
        client.open_client(URL, "tml-a", ServiceConfig(client="sdk"))


def test_a_hosted_path_keeps_the_colons_of_its_model_id():
    path = "tinker://0f3a:train:0/sampler_weights/final"
    assert parse_path(path, "sampler_weights") == TinkerPath("0f3a:train:0", "sampler_weights", "final")
    assert str(parse_path(path)) == path


@pytest.mark.parametrize(
    "path", ["", "m/weights/a", "tinker://m/a", "tinker://m/weights/a/b", "tinker://m/x/a", "tinker://../weights/a"]
)
def test_other_paths_are_refused(path):
    with pytest.raises(CheckpointError, match="not a Tinker checkpoint path"):
        parse_path(path)
