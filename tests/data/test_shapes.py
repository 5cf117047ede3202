import json
import re
from pathlib import Path

import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.shapes.prompts import messages_for_prompt, read_messages
from crucible_hydra.errors import ConfigError, DataError
from tests.data.chats import TOOLS, all_tokens, assistant, call, pair, pairs, result, system, trained_text, user

CHAT = [user("Q\n\nI"), assistant("A")]
PARTS = [{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "I"}]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": [user(PARTS), assistant("A", weight=1, tool_calls=None)], "prompt": "Q\n\nI"}, {}),
        ({"Messages": [{"Role": " User ", "Content": "Q\n\nI"}, {"role": "ASSISTANT", "content": "A"}]}, {}),
        ({"messages": json.dumps(CHAT), "tools": ""}, {}),
        ({"id": 1, "conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]}, {}),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}),
        ({"instruction": "Q\n\nI", "input": None, "output": "A"}, {}),
        ({"instruction": "Q\n\nI", "output": "A", "history": " "}, {}),
        ({"instruction": "Q", "context": "I", "response": "A"}, {}),
        ({"prompt": "Q\n\nI", "completion": "A"}, {}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}),
        ({"prompt": [{"from": "human", "value": "Q\n\nI"}], "completion": [{"Role": "AI", "Content": "A"}]}, {}),
        ({"prompt": CHAT[0], "completion": CHAT[1]}, {}),
        ({"input": "Q\n\nI", "output": "A"}, {}),
        ({"question": "Q\n\nI", "answer": "A"}, {}),
        ({"User Text": "Q\n\nI", "b": "A"}, {"prompt_field": "user text", "completion_field": "B"}),
        ({"text": "Q\n\nI", "label": "A"}, {"completion_field": "label"}),
        ({"a": "Q\n\nI", "answer": "A"}, {"prompt_field": "a"}),
        ({"a": "Q", "b c": "I", "answer": "A"}, {"prompt_template": "{a}\n\n{b c}"}),
        ({"text": "Q\n\nI", "system": "A"}, {"completion_field": "system"}),
        ({"instruction": "Q\n\nI", "input": "A"}, {"completion_field": "input"}),
        ({"system": "Q", "b": "I", "tools": "A"}, {"prompt_template": "{system}\n\n{b}", "completion_field": "tools"}),
    ],
)
def test_every_shape_gives_the_same_conversation(prepare, row, settings):
    data, expected = prepare([row], **settings), prepare([{"messages": CHAT}]).train
    assert all_tokens(data.train) == all_tokens(expected)
    assert data.train.fingerprint == expected.fingerprint
    assert not data.report.warnings


def test_nan_in_a_row_from_pandas_is_an_absent_value(chat, tmp_path):
    rows = [{"instruction": "Q", "input": float("nan"), "output": "A"}]
    assert pairs(prepare_data(DataConfig(eval_fraction=0), chat, 2048, tmp_path, rows=rows).train) == [("Q", "A")]


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_call_keeps_its_arguments_under_any_usual_name(prepare, family, key):
    answer = assistant("", tool_calls=[{"name": "weather", key: {"city": "Bern"}}])
    [case] = prepare([{"messages": [user("?"), answer]}], family("qwen3")).train.cases()
    assert case.tool_calls == [{"name": "weather", "arguments": {"city": "Bern"}}]


def test_legacy_and_sharegpt_tool_calls_equal_current_ones(prepare, family):
    function = call()["tool_calls"][0]["function"]
    legacy = [
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "content": {"t": 9}},
    ]
    sharegpt = [{"from": "function_call", "value": json.dumps(function)}, {"from": "observation", "value": '{"t": 9}'}]
    rows = [
        {"messages": [user("?"), call(), result('{"t": 9}'), assistant("9")], "tools": TOOLS},
        {"messages": [user("?"), *legacy, assistant("9")], "functions": [TOOLS[0]["function"]]},
        {"messages": [user("?"), *sharegpt, assistant("9")], "tools": json.dumps(TOOLS)},
    ]
    current, *others = all_tokens(prepare(rows, family("qwen3")).train)
    assert others == [current, current]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("1"), assistant("a"), user("2"), assistant("b"), user("3")]}, ["a", "b"]),
        ({"messages": [user("1"), assistant("a", weight=0), user("2"), assistant("b")]}, ["b"]),
        ({"messages": [user("1"), assistant("a"), user("2"), assistant("b", train=False)]}, ["a"]),
        ({"messages": [user("1"), assistant("a"), user("2"), assistant("b", loss=False)]}, ["a"]),
        ({"messages": [assistant("Welcome"), user("1"), assistant("a")]}, ["a"]),
        ({"prompt": [user("1"), assistant("a"), user("2")], "completion": [assistant("b")]}, ["b"]),
        ({"instruction": "2", "output": "b", "history": [["1", "a"]]}, ["a", "b"]),
        (pair("1", {"ok": True, "city": "Zürich"}), ['{"ok": true, "city": "Zürich"}']),
        ({"instruction": "2", "output": "b", "history": '[["1", "a"]]'}, ["a", "b"]),
        (pair("1", [{"name": "Ada", "role": "CEO"}]), ['[{"name": "Ada", "role": "CEO"}]']),
        (pair("1", 0), ["0"]),
    ],
)
def test_which_turns_are_trained(prepare, chat, row, expected):
    split = prepare([row]).train
    assert trained_text(split, chat) == [[f"{text}<|im_end|>" for text in expected]]
    assert split.cases()[0].reference == expected[-1]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "narrator", "content": "a"}, "message 2 has the role 'narrator'"),
        ({"content": "a"}, "message 2 has no role"),
        ("a", "message 2 must be an object"),
        ({"role": "assistant"}, "message 2's content is missing"),
        (assistant("a", weight=0.5), "use 1 to train on it or 0 not to"),
        (assistant([{"type": "image_url", "image_url": "a"}]), "only a user or a tool can give"),
        (user([{"type": "input_audio", "input_audio": "a"}]), "only text and images can be read"),
        (call('{"city": '), "is not valid JSON"),
        (call("[1]"), "must be a JSON object"),
        (call(), "choose a model whose template supports tools, or give one with model.chat_template=FILE"),
    ],
)
def test_a_bad_message_is_explained(prepare, message, expected):
    with pytest.raises(DataError, match=f"line 1: .*{re.escape(expected)}"):
        prepare([{"messages": [user("Q"), message]}])


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"text": "a", "label": "b"}, {}, "'text', 'label'. .*data.prompt_field=text data.completion_field=label"),
        (pair("a") | {"question": "c", "answer": "d"}, {}, "'question', 'answer'. Say which"),
        ({"messages": CHAT}, {"prompt_field": "prompt"}, "data.prompt_field can have no effect"),
        ({"messages": CHAT, "prompt": "a"}, {"prompt_field": "prompt"}, "data.prompt_field can have no effect"),
        (pair("a"), {"completion_field": "label"}, "'prompt', 'completion'. data.completion_field names 'label'"),
        (pair("a"), {"prompt_template": "{promt}"}, "data.prompt_template names 'promt'"),
        ({"a": "b", "c": "d"}, {"prompt_field": "a"}, "Add data.completion_field=COLUMN"),
        (pair("a"), {"prompt_field": "prompt", "completion_field": "prompt"}, "cannot be both"),
    ],
)
def test_unclear_columns_are_listed_with_the_fix(prepare, row, settings, expected):
    with pytest.raises(DataError, match=expected):
        prepare([row], **settings)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (pair("a"), {"prompt_template": "No field"}, "names no column"),
        (pair("a"), {"prompt_template": "{prompt}", "prompt_field": "prompt"}, "no effect beside"),
        ({"messages": [system("Own"), *CHAT]}, {"system": "Ours"}, "data.system can have no effect"),
        ({"text": "a"}, {"system": "Ours"}, "data.system can have no effect"),
    ],
)
def test_a_setting_without_effect_is_refused(prepare, row, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        prepare([row], **settings)


def test_braces_in_data_and_in_a_template_stay_text(prepare):
    rows = [{"a": "{b} ${a} {a.__class__}", "b": "B", "answer": "ok"}]
    split = prepare(rows, prompt_template='{a}|{b}|{{b}}|{"key": 1}|{"x": {"y": 2}}').train
    assert pairs(split) == [('{b} ${a} {a.__class__}|B|{b}|{"key": 1}|{"x": {"y": 2}}', "ok")]


def test_a_rows_own_system_message_wins_and_is_counted(prepare, chat):
    data = prepare([pair("a"), pair("b") | {"system": "Own"}], system="Ours")
    expected = [chat.prompt_tokens([system("Ours"), user("a")]), chat.prompt_tokens([system("Own"), user("b")])]
    assert [case.prompt_tokens for case in data.train.cases()] == expected
    assert "own system message is kept in place of data.system, in 1 row" in data.report.warnings[0]


def test_held_out_files_of_a_known_shape_need_not_have_the_training_columns(prepare, write):
    data = prepare([{"q": "a", "r": "b"}], prompt_field="q", completion_field="r", eval=write([pair("c")]))
    assert pairs(data.eval) == [("c", "ok")]
    assert "read by its own column names" in data.report.warnings[0]


def test_a_typed_prompt_is_written_as_the_training_rows_were(prepare, chat):
    settings = {"system": "Classify.", "prompt_template": "Text: {Text} ({text})"}
    [case] = prepare([{"text": "{a}", "answer": "b"}], **settings).train.cases()
    assert chat.prompt_tokens(messages_for_prompt("{a}", DataConfig(**settings))) == case.prompt_tokens
    assert messages_for_prompt("Hi", DataConfig(prompt_template="{a} {b}")) == [user("Hi")]


def test_a_prompt_that_is_not_unicode_is_refused(chat):
    with pytest.raises(DataError, match="not valid Unicode"):
        chat.prompt_tokens([user("caf\udce9")])


@pytest.mark.parametrize(
    ("content", "tools"),
    [
        (json.dumps([user("é")]), None),
        ('{"messages": [\n{"role": "user", "content": "é"}\n]}', None),
        ([{"from": "Human", "value": "é"}], None),
        (json.dumps({"Messages": [user("é")], "tools": TOOLS}, indent=2).encode("utf-16"), TOOLS),
    ],
)
def test_read_messages(write, content, tools):
    assert read_messages(Path(write(content)), DataConfig(system="S")) == ([system("S"), user("é")], tools)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "it has no messages"),
        ("[{", "line 1: this is not valid JSON"),
        ('{"chat": 1}', "its fields are chat"),
        ([{"messages": CHAT[:1]}] * 2, "several rows"),
        (CHAT, "ends with an assistant message"),
        (None, "No such file"),
    ],
)
def test_read_messages_explains_a_bad_file(write, tmp_path, content, expected):
    with pytest.raises(DataError, match=expected):
        read_messages(tmp_path / "absent" if content is None else Path(write(content)), DataConfig())


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("alpaca_instruction_data.json", 1100, {}),
        ("banking6_test.jsonl", 120, {}),
        ("banking6_train.jsonl", 384, {}),
        ("banking77_test.csv", 3080, {"prompt_field": "text", "completion_field": "category"}),
        ("gsm8k_test.jsonl", 200, {}),
        ("gsm8k_train.jsonl", 600, {}),
        ("messages_tinker_cookbook.jsonl", 128, {}),
        ("sharegpt_fastchat_dummy.json", 500, {}),
    ],
)
def test_real_files_prepare(prepare, shared_data, name, rows, settings):
    report = prepare(str(shared_data / name), eval_fraction=0.1, **settings).report
    assert (report.read, report.train + report.eval) == (rows, rows)
    assert 0 < report.eval < rows / 5


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_2", "gptoss", "deepseekv3_v5"])
def test_the_real_tool_calls_prepare(prepare, family, shared_data, name):
    split = prepare(str(shared_data / "messages_toolcalls_stock.jsonl"), family(name)).train
    calls = [(case.row, call) for case in split.cases() for call in case.tool_calls]
    assert len(split) == 86 and calls
    for row, called in calls:
        answer = trained_text(split, family(name), row)[-1][-1]
        assert called["name"] in answer and called["arguments"]["symbol"] in answer and '\\"' not in answer
