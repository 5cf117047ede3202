"""How busy a run keeps the service, and how soon it starts, against tinker-cookbook's supervised loop.

python -m benchmarks.pipeline

Each side is a whole process: 40 steps of 8 chats, with an evaluation and a checkpoint every 10.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.simulated_service import KEY, MODEL, simulated_service

TIMES = {"step": 0.25, "save": 0.5, "sample": 1.0, "round_trip": 0.1}
LAUNCHES = 5


def write_chats(path, numbers):
    turns = ([("user", f"What is {number} doubled?"), ("assistant", str(2 * number))] for number in numbers)
    chats = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


class Sides:
    def __init__(self, folder):
        self.folder = folder
        self.train = write_chats(folder / "train.jsonl", range(320))
        self.eval = write_chats(folder / "eval.jsonl", range(1000, 1008))

    def ours(self, *extra):
        data = (f"data.train={self.train}", f"data.eval={self.eval}", f"output_dir={self.folder / 'outputs'}")
        return ["crucible_hydra", "service=tinker", *data, "eval.every=10", *extra]

    def peer(self, *extra):
        return ["benchmarks.cookbook_run", MODEL, self.train, self.eval, tempfile.mkdtemp(dir=self.folder), *extra]


def run(command, **times):
    """The service's busy share, and the seconds from launch to the first training request."""
    with simulated_service(**times) as service:
        settings = {"TINKER_BASE_URL": service.url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0"}
        began = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, "-m", *command], env=os.environ | settings, capture_output=True, text=True
        )
        if ended.returncode:
            sys.exit(ended.stderr)
        assert sum(kind == "step" for kind, _, _ in service.work) == 80  # A gradient and an update for each step.
        return service.busy_share(), service.first_training_request.result() - began


def seconds_to_exit(*words):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "crucible_hydra", *words], capture_output=True)
    return time.perf_counter() - began


def main():
    with tempfile.TemporaryDirectory() as folder:
        sides = Sides(Path(folder))
        print("Share of time that the service is busy")
        for label, command in {
            "tinker-cookbook": sides.peer(),
            "  with background saves": sides.peer("--background-saves"),
            "  and a scorer": sides.peer("--background-saves", "--scorer"),
            "crucible_hydra": sides.ours(),
            "  with a scorer": sides.ours("eval.scorers=[exact_match]"),
        }.items():
            print(f"{label:<26}{run(command, **TIMES)[0]:7.2%}", flush=True)
        launches = [(run(sides.peer())[1], run(sides.ours())[1]) for _ in range(LAUNCHES)]
    peer, ours = map(statistics.median, zip(*launches, strict=True))
    print(f"\nLaunch to first training request, on an existing store, median of {LAUNCHES}")
    print(
        f"{'tinker-cookbook':<26}{peer:6.2f} s\n{'crucible_hydra':<26}{ours:6.2f} s   {ours / peer:.2f} of the peer's"
    )
    for label, words in {"--help": ["--help"], "a config error": ["+experiment=quickstart", "lora.rank=0"]}.items():
        print(f"{label:<26}{statistics.median(seconds_to_exit(*words) for _ in range(LAUNCHES)):6.2f} s")


if __name__ == "__main__":
    main()
