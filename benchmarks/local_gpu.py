"""The local service on one CUDA card, beside TRL and transformers: training, generation and a reinforcement step.

    python -m benchmarks.local_gpu [0.6b] [8b] [tiny] [--tokenizer NAME]

Weights are random, in Qwen3's shapes, in bfloat16 and with a rank-32 adapter. Each side runs in a fresh process, and
ours goes through HTTP. Memory is what the card has in use at the end, which includes what torch keeps of its peak.
`tiny` also runs on a CPU. It checks this harness, and its figures mean nothing.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from benchmarks.local_training import IGNORED, MODEL, as_data, in_fresh_process
from benchmarks.simulated_runs import alternating, write_rows
from crucible_hydra.local.engine.hardware import DETERMINISTIC_VARIABLE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, LEARNING_RATE = 32, 1e-5
TARGETS = {"Supervised step": (2, 3), "Generation": (2.5, 5), "Reinforcement step": (3, 8)}


@dataclass(frozen=True)
class Size:
    shape: tuple[int, int, int, int, int]
    """The width, the MLP's width, the layers, the heads and the key heads."""
    tied: bool
    vocabulary: int = 151_936
    steps: int = 4
    """After an untimed one."""
    chats: int = 32
    longest_chat: int = 2048
    rows_at_once: tuple[int, ...] = (4, 8, 16)
    rows: int = 64
    tokens: int = 128
    """Of a generation's prompt, and of its answer. A reinforcement step's answers have half as many."""
    group: int = 8


SIZES = {
    "0.6b": Size((1024, 3072, 28, 16, 8), tied=True),
    "8b": Size((4096, 12_288, 36, 32, 8), tied=False),
    "tiny": Size(
        (64, 128, 2, 4, 2), True, 50_000, 1, chats=4, longest_chat=80, rows_at_once=(2,), rows=4, tokens=8, group=2
    ),
}


@dataclass
class Measurement:
    seconds: float
    check: float
    """The first loss, or an answer's mean length. Both sides must agree on it."""
    gigabytes: float


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def free_gigabytes():
    return torch.cuda.mem_get_info()[0] / 1e9 if DEVICE == "cuda" else 0.0


def save_model(size, folder, tokenizer):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape = dict(zip(names, size.shape, strict=True))
    config = Qwen3Config(**shape, head_dim=128, vocab_size=size.vocabulary, tie_word_embeddings=size.tied)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def chats(size):
    """About 14,500 tokens a step, of which the last 60% of each chat are trained. Sorted, so that TRL pads least."""
    random = np.random.default_rng(0)
    lengths = sorted(np.clip(random.lognormal(6.1, 0.6, size.chats), 64, size.longest_chat).astype(int))
    steps = [[random.integers(10, 40_000, length).tolist() for length in lengths] for _ in range(1 + size.steps)]
    return [
        [{"input_ids": row, "labels": [IGNORED] * (cut := int(0.4 * len(row))) + row[cut:]} for row in step]
        for step in steps
    ]


def prompts(size, seed):
    return np.random.default_rng(seed).integers(10, 40_000, (size.rows, size.tokens)).tolist()


def questions(size):
    texts = (f"Question {index}: " + "please think about it " * 25 for index in range(size.group * (1 + size.steps)))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


@contextmanager
def our_session(model):
    from crucible_hydra.config.schema import LoraConfig
    from crucible_hydra.local.launcher import LocalService
    from crucible_hydra.tinker.client import open_client
    from crucible_hydra.tinker.session import Session
    from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY

    with (
        tempfile.TemporaryDirectory() as folder,
        LocalService([model], Path(folder), DEVICE, "bfloat16") as service,
        open_client(service.base_url, service.api_key) as client,
        Session(client, model, LoraConfig(rank=RANK), seed=0, user_metadata={TRAINED_LOGPROBS_ONLY: "1"}) as session,
    ):
        yield session


def train_ours(size, model):
    from crucible_hydra.tinker.values import AdamParams

    free, batches = free_gigabytes(), [as_data(batch) for batch in chats(size)]
    with our_session(model) as session:
        steps = [(session.forward_backward(data), session.optim_step(AdamParams(LEARNING_RATE))) for data in batches]
        steps[0][1].result()
        started = now()
        steps[-1][1].result()
        seconds = (now() - started) / size.steps
        return Measurement(seconds, steps[0][0].result().metrics["loss:sum"], free - free_gigabytes())


def generate_ours(size, model):
    from crucible_hydra.tinker.values import SamplingParams

    free = free_gigabytes()
    with our_session(model) as session:
        session.create_sampler().result()
        for seed in range(2):  # The first round captures the graphs.
            started, params = now(), SamplingParams(size.tokens, temperature=1, top_p=1, seed=seed, stop=[])
            futures = [session.sample(prompt, params) for prompt in prompts(size, seed)]
            length = fmean(len(future.result()[0].tokens) for future in futures)
        return Measurement(now() - started, length, free - free_gigabytes())


def reinforce_ours(size, model):
    from crucible_hydra import load_config, train

    free, steps = free_gigabytes(), []
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(
            *(f"output_dir={folder}", f"model.name={model}", f"service.device={DEVICE}", "service.dtype=bfloat16"),
            *(f"data.train={write_rows(Path(folder, 'rows.jsonl'), questions(size))}", "data.eval_fraction=0"),
            *(f"lora.rank={RANK}", f"trainer.batch_size={size.group}", f"optimizer.learning_rate={LEARNING_RATE}"),
            *("method=rl", f"method.group_size={size.group}", f"method.max_tokens={size.tokens // 2}"),
            f"method.rewards=[{alternating.__module__}.alternating]",
            "trainer.lookahead=0",  # Otherwise a step is reported late, when part of the next ones is already done.
        )
        train(config, subscribers=[lambda event: event.type == "step" and steps.append((event, free_gigabytes()))])
    seconds = (steps[-1][0].timestamp - steps[0][0].timestamp) / size.steps
    return Measurement(seconds, fmean(step.metrics["train/answer_tokens"] for step, _ in steps), free - steps[-1][1])


def their_model(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map=DEVICE)


def run_trl(size, model, trainer_class, config_class, rows, settings, figure, **arguments):
    """None if it runs out of memory."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    warnings.simplefilter("ignore")
    free, moments = free_gigabytes(), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            moments.append((now(), free_gigabytes()))

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        config = config_class(
            **{"output_dir": folder, "use_cpu": DEVICE == "cpu", "bf16": True, "gradient_checkpointing": False},
            **{"num_train_epochs": 1, "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "logging_steps": 1},
            **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, **settings},
        )
        lora = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        data = Dataset.from_list(rows)
        trainer = trainer_class(their_model(model), args=config, train_dataset=data, peft_config=lora, **arguments)
        trainer.add_callback(Clock())
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            return None
    seconds = (moments[-1][0] - moments[0][0]) / size.steps
    return Measurement(seconds, figure(trainer.state.log_history[:-1]), free - moments[-1][1])


def train_trl(size, model, at_once):
    from trl import SFTConfig, SFTTrainer

    settings = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": size.chats // at_once}
    settings |= {"use_liger_kernel": DEVICE == "cuda", "train_sampling_strategy": "sequential", "max_length": None}
    settings |= {"dataset_kwargs": {"skip_prepare_dataset": True}}
    rows = [row for batch in chats(size) for row in batch]
    return run_trl(size, model, SFTTrainer, SFTConfig, rows, settings, lambda steps: steps[0]["loss"])


def reinforce_trl(size, model, parts):
    from trl import GRPOConfig, GRPOTrainer

    def length(steps):
        return fmean(step["completions/mean_length"] for step in steps)

    settings = {"per_device_train_batch_size": size.group**2 // parts, "gradient_accumulation_steps": parts}
    settings |= {"num_generations": size.group, "max_completion_length": size.tokens // 2, "beta": 0.0}
    return run_trl(size, model, GRPOTrainer, GRPOConfig, questions(size), settings, length, reward_funcs=alternating)


def generate_transformers(size, model):
    """With no adapter, which is the cost of a merged one."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    free = free_gigabytes()
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=size.tokens, eos_token_id=-1, pad_token_id=0)
    memory = {"max_memory_percent": 0.3} if DEVICE == "cuda" else {"num_blocks": 16}
    batching = ContinuousBatchingConfig(use_cuda_graph=DEVICE == "cuda", max_batch_tokens=2048, **memory)
    with their_model(model).continuous_batching_context_manager(
        generation_config=settings, continuous_batching_config=batching
    ) as manager:
        for seed in range(2):
            started = now()
            for prompt in prompts(size, seed):
                manager.add_request(prompt, max_new_tokens=size.tokens)
            length = fmean(len(manager.get_result(timeout=600).generated_tokens) for _ in range(size.rows))
        return Measurement(now() - started, length, free - free_gigabytes())


def compare(title, ours, peers, tolerance, *arguments):
    """Prints a table, and returns whether every side did the same work."""
    sides = {}
    for name, value in {"crucible_hydra": "1", f"  with {DETERMINISTIC_VARIABLE}=0": "0"}.items():
        if value == "1" or DEVICE == "cuda":
            os.environ[DETERMINISTIC_VARIABLE] = value
            sides[name] = in_fresh_process(ours, *arguments)
    theirs = {name: in_fresh_process(function, *arguments, *own) for name, (function, *own) in peers.items()}
    mine = sides["crucible_hydra"]
    print(f"\n{title:34}{'seconds':>9}{'GB':>7}{'check':>9}{'our speed':>11}")
    for name, side in (sides | theirs).items():
        figures = (
            side and f"{side.seconds:9.3f}{side.gigabytes:7.1f}{side.check:9.3f}{side.seconds / mine.seconds:10.2f}x"
        )
        print(f"{name:34}{figures or ' out of memory'}")
    if not (ran := [side for side in theirs.values() if side]):
        return False
    best = min(ran, key=lambda side: side.seconds)
    print(
        f"{best.seconds / mine.seconds:.2f} times the fastest peer, in {mine.gigabytes:.1f} GB to its "
        f"{best.gigabytes:.1f}. To reach: {TARGETS[title][0]}. Goal: {TARGETS[title][1]}.",
        flush=True,
    )
    return all(abs(side.check / mine.check - 1) < tolerance for side in (*sides.values(), *ran))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=["0.6b", "8b"], help=f"of {', '.join(SIZES)}")
    parser.add_argument("--tokenizer", default=MODEL)
    options = parser.parse_args()
    if unknown := set(options.sizes) - SIZES.keys():
        parser.error(f"there is no size {unknown.pop()}. Choose from: {' '.join(SIZES)}")
    if DEVICE == "cpu" and options.sizes != ["tiny"]:
        sys.exit("torch finds no CUDA card. Only the size `tiny` runs on a CPU: make bench-gpu SIZES=tiny")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    fair = []
    for name in options.sizes:
        print(f"\n==== {name} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}", flush=True)
        size = SIZES[name]
        trainers = {f"TRL, {count} at once": (train_trl, count) for count in size.rows_at_once}
        generators = {"transformers, continuous batching": (generate_transformers,)}
        reinforcers = {f"TRL, in {parts} part(s)": (reinforce_trl, parts) for parts in (1, 4)[: len(trainers)]}
        with tempfile.TemporaryDirectory() as model:
            in_fresh_process(save_model, size, model, options.tokenizer)
            fair.append(compare("Supervised step", train_ours, trainers, 2e-3, size, model))
            fair.append(compare("Generation", generate_ours, generators, 1e-9, size, model))
            fair.append(compare("Reinforcement step", reinforce_ours, reinforcers, 0.03, size, model))
    if not all(fair):
        sys.exit("The first losses or the answers' lengths differ, or no peer ran, so these are no fair comparisons.")


if __name__ == "__main__":
    main()
