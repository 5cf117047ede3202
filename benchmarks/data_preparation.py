"""Time and memory to prepare 100,000 chats of about 500 tokens, cold and from the cache, and to refuse bad rows.

python -m benchmarks.data_preparation [--rows 1000000] [--template qwen3]
python -m benchmarks.data_preparation --plan rows|pictures    (the whole `plan` command, at two sizes)

The peer is transformers' apply_chat_template, which finds no loss mask, on a sample of the same chats.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.data.files.rows import MAX_ROW_CHARS

MODEL = ModelConfig().name
PEER_ROWS = 2_000
WORDS_PER_CHAT = 345

OURS = """
import sys
from pathlib import Path
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.errors import DataError
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.config.data import DataConfig

file, cache, template = sys.argv[1:]
chat = load_chat_format(ModelConfig(chat_template=template or None))
try:
    data = prepare_data(DataConfig(train=file), chat, 2048, Path(cache))
    print(f"{data.report.read:,} rows, {data.train.sent_tokens.mean():.0f} tokens a row")
except DataError as error:
    print("refused:", str(error).partition(": ")[2][:50])
"""

PLAN = """
import contextlib, os, runpy, sys
sys.argv[0:1] = ["crucible_hydra", "plan"]
with contextlib.redirect_stdout(open(os.devnull, "w")):
    runpy.run_module("crucible_hydra", run_name="__main__")
"""

PEER = """
import itertools, json, pathlib, sys, time
from transformers import AutoTokenizer

file, model, rows, template = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True)
start = time.process_time()
chats = [json.loads(line)["messages"] for line in itertools.islice(open(file), int(rows))]
tokenizer.apply_chat_template(chats, chat_template=pathlib.Path(template).read_text() if template else None)
print(time.process_time() - start)
"""


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: str


def measure(script: str, *arguments: object) -> Measurement:
    """Peak memory is summed over the process and its workers."""
    start, before, peak = time.perf_counter(), os.times(), 0
    with psutil.Popen([sys.executable, "-c", script, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for process in [child, *child.children()]))
            time.sleep(0.05)
        output = child.stdout.read().decode().strip()
    if child.returncode:
        raise SystemExit("A measured process failed.")
    after = os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return Measurement(time.perf_counter() - start, cpu_s, peak / 1e6, output)


def write_chats(path: Path, rows: int) -> None:
    """Distinct chats of one to three exchanges. Words follow Zipf's law over 300,000 forms, as in real prose."""
    vocabulary = load_model_files(MODEL).tokenizer.get_vocab()
    stems = [word[1:] for word in sorted(vocabulary, key=vocabulary.get) if word[0] == "Ġ" and word[1:].isalpha()]
    stems = [stem for stem in stems if stem.isascii()]
    endings = ["", ",", ".", "?", "'s", ":", ".\n\n", "ish", "-based", "42"]
    words = np.array([stem + ending for ending in endings for stem in stems][:300_000], dtype=object)
    weights = np.cumsum(1 / np.arange(10, len(words) + 10))
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for row in range(rows):
            text = words[np.searchsorted(weights, random.random(WORDS_PER_CHAT) * weights[-1])]
            turns = np.array_split(text, 2 * (1 + row % 3))
            messages = [{"role": ("user", "assistant")[i % 2], "content": " ".join(t)} for i, t in enumerate(turns)]
            file.write(json.dumps({"messages": messages}) + "\n")


def write_bad_rows(folder: Path) -> dict[str, Path]:
    contents = {
        "oversized JSONL row": ("large.jsonl", json.dumps({"prompt": "a " * 10 * MAX_ROW_CHARS, "completion": "b"})),
        "oversized JSON row": ("large.json", json.dumps([{"prompt": "a " * 25 * MAX_ROW_CHARS, "completion": "b"}])),
        "oversized lone row": ("lone.json", '{"prompt": "a", "completion": [' + "[]," * 30_000_000 + "1]}"),
        "overlong JSON column": ("column.json", '{"a": [' + "[]," * 30_000_000 + "1]}"),
        "17 MB of [": ("open.json", "[" * 17_000_000),
        "oversized CSV row": ("large.csv", "prompt,completion\n" + "a " * 10 * MAX_ROW_CHARS + ",b\n"),
        "over-nested row": ("deep.jsonl", '{"prompt": "a", "completion": ' + "[" * 10**6 + "]" * 10**6 + "}"),
    }
    for name, content in contents.values():
        (folder / name).write_text(content)
    return {label: folder / name for label, (name, _) in contents.items()}


def write_short_rows(folder: Path, rows: int) -> list[str]:
    with (folder / "rows.jsonl").open("w") as file:
        for row in range(rows):
            prompt = f"Where is my order number {row}? It was due on day {row % 365}."
            file.write(json.dumps({"prompt": prompt, "completion": ("billing", "shipping", "returns")[row % 3]}) + "\n")
    return [f"data.train={folder / 'rows.jsonl'}"]


def write_pictures(folder: Path, rows: int) -> list[str]:
    """Distinct JPEG files of 640 by 480 pixels, in a folder for each of four classes."""
    random = np.random.default_rng(0)
    for row in range(rows):
        (path := folder / "pictures" / f"class{row % 4}" / f"{row}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize((640, 480), 0).save(path)
    return [f"data.train={folder / 'pictures'}", "model=smolvlm-256m"]


def measure_plan(kind: str) -> None:
    write, smaller = {"rows": (write_short_rows, 100_000), "pictures": (write_pictures, 1_000)}[kind]
    for rows in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory() as scratch:
            show(f"{rows:,} {kind}", measure(PLAN, *write(Path(scratch), rows), f"output_dir={scratch}"))


def show(label: str, result: Measurement) -> None:
    print(f"{label:22}{result.wall_s:8.1f}{result.cpu_s:8.1f}{result.peak_mb:9.0f}  {result.output}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--template", help="one of the trl package's templates, in place of SmolLM2's own")
    parser.add_argument("--plan", choices=["rows", "pictures"])
    options = parser.parse_args()
    print(f"{'':22}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    if options.plan:
        measure_plan(options.plan)
        return
    template = ""
    if options.template:
        template = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{options.template}.jinja"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chats = folder / "chats.jsonl"
        write_chats(chats, options.rows)
        show("cold", cold := measure(OURS, chats, folder / "cache", template))
        show("cached", measure(OURS, chats, folder / "cache", template))
        for label, file in write_bad_rows(folder).items():
            show(label, measure(OURS, file, folder / "cache", template))
        sample = min(PEER_ROWS, options.rows)
        peer_s = float(measure(PEER, chats, MODEL, sample, template).output) * options.rows / sample
        print(f"transformers, scaled from {sample:,} rows: {peer_s:.0f} CPU s, {peer_s / cold.cpu_s:.1f} times ours")


if __name__ == "__main__":
    main()
