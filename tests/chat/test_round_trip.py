"""A message that is rendered and then parsed is the same message, on every template that TRL ships."""

import random

import pytest

from crucible_hydra.errors import BrokenRowError
from tests.chat.templates import NAMES, ids, load, turn_ids

QUESTION = {"role": "user", "content": "What is in <think> the box?"}
WORDS = ["six", "It's", '"so"', "a, b=2)", "é你好🙂", "{x}", "1 < 2", "7", "None", "to=me", "line\nbreak", "[1]"]
PROPERTIES = {"text": "string", "zip": "string", "days": "integer", "metric": "boolean", "at": "object"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "A value."} for key, kind in PROPERTIES.items()},
            },
        },
    }
    for name in ("get-forecast", "clock")
]
WITHOUT_CALLS = (
    *("idefics", "llava", "smolvlm"),
    *("cohere", "lfm2_v3", "llama3_1_v2", "olmo3_think", "phi", "smollm2", "qwen2_5_vl", "qwen2_base"),
    *("gemma ", "gemma3 ", "lfm2 ", "llama3 ", "qwen2 ", "mistral ", "mistral_v"),
)


def sentence(chance):
    return " ".join(["So", *chance.choices(WORDS, k=chance.randint(1, 5)), "it is."])


def random_call(chance):
    arguments = {
        "text": sentence(chance),
        "zip": chance.choice(["0150", "150", "true", "None", ""]),
        "days": chance.randint(-9, 9),
        "metric": chance.random() < 0.5,
        "at": {"hours": [6, 18.5], "zone": "UTC", "exact": False},
    }
    kept = {key: value for key, value in arguments.items() if chance.random() < 0.7}
    return {"type": "function", "function": {"name": chance.choice(TOOLS)["function"]["name"], "arguments": kept}}


def check(chat, history, message, tools):
    """Returns the prompt and the tokens. A template need not write reasoning, or text beside a call."""
    prompt, tokens = turn_ids(chat, [*history, message], tools)
    reply, written = chat.reply(prompt, tokens, tools), chat.decode(tokens)
    expected = {key: value for key, value in message.items() if not key.endswith("content") or value in written}
    found = reply.message | {"content": reply.content.strip()}
    assert (found, reply.errors, reply.finished) == ({"content": ""} | expected, (), True), written
    for size in range(0, len(tokens), 7):
        so_far = chat.reply(prompt, tokens[:size], tools, partial=True)
        assert reply.content.startswith(so_far.content), written
        assert reply.reasoning.startswith(so_far.reasoning), written
        assert reply.calls[: len(so_far.calls)] == so_far.calls, written
    return prompt, tokens


@pytest.mark.parametrize("name", NAMES)
def test_a_rendered_message_is_parsed_back_and_extended(name):
    chat, chance = load(name), random.Random(name)
    answer = {"role": "assistant", "content": sentence(chance), "reasoning_content": "Hm. " + sentence(chance)}
    prompt, tokens = check(chat, [QUESTION], answer, None)
    follow_up = {"role": "user", "content": "And then?"}
    extended = chat.extend(prompt, tokens, [follow_up])
    assert extended[: len(prompt) + len(tokens)] == prompt + tokens
    added = chat.decode(extended[len(prompt) + len(tokens) :])
    rendered = chat.decode(chat.prompt_tokens([QUESTION, answer, follow_up]))
    assert "And then?" in added
    assert rendered.endswith(added)
    assert chat.reply(extended, tokens) == chat.reply(prompt, tokens)

    begun = chat.prompt_tokens([QUESTION, {"role": "assistant", "content": "Step 1: "}])
    assert chat.decode(begun).endswith("Step 1: ")
    continued = chat.reply(begun, ids(chat, "add."))
    assert (continued.content, continued.begun.strip(), continued.text) == ("Step 1: add.", "Step 1:", "add.")

    if f"{name} ".startswith(WITHOUT_CALLS):
        with pytest.raises(BrokenRowError, match="tool"):
            chat.extend(prompt, tokens, [{"role": "tool", "content": "sunny"}])
        return
    single = name.startswith(("llama3", "gptoss", "deepseek_r1", "deepseekv3_v3"))
    for _ in range(3):
        calls = [random_call(chance) for _ in range(1 if single else chance.randint(1, 3))]
        message = answer | {"content": "" if single else chance.choice(["", sentence(chance)]), "tool_calls": calls}
        prompt, tokens = check(chat, [QUESTION], message, TOOLS)
    assert "get-forecast" in chat.decode(prompt)
    results = [{"role": "tool", "name": call["function"]["name"], "content": "sunny"} for call in calls]
    named = [call | {"id": f"call{number:05d}"} for number, call in enumerate(calls)]
    extended = chat.extend(prompt, tokens, results, TOOLS)
    added = chat.decode(extended[len(prompt) + len(tokens) :])
    assert extended[len(prompt) + len(tokens)] not in chat.stop_tokens
    assert added.count("sunny") == len(results)
    assert chat.decode(
        chat.prompt_tokens([QUESTION, message | {"content": "", "tool_calls": named}, *results], TOOLS)
    ).endswith(added)

    for tool in (calls[0]["function"]["name"], None):
        message = {"role": "assistant", "content": "", "tool_calls": calls[:1]}
        prompt, tokens = turn_ids(chat, [QUESTION, message], TOOLS)
        forced = chat.begin_call(prompt, tool)
        assert (prompt + tokens)[: len(forced)] == forced
        assert tool is None or tool in chat.decode(forced[len(prompt) :])
        assert chat.reply(forced, (prompt + tokens)[len(forced) :], TOOLS).message == message
