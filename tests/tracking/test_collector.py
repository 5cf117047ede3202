import json
import math
import queue
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from crucible_hydra import events
from crucible_hydra.errors import ConfigError
from crucible_hydra.tracking.collector import MetricsCollector


def step_event(step, metrics):
    return events.StepEnded(
        step=step, total_steps=9, epoch=1, loss=1 / step, grad_norm=None, seconds=step / 7, metrics=metrics, hooks={}
    )


def test_query_lists_newest_first_and_filters():
    collector = MetricsCollector()
    collector.record_step(1, 2.0, 1, timestamp=10)
    collector.record_step(2, 1.0, 2, timestamp=30, grad_norm=None)
    collector.record("note", text="late", epoch=2, timestamp=20)
    collector.record("note", text="same moment", timestamp=30)

    assert [record.get("text", record.get("step")) for record in collector.query()] == ["same moment", 2, "late", 1]
    assert json.dumps(collector.query("step", epoch=1)) == json.dumps(
        [{"step": 1, "loss": 2.0, "epoch": 1, "type": "step", "timestamp": 10}]
    )
    assert [record["timestamp"] for record in collector.query(epoch=2)] == [30, 20]
    assert [record["timestamp"] for record in collector.query(since=10, until=20)] == [20, 10]


def test_aggregate_interpolates_and_skips_what_is_not_a_finite_number():
    collector = MetricsCollector()
    for step, loss in enumerate([4, 1, math.nan, 3, 2], 1):
        collector.record_step(step, loss, epoch=1 + step // 4)
    collector.record("note", loss="high")
    expected = {"count": 4, "mean": 2.5, "min": 1, "max": 4, "p50": 2.5, "p95": 3.85, "p99": 3.97}
    assert collector.aggregate("loss") == pytest.approx(expected)
    assert collector.aggregate("loss", "step", epoch=2)["max"] == 3
    assert collector.aggregate("absent") == {"count": 0}


def test_the_summary_counts_a_repeated_step_once_and_survives_a_flush():
    collector = MetricsCollector()
    empty = {"steps": 0, "epochs": 0, "checkpoints": 0, "final_loss": None, "best_loss": None}
    assert collector.training_summary() == empty
    for step, loss, epoch in [(1, 3.0, 1), (2, 0.1, 1), (3, 2.0, 2), (2, 1.0, 1)]:
        collector.record_step(step, loss, epoch)
        collector.record_checkpoint("run-2", 2)
        collector.flush()
    assert collector.training_summary() == {"steps": 3, "epochs": 2, "checkpoints": 1, "final_loss": 2, "best_loss": 1}
    collector.reset()
    assert (collector.training_summary(), collector.query()) == (empty, [])


def test_inference_stats_are_by_model():
    collector = MetricsCollector()
    for call in [("a", 1.0, 10), ("b", 9.0, 1), ("a", 3.0, 5)]:
        collector.record_inference(*call)
    assert collector.inference_stats()["a"] == {
        "count": 2,
        "mean_latency_s": 2,
        "min_latency_s": 1,
        "max_latency_s": 3,
        "total_tokens": 15,
        "mean_tokens": 7.5,
    }
    assert collector.inference_stats()["b"]["count"] == 1


def test_it_follows_an_event_stream():
    stream, collector = events.EventStream(), MetricsCollector()
    stream.subscribe(collector)
    stream.emit(events.Operation(name="optim_step", phase="start"))
    stream.emit(step_event(2, {"train/loss": 0.5}))
    stream.emit(events.EpochEnded(step=2, epoch=1, loss=9.0))
    stream.emit(events.Evaluated(step=2, metrics={"eval/loss": 0.7}))
    stream.emit(events.Sampled(model="m", seconds=0.2, prompt_tokens=30, tokens=4))
    for action in ("created", "pruned"):
        stream.emit(events.CheckpointChanged(action=action, name="run-2", step=2))

    assert [record["type"] for record in collector.query()] == [
        "checkpoint",
        "inference",
        "evaluation",
        "epoch",
        "step",
    ]
    means = [collector.aggregate(name)["mean"] for name in ("loss", "train/loss", "epoch/loss", "eval/loss", "tokens")]
    assert means == [0.5, 0.5, 9, 0.7, 4]


def test_a_failing_subscriber_stops_neither_recording_nor_other_subscribers(caplog):
    collector, heard = MetricsCollector(), []
    collector.subscribe(lambda record: record["absent"])
    collector.subscribe(heard.append)
    collector.record_step(1, 2.0)
    assert heard == collector.query() != []
    assert "subscriber failed" in caplog.text


def test_flush_keeps_checkpoints_and_inference_and_loses_nothing_when_it_fails():
    batches = queue.Queue(maxsize=1)
    collector = MetricsCollector(on_flush=batches.put_nowait)
    collector.record_step(1, 2.0)
    collector.record_checkpoint("run-1", 1)
    collector.record_inference("m", 0.1, 3)
    collector.record("note")
    assert [record["type"] for record in collector.flush()] == ["step", "note"]
    assert [record["type"] for record in collector.query()] == ["inference", "checkpoint"]

    collector.record_step(2, 1.0)
    with pytest.raises(queue.Full):
        collector.flush()
    assert len(batches.get()) == 2
    collector.close()
    assert [record["step"] for record in batches.get_nowait()] == [2]


@pytest.mark.parametrize("closed", [True, False])
def test_flushing_on_an_interval_ends_with_the_collector(closed):
    batches, before = queue.Queue(), set(threading.enumerate())
    collector = MetricsCollector(flush_interval_s=0.01, on_flush=batches.put)
    [thread] = [thread for thread in set(threading.enumerate()) - before if thread.name == "metrics-flush"]
    collector.record_step(1, 2.0)
    assert batches.get(timeout=30)[0]["step"] == 1
    if closed:
        collector.close()
    else:
        del collector
    thread.join(30)
    assert not thread.is_alive()


def test_threads_that_record_and_flush_lose_and_repeat_nothing():
    flushed = []
    collector = MetricsCollector(on_flush=flushed.extend)

    def work(first):
        for step in range(first, first + 1000):
            collector.record_step(step, 1.0)
            if step % 37 == 0:
                collector.flush()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(0, 8000, 1000)))
    collector.close()
    assert sorted(record["step"] for record in flushed) == list(range(8000))
    assert collector.training_summary()["steps"] == 8000


def test_a_step_with_seven_metrics_takes_under_400_bytes():
    collector, steps = MetricsCollector(), 5000
    tracemalloc.start()
    try:
        for step in range(1, steps + 1):
            collector(step_event(step, {f"train/metric_{number}": step / 3 + number for number in range(7)}))
        assert tracemalloc.get_traced_memory()[0] / steps < 400
    finally:
        tracemalloc.stop()


def test_bad_input_is_refused():
    with pytest.raises(ConfigError, match="flush_interval_s"):
        MetricsCollector(flush_interval_s=0)
    with pytest.raises(ConfigError, match="needs loss, epoch"):
        MetricsCollector().record("step", step=1)


def test_infinite_values_and_steps_with_nothing_to_learn_count_for_no_figure():
    collector = MetricsCollector()
    for step, loss in enumerate([2.0, math.inf, sys.float_info.max, sys.float_info.max, 1.0, None], 1):
        collector.record_step(step, loss, huge=1.5e308)
    assert (collector.aggregate("loss")["mean"], collector.aggregate("huge")["mean"]) == (1.5, pytest.approx(1.5e308))
    assert collector.training_summary() == {"steps": 6, "epochs": 1, "checkpoints": 0, "final_loss": 1, "best_loss": 1}
