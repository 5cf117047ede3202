"""Local generation for 120 held-out prompts, against batched transformers `generate`.

    python -m benchmarks.local_generation [--data-dir DIR]

A rank-16 adapter for SmolLM2-135M is trained for a few steps, and both sides answer greedily with it in float32. The
peer gets its best case: the adapter merged, prompts sorted by length, and the faster of two batch sizes. Ours
goes through Session, HTTP and the local service, one request per prompt.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks.local_training import BATCH, IGNORED, MODEL, RANK, as_data
from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.local.launcher import LocalService
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY, AdamParams, SamplingParams

TRAINING_STEPS = 12
MAX_TOKENS = 16
PEER_BATCH_SIZES = (30, 120)


def read_rows(file, tokenizer):
    """Each row's prompt and answer, as tokens."""
    rows = []
    for row in map(json.loads, file.read_text().splitlines()):
        messages = [{"role": "system", "content": "Classify the intent."}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        rows.append((prompt, [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]))
    return rows


def train(session, rows):
    generator = random.Random(0)
    for _ in range(TRAINING_STEPS):
        batch = [
            {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
            for prompt, answer in generator.sample(rows, BATCH)
        ]
        session.forward_backward(as_data(batch))
        session.optim_step(AdamParams(5e-4))
    return session.save_checkpoint("trained").result()


def generate_with_service(session, checkpoint, prompts):
    sampler = session.create_sampler(checkpoint).result()
    params = SamplingParams(max_tokens=MAX_TOKENS, temperature=0)
    futures = [session.sample(prompt, params, sampler=sampler) for prompt in prompts]
    return [list(future.result()[0].tokens) for future in futures]


def generate_with_transformers(model, tokenizer, prompts, batch_size):
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    answers = {}
    for start in range(0, len(order), batch_size):
        members = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in members]}, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        for index, tokens in zip(members, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            end = tokens.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in tokens else len(tokens)
            answers[index] = tokens[:end]
    return [answers[index] for index in range(len(prompts))]


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def measure_service(training_rows, prompts, folder):
    """Also leaves the adapter in `folder`."""
    with (
        LocalService([MODEL], folder / "weights") as service,
        open_client(service.base_url, service.api_key) as client,
        Session(client, MODEL, LoraConfig(rank=RANK), seed=0, user_metadata={TRAINED_LOGPROBS_ONLY: "1"}) as session,
    ):
        paths = train(session, training_rows)
        fetch_adapter(client, MODEL, paths, folder)
        return timed(generate_with_service, session, paths.sampler_path, prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"))
    data_dir = parser.parse_args().data_dir
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = [prompt for prompt, _ in read_rows(data_dir / "banking6_test.jsonl", tokenizer)]
    with tempfile.TemporaryDirectory() as folder:
        ours, answers = measure_service(read_rows(data_dir / "banking6_train.jsonl", tokenizer), prompts, Path(folder))
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        model = PeftModel.from_pretrained(base, folder).merge_and_unload()
    generate_with_transformers(model, tokenizer, prompts[:4], 4)  # Warms up, as training did for the service.
    runs = {size: timed(generate_with_transformers, model, tokenizer, prompts, size) for size in PEER_BATCH_SIZES}
    theirs, their_answers = min(runs.values())
    same = sum(mine == other for mine, other in zip(answers, their_answers, strict=True))
    print(f"{len(prompts)} prompts, {sum(map(len, prompts)):,} prompt tokens, {sum(map(len, answers)):,} generated")
    for size, (seconds, _) in runs.items():
        print(f"{f'transformers, batches of {size}':32}{seconds:7.2f} s")
    print(f"{'crucible-hydra':32}{ours:7.2f} s\n{'ratio to the faster':32}{theirs / ours:7.2f}x")
    print(f"{same} of {len(prompts)} answers are identical")
    if same < len(prompts):
        sys.exit("The answers differ, so the two sides did not do the same work.")


if __name__ == "__main__":
    main()
