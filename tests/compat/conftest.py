"""Release 1's own code, taken from git, makes everything that these tests compare with."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.compat.wire import requests_of
from tests.lab import rows, write_rows
from tests.tinker.fault_proxy import Proxy

RELEASE_ONE = "1348a8ef4a175b2f1121ea42f255a3c3eb3d33ab"
REPOSITORY = Path(__file__).resolve().parents[2]
SHARED_DATA = REPOSITORY.parent / "shared" / "data"

OWN_ROWS = (
    *("data.train=train.jsonl", "data.eval=eval.jsonl", "eval.every=2", "eval.max_tokens=3"),
    *("model.price.train=1e3", "model.price.prefill=1e3", "model.price.sample=1e3"),
)
RUN = (
    *(*OWN_ROWS, "data.test=test.jsonl", "data.system=Name it.", "eval.scorers=[exact_match]", "trainer.epochs=2"),
    *("optimizer.schedule=cosine", "optimizer.warmup_steps=2", "optimizer.grad_clip_norm=1", "seed=3"),
)
QUESTIONS = (
    *("best --run {run}", "checkpoints list --run {run}", "checkpoints show {run}", "runs --run {run}"),
    *("summary {run}", "checkpoints prune --keep 0 --dry-run --run {run}"),
    # These add to a run's record, so they go to another one.
    *("evaluate {trial}", "compare base {trial}", "sample {trial} Which? --temperature 0 --max-tokens 4"),
)
# The preference files are left out: release 1 trained on their other columns, which is refused now.
SHARED_FILES = {
    "alpaca_instruction_data.json": (),
    "banking6_train.jsonl": (),
    "banking6_test.jsonl": (),
    "banking77_test.csv": ("data.prompt_field=text", "data.completion_field=category"),
    "gsm8k_train.jsonl": (),
    "gsm8k_test.jsonl": (),
    "messages_tinker_cookbook.jsonl": (),
    "messages_toolcalls_stock.jsonl": (f"model.chat_template={Path(__file__).with_name('tools.jinja')}",),
    "sharegpt_fastchat_dummy.json": ("data.eval_fraction=0.1",),
}


@dataclass
class ReleaseOne:
    folder: Path
    orders: dict
    seen: dict
    requests: dict
    proxies: dict
    unsent: dict
    """The bytes that each run's outbox had yet to deliver."""


def _orders(model, proxies):
    base = ("service=tinker", f"model.name={model}", "lora.rank=2", "trainer.batch_size=4")
    files = {
        name: (*base, f"data.train={SHARED_DATA / name}", "data.eval_fraction=0.02", *fields)
        for name, fields in SHARED_FILES.items()
        if SHARED_DATA.is_dir()
    }
    recorded = {name: (*words, "trainer.max_steps=2", "checkpoint.every=1") for name, words in files.items()}
    recorded["own rows"] = (*base, *RUN)
    return {
        "run": (*base, *RUN, "optimizer.learning_rate=1e-2"),
        "sweep": ("-m", *base, *OWN_ROWS, "optimizer.learning_rate=1e-4,1e-3,1e-2"),
        "questions": QUESTIONS,
        "plans": files | {"own rows": recorded["own rows"]},
        "recorded": {name: (*words, f"service.base_url={proxies[name].base_url}") for name, words in recorded.items()},
    }


def _unpack(folder):
    if subprocess.run(["git", "cat-file", "-e", RELEASE_ONE], cwd=REPOSITORY, capture_output=True).returncode:
        pytest.skip(f"release 1's commit {RELEASE_ONE[:7]} is not in this clone; `git fetch --unshallow` gets it")
    archive = subprocess.check_output(["git", "archive", RELEASE_ONE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def _unsent(outbox):
    cursor = outbox.with_suffix(".cursor")
    return outbox.stat().st_size - (int(cursor.read_text()) if cursor.exists() else 0)


@pytest.fixture(scope="session")
def stored_by_release_one(tmp_path_factory, service, tiny_model):
    code, folder = _unpack(tmp_path_factory.mktemp("release-one")), tmp_path_factory.mktemp("user")
    for name, found in {"train": rows(0, 22), "eval": rows(100, 8), "test": rows(200, 4)}.items():
        write_rows(folder / f"{name}.jsonl", found)
    with ExitStack() as stack:
        proxies = {name: stack.enter_context(Proxy(service.base_url)) for name in ("own rows", *SHARED_FILES)}
        orders = _orders(tiny_model, proxies)
        (folder / "orders.json").write_text(json.dumps(orders))
        variables = {"PYTHONPATH": str(code), "TINKER_BASE_URL": service.base_url, "TINKER_API_KEY": service.api_key}
        argv = [sys.executable, Path(__file__).with_name("release_one.py"), "orders.json", "seen.json"]
        child = subprocess.run(argv, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        assert child.returncode == -signal.SIGKILL, child.stderr
        seen = json.loads((folder / "seen.json").read_text())
        assert Path(seen["package"]).is_relative_to(code)
        requests = {name: requests_of(proxies[name].calls) for name in orders["recorded"]}
        unsent = {file.parent.name: _unsent(file) for file in folder.glob("outputs/runs/*/outbox.jsonl")}
        yield ReleaseOne(folder, orders, seen, requests, proxies, unsent)


@pytest.fixture
def old(stored_by_release_one, service, monkeypatch):
    """In the folder where release 1 ran."""
    monkeypatch.chdir(stored_by_release_one.folder)
    monkeypatch.setenv("TINKER_BASE_URL", service.base_url)
    monkeypatch.setenv("TINKER_API_KEY", service.api_key)
    return stored_by_release_one
