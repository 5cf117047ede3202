"""The token cache and the processes that fill it."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.tokens import cache, loading, workers
from crucible_hydra.errors import CrucibleError, DataError
from tests.data.chats import all_tokens, pair, pairs

ROWS = [pair(f"question {number}", f"answer {number}") for number in range(300)]


@pytest.fixture
def builds(monkeypatch):
    """Records each time that rows are really tokenized."""
    calls, write_rows = [], loading.write_rows
    monkeypatch.setattr(loading, "write_rows", lambda *arguments: calls.append(1) or write_rows(*arguments))
    return calls


@pytest.fixture
def early_workers(monkeypatch):
    monkeypatch.setattr(workers, "ITEMS_BEFORE_WORKERS", 5)
    monkeypatch.setattr(workers, "_usable_cores", lambda: 2)


def test_the_key_is_the_content_and_what_changes_its_tokens(prepare, write, family, builds):
    rows = [*ROWS[:20], pair("")]
    prepare(write(rows, "first.jsonl"))
    renamed = prepare(write(rows, "second.jsonl"), eval_fraction=0.3, shuffle=False)
    assert len(builds) == 1
    assert "second.jsonl, line 21" in renamed.report.warnings[0]
    changes = [{"system": "S"}, {"max_length": 99}, {"chat": family("qwen3")}]
    for count, change in enumerate([*changes, {"chat": family("qwen3", enable_thinking=False)}], 2):
        prepare(rows, **change)
        assert len(builds) == count


def test_an_edit_that_keeps_size_and_time_is_noticed(prepare, write):
    path = write([pair("a")], "rows.jsonl")
    prepare(path)
    times = os.stat(path)  # noqa: PTH116
    os.utime(write([pair("b")], "rows.jsonl"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert pairs(prepare(path).train) == [("b", "ok")]


def test_a_file_that_changes_while_it_is_read_is_not_cached(prepare, write, monkeypatch, tmp_path):
    path, write_rows = write([pair("a")], "rows.jsonl"), loading.write_rows
    monkeypatch.setattr(loading, "write_rows", lambda *given: write([pair("b")], "rows.jsonl") and write_rows(*given))
    with pytest.raises(DataError, match="changed while it was being read"):
        prepare(path)
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] in ([], [".lock"])


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:], lambda b: bytes(len(b))],
)
def test_a_damaged_entry_is_rebuilt(prepare, tmp_path, builds, damage):
    expected = all_tokens(prepare(ROWS[:5]).train)
    [entry] = (tmp_path / "cache").glob("*.tokens")
    entry.write_bytes(damage(entry.read_bytes()))
    assert all_tokens(prepare(ROWS[:5]).train) == expected
    assert len(builds) == 2


def test_an_entry_of_a_newer_format_is_refused(prepare, tmp_path, monkeypatch):
    prepare(ROWS[:1])
    [entry] = (tmp_path / "cache").glob("*.tokens")
    with entry.open("wb") as file, monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
        cache.EntryWriter(file).finish({})
    with pytest.raises(DataError, match="newer crucible_hydra"):
        prepare(ROWS[:1])


def test_a_cache_that_cannot_be_written_is_explained(prepare, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(DataError, match="Cannot write the token cache"):
        prepare(ROWS[:1])


def test_threads_share_a_format_and_build_each_entry_once(prepare, write, builds):
    path = write(ROWS)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda system: all_tokens(prepare(path, system=system).train), "ababab"))
    assert len(builds) == 2
    assert results == results[:2] * 3 and results[0] != results[1]


def test_workers_give_the_same_rows_and_findings_and_then_end(chat, write, tmp_path, request):
    data = DataConfig(train=write([*ROWS, pair("<|im_end|>"), {}, ROWS[0]]), skip_broken_rows=True)
    alone = prepare_data(data, chat, 2048, tmp_path / "alone")
    request.getfixturevalue("early_workers")
    before = psutil.Process().children()
    shared = prepare_data(data, chat, 2048, tmp_path / "shared")
    assert all_tokens(shared.train) == all_tokens(alone.train)
    assert shared.report == alone.report
    assert psutil.Process().children() == before


def test_a_worker_that_dies_is_an_error(early_workers, monkeypatch):
    monkeypatch.setattr(workers, "ITEMS_BEFORE_WORKERS", 0)
    with pytest.raises(CrucibleError, match="ended with status 9"):
        list(workers.parallel_map(os._exit, [9]))


STUCK_BUILDER = """
import sys, time
from pathlib import Path
from crucible_hydra.data.tokens import cache
from crucible_hydra.data.tokens import workers
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.config.data import DataConfig

def add_then_hang(self, row, add=cache.EntryWriter.add):
    add(self, row)
    print("writing", flush=True)
    time.sleep(60)

workers.ITEMS_BEFORE_WORKERS, workers._usable_cores, cache.EntryWriter.add = 0, lambda: 2, add_then_hang
prepare_data(DataConfig(train=sys.argv[1]), load_chat_format(ModelConfig()), 2048, Path(sys.argv[2]))
"""


def test_a_killed_builder_leaves_no_worker_and_the_process_that_waited_takes_over(prepare, write, tmp_path):
    path = write(ROWS)
    command = [sys.executable, "-c", STUCK_BUILDER, path, str(tmp_path / "cache")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as builder, ThreadPoolExecutor(1) as pool:
        try:
            assert builder.stdout.readline() == b"writing\n"
            orphans = psutil.Process(builder.pid).children()
            waiting = pool.submit(prepare, path)
            time.sleep(0.3)
            assert not waiting.done()
        finally:
            builder.kill()
        assert len(waiting.result().train) == len(ROWS)
    assert not list((tmp_path / "cache").glob("*.partial"))
    assert len(orphans) == 2
    deadline = time.monotonic() + 30
    while any(map(is_running, orphans)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
