"""The methods that read two sets of weights, on a vision-language model."""

import json
import math

import pytest
from PIL import Image

from tests.lab import reported, write_rows

ROWS = {
    "dpo": lambda dark: {"chosen": "dark" if dark else "light", "rejected": "light" if dark else "dark"},
    "kto": lambda dark: {"completion": "dark", "label": dark},
}


@pytest.mark.parametrize(("method", "start"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_it_learns_from_the_picture_alone_and_answers_about_one(lab, tiny_vlm, method, start):
    for number in range(4):
        Image.new("L", (20, 20), 255 * (number % 2) ^ number).save(lab.folder / f"{number}.png")
    found = [{"image": f"{number}.png", "prompt": "Shade?", **ROWS[method](number % 2 == 0)} for number in range(4)]
    write_rows(lab.folder / "train.jsonl", found)
    settings = ("data.eval=train.jsonl", "data.overlap=keep", "trainer.epochs=4", "eval.every=4")
    result = lab.train(f"method={method}", f"model.name={tiny_vlm}", *settings)
    assert result.baseline["eval/loss"] == pytest.approx(start, abs=1e-4)
    assert result.best.metrics["eval/loss"] < start - 1e-3

    def prompt_tokens(*parts):
        (lab.folder / "chat.json").write_text(json.dumps([{"role": "user", "content": list(parts)}]))
        return reported("sample", "best", "--messages", "chat.json", "--max-tokens", 1)["prefill_tokens"]

    text, picture = {"type": "text", "text": "Shade?"}, {"type": "image_url", "image_url": {"url": "0.png"}}
    assert prompt_tokens(picture, text) > prompt_tokens(text) + 4
