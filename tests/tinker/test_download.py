import io
import json
import tarfile
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from crucible_hydra.errors import CheckpointError, CheckpointNotFoundError
from crucible_hydra.tinker import download
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.http.skyrl import unpack_archive
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import CheckpointPaths
from tests.tinker.fault_proxy import Call, Reply, answer
from tests.tinker.helpers import LORA, queue_steps

CONFIG, WEIGHTS = ADAPTER_FILES


@pytest.fixture(scope="module")
def saved(service, tiny_model):
    with open_client(service.base_url, service.api_key) as client, Session(client, tiny_model, LORA) as session:
        queue_steps(session, 1)
        return session.save_checkpoint("trained").result()


def assert_export_removed(client, proxy):
    model_id = proxy.seen("save_weights_external")[-1].json["model_id"]
    assert client.checkpoint_sizes(model_id) == {}


def test_the_adapter_arrives_with_progress_and_without_the_key(either_client, proxy, saved, tiny_model, tmp_path):
    progress = []
    fetch_adapter(either_client, tiny_model, saved, tmp_path, lambda *figures: progress.append(figures))
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert sorted(file.name for file in tmp_path.iterdir()) == [CONFIG, WEIGHTS]
    assert json.loads((tmp_path / CONFIG).read_text())["r"] == 4
    assert all(tensor.any() for tensor in load_file(tmp_path / WEIGHTS).values())
    assert progress == sorted(progress)
    assert progress[-1] == (size, size)
    assert ["x-api-key" in call.headers for name in ADAPTER_FILES for call in proxy.seen(name)] == [False, False]
    assert proxy.seen("save_weights_external")[0].json["ttl_seconds"] == 3600
    assert_export_removed(either_client, proxy)


@pytest.fixture(scope="module")
def weights(service, saved, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with open_client(service.base_url, service.api_key) as client:
        fetch_adapter(client, tiny_model, saved, folder)
    return (folder / WEIGHTS).read_bytes()


def cut_off(call):
    return replace(call.deliver(), cut_after=1000)


def ranges(proxy):
    return [call.headers.get("range") for call in proxy.seen(WEIGHTS)]


def test_a_cut_off_or_expired_download_continues_at_a_fresh_address(
    either_client, proxy, saved, tiny_model, weights, tmp_path
):
    proxy.on(WEIGHTS, cut_off, times=1)
    proxy.on(WEIGHTS, Reply(403, b"expired"), times=1)
    proxy.on(WEIGHTS, Reply(503), times=1)
    fetch_adapter(either_client, tiny_model, saved, tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == weights
    assert ranges(proxy) == [None, *["bytes=1000-"] * 3]
    assert proxy.seen(WEIGHTS)[-1].reply.body == weights[1000:]
    assert len(proxy.seen("external_weights_urls")) == 5
    assert [call.json["ttl_seconds"] for call in proxy.seen("/ttl")] == [3600] * 4


def test_patience_lasts_while_bytes_arrive(client, proxy, saved, tiny_model, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "PATIENCE_S", 0)
    proxy.on(WEIGHTS, cut_off, times=3)
    fetch_adapter(client, tiny_model, saved, tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == weights


def without(header):
    return lambda call: replace(call, headers={k: v for k, v in call.headers.items() if k != header}).deliver()


def with_etag(etag, **changes):
    def change(call):
        reply = call.deliver()
        return replace(reply, headers=reply.headers | {"etag": etag}, **changes)

    return change


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (cut_off, without("range")),
        (with_etag('"older"', body=b"x" * 2000, cut_after=1000), Call.deliver),
        (with_etag('"older"', body=b"x" * 2000, cut_after=1000), without("if-range")),
        (with_etag("", body=b"x" * 2000, cut_after=1000), Call.deliver),
        (cut_off, Reply(416)),
    ],
    ids=["no ranges", "file changed", "file changed and If-Range ignored", "no ETag", "range refused"],
)
def test_a_part_that_cannot_be_continued_is_replaced(
    client, proxy, saved, tiny_model, weights, tmp_path, first, second
):
    proxy.on(WEIGHTS, first, times=1)
    proxy.on(WEIGHTS, second, times=1)
    fetch_adapter(client, tiny_model, saved, tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == weights


@pytest.mark.parametrize("export_expires", [False, True])
def test_an_interrupted_download_is_continued_by_the_next(
    client, proxy, saved, tiny_model, weights, tmp_path, export_expires
):
    def interrupt(done, total):
        raise KeyboardInterrupt

    proxy.on(WEIGHTS, cut_off, times=1)
    with pytest.raises(KeyboardInterrupt):
        fetch_adapter(client, tiny_model, saved, tmp_path, interrupt)
    assert not any(b"signature" in file.read_bytes() for file in tmp_path.rglob("*.json"))
    if export_expires:
        [export] = client.checkpoint_sizes(proxy.seen("save_weights_external")[0].json["model_id"])
        client.delete_checkpoint(export)

    fetch_adapter(client, tiny_model, saved, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == [CONFIG, WEIGHTS]
    assert (tmp_path / WEIGHTS).read_bytes() == weights
    assert len(proxy.seen("save_weights_external")) == 1 + export_expires
    assert export_expires or proxy.seen(WEIGHTS)[-1].reply.body == weights[1000:]
    assert_export_removed(client, proxy)


def offering(**changes):
    def change(call):
        urls = call.deliver().json["urls"] | changes
        return answer({"urls": {name: url for name, url in urls.items() if url is not None}})

    return change


@pytest.mark.parametrize(
    ("route", "reply", "cause"),
    [
        *[("_urls", offering(**{name: "x"}), "outside") for name in ("../up", "/abs", "a/../../up", "..\\up", "C:x")],
        ("_urls", offering(**{WEIGHTS: None}), "lacks adapter_model"),
        ("_urls", offering(**{WEIGHTS: "not-an-address"}), "unusable address"),
        (WEIGHTS, Reply(404), "HTTP 404"),
        (WEIGHTS, Reply(200, b"<html>", {"content-type": "text/html"}), "HTML page"),
    ],
)
def test_a_failed_download_leaves_nothing_here_or_there(
    client, proxy, saved, tiny_model, tmp_path, route, reply, cause
):
    proxy.on(route, reply)
    (folder := tmp_path / "adapter").mkdir()
    with pytest.raises(CheckpointError, match=cause):
        fetch_adapter(client, tiny_model, saved, folder)
    assert list(tmp_path.rglob("*")) == [folder]
    assert_export_removed(client, proxy)


def test_a_checkpoint_that_is_gone_says_so(client, saved, tiny_model, tmp_path):
    gone = CheckpointPaths(saved.state_path + "x", saved.sampler_path + "x")
    with pytest.raises(CheckpointNotFoundError):
        fetch_adapter(client, tiny_model, gone, tmp_path)


def unpack(tmp_path, members, keep=None):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name, kind in members.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, "elsewhere", 4 * (kind == tarfile.REGTYPE)
            tar.addfile(member, io.BytesIO(b"data"))
    (tmp_path / "a.tar.gz").write_bytes((tmp_path / "a.tar.gz").read_bytes()[:keep])
    (folder := tmp_path / "out").mkdir()
    unpack_archive(tmp_path / "a.tar.gz", ADAPTER_FILES, folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_archive_gives_only_the_wanted_plain_files(tmp_path):
    members = {f"./{CONFIG}": tarfile.REGTYPE, WEIGHTS: tarfile.SYMTYPE, "other": tarfile.REGTYPE}
    assert unpack(tmp_path, members) == {CONFIG: b"data"}


@pytest.mark.parametrize(("name", "keep", "cause"), [("../up", None, "outside"), (CONFIG, 60, "damaged")])
def test_an_unsafe_or_damaged_archive_is_refused(tmp_path, name, keep, cause):
    with pytest.raises(CheckpointError, match=cause):
        unpack(tmp_path, {name: tarfile.REGTYPE}, keep)
