"""Local generation, against llama.cpp and against batched transformers `generate`.

    benchmarks/install_llama_cpp.sh
    python -m benchmarks.local_generation [--data-dir DIR] [--llama-cpp DIR]

A rank-16 adapter for SmolLM2-135M is trained for a few steps, and every side runs it in float32. The peers get it
merged. Ours applies it unmerged, and goes through Session, HTTP and the local service, one request per prompt.

Beside llama.cpp, 1, 8 and 64 rows each read 32 random tokens of their own and add 64. Ours draws them at temperature 1
and returns their log-probabilities; llama.cpp's own benchmark only computes logits. Each line takes the best of several
of its settings. Beside transformers, 120 held-out prompts are answered greedily, sorted by length, in the faster of two
batch sizes.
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

from benchmarks.llama_cpp import time_llama_cpp, write_gguf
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
ROWS, PROMPT_TOKENS, NEW_TOKENS = (1, 8, 64), 32, 64
REPEATED_ROWS = (*ROWS, 1)  # The shortest run is the noisiest, and llama.cpp can exit before printing its last line.
PACKAGED_SETTINGS = "-fa off -ctk f32 -ctv f32"
NATIVE_SETTINGS = ("-fa off", "-fa on", "-fa off -ctk f32 -ctv f32")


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


def generate_with_service(session, prompts, params):
    futures = [session.sample(prompt, params) for prompt in prompts]
    return [list(future.result()[0].tokens) for future in futures]


def time_rows(session, count, vocabulary):
    generator = random.Random(count)
    prompts = [generator.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(count)]
    params = SamplingParams(max_tokens=NEW_TOKENS, temperature=1, top_p=1, stop=[])
    seconds, answers = timed(generate_with_service, session, prompts, params)
    if any(len(answer) != NEW_TOKENS for answer in answers):
        sys.exit("An answer ended early, so the two sides did not do the same work.")
    return seconds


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


def measure_service(training_rows, prompts, vocabulary, folder):
    """The time for each count of rows, and the time and answers for the prompts. Leaves the adapter in `folder`."""
    with (
        LocalService([MODEL], folder / "weights", device="cpu") as service,
        open_client(service.base_url, service.api_key) as client,
        Session(client, MODEL, LoraConfig(rank=RANK), seed=0, user_metadata={TRAINED_LOGPROBS_ONLY: "1"}) as session,
    ):
        paths = train(session, training_rows)
        fetch_adapter(client, MODEL, paths, folder)
        session.create_sampler(paths.sampler_path).result()
        greedy = SamplingParams(max_tokens=MAX_TOKENS, temperature=0)
        generate_with_service(session, prompts[:4], greedy)  # Warms up, as the peers do.
        by_rows = {count: min(time_rows(session, count, vocabulary) for _ in range(2)) for count in ROWS}
        return by_rows, timed(generate_with_service, session, prompts, greedy)


def compare_with_llama_cpp(ours, installed, file):
    work = {"prompt_tokens": PROMPT_TOKENS, "new_tokens": NEW_TOKENS, "threads": torch.get_num_threads()}
    packaged = time_llama_cpp(installed, file, PACKAGED_SETTINGS, native=False, rows=REPEATED_ROWS, **work)
    native = {
        each: time_llama_cpp(installed, file, each, native=True, rows=REPEATED_ROWS, **work) for each in NATIVE_SETTINGS
    }
    print(f"{PROMPT_TOKENS} + {NEW_TOKENS} tokens a row; llama.cpp from conda-forge, and with ggml built for this CPU")
    print(
        f"{'rows':>4}{'ours':>10}{'conda-forge':>13}{'our speed':>11}{'built here':>13}{'our speed':>11}  its settings"
    )
    for count in ROWS:
        best, settings = min((times[count], each) for each, times in native.items())
        peers = "".join(f"{seconds:11.2f} s{seconds / ours[count]:10.2f}x" for seconds in (packaged[count], best))
        print(f"{count:4}{ours[count]:8.2f} s{peers}  {settings}", flush=True)


def compare_with_transformers(ours, answers, model, tokenizer, prompts):
    generate_with_transformers(model, tokenizer, prompts[:4], 4)
    runs = {size: timed(generate_with_transformers, model, tokenizer, prompts, size) for size in PEER_BATCH_SIZES}
    theirs, their_answers = min(runs.values())
    same = sum(mine == other for mine, other in zip(answers, their_answers, strict=True))
    print(f"\n{len(prompts)} prompts, {sum(map(len, prompts)):,} prompt tokens, {sum(map(len, answers)):,} generated")
    for size, (seconds, _) in runs.items():
        print(f"{f'transformers, batches of {size}':32}{seconds:7.2f} s")
    print(f"{'crucible-hydra':32}{ours:7.2f} s\n{'ratio to the faster':32}{theirs / ours:7.2f}x")
    print(f"{same} of {len(prompts)} answers are identical")
    if same < len(prompts):
        sys.exit("The answers differ, so the two sides did not do the same work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("../shared/data"))
    parser.add_argument("--llama-cpp", type=Path, default=Path(".venv-llama-cpp"))
    options = parser.parse_args()
    if not (options.llama_cpp / "native").is_dir():
        sys.exit(f"{options.llama_cpp} holds no build of llama.cpp. Run benchmarks/install_llama_cpp.sh.")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = [prompt for prompt, _ in read_rows(options.data_dir / "banking6_test.jsonl", tokenizer)]
    training_rows = read_rows(options.data_dir / "banking6_train.jsonl", tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        by_rows, (seconds, answers) = measure_service(training_rows, prompts, len(tokenizer), Path(folder))
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        model = PeftModel.from_pretrained(base, folder).merge_and_unload()
        write_gguf(model, file := Path(folder, "model.gguf"))
        compare_with_llama_cpp(by_rows, options.llama_cpp, file)
    compare_with_transformers(seconds, answers, model, tokenizer, prompts)


if __name__ == "__main__":
    main()
