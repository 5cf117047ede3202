"""The best of 10,000 checkpoints in SQLite, against MLflow's bare ordered query.

python -m benchmarks.best_query

Ours also finds the experiment and its metric, checks that the winner is live, and looks for unlike held-out data.
"""

import random
import statistics
import tempfile
import time

from crucible_hydra import Checkpoint, Config, open_checkpoints
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store

RUNS, CHECKPOINTS_PER_RUN, ROUNDS = 200, 50, 15
METRICS = ("eval/loss", "eval/perplexity", "eval/exact_match", "eval/cut_off", "train/loss")


def fill(store):
    from mlflow.entities import Metric, Param

    params = [Param(key, str(value)) for key, value in Config().flatten().items()]
    draw = random.Random(0).random
    with store.connection.client() as client:
        for _ in range(RUNS):
            run = store.runs.create("many", None, {Tag.OBJECTIVE: "min eval/loss", Tag.HELD_OUT: "rows/tokenizer"})
            client.log_batch(run.id, params=params, metrics=[Metric(name, 1.0, 0, 0) for name in METRICS])
            points = []
            for step in range(1, CHECKPOINTS_PER_RUN + 1):
                texts = dict.fromkeys(("experiment", "base_model", "service", "state_path", "sampler_path"), "text")
                checkpoint = Checkpoint(name=f"{run.id[:10]}-{step:06d}", run_id=run.id, step=step, **texts)
                record_id = store.records.create(run.experiment_id, checkpoint)
                store.records.offer(record_id)
                points += [Metric(name, draw(), 1, step, model_id=record_id) for name in METRICS]
            client.log_batch(run.id, metrics=points)
    return run.experiment_id


def timed(work):
    began = time.perf_counter()
    name = work().name
    return time.perf_counter() - began, name


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        experiment_id = fill(store)
        with store.connection.client() as client, open_checkpoints(folder) as manager:
            order = [{"field_name": "metrics.eval/loss", "ascending": True}]

            def bare():
                return client.search_logged_models([experiment_id], max_results=1, order_by=order)[0]

            rounds = [(timed(bare), timed(manager.best)) for _ in range(ROUNDS)]
    assert all(theirs[1] == ours[1] for theirs, ours in rounds)
    peer, ours = (statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"Best of {RUNS * CHECKPOINTS_PER_RUN:,} checkpoints in {RUNS} runs, median of {ROUNDS}")
    print(f"{'bare ordered query':<26}{peer * 1000:6.0f} ms")
    print(f"{'crucible_hydra':<26}{ours * 1000:6.0f} ms   {ours / peer:.1f}x")


if __name__ == "__main__":
    main()
