"""Every field of a row, a message or a part is used, known to be harmless, or reported."""

import copy
import csv
import io
import json
import random
import re
import shlex

import pytest

from crucible_hydra.chat.messages import split_reasoning
from crucible_hydra.config.compose import Composer
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS
from crucible_hydra.errors import DataError
from tests.data.chats import TOOLS, all_tokens, assistant, call, pair, pairs, result, system, trained_text, user

CHAT = [user("Sky?"), assistant("Blue.")]
FUNCTION = TOOLS[0]["function"]
NAMED = {"name": "weather", "description": FUNCTION["description"]}
CITY = {"city": "Zürich"}
OPENAI = {
    "messages": [system("Be brief."), user("Rain?"), call(), result('{"mm": 9}'), assistant("Yes.", reasoning="9 mm.")],
    "tools": TOOLS,
}
VENDORS = {
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [NAMED | {"input_schema": FUNCTION["parameters"]}],
        "messages": [
            user("Rain?"),
            assistant([{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}]),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": '{"mm": 9}', "is_error": False}]),
            assistant([{"type": "thinking", "thinking": "9 mm.", "signature": "x"}, {"type": "text", "text": "Yes."}]),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": FUNCTION["parameters"]}}}]},
        "messages": [
            user([{"text": "Rain?"}]),
            assistant([{"toolUse": {"toolUseId": "c1", "name": "weather", "input": CITY}}]),
            user([{"toolResult": {"toolUseId": "c1", "content": [{"json": {"mm": 9}}], "status": "success"}}]),
            assistant([{"reasoningContent": {"reasoningText": {"text": "9 mm."}}}, {"text": "Yes."}]),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": CITY}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"mm": 9}}}]},
            {"role": "model", "parts": [{"text": "9 mm.", "thought": True}, {"text": "Yes."}]},
        ],
    },
    "hermes": {
        "tools": json.dumps(TOOLS),
        "conversations": [
            {"from": "system", "value": "Be brief."},
            {"from": "human", "value": "Rain?"},
            {"from": "gpt", "value": '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'},
            {"from": "tool", "value": '<tool_response>\n{"mm": 9}\n</tool_response>\n'},
            {"from": "gpt", "value": "<think>\n9 mm.\n</think>\n\nYes."},
        ],
    },
    "request": {"input": OPENAI | {"messages": OPENAI["messages"][:2]}, "output": OPENAI["messages"][2:]},
}


def table(**cells):
    text = io.StringIO()
    csv.writer(text).writerows([cells, cells.values()])
    return text.getvalue()


@pytest.mark.parametrize("vendor", VENDORS)
def test_every_vendors_spelling_gives_the_tokens_of_openais(prepare, family, vendor):
    data = prepare([VENDORS[vendor]], family("qwen3"))
    assert all_tokens(data.train) == all_tokens(prepare([OPENAI], family("qwen3")).train)
    assert not data.report.warnings


@pytest.mark.parametrize(
    "content",
    [
        [{"messages": [{"role": "User", "content": "Sky?"}, {"role": "Chatbot", "content": "Blue."}]}],
        [{"messages": [user([{"type": "text", "value": "Sky?"}]), assistant([{"type": "text", "value": "Blue."}])]}],
        [{"messages": [user([{"text": "Sky?", "train": False}]), assistant([{"text": "Blue.", "train": True}])]}],
        [{"messages": [user("Sky?") | {"weight": 0}, assistant("Blue.", tool_calls=[], annotations=[])]}],
        [{"messages": CHAT, "id": 1, "source": "a", "images": [], "label": True, "response": "Blue."}],
        [{"messages": CHAT[:1], "response": "Blue."}],
        table(prompt=json.dumps(CHAT[:1]), completion=json.dumps(CHAT[1:])),
        table(prompt=repr(CHAT[:1]), completion=repr(CHAT[1])),
        table(input=json.dumps({"messages": CHAT[:1]}), output="Blue."),
        table(messages=repr(CHAT)),
        table(messages=f"[{CHAT[0]}\n {CHAT[1]}]"),
    ],
)
def test_other_ways_to_write_one_chat(prepare, write, content):
    data = prepare(write(content, "rows.csv" if isinstance(content, str) else None))
    assert data.train.fingerprint == prepare([{"messages": CHAT}]).train.fingerprint
    assert not data.report.warnings


def test_a_line_may_be_a_bare_list_of_messages(prepare, write):
    assert pairs(prepare(write([CHAT, [user("Sea?"), assistant("Green.")]])).train) == [
        ("Sky?", "Blue."),
        ("Sea?", "Green."),
    ]


def test_text_that_holds_a_whole_chat_stays_text(prepare):
    transcript = json.dumps(CHAT)
    assert pairs(prepare([pair(transcript, transcript)]).train) == [(transcript, transcript)]


@pytest.mark.parametrize("flag", [{"loss_weight": 0}, {"loss_mask": 0}, {"masked": True}, {"label": False}])
def test_a_flagged_answer_is_context(prepare, chat, flag):
    split = prepare([{"messages": [user("Sky?"), assistant("Red.", **flag), *CHAT]}]).train
    assert trained_text(split, chat) == [["Blue.<|im_end|>"]]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("kto_tag", "TRUE", "False"), ("weight", 1, 0), ("train", True, False)],
)
def test_an_answer_that_is_marked_bad_is_dropped(prepare, column, good, bad):
    rows = [pair("Sky?", "Red.") | {column: bad}, pair("Sky?", "Blue.") | {column: good}]
    data = prepare(rows)
    assert pairs(data.train) == [("Sky?", "Blue.")]
    assert data.report.drops == {f"marked as a bad answer by '{column}'": 1}
    assert [case.has_reference for case in prepare(rows, kind=PROMPTS).train.cases()] == [False, True]
    assert len(prepare(rows, ignore_fields=[column]).train) == len(prepare(rows, completion_field=column).train) == 2


def test_bookkeeping_stops_no_run_and_hides_no_content(prepare):
    row = pair("Review it.", "Fine.") | {"id": 1, "ID": 2, "data_source": "web"}
    assert not prepare([row]).report.warnings
    assert "'python_source'" in prepare([row | {"python_source": "x = 1"}]).report.warnings[0]
    with pytest.raises(DataError, match=r"prompt_field=source data\.completion_field=target"):
        prepare([{"source": "Le chat", "target": "The cat"}])


def advised_fields(text):
    """What the last advice in a message sets, when it is typed into a shell."""
    [override] = shlex.split(re.findall(r"'data\.ignore_fields=.*\]'", text)[-1])
    return Composer().load([override]).data.ignore_fields


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": CHAT, "videos": ["a.mp4"]}, "videos"),
        ({"question": "a", "answer": "b", "audio_url": "a.wav"}, "audio_url"),
        ({"messages": CHAT, "loss_mask": [0, 1]}, "loss_mask"),
        ({"messages": [user("a"), assistant("b", train_detail=[{"end_offset": 0, "train": False}])]}, "train_detail"),
        ({"messages": [user("a"), assistant([{"type": "text", "text": "b", "Train": False}, "c"])]}, "Train"),
    ],
)
def test_a_field_that_changes_what_is_trained_is_refused_until_it_is_ignored(prepare, row, name):
    plain = {key: value for key, value in row.items() if key != name} | (
        {"messages": CHAT} if "messages" in row else {}
    )
    with pytest.raises(DataError, match=f"line 31: the field '{name}' of") as caught:
        prepare([plain] * 30 + [row])
    assert not prepare([row], ignore_fields=advised_fields(str(caught.value))).report.warnings


def test_unread_fields_are_named_wherever_they_appear_and_the_advice_silences_them(prepare):
    rows = [{"messages": [user(str(number)), assistant("An answer in words.")], "id": number} for number in range(30)]
    rows[25]["Größe (cm)"] = rows[26]["Größe (cm)"] = 3
    rows[29]["messages"][0]["mood"] = "calm"
    rows[29] |= {"system": "Unused", "messages": [system("Own"), *rows[29]["messages"]]}
    for _ in ("read", "cached"):
        size, mood, shadowed = prepare(rows).report.warnings
        assert re.match(
            r"The field 'Größe \(cm\)' of the row is not read, in 2 rows: .*line 26; line 27\. To use", size
        )
        assert "'mood' of a message" in mood and "'system' of the row" in shadowed
    assert not prepare(rows, ignore_fields=advised_fields(shadowed)).report.warnings
    assert "no effect on moood" in prepare(rows[:1], ignore_fields=["moood"]).report.warnings[0]


def test_many_different_fields_give_a_bounded_report(prepare):
    warnings = prepare([pair(str(number)) | {f"field{number}": 1} for number in range(50)]).report.warnings
    assert len(warnings) == 21 and "Still more fields are not read, in 30 rows" in warnings[-1]


def test_a_late_pair_among_single_answers_is_refused(prepare):
    with pytest.raises(DataError, match=r"line 31: the row is a preference pair.*method=dpo"):
        prepare([{"messages": CHAT}] * 30 + [{"messages": CHAT[:1], "chosen": "a", "rejected": "b"}])


def objects(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(item)


@pytest.mark.parametrize(
    ("row", "kind", "settings"),
    [
        *((row, ANSWERS, {}) for row in (OPENAI, *VENDORS.values())),
        ({"instruction": "a", "input": "b", "output": {"c": 1}}, ANSWERS, {}),
        ({"a": "b", "c": CHAT[1]}, ANSWERS, {"prompt_template": "{a}", "completion_field": "c"}),
        ({"text": "a"}, ANSWERS, {}),
        ({"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": "a"}, PAIRS, {}),
        ({"chosen": CHAT, "rejected": [user("Sky?"), assistant("Red.")], "messages": CHAT}, PAIRS, {}),
        ({"input": OPENAI | {"messages": CHAT[:1]}}, PROMPTS, {}),
    ],
)
def test_an_unknown_field_anywhere_in_any_row_is_never_passed_over(prepare, family, row, kind, settings):
    """It is named in a warning or an error, or it reaches the model or the rewards."""
    choices, qwen = random.Random(0), family("qwen3")
    row = json.loads(json.dumps(row))
    for place, _ in enumerate(objects(row)):
        name = "x" + "".join(choices.choices("abcXYZ", k=6))
        changed = copy.deepcopy(row)
        [*objects(changed)][place][name] = choices.choice(["text", "", 0, False, [], {"a": 1}])
        before = choices.choice([0, 1, 22])
        try:
            data = prepare([row] * before + [changed], qwen, kind=kind, **settings)
        except DataError as error:
            seen = str(error)
        else:
            seen = f"{data.report.warnings} {qwen.decode(data.train.examples(before)[-1].tokens)}"
            seen += str(data.train.case(before).columns) if kind == PROMPTS else ""
        inside_bookkeeping = f'"ephemeral", "{name}"' in json.dumps(changed)
        assert name.lower() in seen.lower() or inside_bookkeeping, changed


@pytest.mark.parametrize(
    ("content", "reasoning"),
    [
        ("<think>Add. </think> Four.", "Add."),
        ("Add.\n</think>\n\nFour.", "Add."),
        ("Add.</think>Four.", "Add."),
        ("$2+2$</think>\n\nFour.", "$2+2$"),
        ("Write </think> to end it.", None),
        ("Wrap it in <think> and </think>.", None),
        ("The tag is `</think>`\nand no other.", None),
        ("</think> ends it.", None),
    ],
)
def test_a_mention_of_the_closing_tag_marks_no_reasoning(prepare, chat, content, reasoning):
    assert split_reasoning(assistant(content)) == ((reasoning, "Four.") if reasoning else ("", content))
    if not reasoning:
        split = prepare([pair("a", content)]).train
        assert trained_text(split, chat) == [[f"{content}<|im_end|>"]] and pairs(split) == [("a", content)]


def test_text_that_is_already_templated_is_refused_with_the_way_to_chats(prepare):
    rows = [{"text": "<|im_start|>user\nSky?<|im_end|>\n"}]
    with pytest.raises(DataError, match=r'already templated.*{"messages": .*data.allow_templated_text=true'):
        prepare(rows)
    assert len(prepare(rows, allow_templated_text=True).train) == 1
