"""Queries on large SQLite stores: the best of 10,000 checkpoints, and whole commands on up to 2,000 runs.

python -m benchmarks.best_query

Our `best` also finds the experiment and its metric, checks that the winner is live, and leaves out unlike runs.
"""

import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import closing
from functools import partial
from uuid import uuid4

from crucible_hydra import Checkpoint, Config, open_checkpoints
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store

RUNS, CHECKPOINTS_PER_RUN, ROUNDS = 200, 50, 31
METRICS = ("eval/loss", "eval/perplexity", "eval/exact_match", "eval/cut_off", "train/loss")
COMMANDS = (["runs"], ["runs", "--all"], ["best"])
RUN_TABLES = ("runs", "tags", "params", "metrics", "latest_metrics", "inputs")
MODEL_TABLES = ("logged_models", "logged_model_tags", "logged_model_params", "logged_model_metrics")


def fill(store, runs, checkpoints_per_run, *, tied=False):
    """One run is recorded as training does it. The others are copies of its rows, which saves ten minutes."""
    run = store.runs.create("many", None, {Tag.OBJECTIVE: "min eval/loss", Tag.HELD_OUT: "rows/tokenizer"})
    store.run_folder(run.id).mkdir(parents=True)
    recorder = Recorder(store.connection, run, store.run_folder(run.id))
    recorder.describe({}, Config().flatten())
    for step in range(1, checkpoints_per_run + 1):
        texts = dict.fromkeys(("experiment", "base_model", "service", "state_path", "sampler_path"), "text")
        checkpoint = Checkpoint(name=f"{run.id[:10]}-{step:06d}", run_id=run.id, step=step, **texts)
        recorder.announce(checkpoint)
        recorder.offer(checkpoint, [recorder.metrics(step, dict.fromkeys(METRICS, 1.0))])
    recorder.metrics(step, {"tokens/train": 1000, "cost/usd": 0.1, **{f"train/{number}": 0.5 for number in range(10)}})
    recorder.describe({Tag.OUTCOME: "completed", **{f"tag{number}": "text" for number in range(12)}})
    recorder.status("FINISHED")
    assert recorder.flush()
    with closing(sqlite3.connect(store.connection.file)) as database, database:
        tables = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in RUN_TABLES + MODEL_TABLES}
        ids = [run.id, *store.runs.get(run.id).record_ids, *(row[0] for row in tables["inputs"])]
        for _ in range(runs - 1):
            new = {old: old[:-32] + uuid4().hex for old in ids}
            for name, rows in tables.items():
                copies = [[new.get(cell, cell) for cell in row] for row in rows]
                database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", copies)
        if not tied:
            database.execute("UPDATE logged_model_metrics SET metric_value = abs(random() / 1e19)")
    return run.experiment_id


def timed(work):
    """CPU time, which other work on the machine disturbs least. Neither side waits for anything."""
    began = time.process_time()
    record_id = work()
    return time.process_time() - began, record_id


def command(*words):
    """A new process, with bytecode cached as in an installed package."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([sys.executable, "-m", "crucible_hydra", *words], check=True, capture_output=True, env=environment)


def commands():
    print("Whole commands, start-up included, with 3 checkpoints a run, all tied; wall time of 5 after a first")
    for runs in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            fill(Store(folder, create=True), runs, 3, tied=True)
            for words in COMMANDS:
                _, *seconds = timeit.repeat(partial(command, *words, "--output-dir", folder), number=1, repeat=6)
                median, slowest = statistics.median(seconds), max(seconds)
                print(f"{runs:>6,} runs  {' '.join(words):<12}median {median:5.2f} s   slowest {slowest:5.2f} s")


def best_of_many():
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        experiment_id = fill(store, RUNS, CHECKPOINTS_PER_RUN)
        with open_checkpoints(folder) as manager:
            client = store.connection.open()
            order = [{"field_name": "metrics.eval/loss", "ascending": True}]

            def bare():
                return client.search_logged_models([experiment_id], max_results=1, order_by=order)[0].model_id

            rounds = [(timed(bare), timed(lambda: manager.best().record_id)) for _ in range(ROUNDS)]
    assert all(theirs[1] == ours[1] for theirs, ours in rounds)
    peer, ours = (statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"Best of {RUNS * CHECKPOINTS_PER_RUN:,} checkpoints in {RUNS} runs, median CPU time of {ROUNDS}")
    print(f"{'bare ordered query':<26}{peer * 1000:6.0f} ms")
    print(f"{'crucible_hydra':<26}{ours * 1000:6.0f} ms   {ours / peer:.2f}x")


if __name__ == "__main__":
    best_of_many()
    commands()
