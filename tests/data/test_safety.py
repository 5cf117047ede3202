"""Files from which the wrong text could be trained are read rightly, or refused with a setting that works."""

import re
import shlex

import pytest

from crucible_hydra import load_config
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS
from crucible_hydra.errors import DataError
from tests.data.chats import assistant, pair, pairs, system, user

ASKED = {"question": "Who?", "answer": "Ada."}
PICKED = {"prompt_field": "question", "completion_field": "answer"}
EARLIER = {"rules": 1, "overlap": "keep", "max_dropped": 1, "overlong": "drop"}


def advised(error, *keys):
    """The settings that a message recommends, as a shell and the config would read them."""
    words = [shlex.split(re.search(rf"""'?data\.{key}=\S*[^\s.;,]""", str(error.value))[0])[0] for key in keys]
    data = load_config(*words).data
    return {key: getattr(data, key) for key in keys}


@pytest.mark.parametrize("kind", [ANSWERS, PROMPTS])
@pytest.mark.parametrize(
    ("extra", "added"),
    [
        ({"context": "Ada came."}, "\n\nAda came."),
        ({"Passage": "Ada came."}, "\n\nAda came."),
        ({"choices": ["Ada", "Bo"]}, '\n\n["Ada", "Bo"]'),
        ({"context": ""}, ""),
    ],
)
def test_a_questions_passage_is_in_its_prompt(prepare, kind, extra, added):
    data = prepare([ASKED | extra], kind=kind)
    assert pairs(data.train) == [("Who?" + added, "Ada.")] and not data.report.warnings
    assert data.train.case(0).columns == {"answer": "Ada.", **extra}
    assert pairs(prepare([ASKED | extra], kind=kind, **EARLIER).train) == [("Who?", "Ada.")]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (pair("Who?", "Ada.") | {"context": "Ada came."}, {}, "data.prompt_template"),
        (ASKED | {"context": "Ada came."}, PICKED, "data.prompt_template"),
        (ASKED | {"sql_schema": "CREATE TABLE t"}, {}, "data.prompt_template"),
        ({"messages": [user("Who?"), assistant("Ada.")], "documents": [{"text": "Ada came."}]}, {}, "into the chat"),
        (ASKED | {"label": 0}, {}, "data.label_field=label"),
        (ASKED | {"label": "bad"}, PICKED, "method=kto"),
        (ASKED | {"is_correct": False}, {}, "data.label_field=is_correct"),
        (ASKED | {"video": "cats/1.mp4"}, PICKED, "holds images"),
        (ASKED | {"file_name": "1.JPG"}, {}, "holds images"),
    ],
)
def test_a_column_that_changes_the_answer_is_not_left_unread(prepare, row, settings, expected):
    with pytest.raises(DataError, match=expected) as error:
        prepare([row], **settings)
    for way_on in (advised(error, "ignore_fields"), EARLIER):
        assert pairs(prepare([row], **settings, **way_on).train) == [("Who?", "Ada.")]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"instruction": "Who?", "output": "Ada.", "text": "Task: Who? Answer: Ada."}, {}),
        (ASKED | {"context_length": 7, "video": "no"}, PICKED),
        ({"text": "Who?", "label": 0, "label_text": "Ada."}, {"completion_field": "label_text"}),
        (ASKED | {"context": "Ada came."}, {"prompt_template": "{question}"}),
    ],
)
def test_a_column_that_is_probably_harmless_is_only_reported(prepare, row, settings):
    data = prepare([row], **settings)
    assert pairs(data.train) == [("Who?", "Ada.")] and "is not read" in data.report.warnings[0]


def test_a_named_label_leaves_the_bad_answers_out(prepare, write):
    rows = [pair(str(n)) | {"label": n % 2} for n in range(4)]
    data = prepare(rows, label_field="label", eval=write([pair("unlabelled")]))
    assert pairs(data.train) == [("1", "ok"), ("3", "ok")] and data.report.dropped == 2


def test_file_names_are_not_taken_for_prompts(prepare, write):
    path = write("image,label\ncats/1.png,cat\ndogs/2.png,dog\n", "a.csv")
    with pytest.raises(DataError, match="'image' holds images") as error:
        prepare(path, prompt_field="image", completion_field="label")
    data = prepare(path, completion_field="label", **advised(error, "prompt_field", "prompt_template"))
    assert pairs(data.train)[0] == ("cats/1.png", "cat")


@pytest.mark.parametrize(("lost", "key"), [(pair("word " * 99), "overlong"), (pair("a", ""), "max_dropped")])
def test_past_one_row_in_twenty_dropping_needs_a_choice(prepare, lost, key):
    rows = [pair(str(number)) for number in range(19)]
    assert prepare([*rows, lost], max_length=60).report.dropped == 1
    with pytest.raises(DataError, match="2 of the 21 rows") as error:
        prepare([*rows, lost, lost], max_length=60)
    assert prepare([*rows, lost, lost], max_length=60, **advised(error, key)).report.dropped == 2


def test_held_out_and_test_rows_are_left_out_of_training(prepare, write):
    rows = [pair(name) for name in "abcd"] + [{"prompt": [system("Other."), user("a")], "completion": "ok"}]
    others = {"eval": write([pair(" A", "else"), pair("x")]), "test": write([pair("b")]), "system": "Ours."}
    data = prepare(rows, **others).with_held_out_at_most(1)
    assert [prompt for prompt, _ in pairs(data.train)] == ["c", "d", "a"]
    assert data.report.drops == {"over eval.max_rows": 1, "also in data.eval": 1, "also in data.test": 1}
    assert data.report.read == data.report.train + data.report.eval + data.report.dropped
    assert len(prepare(rows, **others, **EARLIER).train) == len(rows)


@pytest.mark.parametrize("kind", [PAIRS, PROMPTS])
def test_training_only_on_the_held_out_rows_needs_a_choice(prepare, write, kind):
    path = write([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(DataError, match="Every training row") as error:
        prepare(path, eval=path, kind=kind)
    assert len(prepare(path, eval=path, kind=kind, **advised(error, "overlap")).train) == 1


def test_for_rewards_the_columns_tell_rows_apart(prepare, write):
    rows = [{"prompt": "Play.", "board": board} for board in (1, 2, 3)]
    data = prepare(rows, kind=PROMPTS, eval=write("Board,prompt\n2,Play.\n9,Play.\n", "a.csv"))
    assert [case.columns["board"] for case in data.train.cases()] == [1, 3]
    assert data.report.warnings == ["Dropped 1 row of the training data, also in data.eval."]
