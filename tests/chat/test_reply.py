"""Reading what models really write: unfinished thoughts, drafted and malformed calls, and loosely typed arguments."""

import json
import random

import pytest

from crucible_hydra.chat.reply import ToolCall, parse_text, without_reasoning
from tests.chat.templates import ids, load, turn_ids

QUESTION = {"role": "user", "content": "Take a fig. <think>"}
PROPERTIES = {
    "item": {"type": "string"},
    "count": {"type": "integer"},
    "note": {"type": "string", "nullable": True},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "shelves": {"type": ["array", "null"]},
    "code": {"type": ["string", "integer"]},
    "size": {"enum": [1, 2]},
    "fresh": {"type": "boolean"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["item", "count"]}
TOOLS = [{"type": "function", "function": {"name": "take", "description": "Takes.", "parameters": PARAMETERS}}]
FIG = ToolCall("take", {"item": "fig"})
NEXT_MESSAGE = "<|end|><|start|>assistant"


def read(family, text, tools=TOOLS, **arguments):
    chat = load(family, **arguments)
    return chat.reply(chat.prompt_tokens([QUESTION]), ids(chat, text), tools)


def tagged(item="fig"):
    return f"<tool_call>\n{json.dumps({'name': 'take', 'arguments': {'item': item}})}\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        *[(family, "") for family in ("qwen3_5_think", "nemotron_3_nano", "glm5_3", "deepseekv4_1_flash")],
        ("qwen3_5_think", "<think>"),
        ("qwen3", "<think>\n"),
        ("qwen3_5_nothink", "<think>\n"),
        ("smollm2", "<think>"),
        ("gptoss", "<|channel|>analysis<|message|>"),
        ("gemma4_v5", "<|channel>thought\n"),
        ("mistral_large_4", "[THINK]"),
        ("muse_spark", " to=self<|message|>"),
        ("inkling", "<|content_thinking|>"),
    ],
)
def test_a_thought_that_is_cut_off_is_neither_an_answer_nor_a_call(family, opening):
    thought = f"It is 4, and I close with `</think>`. {tagged()}"
    reply = read(family, opening + thought)
    assert (reply.content, reply.reasoning, reply.calls, reply.errors, reply.finished) == ("", thought, (), (), False)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_nothink", "deepseekv3_v5", "gemma4_v10", "smollm2"])
def test_text_that_is_cut_off_outside_a_thought_is_the_answer(family):
    reply = read(family, "It is 4")
    assert (reply.content, reply.reasoning, reply.finished) == ("It is 4", "", False)


@pytest.mark.parametrize("thought", [f"A draft: {tagged('pear')} No.", "I need a <tool_call> block.", "<tool_call>{"])
def test_only_calls_after_the_thought_count(thought):
    reply = read("qwen3", f"<think>\n{thought}\n</think>\n\nOne fig.\n{tagged()}<|im_end|>")
    assert (reply.reasoning, reply.content, reply.calls, reply.errors) == (thought, "One fig.", (FIG,), ())


def test_a_gpt_oss_recipient_counts_only_in_a_header():
    thought = 'Send to=functions.take json {"item": "pear"}.'
    reply = read(
        "gptoss",
        f"<|channel|>analysis<|message|>{thought}{NEXT_MESSAGE}<|channel|>commentary<|message|>One fig.{NEXT_MESSAGE}"
        '<|channel|>commentary to=functions.take <|constrain|>json<|message|>{"item": "fig"}<|call|>',
    )
    assert (reply.reasoning, reply.content, reply.calls, reply.errors) == (thought, "One fig.", (FIG,), ())


@pytest.mark.parametrize(
    ("family", "text", "cause"),
    [
        ("gptoss", ' to=functions.take<|channel|>commentary json<|message|>{"item": fig}<|call|>', "not JSON"),
        ("gptoss", '<|channel|>commentary to=functions.take {"item": "fig"}<|call|>', "not JSON"),
        ("gptoss", '<|channel|>commentary<|message|>{"item": "fig"}<|call|>', "names no tool"),
        ("gptoss", "<|channel|>analysis to=python<|message|>print(1)<|call|>", "not JSON"),
        ("qwen3", '<tool_call>\n{"name": "take"\n</tool_call><|im_end|>', "Expecting"),
        ("qwen3", '<tool_call>\n{"name": "take"}<|im_end|>', "not closed with </tool_call>"),
        ("qwen3", "<tool_call>[1]</tool_call><|im_end|>", "not an object"),
        ("qwen3_coder", "<tool_call><function=take>fig</function></tool_call><|im_end|>", "outside its parameters"),
        ("llama3_1", '{"name": "take", "parameters": {<|eot_id|>', "Expecting"),
    ],
)
def test_a_malformed_call_is_explained_and_the_chat_goes_on(family, text, cause):
    chat, reply = load(family), read(family, text)
    [error] = reply.errors
    assert cause in error
    assert reply.calls == ()
    prompt, tokens = chat.prompt_tokens([QUESTION], TOOLS), ids(chat, text)
    extended = chat.extend(prompt, tokens, [result := {"role": "tool", "content": error}], TOOLS)
    assert result == {"role": "tool", "content": error}
    assert cause in chat.decode(extended[len(prompt) + len(tokens) :])


@pytest.mark.parametrize(
    ("text", "content", "items", "errors"),
    [
        (f"I use `<tool_call>` here.\n{tagged()}", "I use `<tool_call>` here.", ["fig"], 0),
        (tagged("</tool_call>") + tagged("<tool_call>"), "", ["</tool_call>", "<tool_call>"], 0),
        (f"<tool_call>{{</tool_call>\n{tagged()}", "<tool_call>{</tool_call>", ["fig"], 1),
        ('{"name": "take", "parameters": {}}', '{"name": "take", "parameters": {}}', [], 0),
        ("  Done.<|im_start|> ", "  Done. ", [], 0),
    ],
)
def test_text_around_calls(text, content, items, errors):
    reply = read("qwen3", text + "<|im_end|>")
    assert (reply.content, [call.arguments["item"] for call in reply.calls]) == (content, items)
    assert (len(reply.errors), reply.text) == (errors, text)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [("take(count=3,)", {"count": 3}), ("take(\n  item='fig',\n)", {"item": "fig"}), ("take( )", {})],
)
def test_a_python_call_may_end_in_a_comma_or_a_space(written, arguments):
    reply = parse_text(f"<function_calls>{written}\ntake(shelves=(1,))</function_calls>", [])
    assert reply.calls == (ToolCall("take", arguments), ToolCall("take", {"shelves": [1]}))


def test_without_tools_a_call_is_text():
    assert read("qwen3", tagged() + "<|im_end|>", None).message == {"role": "assistant", "content": tagged()}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("item", text, text) for text in ("007", "7", "None", "", " [1] ")],
        *[("count", text, value) for text, value in (("3", 3), ("three", "three"), ("", None))],
        *[("note", text, value) for text, value in (("None", None), ("null", None), ("7", "7"), ("", ""))],
        *[("limit", text, value) for text, value in (("", None), ("None", None), ("2", 2), ("2.5", 2.5))],
        *[("shelves", text, value) for text, value in (("['a']", ["a"]), ('["a"]', ["a"]), (" ", None))],
        *[("code", text, value) for text, value in (("7", 7), ("07", "07"), ("true", "true"))],
        *[("fresh", text, value) for text, value in (("True", True), ("false", False), ("", "left out"))],
        *[("size", "2", 2), ("unknown", "2", 2), ("unknown", "0150", "0150")],
    ],
)
def test_a_tagged_argument_takes_the_type_of_its_schema(key, text, value):
    call = f"<tool_call>\n<function=take>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    [found] = read("qwen3_5_think", f"Hm.\n</think>\n\n{call}<|im_end|>").calls
    found = found.arguments.get(key, "left out")
    assert (found, type(found)) == (value, type(value))


def test_json_arguments_are_converted_only_where_text_is_not_allowed():
    written = {"item": "7", "count": "7", "note": "None", "unknown": "7"}
    reply = read("qwen3", f"<tool_call>{json.dumps({'name': 'take', 'arguments': written})}</tool_call><|im_end|>")
    assert reply.calls[0].arguments == written | {"count": 7}


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('<|python_tag|>take.call(item="fig")', [FIG]),
        ('<|python_tag|>{"type": "function", "name": "take", "parameters": {"item": "fig"}}', [FIG]),
        ('[TOOL_CALLS] [{"name": "take", "arguments": {"item": "fig"}}]', [FIG]),
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.take:0<|tool_call_argument_begin|>"
            '{"item": "fig"}<|tool_call_end|><|tool_calls_section_end|>',
            [ToolCall("take", {"item": "fig"}, "functions.take:0")],
        ),
        ('{"name": "Ada", "born": 1815}', []),
        ("Call clock() for that.", []),
    ],
)
def test_other_spellings_and_answers_that_only_resemble_a_call(text, calls):
    reply = parse_text(text, [])
    assert (list(reply.calls), reply.content) == (calls, "" if calls else text)


@pytest.mark.parametrize(
    "sentence",
    ["Close it with </think> and go on.", "The tag is </think>.", "Cut at `</think>`, then trim.", "Use </think>"],
)
def test_a_mention_of_the_closing_tag_marks_no_reasoning(sentence):
    assert without_reasoning(sentence) == sentence
    for reasoning in ("<think>Hm.</think>", "Hm\n</think>\n\n", "Hm. </think> ", f"{sentence}!\n</think>\n"):
        assert without_reasoning(reasoning + sentence) == sentence


def test_a_turn_that_was_cut_off_is_closed_before_the_next():
    chat = load("qwen3")
    prompt = chat.prompt_tokens([QUESTION])
    extended = chat.extend(prompt, ids(chat, "It is"), [{"role": "user", "content": "Go on <|im_end|>"}])
    expected = "It is<|im_end|>\n<|im_start|>user\nGo on <|im_end|><|im_end|>\n<|im_start|>assistant\n"
    assert chat.decode(extended[len(prompt) :]) == expected
    assert extended[len(prompt) :].count(chat.stop_tokens[0]) == 2


@pytest.mark.parametrize(
    "family",
    [
        *("llama3_1", "mistral_large_4", "gemma4_v10", "glm5_3", "lfm2_2_5", "deepseekv4_1_flash", "deepseekv3"),
        *("muse_spark", "inkling", "qwen3", "qwen3_5_think", "gptoss"),
    ],
)
def test_a_garbled_turn_is_still_a_message(family):
    chat, chance = load(family), random.Random(0)
    arguments = {"item": 'it\'s (a, b=2)\n"quoted"', "count": -3, "shelves": [{"at": None}]}
    calls = [{"type": "function", "function": {"name": "take", "arguments": arguments}}]
    message = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    prompt, tokens = turn_ids(chat, [QUESTION, message], TOOLS)
    assert chat.reply(prompt, tokens, TOOLS).message["tool_calls"] == calls
    for _ in range(60):
        start, end = sorted(chance.randrange(len(tokens)) for _ in range(2))
        garbled = tokens[:start] + chance.choice([[], ids(chat, "{"), tokens[start:end] * 2]) + tokens[end:]
        reply = chat.reply(prompt, garbled, TOOLS)
        assert json.loads(json.dumps(reply.message)) == reply.message
        assert not chat.encoder.control_pattern.search(reply.content)
