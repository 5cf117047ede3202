"""A user's folder with small data files, an MLflow store and the shared local service, reached as `service=tinker`."""

import io
import json
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from crucible_hydra import load_config, open_checkpoints, train
from crucible_hydra.cli.main import main
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.store import Store
from tests.tinker.helpers import held_by

ANIMALS = ["cat", "dog", "owl", "fox"]


def rows(start, count):
    return [
        {"prompt": f"Which animal is number {number}{'?' * (number % 3)}", "completion": ANIMALS[number % 4]}
        for number in range(start, start + count)
    ]


def write_rows(path, found):
    path.write_text("".join(json.dumps(row) + "\n" for row in found))
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return found


@dataclass
class Printed:
    status: int
    out: str
    err: str


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(word) for word in words])
    return Printed(status, out.getvalue(), err.getvalue())


def reported(*words):
    printed = command(*words, "--json")
    assert printed.status == 0, printed.err
    return json.loads(printed.out)


class Lab:
    """22 rows in batches of 4 make 6 steps an epoch, the last one short."""

    def __init__(self, folder, service, model, empty_store):
        self.folder, self.service, self.model = folder, service, model
        self.outputs = folder / "outputs"
        self.outputs.mkdir()
        shutil.copy(empty_store, self.outputs / "mlflow.db")
        for name, found in {"train": rows(0, 22), "eval": rows(100, 8), "test": rows(200, 4)}.items():
            write_rows(folder / f"{name}.jsonl", found)
        self.base = [
            *("service=tinker", f"model.name={model}", "data.train=train.jsonl", "data.eval=eval.jsonl"),
            *(
                "lora.rank=2",
                "trainer.batch_size=4",
                "optimizer.learning_rate=1e-2",
                "eval.every=2",
                "eval.max_tokens=3",
            ),
        ]
        self.store = Store(self.outputs)
        self.client = open_client(service.base_url, service.api_key)
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.communicate()

    def config(self, *overrides):
        return load_config(*self.base, *overrides)

    def train(self, *overrides, **options):
        return train(self.config(*overrides), **options)

    def start(self, *words, program=("-m", "crucible_hydra"), **options):
        """The command in a process of its own, which ends with the test at the latest."""
        argv = [sys.executable, *program, *map(str, words)]
        self._processes.append(
            subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        )
        return self._processes[-1]

    def checkpoints(self, **scope):
        return open_checkpoints(self.outputs, **scope)

    def run(self, run_id):
        return self.store.runs.get(run_id)

    def all_runs(self):
        return list(self.store.runs.search(list(self.store.runs.experiments())))

    def history(self, run_id, metric):
        return self.store.runs.history(self.run(run_id), metric)

    def records(self, run_id):
        return list(self.store.records_in(self.store.run_scope(self.run(run_id))))

    def events(self, run_id="*", kind=None):
        texts = [file.read_text() for file in self.outputs.glob(f"runs/{run_id}/events.jsonl")]
        lines = [line for text in texts for line in text.splitlines(keepends=True) if line.endswith("\n")]
        return [event for event in map(json.loads, lines) if kind in (None, event["type"])]

    def on_service(self, run_id):
        """The run's weights that the service holds, by path."""
        held = held_by(self.service).items()
        return {path: found for path, found in held if parse_path(path).name.startswith(run_id[:10])}

    def assert_agreement(self, run_id):
        records = self.records(run_id)
        assert {record.state for record in records} <= {"offered"}
        paths = {path for record in records for path in (record.state_path, record.sampler_path)}
        assert paths == set(self.on_service(run_id))

    def adapter(self, name):
        target = self.folder / f"adapter-{name}"
        with self.checkpoints() as manager:
            manager.download(name, target, overwrite=True)
        return (target / "adapter_model.safetensors").read_bytes()
