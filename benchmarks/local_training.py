"""Local training against TRL's SFTTrainer: real tokens per second, peak memory, and share of the matmul peak.

    python -m benchmarks.local_training [--data-dir DIR] [--messages-steps N] [--gsm8k-steps N]

Both sides train SmolLM2-135M in float32 at rank 16 on the same batches of 8 and the same assistant tokens, each in a
fresh process, after an untimed step on the file's shortest rows. TRL runs twice: on padded batches, and a row at a time
with gradient accumulation, which avoids padding. Ours goes through Session, HTTP and the local service, and its memory
is the sum of both processes'. TRL's padded GSM8K batches can take over 15 GB.
"""

import argparse
import json
import os
import random
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, LEARNING_RATE = 16, 8, 1e-4
IGNORED = -100


@dataclass
class Measurement:
    seconds: float
    peak_bytes: int
    first_loss: float


def peak_bytes(who):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_batches(file, steps):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lines, rows = sorted(file.read_text().splitlines(), key=len), []
    for line in lines[:BATCH] + random.Random(0).sample(lines, BATCH * steps):
        row = json.loads(line)
        messages = row.get("messages") or [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # Nothing follows the end of the turn.
        rows.append({"input_ids": tokens, "labels": [IGNORED] * len(prompt) + tokens[len(prompt) :]})
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def train_with_trl(batches, rows_at_once):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    warnings.simplefilter("ignore", FutureWarning)
    finished = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            finished.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        config = SFTConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=rows_at_once,
            gradient_accumulation_steps=BATCH // rows_at_once,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            max_grad_norm=0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            config,
            train_dataset=Dataset.from_list([row for batch in batches for row in batch]),
            peft_config=LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        )
        trainer.train()
    return Measurement(
        finished[-1] - finished[0], peak_bytes(resource.RUSAGE_SELF), trainer.state.log_history[0]["loss"]
    )


def as_data(batch):
    import numpy as np

    from crucible_hydra.tinker.values import Datum

    trained = sum(label != IGNORED for row in batch for label in row["labels"])
    data = []
    for row in batch:
        tokens, weights = np.array(row["input_ids"]), (np.array(row["labels"]) != IGNORED) / trained
        inputs = {"target_tokens": tokens[1:], "weights": weights[1:].astype(np.float32)}
        data.append(Datum(tokens[:-1].astype(np.int32), inputs))
    return data


def train_with_service(batches):
    from crucible_hydra.config.schema import LoraConfig
    from crucible_hydra.local.launcher import LocalService
    from crucible_hydra.tinker.client import open_client
    from crucible_hydra.tinker.session import Session
    from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY, AdamParams

    with (
        tempfile.TemporaryDirectory() as folder,
        LocalService([MODEL], Path(folder)) as service,
        open_client(service.base_url, service.api_key) as client,
        Session(client, MODEL, LoraConfig(rank=RANK), seed=0, user_metadata={TRAINED_LOGPROBS_ONLY: "1"}) as session,
    ):
        adam = AdamParams(LEARNING_RATE)
        steps = [(session.forward_backward(as_data(batch)), session.optim_step(adam)) for batch in batches]
        steps[0][1].result()
        started = time.perf_counter()
        steps[-1][1].result()
        seconds = time.perf_counter() - started
        first_loss = steps[0][0].result().metrics["loss:sum"]
    return Measurement(seconds, peak_bytes(resource.RUSAGE_SELF) + peak_bytes(resource.RUSAGE_CHILDREN), first_loss)


def matmul_peak():
    """The best float32 rate that torch reaches on large square matrices, in operations per second."""
    import torch

    matrix, result = torch.randn(2048, 2048), torch.empty(2048, 2048)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def needed_operations(batches):
    """The frozen weights' products, forward and backward, counting a batch's shared prefixes once."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    width = config.hidden_size
    key_width = width * config.num_key_value_heads // config.num_attention_heads
    body = config.num_hidden_layers * width * (2 * width + 2 * key_width + 3 * config.intermediate_size)
    operations = 0
    for batch in batches:
        prefixes = {tuple(row["input_ids"][:end]) for row in batch for end in range(1, len(row["input_ids"]))}
        trained = sum(label != IGNORED for row in batch for label in row["labels"])
        operations += 4 * (body * len(prefixes) + width * config.vocab_size * trained)
    return operations


def compare(file, steps, peak):
    batches = in_fresh_process(read_batches, file, steps)
    tokens = sum(len(row["input_ids"]) for batch in batches[1:] for row in batch)
    operations = in_fresh_process(needed_operations, batches[1:])
    ours = in_fresh_process(train_with_service, batches)
    print(f"\n{file.name}: {steps} steps, {tokens:,} tokens")
    print(f"{'':22}{'tokens/s':>9}{'peak GB':>9}{'of peak':>9}{'first loss':>12}{'our speed':>11}{'our memory':>12}")
    for name, rows_at_once in (("crucible-hydra", None), ("TRL, padded batches", BATCH), ("TRL, a row at a time", 1)):
        side = in_fresh_process(train_with_trl, batches, rows_at_once) if rows_at_once else ours
        rates = f"{tokens / side.seconds:9.0f}{side.peak_bytes / 1e9:9.2f}{operations / side.seconds / peak:9.0%}"
        ratios = f"{side.seconds / ours.seconds:10.2f}x{ours.peak_bytes / side.peak_bytes:11.2f}x"
        print(f"{name:22}{rates}{side.first_loss:12.4f}{ratios}", flush=True)
        if abs(side.first_loss - ours.first_loss) > 1e-3:
            sys.exit("The first losses differ, so the two sides did not do the same work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"))
    parser.add_argument("--messages-steps", type=int, default=5)
    parser.add_argument("--gsm8k-steps", type=int, default=2)
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    peak = in_fresh_process(matmul_peak)
    print(f"Matrix-multiply peak: {peak / 1e9:.0f} GFLOP/s")
    compare(options.data_dir / "messages_tinker_cookbook.jsonl", options.messages_steps, peak)
    compare(options.data_dir / "gsm8k_train.jsonl", options.gsm8k_steps, peak)


if __name__ == "__main__":
    main()
