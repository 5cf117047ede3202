"""Prompts that a template does not write by itself: lists of tools, Kimi's call ids and begun turns."""

import pickle

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from crucible_hydra.chat.reply import ToolCall
from crucible_hydra.errors import BrokenRowError
from tests.chat.templates import format_of, ids, load, turn_ids
from tests.chat.test_reply import TOOLS

QUESTION = {"role": "user", "content": "Take a fig."}
# Like Kimi K2's, it writes a call's id and not its name.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_user|>assistant<|im_middle|>{% endif %}"
)


def calling(*items):
    calls = [{"id": item, "function": {"name": "take", "arguments": {"item": item}}} for item in items]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def test_kimis_calls_and_results_are_paired_by_named_ids():
    chat = format_of(KIMI)
    results = [{"role": "tool", "tool_call_id": item, "content": item} for item in ("pear", "fig")]
    prompt, tokens = turn_ids(chat, [QUESTION, calling("fig", "pear"), *results, calling("plum", "lime")], TOOLS)
    assert "functions.take:1\npear" in chat.decode(prompt)
    assert "functions.take:0\nfig" in chat.decode(prompt)
    assert chat.reply(prompt, tokens, TOOLS).calls == (
        ToolCall("take", {"item": "plum"}, "functions.take:2"),
        ToolCall("take", {"item": "lime"}, "functions.take:3"),
    )
    added = chat.decode(chat.extend(prompt, tokens, [{"role": "tool", "content": x} for x in ("one", "two")], TOOLS))
    assert "functions.take:2\none" in added
    assert "functions.take:3\ntwo" in added
    assert chat.decode(chat.begin_call(prompt, "take")).endswith("functions.take:0<|tool_call_argument_begin|>{")


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_tools_go_into_the_system_prompt_of_a_template_that_lists_none(system):
    chat, unlisted = load("deepseekv3_v5"), load("deepseekv3_v5", list_tools=False)
    prompt = chat.prompt_tokens([*system, QUESTION], TOOLS)
    text = chat.decode(prompt)
    assert text.startswith("<s>Be brief.\n\n## Tools" if system else "<s>## Tools")
    assert '### take\nDescription: Takes.\n\nParameters: {"type": "object"' in text
    example = text.partition("parameters:\n")[2].partition("<\uff5cUser")[0]
    assert chat.reply(prompt, ids(chat, example), []).calls == (ToolCall("tool_name", {"parameter": "value"}),)
    assert unlisted.prompt_tokens([*system, QUESTION], TOOLS) == chat.prompt_tokens([*system, QUESTION])
    assert pickle.loads(pickle.dumps(unlisted)).fingerprint == unlisted.fingerprint != chat.fingerprint
    assert load("qwen3", list_tools=False).fingerprint == load("qwen3").fingerprint


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_full_template_gives_another_program_our_list_of_tools(system, tools):
    chat, messages = load("deepseekv3_v5"), [*system, QUESTION]
    [text], _ = render_jinja_template(
        [messages], tools, chat_template=chat.full_template, add_generation_prompt=True, bos_token="<s>"
    )
    assert text == chat.decode(chat.prompt_tokens(messages, tools))
    assert format_of(chat.full_template).prompt_tokens(messages, tools) == chat.prompt_tokens(messages, tools)
    assert load("qwen3").full_template == load("qwen3").template


def test_tools_are_listed_for_a_template_that_reads_only_parts():
    bare = KIMI.partition("{% endif %}")[2]
    plain, by_parts = format_of(bare), format_of(bare.replace("{{ m.content }}", "{{ m.content[0].text }}"))
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert "Be brief.\n\n## Tools" in plain.decode(plain.prompt_tokens(messages, TOOLS))
    assert by_parts.prompt_tokens(messages, TOOLS) == plain.prompt_tokens(messages, TOOLS)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gptoss"])
def test_a_begun_thought_is_continued(family):
    chat = load(family)
    inline = [] if family == "gptoss" else [{"content": "<think>\nFirst"}]
    for begun in [{"content": "", "reasoning_content": "First"}, *inline]:
        prompt = chat.prompt_tokens([QUESTION, {"role": "assistant", **begun}])
        assert chat.decode(prompt).count("<think>") <= 1
        reply = chat.reply(prompt, ids(chat, ", 4"))
        assert (reply.reasoning, reply.content) == ("First, 4", "")


def test_a_last_answer_may_be_closed_instead_and_begun_reasoning_needs_a_place():
    chat, begun = load("smollm2"), {"role": "assistant", "content": "One"}
    assert chat.decode(chat.prompt_tokens([QUESTION, begun], continue_last=False)).endswith("\n<|im_start|>assistant\n")
    assert chat.prompt_tokens([QUESTION, begun | {"content": ""}]) == chat.prompt_tokens([QUESTION])
    with pytest.raises(BrokenRowError, match="begun reasoning"):
        chat.prompt_tokens([QUESTION, begun | {"content": "", "reasoning_content": "Hm"}])


@pytest.mark.parametrize(
    ("family", "arguments", "length"),
    [
        *[(family, {}, 4096) for family in ("qwen3", "qwen3_5_think", "gptoss", "olmo3_think", "deepseek_r1_distill")],
        *[(family, {}, 256) for family in ("smollm2", "llama3_2", "qwen2_5", "qwen3_5_nothink", "deepseekv3_v5")],
        *[(family, {"enable_thinking": False}, 256) for family in ("qwen3", "qwen3_5_think")],
        ("deepseekv3_v5", {"thinking": True}, 4096),
    ],
)
def test_a_model_that_thinks_gets_room_for_it(family, arguments, length):
    chat = load(family, **arguments)
    assert (chat.max_tokens(None), chat.max_tokens(12)) == (length, 12)
