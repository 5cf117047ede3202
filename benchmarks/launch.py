"""The time from starting a process to its first training request, beside tinker-cookbook's supervised loop.

    python -m benchmarks.launch [--launches N]

The service is simulated and takes no time. A first launch of each side warms the disk's cache and creates our store.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import crucible_hydra
from benchmarks.simulated_runs import Sides


def seconds_to_train(side):
    began = time.perf_counter()
    return side("sft", 1).done("gradient")[0].began - began


def seconds_to_exit(*words):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "crucible_hydra", *words], capture_output=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=3)
    count = parser.parse_args().launches
    # Installing compiled the peer's code. A checkout's is compiled at every launch under PYTHONDONTWRITEBYTECODE.
    compileall.compile_dir(Path(crucible_hydra.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        sides = Sides(Path(folder))
        first, *launches = [(seconds_to_train(sides.peer), seconds_to_train(sides.ours)) for _ in range(1 + count)]
    peer, ours = map(statistics.median, zip(*launches, strict=True))
    print(f"Launch to the first training request, median of {count}\n{'tinker-cookbook':28}{peer:6.2f} s")
    print(f"{'crucible_hydra':28}{ours:6.2f} s   {ours / peer:.2f} of the peer's")
    print(f"{'  once, creating its store':28}{first[1]:6.2f} s")
    for label, words in {"--help": ["--help"], "a config error": ["+experiment=quickstart", "lora.rank=0"]}.items():
        print(f"{label:28}{statistics.median(seconds_to_exit(*words) for _ in range(count)):6.2f} s")


if __name__ == "__main__":
    main()
