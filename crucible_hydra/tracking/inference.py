"""A run's generation calls in MLflow: `sample/...` metrics, and each call's figures for later summaries."""

import json
from collections.abc import Iterator
from statistics import fmean

from crucible_hydra.events import Evaluated, Event, Sampled, SessionEnded
from crucible_hydra.tracking.recorder import Recorder, now_ms
from crucible_hydra.tracking.runs import Runs

FOLDER = "inference"

Call = tuple[str, float, int]
"""The model, the latency in seconds and the tokens generated."""


class InferenceLog:
    """A subscriber. Each evaluation reports the calls that have ended since the one before."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: list[Call] = []
        self._files = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Sampled):
            self._calls.append((event.model, event.seconds, event.tokens))
        elif isinstance(event, Evaluated | SessionEnded) and self._calls:
            calls, self._calls = self._calls, []
            self._files += 1
            table = {"columns": ["model", "latency_s", "tokens"], "data": calls}
            self._recorder.artifact(f"{FOLDER}/{now_ms()}-{self._files}.json", json.dumps(table))
            if isinstance(event, Evaluated):
                _, latencies, tokens = zip(*calls, strict=True)
                figures = {"sample/latency_s": fmean(latencies), "sample/tokens": fmean(tokens)}
                self._recorder.metrics(event.step, figures)


def stored_inference_calls(runs: Runs, run_id: str) -> Iterator[Call]:
    for path in runs.artifacts(run_id, FOLDER):
        yield from json.loads(runs.read_artifact(run_id, path) or "{}").get("data", [])
