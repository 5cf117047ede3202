"""`serve CKPT` in a process of its own, with the `openai` package as its client."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.compose import PACKAGED_CONF
from tests.gateway.scripted import TOOLS
from tests.lab import command, reported, wait_until

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from crucible_hydra.cli.main import run
run()
"""
RUN = (
    f"model.chat_template={PACKAGED_CONF / 'data/examples/tools.jinja'}",
    *("data.system=Be brief.", "data.prompt_template='Question: {prompt}'", "trainer.max_steps=2"),
    *(f"model.price.{kind}=1000" for kind in ("train", "prefill", "sample")),
)


def start_serving(lab, *words):
    """The process, and the base URL that it prints."""
    server = lab.start("serve", *words, "--port=0", program=("-c", WITHOUT_TORCH))
    line = server.stdout.readline()
    assert line, server.stderr.read()
    return server, re.search(r"http://\S+", line)[0]


def test_a_registered_checkpoint_is_served_as_it_was_trained_within_a_recorded_budget(lab):
    lab.train(*RUN)
    assert command("checkpoints", "register", "best", "animals", "--alias=live").status == 0
    sampled = reported("sample", "best", "Which?", "--temperature=0", "--max-tokens=5")
    before = reported("runs", "--all")["cost_usd"]
    server, url = start_serving(lab, "models:/animals@live", "--budget-usd=1")
    client, usages = openai.OpenAI(base_url=url, api_key=lab.service.api_key), []

    def ask(text, **settings):
        messages, settings = [{"role": "user", "content": text}], {"temperature": 0, "max_tokens": 5} | settings
        answer = client.chat.completions.create(model="gpt-4o", messages=messages, **settings)
        usages.append(answer.usage.prompt_tokens * len(answer.choices) + answer.usage.completion_tokens)
        return answer

    for text in ("Which?", "Question: Which?"):
        answer = ask(text)
        assert (answer.model, answer.choices[0].message.content) == (sampled["checkpoint"], sampled["text"])
    written = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Question: Which?"}]
    expected = load_chat_format(lab.config(*RUN).model).prompt_tokens(written, TOOLS)
    assert ask("Which?", tools=TOOLS, extra_body={"return_token_ids": True}).prompt_token_ids == expected
    assert len({choice.message.content for choice in ask("Which?", n=2, seed=1, temperature=1).choices}) == 2
    # Each holds more than half of the budget while it is open, and ends at its first token.
    first = ask("Which?", max_tokens=1).choices[0].message.content
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: ask("Which?", max_tokens=500, stop=first), range(3)))) == 3
    with pytest.raises(openai.APIStatusError, match="higher --budget-usd") as caught:
        ask("Which?", max_tokens=1000)
    assert (caught.value.status_code, caught.value.code) == (402, "insufficient_quota")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="tml-wrong").models.list()
    wait_until(lambda: reported("runs", "--all")["cost_usd"] - before == pytest.approx(sum(usages) / 1000))
    server.send_signal(signal.SIGTERM)
    assert re.fullmatch(r"Used .* cost \$.*\nInterrupted.*\n", server.communicate(timeout=60)[1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give either a CKPT"),
        (["best", "--model=a"], "Give either a CKPT"),
        (["--model=a", "--budget-usd=1"], "--budget-usd has no effect on `serve --model`"),
        (["best", "--device=cpu"], "--device has no effect on `serve CKPT`"),
    ],
)
def test_flags_of_the_other_form_are_refused(words, cause):
    printed = command("serve", *words)
    assert (printed.status, cause in printed.err) == (2, True), printed.err
