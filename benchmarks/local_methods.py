"""A reinforcement step against TRL's GRPOTrainer, and a DPO step against its DPOTrainer.

    python -m benchmarks.local_methods [--data-dir DIR] [--steps N] [--batch N] [--model NAME]

Both sides train in float32 at rank 16 on the same batches, after an untimed first one. Ours is a whole run on the local
service, and its memory is the sum of both processes'. TRL has gradient checkpointing off, and takes the batch in parts
of several sizes with gradient accumulation.
"""

import argparse
import gc
import json
import os
import random
import resource
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.local_training import BATCH, MODEL, RANK, in_fresh_process, peak_bytes
from benchmarks.simulated_runs import alternating, write_rows

GROUP_SIZE, MAX_TOKENS, BETA = 8, 8, 0.1
LEARNING_RATE = 1e-5  # So small that the two sides' answers stay equally long.
ROWS_AT_ONCE = {"rl": (8, 16, 64), "dpo": (1, 2, 8)}  # Rising, since a process's peak memory never falls.
TRL_NAMES = {
    "rl": {"answer_tokens": "completions/mean_length", "constant_groups": "frac_reward_zero_std"},
    "dpo": {"loss": "loss", "chosen_logprob": "logps/chosen", "rejected_logprob": "logps/rejected"},
}


@dataclass
class Measurement:
    step_seconds: float
    peak_bytes: int
    figures: list[dict[str, float]]
    """For every step, the untimed one too."""


def read_prompts(folder):
    system = {"role": "system", "content": "Classify the intent."}
    rows = map(json.loads, (folder / "banking6_train.jsonl").read_text().splitlines())
    return [{"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in rows]


def read_pairs(folder):
    return [
        {"prompt": f"{row['instruction']}\n\n{row['input']}".strip(), **{x: row[x] for x in ("chosen", "rejected")}}
        for row in json.loads((folder / "preference_alpaca_rasbt.json").read_text())
        if row["chosen"] != row["rejected"]
    ]


def train_ours(method, rows, options):
    from crucible_hydra import load_config, train

    sampling = (f"method.group_size={GROUP_SIZE}", f"method.max_tokens={MAX_TOKENS}")
    reward = f"method.rewards=[{alternating.__module__}.alternating]"
    events = []
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(
            *(f"output_dir={folder}", f"model.name={options.model}", "service.device=cpu", f"lora.rank={RANK}"),
            *(f"data.train={write_rows(Path(folder, 'rows.jsonl'), rows)}", "data.shuffle=false"),
            *(
                "data.eval_fraction=0",
                f"trainer.batch_size={options.batch}",
                f"optimizer.learning_rate={LEARNING_RATE}",
            ),
            *(f"method={method}", *((*sampling, reward) if method == "rl" else [f"method.beta={BETA}"])),
            "trainer.lookahead=0",  # Otherwise a step is reported late, when part of the next ones is already done.
        )
        train(config, subscribers=[events.append])
    steps = [event for event in events if event.type == "step"]
    return Measurement(
        (steps[-1].timestamp - steps[0].timestamp) / options.steps,
        peak_bytes(resource.RUSAGE_SELF) + peak_bytes(resource.RUSAGE_CHILDREN),
        [{name: step.metrics[f"train/{name}"] for name in TRL_NAMES[method]} for step in steps],
    )


def trl_trainer(method, rows, rows_at_once, options, folder):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    batch = options.batch * (GROUP_SIZE if method == "rl" else 1)
    settings = {
        **{"output_dir": folder, "use_cpu": True, "bf16": False, "gradient_checkpointing": False},
        **{"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": batch // rows_at_once},
        **{"num_train_epochs": 1, "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "pad_to_multiple_of": None},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    lora = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    if method == "rl":
        sampling = {"num_generations": GROUP_SIZE, "max_completion_length": MAX_TOKENS}
        config = trl.GRPOConfig(**settings, **sampling, beta=0.0, shuffle_dataset=False)
        return trl.GRPOTrainer(model, alternating, config, Dataset.from_list(rows), peft_config=lora)
    # Given chats, TRL would also train on the line break after the end of the turn.
    render = AutoTokenizer.from_pretrained(options.model).apply_chat_template
    chats = ([{"role": "user", "content": row["prompt"]}] for row in rows)
    prompts = [render(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    pairs = Dataset.from_list([row | {"prompt": prompt} for row, prompt in zip(rows, prompts, strict=True)])
    config = trl.DPOConfig(**settings, beta=BETA, train_sampling_strategy="sequential")
    return trl.DPOTrainer(model, args=config, train_dataset=pairs, peft_config=lora)


def train_trl_once(method, rows, rows_at_once, options):
    from transformers import TrainerCallback

    moments = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            moments.append(time.perf_counter())

        on_step_end = on_step_begin

    gc.collect()  # The last trainer must not count towards this one's memory.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        trainer = trl_trainer(method, rows, rows_at_once, options, folder)
        trainer.add_callback(Clock())
        trainer.train()
    steps = [logged for logged in trainer.state.log_history if "loss" in logged]
    return moments[-1] - moments[0], [{name: step[key] for name, key in TRL_NAMES[method].items()} for step in steps]


def train_trl(method, rows, options):
    warnings.simplefilter("ignore")
    sizes = [size for size in ROWS_AT_ONCE[method] if size <= options.batch * (GROUP_SIZE if method == "rl" else 1)]
    _, first = train_trl_once(method, rows[: options.batch], sizes[0], options)
    found = {}
    for size in sizes:
        seconds, figures = train_trl_once(method, rows[options.batch :], size, options)
        name = f"TRL, {size} at once"
        found[name] = Measurement(seconds / options.steps, peak_bytes(resource.RUSAGE_SELF), first + figures)
    return found


def answer_tokens(side):
    return fmean(step["answer_tokens"] for step in side.figures[1:])


def describe(method, side):
    if method == "rl":
        return f"{answer_tokens(side):.2f} tokens an answer"
    return "first step: " + ", ".join(f"{name} {value:.4f}" for name, value in side.figures[0].items())


def same_work(method, ours, side):
    if len(ours.figures) != len(side.figures):
        return False
    if method == "rl":
        every_group = not any(step["constant_groups"] for step in ours.figures + side.figures)
        return every_group and abs(answer_tokens(ours) / answer_tokens(side) - 1) < 0.03
    # The first loss is ln 2 on any pairs. The log-probabilities show that both sides scored the same tokens.
    return all(abs(value / side.figures[0][name] - 1) < 1e-3 for name, value in ours.figures[0].items())


def compare(title, method, rows, options):
    rows = random.Random(0).sample(rows, options.batch * (1 + options.steps))
    ours = in_fresh_process(train_ours, method, rows, options)
    print(f"\n{title}\n{'':18}{'a step':>9}{'peak GB':>9}{'our speed':>11}{'our memory':>12}", flush=True)
    sides = {"crucible_hydra": ours, **in_fresh_process(train_trl, method, rows, options)}
    for name, side in sides.items():
        ratios = f"{side.step_seconds / ours.step_seconds:10.2f}x{ours.peak_bytes / side.peak_bytes:11.2f}x"
        print(f"{name:18}{side.step_seconds:7.2f} s{side.peak_bytes / 1e9:9.2f}{ratios}  {describe(method, side)}")
    return all(same_work(method, ours, side) for side in sides.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch", type=int, default=BATCH, choices=(1, 2, 4, 8))
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    groups = f"Reinforcement: {options.batch} prompts x {GROUP_SIZE} answers of up to {MAX_TOKENS} tokens"
    fair = [
        compare(groups, "rl", read_prompts(options.data_dir), options),
        compare(f"DPO: {options.batch} pairs, with the reference's pass", "dpo", read_pairs(options.data_dir), options),
    ]
    if not all(fair):
        sys.exit("The two sides did not do the same work.")


if __name__ == "__main__":
    main()
