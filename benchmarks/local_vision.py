"""Training on pictures, against TRL's SFTTrainer: the mean time of a step over three epochs.

    python -m benchmarks.local_vision [--pictures N]

Both sides train SmolVLM-256M's language model in float32 at rank 16, on the same batches of 4 generated pictures of one
tile each, with the encoder frozen. Each runs in a fresh process, and every step is timed. Ours goes through HTTP.
"""

import argparse
import io
import os
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.local_training import LEARNING_RATE, RANK, in_fresh_process

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH, EPOCHS, SIDE = 4, 3, 256


def make_rows(count):
    random = np.random.default_rng(0)
    question = [{"type": "image"}, {"type": "text", "text": "Which number is this?"}]
    return [
        {
            "images": [Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((SIDE, SIDE))],
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": f"It is {index}."}]}],
        }
        for index in range(count)
    ]


def load_processor():
    from transformers import AutoProcessor

    # As we scale such a picture. With do_image_splitting=False it would be enlarged first, and get other pixels.
    return AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 512})


def as_data(batch, processor):
    from crucible_hydra.tinker.images import ImageChunk
    from crucible_hydra.tinker.values import Datum

    def encode(text, **images):
        return processor(text=text, add_special_tokens=False, **images)["input_ids"][0]

    sequences = []
    for row in batch:
        prompt = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
        answer = encode(processor.apply_chat_template(row["prompt"] + row["completion"]).removeprefix(prompt))
        row["images"][0].save(file := io.BytesIO(), "png")
        picture = ImageChunk.of(file.getvalue(), len(encode("<image>", images=row["images"])))
        before, after = prompt.split("<image>")
        sequences.append(([*encode(before), *picture.ids(), *encode(after), *answer], len(answer)))
    data, trained = [], sum(count for _, count in sequences)
    for tokens, count in sequences:
        weights = (np.arange(1, len(tokens)) >= len(tokens) - count).astype(np.float32) / trained
        data.append(Datum(tokens[:-1], {"target_tokens": np.array(tokens[1:]).clip(min=0), "weights": weights}))
    return data


def train_ours(count):
    from crucible_hydra.config.schema import LoraConfig
    from crucible_hydra.local.launcher import LocalService
    from crucible_hydra.tinker.client import open_client
    from crucible_hydra.tinker.session import Session
    from crucible_hydra.tinker.values import TRAINED_LOGPROBS_ONLY, AdamParams

    rows, processor = make_rows(count), load_processor()
    batches = [as_data(rows[start : start + BATCH], processor) for start in range(0, count, BATCH)] * EPOCHS
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalService([MODEL], Path(folder), "cpu") as service,
        open_client(service.base_url, service.api_key) as client,
        Session(client, MODEL, LoraConfig(rank=RANK), seed=0, user_metadata={TRAINED_LOGPROBS_ONLY: "1"}) as session,
    ):
        session.save_checkpoint("loaded").result()
        started = time.perf_counter()
        steps = [(session.forward_backward(data), session.optim_step(AdamParams(LEARNING_RATE))) for data in batches]
        steps[-1][1].result()
        return (time.perf_counter() - started) / len(steps), steps[0][0].result().metrics["loss:sum"]


def train_trl(count):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText
    from trl import SFTConfig, SFTTrainer

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        config = SFTConfig(
            **{"output_dir": folder, "use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential", "max_length": None},
            **{"num_train_epochs": EPOCHS, "learning_rate": LEARNING_RATE, "max_grad_norm": 0, "logging_steps": 1},
            **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        )
        trainer = SFTTrainer(
            AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
            config,
            train_dataset=Dataset.from_list(make_rows(count)),
            processing_class=load_processor(),
            peft_config=LoraConfig(r=RANK, lora_alpha=32, target_modules=r".*text_model.*_proj"),
        )
        output = trainer.train()
    return output.metrics["train_runtime"] / output.global_step, trainer.state.log_history[0]["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pictures", type=int, default=8, choices=range(BATCH, 65, BATCH), metavar="N")
    count = parser.parse_args().pictures
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    (ours, our_loss), (theirs, their_loss) = (in_fresh_process(side, count) for side in (train_ours, train_trl))
    print(f"{count} pictures, {EPOCHS} epochs\n{'':16}{'a step':>9}{'first loss':>12}{'our speed':>11}")
    print(f"{'crucible_hydra':16}{ours:7.2f} s{our_loss:12.4f}")
    print(f"{'TRL':16}{theirs:7.2f} s{their_loss:12.4f}{theirs / ours:10.2f}x")
    if abs(our_loss - their_loss) > 1e-3:
        sys.exit("The first losses differ, so the two sides did not do the same work.")


if __name__ == "__main__":
    main()
