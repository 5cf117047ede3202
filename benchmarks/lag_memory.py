"""The runner's peak memory at method.lag=1 with 128 groups of 16 long answers, and what a checkpoint stores for it.

python -m benchmarks.lag_memory [--tokens N] [--steps N]

A whole command against a simulated service, whose answers are random tokens with random log-probabilities.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.simulated_runs import chat, write_rows
from benchmarks.simulated_service import KEY, Handler, later, simulated_service
from crucible_hydra.tinker.codec import SampleOutput, encode_sample_output
from crucible_hydra.tinker.values import SampledSequence

GROUPS, GROUP_SIZE = 128, 16


class LongAnswers(Handler):
    def sample(self, fields, count):
        params = fields["sampling_params"]
        random = np.random.default_rng(params["seed"])
        tokens, logprobs = random.integers(100, 40_000, params["max_tokens"]), -random.random(params["max_tokens"])
        return later(0, encode_sample_output(SampleOutput([SampledSequence(tokens, logprobs, "length")] * count)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=4)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, simulated_service() as service:
        service.RequestHandlerClass = LongAnswers
        rows = write_rows(Path(folder, "rows.jsonl"), map(chat, range(GROUPS * given.steps)))
        command = [
            *(sys.executable, "-m", "crucible_hydra", "service=tinker", f"service.base_url={service.url}"),
            *(f"output_dir={folder}/outputs", f"data.train={rows}", "data.eval_fraction=0", "checkpoint.every=2"),
            *("method=rl", "method.rewards=[benchmarks.simulated_runs.alternating]", "method.lag=1"),
            *(f"trainer.batch_size={GROUPS}", f"method.group_size={GROUP_SIZE}", f"method.max_tokens={given.tokens}"),
        ]
        _, status, used = os.wait4(os.posix_spawn(sys.executable, command, os.environ | {"TINKER_API_KEY": KEY}), 0)
        if status:
            sys.exit("The run failed.")
        sizes = [f"{file.stat().st_size / 1e6:.0f} MB" for file in Path(folder).glob("**/state/*")]
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{given.tokens:,} tokens an answer: {peak / 1e9:.2f} GB at the peak. State files: {', '.join(sizes)}.")


if __name__ == "__main__":
    main()
