"""Whole training processes, ours and tinker-cookbook's, on the same rows against the simulated service."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.simulated_service import KEY, MODEL, simulated_service

COOKBOOK_PYTHON = Path(__file__).parents[1] / ".venv-cookbook/bin/python"
BATCH, GROUP_SIZE, ROWS = 8, 4, 320
TRAINED_ROWS = {"sft": BATCH, "dpo": 2 * BATCH, "rl": GROUP_SIZE * BATCH}


def alternating(completions, **_):
    """A reward that differs within every group, so that each is trained on."""
    return [float(place % 2) for place in range(len(completions))]


def chat(number):
    turns = [("user", f"What is {number} doubled?"), ("assistant", str(2 * number))]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def pair(number):
    (question, right), (_, wrong) = chat(number)["messages"], chat(number + 1)["messages"]
    return {"prompt": [question], "chosen": [right], "rejected": [wrong]}


def comparison(number):
    names = ("prompt_conversation", "completion_A", "completion_B")
    return {"comparison": dict(zip(names, pair(number).values(), strict=True)), "label": "A"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Sides:
    def __init__(self, folder):
        if not COOKBOOK_PYTHON.exists():
            sys.exit("tinker-cookbook is not installed. Run tests/peers/install_cookbook.sh.")
        self.folder = folder
        self.files = {
            shape: write_rows(folder / f"{shape.__name__}.jsonl", map(shape, range(ROWS)))
            for shape in (chat, pair, comparison)
        }
        self.eval = write_rows(folder / "eval.jsonl", map(chat, range(1000, 1000 + BATCH)))

    def ours(self, method, steps, *extra, **times):
        settings = {
            "sft": [f"data.eval={self.eval}", "eval.every=10"],
            "dpo": [],
            "rl": [f"method.rewards=[{__name__}.alternating]", f"method.group_size={GROUP_SIZE}"],
        }[method]
        data = (f"data.train={self.files[pair if method == 'dpo' else chat]}", "data.eval_fraction=0")
        run = ("service=tinker", f"method={method}", f"trainer.max_steps={steps}", f"output_dir={self.folder / 'ours'}")
        return trained([sys.executable, "-m", "crucible_hydra", *run, *data, *settings, *extra], method, steps, times)

    def peer(self, method, steps, *extra, **times):
        data = (f"--train={self.files[comparison if method == 'dpo' else chat]}", f"--eval={self.eval}")
        run = (method, f"--model={MODEL}", f"--steps={steps}", f"--logs={tempfile.mkdtemp(dir=self.folder)}")
        command = [COOKBOOK_PYTHON, "-m", "benchmarks.cookbook_run", *run, *data, f"--group-size={GROUP_SIZE}", *extra]
        return trained(command, method, steps, times)


def trained(command, method, steps, times):
    """Runs the command against a service of its own, and gives the model that it trained."""
    with simulated_service(**times) as service:
        settings = {"TINKER_BASE_URL": service.url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0"}
        ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=180)
    if ended.returncode:
        sys.exit(ended.stderr[-4000:])
    model = service.trained_model()
    updates, rows = len(model.done("update")), sum(work.rows for work in model.done("gradient"))
    if (updates, rows) != (steps, steps * TRAINED_ROWS[method]):
        sys.exit(f"{updates} updates on {rows} rows are not the work that was asked of: {command}")
    return model
