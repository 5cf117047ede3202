"""`sweep=asha` against the full grid: 16 settings of learning rate and rank, on the real local service.

python -m benchmarks.sweep_pruning ALPACA_JSON

The file is `instruction-data.json` from Sebastian Raschka's LLMs-from-scratch; the model is distilgpt2.
"""

import json
import statistics
import subprocess
import sys
import tempfile

SPACE = ("optimizer.learning_rate=1e-4,5e-4,2e-3,1e-2", "lora.rank=2,8,16,32")
RUN = ("model.name=distilbert/distilgpt2", "trainer.batch_size=4", "trainer.max_steps=48", "data.eval_fraction=0.04")
# The grid needs no early evaluations, which would only cost time. Both sides are judged at the same steps.
SIDES = {"grid": ("eval.every=24",), "asha": ("eval.every=3", "checkpoint.every=24")}
SEEDS = (0, 1, 2)


def sweep(data, method, seed):
    with tempfile.TemporaryDirectory() as folder:
        settings = (f"data.train='{data}'", f"output_dir={folder}", f"sweep={method}", f"seed={seed}", *SIDES[method])
        command = [sys.executable, "-m", "crucible_hydra", "-m", "--json", *SPACE, *RUN, *settings]
        ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout)


def main():
    gaps, shares = [], []
    print("seed  grid's best  asha's best     gap  share of tokens")
    for seed in SEEDS:
        grid, asha = (sweep(sys.argv[1], method, seed) for method in SIDES)
        best, found = grid["winner"]["value"], asha["winner"]["value"]
        gaps.append(found / best - 1)
        shares.append(asha["train_tokens"] / grid["train_tokens"])
        print(f"{seed:>4}  {best:11.4f}  {found:11.4f}  {gaps[-1]:6.1%}  {shares[-1]:15.1%}", flush=True)
    print(f"{'median':<30}  {statistics.median(gaps):6.1%}  {statistics.median(shares):15.1%}")


if __name__ == "__main__":
    main()
