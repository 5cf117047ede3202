"""How much the runner's memory grows with each step of a long run.

python -m benchmarks.long_run_memory [--steps N]

A whole `Trainer` run with its collector, MLflow store and events file, against a simulated service that takes no time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time

import psutil

from benchmarks.simulated_service import KEY, simulated_service
from crucible_hydra import Callback, load_config, train


class Memory(Callback):
    def __init__(self, steps):
        self.resident = dict.fromkeys([steps // 10, steps])

    def on_step_end(self, event, control):
        if event.step in self.resident:
            self.resident[event.step] = psutil.Process().memory_info().rss


def measure(url, steps):
    os.environ["TINKER_API_KEY"] = KEY
    rows = [{"prompt": f"Count to {number}.", "completion": str(number)} for number in range(1000)]
    memory, began = Memory(steps), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        place = ("service=tinker", f"service.base_url={url}", f"output_dir={folder}")
        length = (f"trainer.epochs={steps}", f"trainer.max_steps={steps}", "trainer.batch_size=2", "eval.every=1000")
        train(load_config(*place, *length), rows=rows, callbacks=[memory])
    (first, before), (last, after) = memory.resident.items()
    print(f"{before / 1e6:.0f} MB at step {first:,} and {after / 1e6:.0f} MB at step {last:,}:", end=" ")
    print(f"{(after - before) / (last - first):.0f} bytes a step ({steps / (time.perf_counter() - began):.0f} steps/s)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    with simulated_service() as service:
        runner = multiprocessing.get_context("spawn").Process(target=measure, args=(service.url, steps))
        runner.start()
        runner.join()
    sys.exit(runner.exitcode)


if __name__ == "__main__":
    main()
