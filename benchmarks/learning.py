"""What preference training, rewards and distillation gain on public data, with SmolLM2-135M on the local service."""

import argparse
import tempfile
import time
from pathlib import Path

from crucible_hydra import load_config, train


def run(title, *overrides):
    began = time.monotonic()
    result = train(load_config(*overrides))
    last = result.checkpoints[0]
    changes = [
        f"{name} {before:.4f} -> {last.metrics[name]:.4f}"
        for name, before in result.baseline.items()
        if name.rpartition("/")[2] in ("loss", "accuracy", "exact_match", "kl")
    ]
    print(f"{title}, {result.steps} steps in {time.monotonic() - began:.0f} s: {', '.join(changes)}", flush=True)
    return last.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    folder = parser.parse_args().data_dir.resolve()
    with tempfile.TemporaryDirectory() as outputs:
        common = (f"output_dir={outputs}", "eval.every=0")
        pairs = f"data.train={folder / 'preference_alpaca_rasbt.json'}"
        run("DPO", *common, pairs, "method=dpo", "trainer.max_steps=20")

        intents = (
            *(*common, f"data.train={folder / 'banking6_train.jsonl'}", f"data.eval={folder / 'banking6_test.jsonl'}"),
            *("data.system=Classify the intent.", "eval.scorers=[exact_match]", "eval.max_tokens=6"),
        )
        student = run("Student", *intents, "trainer.max_steps=10")
        sampling = (*intents, f"trainer.init_from={student}", "trainer.max_steps=30", "method.max_tokens=6")
        run("Rewards", *sampling, "method=rl", "method.rewards=[exact_match]")
        teacher = run("Teacher", *intents, "trainer.max_steps=40")
        run("Distillation", *sampling, "method=distill", f"method.teacher={teacher}")


if __name__ == "__main__":
    main()
