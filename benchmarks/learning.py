"""What preference training, rewards and distillation gain on public data, with small models on the local service."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from crucible_hydra import Callback, compare, load_config, predict, train

PARTS = ("dpo", "kto", "rewards", "refill", "distill", "labels", "digits")


def run(title, *overrides):
    began = time.monotonic()
    result = train(load_config(*overrides))
    last = result.checkpoints[0]
    changes = [
        f"{name} {before:.4f} -> {last.metrics[name]:.4f}"
        for name, before in result.baseline.items()
        if name.rpartition("/")[2] in ("loss", "accuracy", "exact_match", "contains", "kl")
    ]
    print(f"{title}, {result.steps} steps in {time.monotonic() - began:.0f} s: {', '.join(changes)}", flush=True)
    return last.name


def single_answers(pairs, file):
    """Writes each pair as a good and a bad answer."""
    rows = [
        {"instruction": pair["instruction"], "input": pair["input"], "output": pair[side], "label": side == "chosen"}
        for pair in json.loads(pairs.read_text())
        for side in ("chosen", "rejected")
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def digits(numbers):
    """scikit-learn's handwritten digits, which have 8 by 8 pixels and 17 shades."""
    from PIL import Image
    from sklearn.datasets import load_digits

    found = load_digits()
    for number in numbers:
        image = Image.fromarray((255 - 15 * found.images[number]).astype("uint8")).resize((64, 64))
        yield {"image": image, "label": str(found.target[number])}


def training_digits():
    return digits(range(60))


def held_out_digits():
    """From the end of the set."""
    return digits(range(-30, 0))


class Rewards(Callback):
    def __init__(self):
        self.by_step = {}

    def on_evaluation(self, event, control):
        self.by_step[event.step] = event.metrics["eval/reward"]


def compare_refilling(*overrides):
    """The step at which each run first reaches the best held-out reward of the run that does not refill."""
    goal = None
    for refill in ("false", "true"):
        began, rewards = time.monotonic(), Rewards()
        train(load_config(*overrides, f"method.refill={refill}"), callbacks=[rewards])
        goal = goal or max(rewards.by_step.values())
        reached = next((step for step, reward in rewards.by_step.items() if reward >= goal), None)
        curve = ", ".join(f"{step}: {reward:.3f}" for step, reward in rewards.by_step.items())
        print(
            f"refill={refill} reaches {goal:.3f} at step {reached}, {time.monotonic() - began:.0f} s in all ({curve})",
            flush=True,
        )


def learn_from_labels(file, outputs, intents):
    """A teacher learns from half of the rows, and labels the other half for a student that has had 10 steps."""
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    known, hidden, labelled = Path(outputs, "known.jsonl"), rows[1::2], Path(outputs, "labelled.jsonl")
    known.write_text("".join(json.dumps(row) + "\n" for row in rows[::2]))
    half = (*intents, f"data.train={known}")
    teacher = run("Teacher of half", *half, "trainer.epochs=2", "trainer.max_steps=40")
    found = compare("base", teacher, a_overrides=["data.shots=12"], output_dir=outputs)["differences"]["exact_match"]
    print("12 shots {a:.3f}, tuned {b:.3f}; the difference is {low:+.3f} to {high:+.3f}".format(**found), flush=True)
    prompts = [{"prompt": row["prompt"]} for row in hidden]
    kept = predict(teacher, prompts, min_confidence=0.9, output_dir=outputs)
    labelled.write_text("".join(json.dumps(row) + "\n" for row in kept))
    print(f"Kept {len(kept)} of {len(hidden)} labels, of which {sum(row in hidden for row in kept)} are right")
    student = run("Student of half", *half, "trainer.max_steps=10")
    run("Kept labels", *intents, f"data.train={labelled}", f"trainer.init_from={student}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    folder = given.data_dir.resolve()
    with tempfile.TemporaryDirectory() as outputs:
        common = (f"output_dir={outputs}", "eval.every=0")
        pairs = f"data.train={folder / 'preference_alpaca_rasbt.json'}"
        if "dpo" in given.only:
            run("DPO", *common, pairs, "method=dpo", "trainer.max_steps=20")
        if "kto" in given.only:
            singles = single_answers(folder / "preference_alpaca_rasbt.json", Path(outputs, "singles.jsonl"))
            run("KTO", *common, f"data.train={singles}", "method=kto", "trainer.max_steps=20")

        if "digits" in given.only:
            sources = (
                "data.train=python:benchmarks.learning.training_digits",
                "data.eval=python:benchmarks.learning.held_out_digits",
            )
            asked = (
                "data.prompt_template=Which digit is this?",
                "eval.scorers=[contains,exact_match]",
                "eval.max_tokens=8",
            )
            run("Digits", *common, "model=smolvlm-256m", *sources, *asked, "trainer.batch_size=4", "trainer.epochs=2")

        intents = (
            *(*common, f"data.train={folder / 'banking6_train.jsonl'}", f"data.eval={folder / 'banking6_test.jsonl'}"),
            *("data.system=Classify the intent.", "eval.scorers=[exact_match]", "eval.max_tokens=6"),
        )
        if "labels" in given.only:
            learn_from_labels(folder / "banking6_train.jsonl", outputs, intents)
        if not {"rewards", "refill", "distill"} & set(given.only):
            return
        student = run("Student", *intents, "trainer.max_steps=10")
        sampling = (*intents, f"trainer.init_from={student}", "trainer.max_steps=30", "method.max_tokens=6")
        rewarded = (*sampling, "method=rl", "method.rewards=[exact_match]")
        if "rewards" in given.only:
            run("Rewards", *rewarded)
        if "refill" in given.only:
            compare_refilling(
                *rewarded, "method.group_size=4", "trainer.max_steps=16", "eval.every=4", "eval.scorers=[]"
            )
        if "distill" in given.only:
            teacher = run("Teacher", *intents, "trainer.max_steps=40")
            run("Distillation", *sampling, "method=distill", f"method.teacher={teacher}")


if __name__ == "__main__":
    main()
