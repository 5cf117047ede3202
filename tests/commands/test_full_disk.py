"""Writes that fail, and state files that are damaged."""

import errno
import itertools
import json
import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from crucible_hydra.config.schema import Config, PriceConfig
from crucible_hydra.spending.budget import Budget, Ledger
from crucible_hydra.spending.prices import Usage
from crucible_hydra.sweep.journal import repair
from crucible_hydra.sweep.state import SweepState, stored_header
from crucible_hydra.tracking.runs import Tag
from tests.lab import command, reported

PRICES = ("model.price.train=1e6", "model.price.prefill=1e6", "model.price.sample=1e6")
RUN = ("trainer.max_steps=3", "eval.scorers=[exact_match]", "data.test=test.jsonl", *PRICES)
SWEEP = ("-m", "trainer.max_steps=1", "optimizer.learning_rate=1e-3,1e-2", *PRICES)
DAMAGE = {
    "torn": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "empty": lambda file: file.write_bytes(b""),
    "not text": lambda file: file.write_bytes(b"\xff\x00" * 40 + b"\n"),
    "gone": lambda file: file.unlink(),
}


class HalfWritten:
    def __init__(self, file, is_full):
        self._file, self._is_full = file, is_full

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def write(self, content):
        if not self._is_full():
            return self._file.write(content)
        self._file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")


@contextmanager
def full_disk(folder, first, last=float("inf")):
    """Those writes to the runs' and sweeps' folders take half their bytes and fail. Yields the count of writes."""
    real, writes = Path.open, itertools.count(1)

    def opening(path, mode="r", *rest, **options):
        file = real(path, mode, *rest, **options)
        ours = set(mode) & set("wa") and any(path.is_relative_to(folder / part) for part in ("runs", "sweeps"))
        return HalfWritten(file, lambda: first <= next(writes) <= last) if ours else file

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", opening)
        yield writes


def faults(lab, words, count):
    """The result of a clean attempt, and seeded faults from all parts of it: every other one lasts."""
    with full_disk(lab.outputs, float("inf")) as writes:
        clean = reported(*words)
    part, seeded = next(writes) / count, random.Random(15)
    firsts = [seeded.randint(int(place * part) + 1, int((place + 1) * part)) for place in range(count)]
    return clean, [(first, float("inf") if place % 2 else first) for place, first in enumerate(firsts)]


def check_runs(lab, count):
    clean, found = faults(lab, (*lab.base, *RUN), count)
    adapter, statuses = lab.adapter(clean["checkpoints"][0]["name"]), set()
    for fault in found:
        with full_disk(lab.outputs, *fault):
            printed = command(*lab.base, *RUN, "--json")
        run = lab.all_runs()[0]
        statuses.add(printed.status)
        assert printed.status == 0 or f"resume {run.id}" in printed.err, (fault, printed.err)
        result = reported("resume", run.id) if printed.status else json.loads(printed.out)
        assert command("sync").status == 0 and lab.run(run.id).status == "FINISHED", fault
        for name in ("steps", "mean_loss", "train_tokens", "baseline", "test"):
            assert result[name] == clean[name], (fault, name)
        assert result["cost_usd"] >= clean["cost_usd"] and lab.adapter(result["checkpoints"][0]["name"]) == adapter
        assert lab.history(run.id, "eval/loss") == lab.history(clean["run_id"], "eval/loss"), fault
        lab.assert_agreement(run.id)
    assert 1 in statuses


def check_sweeps(lab, count):
    clean, found = faults(lab, (*lab.base, *SWEEP), count)
    statuses = set()
    for number, fault in enumerate(found):
        words = (*lab.base, *SWEEP, f"sweep.name=s{number}", "--json")
        with full_disk(lab.outputs, *fault):
            printed = command(*words)
        statuses.add(printed.status)
        printed = command(*words) if printed.status else printed
        assert printed.status == 0, (fault, printed.err)
        report = json.loads(printed.out)
        for name in ("settings", "state", "value"):
            assert [trial[name] for trial in report["trials"]] == [trial[name] for trial in clean["trials"]], fault
        assert reported("best", "--sweep", f"s{number}")["name"] == report["checkpoint"]["name"]
    assert 1 in statuses


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take most of a tiny sweep's time."""
    for name in ("plot_curves", "plot_parameters"):
        monkeypatch.setattr(f"crucible_hydra.sweep.conclusion.{name}", lambda *_: b"plot")


@pytest.mark.parametrize("count", [3, pytest.param(10, marks=pytest.mark.peers)])
@pytest.mark.parametrize("check", [check_runs, check_sweeps])
def test_whichever_write_fails_the_work_resumes_to_the_clean_result(lab, check, count):
    check(lab, count)


def test_a_sweep_that_died_before_its_journal_began_leaves_no_second_parent(lab):
    words = (*lab.base, *SWEEP, "sweep.name=s", "sweep.trials=1")
    with full_disk(lab.outputs, 2):
        assert command(*words).status == 1 and len(lab.all_runs()) == 1
    assert reported(*words)["run_id"] == lab.all_runs()[-1].id
    assert sum(Tag.SWEEP_NAME in run.tags for run in lab.all_runs()) == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_or_journal_loses_nothing(tmp_path, damage):
    price = PriceConfig(train=1e6)
    Budget(price, Ledger(tmp_path), "run").charge(Usage(train=5))
    SweepState(tmp_path, Config()).begin({"parent_run_id": "p"})
    for name in ("spending.json", "journal.log"):
        DAMAGE[damage](tmp_path / name)
    assert Budget(price, Ledger(tmp_path), "run").spent == 5 and stored_header(tmp_path)["parent_run_id"] == "p"
    repair(tmp_path)
    assert SweepState(tmp_path, Config()).header["parent_run_id"] == "p"


def test_a_journal_that_release_one_wrote_on_after_half_a_line_opens(tmp_path):
    SweepState(tmp_path, Config()).begin({"parent_run_id": "p"})
    (tmp_path / "journal.copy.log").unlink()
    first, second = (tmp_path / "journal.log").read_bytes().splitlines(keepends=True)
    (tmp_path / "journal.log").write_bytes(first + second[:30] + second + second[:30])
    SweepState(tmp_path, Config()).begin(stored_header(tmp_path) | {"more": 1})
    assert stored_header(tmp_path) == {"format": 1, "parent_run_id": "p", "more": 1}


def test_with_no_ledger_left_a_sweep_takes_its_spending_from_mlflow(lab):
    words = (*lab.base, *SWEEP, "sweep.name=s", "data.test=test.jsonl")
    before = reported(*words)
    for file in lab.outputs.glob("sweeps/s/spending*.json"):
        file.write_text("")
    DAMAGE["empty"](lab.outputs / "sweeps/s/journal.log")
    assert reported(*words) == before and len(lab.all_runs()) == 3
    assert sum(run.metrics["cost/usd"] for run in lab.all_runs()) == pytest.approx(before["cost_usd"])
