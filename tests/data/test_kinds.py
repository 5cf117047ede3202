"""Rows as preference pairs and as prompts."""

import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.guess import Guess, guess_rows
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS, RowKind, good_or_bad
from crucible_hydra.errors import ConfigError, DataError
from tests.data.chats import TOOLS, all_tokens, assistant, pair, pairs, system, trained_text, user

HISTORY = [user("Ready?"), assistant("Yes."), user("Sky?")]
GOOD, BAD = assistant("Blue."), assistant("Green.")
TEXTS = {"chosen": "Blue.", "rejected": "Green."}
TRANSCRIPT = "\n\nHuman: Ready?\n\nAssistant: Yes.\n\nHuman: Sky?\n\nAssistant: "
LONG = "word " * 100


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def preference(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (preference(HISTORY, [GOOD], [BAD]), {}),
        ({"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]}, {}),
        (preference("Ready?", [*HISTORY, GOOD], [*HISTORY, BAD]) | {"messages": [*HISTORY, GOOD]}, {}),
        ({"chosen": TRANSCRIPT + "Blue.", "rejected": TRANSCRIPT + "Green."}, {}),
        ({"input": {"messages": HISTORY}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, {}),
        ({"conversations": [*map(sharegpt, HISTORY)], "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)}, {}),
        ({"instruction": "Sky?", "input": "", "output": "Old.", "history": [["Ready?", "Yes."]], **TEXTS}, {}),
        (
            {"q": HISTORY, "a": "Blue.", "b": "Green."},
            {"prompt_field": "q", "chosen_field": "a", "rejected_field": "b"},
        ),
    ],
)
def test_every_preference_shape_gives_the_same_pair_and_can_train_its_chosen_answer(prepare, chat, row, settings):
    data = prepare([row], kind=PAIRS, **settings)
    split, prompt = data.train, chat.prompt_tokens(HISTORY)
    assert trained_text(split, chat) == [["Blue.<|im_end|>"], ["Green.<|im_end|>"]]
    assert [example.tokens[example.weights == 0].tolist() for example in split.examples(0)] == [prompt, prompt]
    assert split.sent_tokens[0] == sum(len(example.tokens) - 1 for example in split.examples(0))
    assert (split.case(0).prompt_tokens, split.case(0).reference) == (prompt, "Blue.")
    assert not data.report.warnings

    with pytest.raises(DataError, match=r"method=dpo .* data\.completion_field=chosen"):
        prepare([row], **settings)
    chosen = prepare([row], completion_field="chosen", **settings).train
    assert all_tokens(chosen) == [all_tokens(split)[0][:1]]
    prompts = prepare([row], kind=PROMPTS, **settings).train
    assert prompts.cases()[0].messages == HISTORY and pairs(prompts) == [("Sky?", "Blue.")]
    assert chosen.prompt_hashes == split.prompt_hashes == prompts.prompt_hashes


def test_two_texts_without_a_prompt_share_whole_words(prepare):
    implicit = prepare([{"chosen": "The sky is blue.", "rejected": "The sky is black."}], kind=PAIRS).train
    assert all_tokens(implicit) == all_tokens(
        prepare([preference("The sky is", " blue.", " black.")], kind=PAIRS).train
    )


def test_a_template_that_rewrites_history_still_gives_two_sequences(prepare, family):
    split = prepare([preference(HISTORY, [GOOD], [BAD])], family("qwen3"), kind=PAIRS).train
    chosen, rejected = (example.tokens[example.weights == 0].tolist() for example in split.examples(0))
    assert chosen == rejected == family("qwen3").prompt_tokens(HISTORY)


def test_pairs_that_teach_nothing_are_dropped_with_the_reason(prepare):
    rows = [
        preference("a", "b", LONG),
        preference("a", "b", "b"),
        preference("a", LONG + "b", LONG + "c"),
        preference(LONG, "b", "c"),
        preference("a", "b", ""),
        preference("a", [GOOD, user("Sure?"), GOOD], [BAD]),
    ]
    data = prepare(rows, kind=PAIRS, max_length=50, overlong="truncate", max_dropped=1)
    assert [len(example.tokens) < 50 for example in data.train.examples(0)] == [True, False]
    assert list(data.report.drops) == [
        "identical answers",
        "identical answers after truncation",
        "longer than model.max_length",
        "no trained token",
        "answers that differ before their last message",
    ]
    assert prepare([rows[0], preference("a", "b", "c")], kind=PAIRS, max_length=50, max_dropped=0.5).report.dropped == 1


def test_the_fingerprint_covers_the_rejected_answer_and_a_prompts_columns(prepare):
    for kind, column in ((PAIRS, "rejected"), (PROMPTS, "level")):
        one, other = (prepare([preference("a", "b", "c") | {column: value}], kind=kind).train for value in "xy")
        assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("row", "kind", "settings", "expected"),
    [
        (pair("a"), PAIRS, {}, "data.chosen_field=COLUMN data.rejected_field=COLUMN"),
        ({"ticket": "a", "chosen": "I do", "rejected": "I don't"}, PAIRS, {}, "'ticket' is that, name it in"),
        (pair("a") | {"label": True}, PAIRS, {}, "two answers"),
        (pair("a"), ANSWERS, {"chosen_field": "good"}, "data.chosen_field names 'good'"),
        (pair("a") | TEXTS, PAIRS, {"completion_field": "completion"}, "no effect"),
        (pair("a") | TEXTS, ANSWERS, {"completion_field": "completion", "chosen_field": "chosen"}, "no effect"),
    ],
)
def test_rows_and_settings_of_another_kind_are_refused(prepare, row, kind, settings, expected):
    with pytest.raises((DataError, ConfigError), match=expected):
        prepare([row], kind=kind, **settings)


@pytest.mark.parametrize(
    ("row", "settings", "reference", "columns", "conversational"),
    [
        ({"problem": "Sky?", "Level": 2, "note": None}, {}, None, {"Level": 2, "note": None}, False),
        ({"question": "Sky?", "answer": "Blue."}, {}, "Blue.", {"answer": "Blue."}, False),
        ({"prompt": [user("Sky?")], "tests": [1, {"a": 2}]}, {}, None, {"tests": [1, {"a": 2}]}, True),
        ({"messages": [user("Sky?")]}, {}, None, {}, True),
        ({"messages": [user("Sky?"), GOOD]}, {}, "Blue.", {}, True),
        ({"a": "Sky?", "b": "c"}, {"prompt_field": "a"}, None, {"b": "c"}, False),
        ({"a": "Sky"}, {"prompt_template": "{a}?"}, None, {"a": "Sky"}, False),
    ],
)
def test_a_prompt_needs_no_answer(prepare, chat, row, settings, reference, columns, conversational):
    data = prepare([row], kind=PROMPTS, system="S", **settings)
    [example], [case] = data.train.examples(0), data.train.cases()
    assert case.messages == [system("S"), user("Sky?")]
    assert example.tokens.tolist() == case.prompt_tokens == chat.prompt_tokens(case.messages)
    assert not example.weights.any() and data.train.sent_tokens[0] == len(example.tokens)
    assert (case.has_reference, case.reference) == (reference is not None, reference or "")
    assert (case.columns, case.conversational) == (columns, conversational)
    assert not data.report.warnings


def test_prompts_keep_their_side_their_tools_and_their_length(prepare, family):
    rows = [{"messages": [*HISTORY, GOOD], "tools": TOOLS, "id": 7}, {"messages": [user(LONG * 9), GOOD]}]
    answers, prompts = (prepare(rows, family("qwen3"), 500, kind, overlong="drop") for kind in (ANSWERS, PROMPTS))
    assert prompts.train.prompt_hashes == answers.train.prompt_hashes
    assert prompts.train.case(0).prompt_tokens == answers.train.case(0).prompt_tokens
    assert prompts.train.case(0).tools == TOOLS and answers.train.case(0).columns == {"id": 7}
    assert prompts.report.drops == {"longer than model.max_length": 1}


def test_only_some_prompts_may_have_a_reference(prepare):
    split = prepare([{"question": "a"}, {"question": "b", "answer": "c"}], kind=PROMPTS).train
    assert pairs(split) == [("a", ""), ("b", "c")]


@pytest.mark.parametrize(
    ("name", "rows", "identical"),
    [("alpaca_rasbt.json", 1100, 6), ("sharegpt_llamafactory.json", 100, 0), ("openai_orca.jsonl", 200, 0)],
)
def test_real_preference_files_prepare(prepare, shared_data, name, rows, identical):
    report = prepare(str(shared_data / f"preference_{name}"), max_length=8192, kind=PAIRS).report
    assert (report.train, report.drops.get("identical answers", 0)) == (rows - identical, identical)
    assert not [warning for warning in report.warnings if "not read" in warning]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([pair("a", "Yes, it is so.")] * 9 + [pair("a")], Guess(ANSWERS, None, None, ())),
        ([{"id": 1, "Label": c, "body": "a"} for c in "x" * 50 + "y"], Guess(ANSWERS, "body", "label", ("x", "y"))),
        ([{"problem": "a", "level": 1, "solution": "b"}], Guess(ANSWERS, "problem", "solution", ())),
        ([{"problem": "a", "level": 1}], Guess(PROMPTS, None, None, ())),
        ([{"messages": [user("a")]}], Guess(PROMPTS, None, None, ())),
        ([pair("a") | {"label": 0}, pair("b") | {"label": 1}], Guess(RowKind(1, good_or_bad), None, None, ())),
        ([preference("a", "b", "c")], Guess(PAIRS, None, None, ())),
    ],
)
def test_the_guess_of_a_files_kind_and_fields_can_be_prepared(prepare, write, rows, expected):
    assert guess_rows(write(rows), DataConfig()) == expected
    fields = {"prompt_field": expected.prompt_field, "completion_field": expected.completion_field}
    data = prepare(rows, kind=expected.kind, **fields)
    assert len(data.train) == len(rows) and tuple(data.report.classes) == expected.labels


def test_without_a_guess_the_error_is_that_of_plan(write):
    with pytest.raises(DataError, match="Say which is the prompt"):
        guess_rows(write([{"a": "b"}]), DataConfig())


LABELLED = RowKind(answers=1, label=good_or_bad)


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), (1.0, -1), (" Good", "BAD"), ("TRUE", "no")])
@pytest.mark.parametrize(
    ("row", "column", "settings"),
    [
        ({"prompt": HISTORY, "completion": [GOOD]}, "label", {}),
        ({"prompt": "Sky?", "completion": "Blue.", "history": [["Ready?", "Yes."]]}, "Label", {}),
        ({"messages": [*HISTORY, GOOD]}, "kto_tag", {}),
        ({"messages": [*HISTORY, GOOD]}, "liked", {"label_field": "liked"}),
    ],
)
def test_a_label_belongs_to_the_last_answer(prepare, chat, row, column, settings, good, bad):
    data = prepare([row | {column: good}, row | {column: bad}], kind=LABELLED, **settings)
    assert data.train.labels.tolist() == [1, 0] and not data.report.warnings
    assert trained_text(data.train, chat, 0) == trained_text(data.train, chat, 1) == [["Blue.<|im_end|>"]]
    assert [(case.has_reference, case.reference) for case in data.train.cases()] == [(True, "Blue."), (False, "")]
    assert data.train.case(1).prompt_tokens == chat.prompt_tokens(HISTORY)


def test_a_method_reads_its_own_kind_of_label(prepare):
    rows = [pair("a") | {"stars": 4}, pair("b") | {"stars": "2.5"}]
    assert prepare(rows, kind=RowKind(1, float), label_field="stars").train.labels.tolist() == [4, 2.5]
    with pytest.raises(DataError, match="line 1: the label 4 is neither good nor bad"):
        prepare(rows, kind=LABELLED, label_field="stars")
    with pytest.raises(DataError, match=r"data\.label_field=COLUMN"):
        prepare(rows, kind=LABELLED)
    with pytest.raises(DataError, match="line 2: 'label' is missing"):
        prepare([pair("a") | {"label": 1}, pair("b")], kind=LABELLED)
