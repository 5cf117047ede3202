"""Preference and reward files as other tools lay them out."""

import json
import logging

import pytest
from PIL import Image

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.sources import rows_source
from crucible_hydra.data.guess import guess_rows
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS
from crucible_hydra.data.tokens import writing
from crucible_hydra.errors import DataError
from crucible_hydra.inference.questions import questions_in
from tests.data.chats import TOOLS, all_tokens, assistant, pair, pairs, trained_text, user

GOOD, BAD = "It is blue.", "It is green."
ASKED = [user("Sky?")]
PAIR = {"prompt": "Sky?", "chosen": GOOD, "rejected": BAD}
TRANSCRIPT = "\n\nHuman: Sky?\n\nAssistant:"


def both(write):
    return {"chosen": write(GOOD), "rejected": write(BAD)}


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"context": ASKED, **both(lambda text: [assistant(text)])}, {}),
        ({"Context": "Sky?", **both(str)}, {}),
        (both(lambda text: {"messages": [*ASKED, assistant(text)], "tools": []}), {}),
        (both(lambda text: json.dumps({"messages": [*ASKED, assistant(text)]})), {}),
        ({"prompt": "Sky?", **both("Sky? {}".format)}, {}),
        ({"question": "Sky?", **both("Sky?\n\n{}".format)}, {}),
        ({"prompt": TRANSCRIPT, **both(" {}".format)}, {}),
        ({"prompt": TRANSCRIPT, **both(lambda text: f"{TRANSCRIPT} {text}")}, {}),
        ({"prompt": "Sky?", **both(lambda text: f"{TRANSCRIPT} {text}")}, {}),
        ({"prompt": "Sky?", **both(lambda text: [text])}, {}),
        ({"instruction": "Sky?", "input": "", "output": [GOOD, BAD]}, {}),
        ({"messages": [*ASKED, assistant(GOOD)], "rejected_response": BAD}, {}),
        ({"messages": [*ASKED, assistant(GOOD)], "rejected_messages": [*ASKED, assistant(BAD)]}, {}),
        ({"query": "Sky?", "response": GOOD, "rejected_response": BAD}, {}),
        (
            {"prompt": "Sky?", "Said": [{"Text": BAD}, {"Text": GOOD}]},
            {"chosen_field": "said.1.text", "rejected_field": "said.0.text"},
        ),
    ],
)
def test_every_layout_gives_the_same_pair(prepare, write, row, settings):
    data = prepare([row], kind=PAIRS, **settings)
    assert all_tokens(data.train) == all_tokens(prepare([PAIR], kind=PAIRS).train) and not data.report.warnings
    assert guess_rows(write([row]), DataConfig(**settings)).kind == PAIRS


def test_a_repeated_prompt_is_found_despite_spaces_around_it(prepare):
    assert pairs(prepare([{"prompt": " Sky? ", **both("Sky?\n{}".format)}], kind=PAIRS).train) == [(" Sky? ", GOOD)]


def test_the_tools_of_whole_requests_are_read(prepare, family):
    row = both(lambda text: {"messages": [*ASKED, assistant(text)], "tools": TOOLS})
    data = prepare([row], family("qwen3"), kind=PAIRS)
    assert data.train.case(0).tools == TOOLS and not data.report.warnings


def test_lists_in_a_pair_are_answers_or_need_a_choice(prepare, chat):
    [warning] = prepare([PAIR | {"rejected": [BAD, "No idea."]}], kind=PAIRS).report.warnings
    assert "only the first is trained, in 1 row" in warning
    rows = [PAIR | {"chosen": ["blue"], "rejected": ["red", "green"]}]
    with pytest.raises(DataError, match=r"data\.chosen_field=chosen\.0 data\.rejected_field=rejected\.0"):
        prepare(rows, kind=PAIRS)
    for end, trained in ((".0", "blue"), ("", '["blue"]')):
        data = prepare(rows, kind=PAIRS, chosen_field="chosen" + end, rejected_field="rejected" + end)
        assert trained_text(data.train, chat)[0] == [trained + "<|im_end|>"]


def test_lists_that_pandas_printed_into_a_table_need_a_choice(prepare, write):
    path = write(f'prompt,chosen,rejected\nSky?,{[GOOD]},"{[BAD, "No."]}"\n', "a.csv")
    with pytest.raises(DataError, match=r"data\.chosen_field=chosen\.0"):
        prepare(path, kind=PAIRS)
    data = prepare(path, kind=PAIRS, chosen_field="chosen.0", rejected_field="rejected.0")
    assert all_tokens(data.train) == all_tokens(prepare([PAIR], kind=PAIRS).train)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"chosen": "Blue.", "rejected": "Green."}, "no prompt column"),
        (both(lambda text: [assistant(text)]), "no prompt column"),
        ({"dialog": ASKED, **both(str)}, "if 'dialog' is that, name it in data.prompt_field"),
        ({"instruction": "Sky?", "output": GOOD}, "Single answers need method=sft"),
        ({"instruction": "Sky?", "output": [GOOD, BAD, BAD]}, "data.chosen_field=COLUMN"),
        ({"messages": ASKED, "rejected_response": BAD}, "does not end with the chosen answer"),
    ],
)
def test_a_pair_that_lacks_a_part_says_which(prepare, row, expected):
    with pytest.raises(DataError, match=expected):
        prepare([row], kind=PAIRS)


def test_a_stored_run_reads_its_pairs_as_it_did(prepare, chat):
    data = prepare([{"prompt": "Sky?", **both("Sky? {}".format)}], kind=PAIRS, rules=1)
    assert trained_text(data.train, chat)[0] == [f"Sky? {GOOD}<|im_end|>"]


VERL = {"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "24"}, "extra_info": {"answer": "24"}}


@pytest.mark.parametrize(
    ("kind", "field"),
    [(PROMPTS, None), (PROMPTS, "reward_model"), (PROMPTS, "extra_info.answer"), (ANSWERS, "extra_info.answer")],
)
def test_a_reference_may_lie_inside_a_column(prepare, kind, field):
    [case] = prepare([VERL], kind=kind, completion_field=field).train.cases()
    assert case.reference == "24" and case.columns["reward_model"] == VERL["reward_model"]


@pytest.mark.parametrize(
    ("row", "field", "reference"),
    [
        (VERL, "extra_info.answer", "24"),
        ({"prompt": ASKED}, "extra_info.answer", ""),
        ({"messages": ASKED}, "team", ""),
    ],
)
def test_a_row_to_answer_has_its_reference_or_needs_none(chat, row, field, reference):
    [question] = questions_in(rows_source("rows", [row]), DataConfig(completion_field=field), chat)
    assert (question.prompt, question.case.reference) == (chat.prompt_tokens(ASKED), reference)


def test_a_dotted_name_reaches_into_a_cell_of_json(prepare, write):
    path = write('q,a.b\n"{""text"": ""Sky""}",Blue.\n{},Red.\n', "a.csv")
    settings = {"prompt_template": "{q.text}?", "completion_field": "a.b"}
    with pytest.raises(DataError, match=r"line 3: 'q\.text' is missing"):
        prepare(path, **settings)
    assert pairs(prepare(path, skip_broken_rows=True, **settings).train) == [("Sky?", "Blue.")]


@pytest.mark.parametrize(
    ("cells", "references"),
    [
        ({"answer": ["Holland", 7]}, ["Holland", "7"]),
        ({"answers": {"text": ["Holland"], "answer_start": [3]}}, ["Holland"]),
        ({"reward_model": {"ground_truth": {"target": ["Holland"]}}}, ["Holland"]),
        ({"answer": "[1, 2]"}, []),
        ({"answer": [{"name": "Holland"}]}, []),
    ],
)
def test_a_list_of_references_gives_each(prepare, cells, references):
    rows = [{"question": "Where?", **cells}]
    assert list(prepare(rows, kind=PROMPTS).train.case(0).references) == references
    assert not prepare(rows, kind=PROMPTS, rules=1).train.case(0).references


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*ASKED, assistant("Step 1:")], "solution": "1"},
        {"prompt": [*ASKED, assistant("Step 1:")], "answer": "1"},
    ],
)
def test_a_begun_answer_is_continued(prepare, chat, row):
    [case] = prepare([row], kind=PROMPTS).train.cases()
    assert (case.messages, case.reference) == ([*ASKED, assistant("Step 1:")], "1")
    assert chat.decode(case.prompt_tokens).endswith("Sky?<|im_end|>\n<|im_start|>assistant\nStep 1:")


def test_a_stored_run_still_answers_after_a_prompts_last_assistant_turn(prepare, chat):
    rows = [{"prompt": [*ASKED, assistant("Step 1:")], "answer": "1"}]
    [case] = prepare(rows, kind=PROMPTS, rules=1).train.cases()
    assert chat.decode(case.prompt_tokens).endswith("Step 1:<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user([{"type": "image_url", "image_url": {"url": "sky.png"}}]), assistant(BAD)]},
        {"messages": {"role": ["user", "assistant"], "content": ["Sea?", BAD]}},
        {"messages": [json.dumps(user("Sea?")), json.dumps(assistant(BAD))]},
        {"messages": [user("Sea?"), assistant(BAD)], "tools": [json.dumps(tool) for tool in TOOLS]},
    ],
)
def test_a_stored_run_still_skips_the_rows_that_were_broken_then(prepare, tmp_path, row):
    Image.new("RGB", (8, 8)).save(tmp_path / "sky.png")
    data = prepare([{"messages": [*ASKED, assistant(GOOD)]}, row], rules=1, skip_broken_rows=True)
    assert pairs(data.train) == [("Sky?", GOOD)]


def test_a_stored_run_still_reads_a_tools_list_of_images_as_json(prepare, family):
    found = [{"type": "image", "id": 3}]
    rows = [{"messages": [*ASKED, {"role": "tool", "content": found}]}]
    [case] = prepare(rows, family("qwen3"), kind=PROMPTS, rules=1).train.cases()
    assert json.loads(case.messages[-1]["content"]) == found


@pytest.mark.parametrize("last", ["24", "So it is 24.", r"So \boxed{\frac{48}{2}}"])
def test_a_finished_answer_beside_a_reference_is_not_continued(prepare, last):
    [case] = prepare([{"messages": [*ASKED, assistant(last)], "answer": "24"}], kind=PROMPTS).train.cases()
    assert case.messages == ASKED


def test_only_the_rest_of_a_begun_answer_is_trained(prepare, chat):
    rows = [{"prompt": [*ASKED, assistant("It is")], "completion": " blue."}]
    split = prepare(rows).train
    assert trained_text(split, chat) == [[" blue.<|im_end|>"]] and pairs(split) == [("Sky?", GOOD)]
    assert split.case(0).prompt_tokens == prepare(rows, kind=PROMPTS).train.case(0).prompt_tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"\boxed{1}", r"\\boxed has lost"), (r"3 \times 4", r"\\times has lost"), (r"\sqrt{2}", "written twice")],
)
def test_a_lost_backslash_is_named(prepare, write, text, expected):
    with pytest.raises(DataError, match=f"line 1: .*{expected}"):
        prepare(write(f'{{"prompt": "a", "completion": "{text}"}}\n'))
    assert pairs(prepare([pair("\text = 1\fpage\nablation", text)]).train)[0][1] == text


def test_a_long_read_shows_its_progress(prepare, monkeypatch, caplog):
    monkeypatch.setattr(writing, "_SECONDS_BETWEEN_REPORTS", -1)
    with caplog.at_level(logging.INFO, "crucible_hydra"):
        prepare([pair("a"), pair("b")])
    assert "Read 2 rows so far" in caplog.text
