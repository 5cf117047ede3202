"""Answers in place of the sampler: looks the order up that the user named, and then reports the result."""

import json
import re

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.compose import PACKAGED_CONF
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import SampledSequence
from tests.chat.templates import ids

TEMPLATE = f"model.chat_template={PACKAGED_CONF / 'data/examples/tools.jinja'}"


def play_the_clerk(monkeypatch, model):
    """Returns the list that each prompt is added to. About half of the answers that are not greedy name no status."""
    chat, prompts = load_chat_format(model), []

    def sample(self, prompt, params, **_):
        prompts.append(text := chat.decode(prompt))
        role, said = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.DOTALL)[-1]
        if role == "tool":
            answer = "No idea." if params.temperature == 1 and params.seed % 2 else f"It is {said}."
        else:
            # Not the template's spacing, so these tokens are in a later prompt only if it extends them.
            call = {"name": "track", "arguments": {"order": int(re.search(r"\d+", said)[0])}}
            answer = f"<tool_call>{json.dumps(call, separators=(',', ':'))}</tool_call>"
        tokens = ids(chat, f"{answer}<|im_end|>")
        return resolved([SampledSequence(tokens, [-1.0] * len(tokens), "stop")])

    monkeypatch.setattr(Session, "sample", sample)
    return prompts
