"""`sweep=asha` against the full grid: 16 settings of learning rate and rank, on the real local service.

python -m benchmarks.sweep_pruning [--data-dir DIR] [--seeds N] [--steps N]

The data is `instruction-data.json` from Sebastian Raschka's LLMs-from-scratch; the model is distilgpt2.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SPACE = ("optimizer.learning_rate=1e-4,5e-4,2e-3,1e-2", "lora.rank=2,8,16,32")
RUN = ("model.name=distilbert/distilgpt2", "trainer.batch_size=4", "data.eval_fraction=0.04")
EVALUATIONS = 16  # asha compares trials at their 1st, 4th and 16th evaluations.


def sweep(data, method, seed, steps):
    # The grid needs no early evaluations, which would only cost time. Both sides are judged at the same steps.
    every = steps // (EVALUATIONS if method == "asha" else 2)
    length = (f"trainer.max_steps={steps}", f"eval.every={every}", f"checkpoint.every={steps // 2}")
    with tempfile.TemporaryDirectory() as folder:
        settings = (f"data.train='{data}'", f"output_dir={folder}", f"sweep={method}", f"seed={seed}", *length)
        command = [sys.executable, "-m", "crucible_hydra", "-m", "--json", *SPACE, *RUN, *settings]
        ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=48, choices=(16, 32, 48))
    options = parser.parse_args()
    data, gaps, shares = options.data_dir / "alpaca_instruction_data.json", [], []
    print("seed  grid's best  asha's best     gap  share of tokens")
    for seed in range(options.seeds):
        grid, asha = (sweep(data, method, seed, options.steps) for method in ("grid", "asha"))
        best, found = grid["winner"]["value"], asha["winner"]["value"]
        gaps.append(found / best - 1)
        shares.append(asha["train_tokens"] / grid["train_tokens"])
        print(f"{seed:>4}  {best:11.4f}  {found:11.4f}  {gaps[-1]:6.1%}  {shares[-1]:15.1%}", flush=True)
    print(f"{'median':<30}  {statistics.median(gaps):6.1%}  {statistics.median(shares):15.1%}")


if __name__ == "__main__":
    main()
