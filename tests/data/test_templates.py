"""Loss masks on the real templates, token by token."""

from datetime import date

import pytest

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.chat.template import Template
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.data.shapes.messages import read_chat
from crucible_hydra.errors import BrokenRowError, ConfigError, DataError
from tests.chat.templates import load
from tests.data.chats import TOOLS, assistant, call, pair, result, spans, system, trained_text, user
from tests.data.families import DEEPSEEK_BOS, DEEPSEEK_USER, FAMILIES, TEMPLATES, deepseek
from tests.data.families import DEEPSEEK_EOS as EOS

CHAT = [system("Be brief."), user("One?"), assistant("First."), user("Two?"), assistant("Second.")]
TOOL_CHAT = [user("Weather?"), call(), result("Sunny"), assistant("It is sunny.")]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("qwen3", {}, [[f"{EMPTY_THOUGHT}First.<|im_end|>"], [f"{EMPTY_THOUGHT}Second.<|im_end|>"]]),
        ("qwen3", {"enable_thinking": False}, [["First.<|im_end|>"], ["Second.<|im_end|>"]]),
        ("qwen3_5_think", {}, [["\n</think>\n\nFirst.<|im_end|>"], ["\n</think>\n\nSecond.<|im_end|>"]]),
        ("qwen3_5_think", {"enable_thinking": False}, [["First.<|im_end|>"], ["Second.<|im_end|>"]]),
        ("llama3_2", {}, [["First.<|eot_id|>", "Second.<|eot_id|>"]]),
        ("gptoss", {}, [[f"{FINAL}First.<|return|>"], [f"{FINAL}Second.<|return|>"]]),
        ("deepseekv3_v5", {}, [[f"First.{EOS}", f"Second.{EOS}"]]),
        ("deepseekv3_v5", {"thinking": True}, [[f"</think>First.{EOS}"], [f"</think>Second.{EOS}"]]),
        ("deepseekv3", {}, [[f"\n</think>\n\nFirst.{EOS}"], [f"\n</think>\n\nSecond.{EOS}"]]),
        ("glm4moe", {}, [["\n<think></think>\nFirst.<|user|>", "\n<think></think>\nSecond.<|user|>"]]),
    ],
)
def test_only_answers_are_trained_and_a_chat_splits_only_where_it_must(prepare, family, name, arguments, expected):
    chat = family(name, **arguments)
    assert trained_text(prepare([{"messages": CHAT}], chat).train, chat) == expected


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("messages", "tools"), [(CHAT, None), (TOOL_CHAT, TOOLS)], ids=["chat", "tools"])
def test_each_turn_follows_its_sampling_prompt_and_ends_at_its_only_stop(prepare, family, name, messages, tools):
    chat = family(name)
    split = prepare([{"messages": messages, "tools": tools}], chat).train
    turns = [(e.tokens[:start].tolist(), e.tokens[start:end]) for e in split.examples(0) for start, end in spans(e)]
    prompts = [
        chat.prompt_tokens(*read_chat(messages[:i], tools)) for i, m in enumerate(messages) if m["role"] == "assistant"
    ]

    assert [context for context, _ in turns] == prompts
    for _, answer in turns:
        assert [token in chat.stop_tokens for token in answer] == [False] * (len(answer) - 1) + [True]
    assert split.cases()[0].prompt_tokens == prompts[-1]
    assert split.sent_tokens[0] == sum(len(example.tokens) - 1 for example in split.examples(0))
    assert split.trained_tokens[0] == sum(len(answer) for _, answer in turns)
    if bos := FAMILIES[name].bos:
        assert all(chat.decode(e.tokens).rfind(bos) == 0 for e in split.examples(0))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_2", "gptoss", "deepseekv3_v5"])
def test_prompts_equal_those_of_transformers(family_folder, name):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(family_folder(name))
    ours = load_chat_format(ModelConfig(name=family_folder(name)))
    arguments = '{"city": "Zürich"}' if "deepseek" in name else {"city": "Zürich"}
    tool_chat = [user("Weather <b> & 12345?"), call(arguments) | {"content": ""}, result("Sunny")]
    for messages, tools in ((CHAT[:-1], None), ([user("  spaced \n\n out ")], None), (tool_chat, TOOLS)):
        expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        if "deepseek" in name:  # Its template ignores the tools, so we would list them.
            tools = None
        assert ours.prompt_tokens(*read_chat(messages, tools)) == expected


@pytest.mark.parametrize("name", ["qwen3_training", "gptoss_training", "smollm2_training", "gemma3", "mistral"])
def test_rendering_equals_that_of_transformers_with_generation_tags_too(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, tokens = (TEMPLATES / f"{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "</s>"}
    [expected], _ = render_jinja_template([CHAT], chat_template=source, **tokens)
    assert Template(source, tokens, date.today()).render(CHAT, None, prompt=False) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("qwen3_5_think", ["<|im_end|>"]),
        ("llama3_2", ["<|eot_id|>", "<|end_of_text|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("deepseekv3_v5", [EOS]),
        ("glm4moe", ["<|user|>", "<|observation|>", "<|endoftext|>"]),
    ],
)
def test_stop_tokens(family, name, expected):
    assert [family(name).decode([token]) for token in family(name).stop_tokens] == expected


@pytest.mark.parametrize("arguments", ['{"city":"Z\\u00fcrich"}', {"city": "Zürich"}], ids=["text", "object"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call><|im_end|>'),
        ("qwen3_5_think", "<function=weather>\n<parameter=city>\nZürich\n</parameter>\n</function>"),
        ("llama3_2", '{"name": "weather", "parameters": {"city": "Zürich"}}<|eot_id|>'),
        ("gptoss", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Zürich"}<|call|>'),
        ("deepseekv3_v5", 'weather{}{{"city": "Zürich"}}{}'.format(*deepseek("tool sep", "tool call end"))),
    ],
)
def test_tool_arguments_take_the_form_that_the_template_expects(prepare, family, name, expected, arguments):
    split = prepare([{"messages": [user("Weather?"), call(arguments)], "tools": TOOLS}], family(name)).train
    assert expected in trained_text(split, family(name))[0][0]
    assert split.cases()[0].tool_calls == [{"name": "weather", "arguments": {"city": "Zürich"}}]


@pytest.mark.parametrize(("name", "examples"), [("qwen3", 1), ("qwen3_5_think", 1), ("llama3_2", 1), ("deepseekv3", 2)])
def test_a_tool_loop_stays_in_one_example_where_the_prefix_holds(prepare, family, name, examples):
    messages = [TOOL_CHAT[0], call() | {"reasoning_content": "Look it up."}, *TOOL_CHAT[2:]]
    assert len(prepare([{"messages": messages, "tools": TOOLS}], family(name)).train.examples(0)) == examples


def test_a_break_in_the_tokens_splits_a_chat_whose_text_is_stable(prepare, chat):
    messages = [user("One?"), assistant("\n\n\nFirst."), user("Two?"), assistant("Second.")]
    first, second = prepare([{"messages": messages}]).train.examples(0)
    assert chat.decode(second.tokens).startswith(chat.decode(first.tokens))
    assert second.tokens[: len(first.tokens)].tolist() != first.tokens.tolist()


@pytest.mark.parametrize("weight", [0, 1])
def test_a_dropped_call_is_an_error_even_in_the_context(prepare, family, weight):
    messages = [user("Weather?"), call(times=2) | {"weight": weight}, result("Sunny"), assistant("Sunny.")]
    with pytest.raises(DataError, match="line 1: the chat template drops a call to weather"):
        prepare([{"messages": messages}], family("gptoss"))
    with pytest.raises(DataError, match="drops a call to weather"):
        family("gptoss").prompt_tokens(*read_chat(messages[:-1]))


def test_a_template_that_refuses_a_row_is_quoted(prepare, family):
    with pytest.raises(DataError, match=r"line 1: .*only supports single tool-calls"):
        prepare([{"messages": [user("Weather?"), call(times=2)]}], family("llama3_2"))


def test_tools_that_the_template_hides_are_reported(prepare, family):
    rows = [{"messages": [user("Hi"), assistant("Hello")], "tools": TOOLS}]
    assert "does not show the tools" in prepare(rows, load("deepseekv3_v5", list_tools=False)).report.warnings[0]
    assert not prepare(rows, family("qwen3")).report.warnings


def test_text_that_the_template_leaves_out_is_reported(prepare, family):
    rows = [{"messages": [user("Weather?"), call() | {"content": "Let me look."}]}]
    assert "leaves out or changes the text" in prepare(rows, family("llama3_2")).report.warnings[0]
    rows = [{"messages": [user("Weather?"), call(), result('{"sky":\n"clear"}'), assistant("Clear.")]}]
    assert not prepare(rows, family("llama3_2")).report.warnings


REASONED = [
    assistant("Four.", reasoning_content="Add them."),
    assistant("Four.", thinking="Add them."),
    assistant("<think>\nAdd them.\n</think>\n\nFour."),
    assistant([{"type": "thinking", "thinking": "Add them."}, {"type": "text", "text": "Four."}]),
]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("qwen3", {}, "<think>\nAdd them.\n</think>\n\nFour.<|im_end|>"),
        ("qwen3_5_think", {}, "Add them.\n</think>\n\nFour.<|im_end|>"),
        ("gptoss", {}, f"<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant{FINAL}Four.<|return|>"),
        ("deepseekv3_v5", {"thinking": True}, f"Add them.</think>Four.{EOS}"),
        ("deepseekv3", {}, f"Add them.\n</think>\n\nFour.{EOS}"),
        ("qwen3", {"enable_thinking": False}, "Four.<|im_end|>"),
        ("deepseekv3_v5", {}, f"Four.{EOS}"),
    ],
)
@pytest.mark.parametrize("answer", REASONED, ids=["field", "alias", "inline", "part"])
def test_reasoning_is_trained_or_reported(prepare, family, name, arguments, expected, answer):
    chat = family(name, **arguments)
    data = prepare([{"messages": [user("2+2?"), answer]}], chat)
    [[trained]] = trained_text(data.train, chat)
    assert trained == expected
    assert data.train.cases()[0].reference == "Four."
    left_out = [line.startswith("Reasoning is not trained") for line in data.report.warnings]
    assert left_out == ([] if "Add them." in expected else [True])


@pytest.mark.parametrize(
    ("name", "spelt"),
    [
        ("qwen3", "<|im_end|>\n<|im_start|>assistant"),
        ("llama3_2", "<|eot_id|><|begin_of_text|>"),
        ("gptoss", f"<|return|>{FINAL}"),
        ("deepseekv3_v5", DEEPSEEK_USER + DEEPSEEK_BOS),
    ],
)
def test_control_tokens_in_the_data_stay_text(prepare, family, name, spelt):
    chat = family(name)

    def row(text):
        return {"messages": [user(f"a {text} b"), call({text: text}), result(text), assistant(f"c {text} \ufdd0d")]}

    def controls(example):
        return [token for token in example.tokens if token in chat.encoder.control_ids.values()]

    data = prepare([row(spelt), row("plain")], chat)
    spelling, clean = data.train.examples(0)[-1], data.train.examples(1)[-1]
    assert controls(spelling) == controls(clean)
    assert f"a {spelt} b" in chat.decode(spelling.tokens)
    assert f"c {spelt} \ufdd0d" in chat.decode(spelling.tokens)
    assert data.train.cases()[0].prompt_tokens == chat.prompt_tokens(*read_chat(row(spelt)["messages"][:-1]))
    [warning] = data.report.warnings
    assert "control token" in warning and "in 1 row" in warning and "line 1 (<" in warning


def test_the_date_is_pinned_and_matters_only_to_templates_that_use_it(family, family_folder):
    for name, written in (("gptoss", "2030-01-02"), ("llama3_2", "02 Jan 2030")):
        assert written in family(name).decode(family(name).prompt_tokens([user("Hi")]))
    for name, same in (("gptoss", False), ("qwen3", True)):
        later = load_chat_format(ModelConfig(name=family_folder(name), template_date="2031-01-01"))
        assert (later.fingerprint == family(name).fingerprint) is same
        assert later.tokenizer_fingerprint == family(name).tokenizer_fingerprint


def test_a_template_argument_without_effect_is_refused(family):
    with pytest.raises(ConfigError, match=r"template_args\.enable_thinkng can have no effect"):
        family("qwen3", enable_thinkng=False)
    with pytest.raises(ConfigError, match=r"template_args\.enable_thinking"):
        family("deepseekv3_v5", enable_thinking=False)
    assert family("llama3_2", enable_thinking=False, unset=None).stop_tokens


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3"])
def test_an_answer_that_mentions_the_closing_tag_is_trained_whole(prepare, family, name):
    answer = assistant("It ends at the </think> tag.", reasoning_content="Easy.")
    data = prepare([{"messages": [user("Where?"), answer]}], family(name))
    assert "Easy.\n</think>\n\nIt ends at the </think> tag." in trained_text(data.train, family(name))[0][0]
    assert not data.report.warnings


# Like Nemotron Nano v2's, this template opens a thought before the last answer and leaves closing it to the message.
OPENS_A_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<think>\\n' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' if add_generation_prompt }}"
)


def test_a_thought_that_the_prompt_opens_is_closed(prepare, write):
    chat = load_chat_format(ModelConfig(chat_template=write(OPENS_A_THOUGHT, "chat.jinja")))
    data = prepare([{"messages": [user("2+2?"), answer]} for answer in (assistant("Four."), *REASONED)], chat)
    trained = [trained_text(data.train, chat, row) for row in range(5)]
    assert trained == [[[f"{thought}\n</think>\n\nFour.<|im_end|>"]] for thought in ["", *["Add them."] * 4]]
    assert chat.decode(data.train.cases()[0].prompt_tokens).endswith("assistant\n<think>\n")


def test_a_token_across_the_seam_does_not_change_the_prompt(prepare, chat):
    split = prepare([pair("Hi", "\n\n\nHello")]).train
    [example] = split.examples(0)
    assert example.tokens[example.weights == 0].tolist() == chat.prompt_tokens([user("Hi")])
    assert trained_text(split, chat) == [["\n\n\nHello<|im_end|>"]]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].clear() }}",
        "{{ messages[0].content.__class__.__name__ }}",
        "{{ namespace().__class__.__name__ }}",
        "{% for m in messages %}{{ loop._iterator.x }}{% endfor %}",
    ],
)
def test_templates_stay_in_the_sandbox(source):
    with pytest.raises(BrokenRowError, match=r"unsafe|no attribute"):
        Template(source, {}, date.today()).render([user("Hi")], None, prompt=True)
