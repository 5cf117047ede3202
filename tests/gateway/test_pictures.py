"""Pictures through the gateway: served, and in an agent's episodes."""

import base64
import io
import random

import openai
import pytest
from PIL import Image

from tests.gateway import agents
from tests.gateway.test_serve import start_serving
from tests.lab import write_rows
from tests.local.wire import KEY, InProcessService


def data_url(seed, side=24):
    Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side**2)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    return [{"role": "user", "content": parts}]


def first_logprob(client, model, url, **settings):
    settings |= {"max_tokens": 1, "temperature": 0, "logprobs": True}
    answer = client.chat.completions.create(model=model, messages=showing(url), **settings)
    return answer.choices[0].logprobs.content[0].logprob


def test_an_agent_is_trained_on_pictures_and_both_servers_show_them_to_the_model(lab, tiny_vlm):
    write_rows(lab.folder / "shown.jsonl", [{"messages": showing(data_url(seed))} for seed in range(2)])
    rows = ("data.train=shown.jsonl", "data.eval=null", "data.eval_fraction=0", "data.max_image_side=32")
    agent = (
        "method=rl",
        f"method.agent={agents.__name__}.as_the_row_says",
        "method.group_size=3",
        "method.max_tokens=4",
    )
    run_id = lab.train(f"model.name={tiny_vlm}", *rows, *agent, "trainer.max_steps=1").run_id
    assert lab.history(run_id, "train/failed_episodes") == {1: 0}
    assert abs(lab.history(run_id, "train/sampler_kl")[1]) < 1e-4

    served = openai.OpenAI(base_url=start_serving(lab, "base")[1], api_key=lab.service.api_key)
    with InProcessService([tiny_vlm], lab.folder / "weights", for_openai=True) as wire:
        local = openai.OpenAI(base_url="http://127.0.0.1/oai/api/v1", api_key=KEY, http_client=wire.http)
        first, second = (first_logprob(local, tiny_vlm, data_url(seed)) for seed in range(2))
        assert first_logprob(local, tiny_vlm, data_url(0), top_logprobs=1) == pytest.approx(first, abs=1e-4)
    assert first_logprob(served, "any", data_url(0)) == pytest.approx(first, abs=1e-4) != second
    assert first_logprob(served, "any", data_url(0, side=900)) < 0  # Far more bytes than a text of the context has.
    (lab.folder / "own.png").write_bytes(base64.b64decode(data_url(0).partition(",")[2]))
    for place in (str(lab.folder / "own.png"), (lab.folder / "own.png").as_uri(), f"{lab.service.base_url}/own.png"):
        with pytest.raises(openai.BadRequestError, match=r"Cannot write the prompt: .*picture"):
            first_logprob(served, "any", place)
    with pytest.raises(openai.BadRequestError, match="no token ids"):
        first_logprob(served, "any", data_url(0), extra_body={"return_token_ids": True})
