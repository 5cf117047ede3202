"""tinker-cookbook's RL loop, unchanged and through the official SDK, against `serve`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

pytestmark = pytest.mark.peers

PYTHON = Path(__file__).resolve().parents[2] / ".venv-cookbook" / "bin" / "python"
SCRIPT = Path(__file__).with_name("cookbook_rl.py")


def test_the_cookbooks_rl_loop_learns_saves_and_resumes(tiny_model, tmp_path):
    assert PYTHON.exists(), "run tests/peers/install_cookbook.sh first"
    environment = os.environ | {"TINKER_API_KEY": "tml-cookbook"}
    serve = ["-m", "crucible_hydra", "serve", "--model", tiny_model, "--port", "0", "--output-dir", tmp_path]
    with subprocess.Popen([sys.executable, *serve], env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            environment["TINKER_BASE_URL"] = re.search(r"http://\S+", server.stdout.readline())[0]
            for steps in ("10", "20"):
                command = [PYTHON, "-P", SCRIPT, tiny_model, tmp_path / "log", steps]
                run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
                assert run.returncode == 0, run.stderr[-3000:]
        finally:
            server.kill()
    assert "Resumed training from tinker://" in run.stdout + run.stderr
    logged = [json.loads(line) for line in (tmp_path / "log" / "metrics.jsonl").read_text().splitlines()]
    steps = [step for step in logged if "env/all/correct" in step]
    correct = [step["env/all/correct"] for step in steps]
    assert len(correct) == 20
    assert mean(correct[-5:]) > mean(correct[:3]) + 0.1
    assert max(abs(step["optim/kl_sample_train_v1"]) for step in steps) < 1e-3  # The sampler and the trainer agree.
