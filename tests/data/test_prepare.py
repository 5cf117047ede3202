"""The held-out split, the account of rows, and batches."""

import numpy as np
import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.batches import Batches
from crucible_hydra.data.prepare import prepare_data, prepare_split
from crucible_hydra.errors import ConfigError, DataError
from tests.data.chats import all_tokens, assistant, pair, pairs, trained_text, user

ROWS = [pair(f"question {number}", f"answer {number}") for number in range(200)]
LONG = "word " * 100


def answers(split):
    return {answer for _, answer in pairs(split)}


def test_a_rows_side_depends_on_its_prompt_alone(prepare):
    half, whole = prepare(ROWS[:100], eval_fraction=0.2), prepare(ROWS[::-1], eval_fraction=0.2)
    assert 25 <= len(whole.eval) <= 55
    assert answers(half.train) <= answers(whole.train) and answers(half.eval) <= answers(whole.eval)
    reworded = prepare(ROWS, eval_fraction=0.2, system="Be brief.", prompt_template="Answer this: {prompt}")
    assert answers(reworded.eval) == answers(whole.eval)


def test_the_split_is_the_same_in_every_release(prepare):
    assert sorted(answers(prepare(ROWS[:30], eval_fraction=0.2).eval)) == [
        "answer 1",
        "answer 11",
        "answer 13",
        "answer 18",
        "answer 19",
        "answer 22",
        "answer 27",
    ]


def test_equal_prompts_stay_on_one_side(prepare):
    retyped = [pair(f" {row['prompt'].upper()}", "other") for row in ROWS[:50]]
    data = prepare(ROWS[:50] + retyped, eval_fraction=0.5)
    train, held_out = ({prompt.strip().lower() for prompt, _ in pairs(split)} for split in (data.train, data.eval))
    assert train.isdisjoint(held_out) and len(data.eval) == 2 * len(held_out)


def test_a_fraction_that_holds_out_nothing_warns_and_one_that_holds_out_all_is_refused(prepare):
    data = prepare(ROWS[:2], eval_fraction=1e-9)
    assert data.eval is None and "holds out none of the 2 rows" in data.report.warnings[0]
    with pytest.raises(DataError, match="holds out every row"):
        prepare(ROWS[:2], eval_fraction=0.9999999999999999)


def test_every_row_is_accounted_for(prepare, write):
    untrained = {"prompt": "a", "completion": [assistant("b", weight=0)]}
    train = [*ROWS[:3], ROWS[0], pair("a", " "), untrained, pair(LONG), pair("")]
    held_out, test = write([ROWS[1], ROWS[5], pair(LONG)]), write([ROWS[0], ROWS[2], ROWS[6], pair(LONG)])
    data = prepare(train, max_length=60, eval=held_out, test=test, eval_fraction=0.5, max_dropped=0.5, overlap="keep")

    report, text = data.report, "\n".join(data.report.warnings)
    assert (report.read, report.train, report.eval, report.dropped, len(data.test)) == (11, 4, 2, 5, 3)
    assert report.drops == {"no trained token": 2, "longer than model.max_length": 2, "empty prompt": 1}
    assert ".jsonl, line 5; line 6." in text
    assert "An earlier row is repeated, and each copy is kept, in 1 row" in text
    assert "The held-out data overlaps the training data: 1 of its 2 rows" in text
    assert "The test data overlaps the training data: 2 of its 3 rows" in text


def test_the_length_limit_is_inclusive(prepare):
    length = len(prepare(ROWS[:1]).train.examples(0)[0].tokens)
    assert prepare(ROWS[:1], max_length=length).report.dropped == 0
    with pytest.raises(DataError, match=r"No usable row is left\. Raise model\.max_length"):
        prepare(ROWS[:1], max_length=length - 1)


def test_truncation_keeps_the_start_and_does_not_teach_an_early_stop(prepare, chat):
    later_turn = {"messages": [user("a"), assistant("b"), user(LONG), assistant("c")]}
    rows = [{"messages": [user("a"), assistant(LONG)]}, later_turn, {"messages": [user(LONG), assistant("b")]}]
    data = prepare(rows, max_length=50, overlong="truncate", max_dropped=0.5)
    [cut] = data.train.examples(0)
    assert cut.tokens.tolist() == prepare(rows).train.examples(0)[0].tokens[:50].tolist()
    assert cut.weights[-1] == 1 and cut.tokens[-1] not in chat.stop_tokens
    assert trained_text(data.train, chat, 1) == [["b<|im_end|>"]]
    assert pairs(data.train)[1] == ("a", "b")
    assert data.report.drops == {"longer than model.max_length": 1}
    assert "cut off at model.max_length, in 2 rows" in data.report.warnings[1]


def test_overlong_rows_can_be_an_error_even_when_broken_ones_are_skipped(prepare):
    with pytest.raises(DataError, match=r"line 2: the row is longer than model\.max_length, 50 tokens"):
        prepare([ROWS[0], pair(LONG)], max_length=50, overlong="error", skip_broken_rows=True)


def test_rows_in_memory_and_a_single_split_equal_a_training_file(prepare, write, chat, tmp_path):
    expected = prepare(ROWS[:5]).train
    data = prepare_data(DataConfig(), chat, 2048, tmp_path, rows=ROWS[:5], eval_rows=iter(ROWS[5:7]))
    alone = prepare_split(write(ROWS[:5]), DataConfig(), chat, 2048, tmp_path)
    assert all_tokens(data.train) == all_tokens(alone) == all_tokens(expected)
    assert data.train.fingerprint == alone.fingerprint == expected.fingerprint
    assert len(data.eval) == 2


def test_bad_rows_in_memory_are_named(chat, tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(DataError, match=r"(?s)row 2: .*holds bytes, not text.*row 3: .*nested deeper"):
        prepare_data(DataConfig(), chat, 2048, tmp_path, rows=[ROWS[0], pair(b"a"), pair(loop)])
    with pytest.raises(ConfigError, match="no training data"):
        prepare_data(DataConfig(), chat, 2048, tmp_path)


def test_the_fingerprint_follows_content_and_order_but_not_the_tokenizer(prepare, family):
    fingerprint = prepare(ROWS[:3]).train.fingerprint
    assert prepare(ROWS[:3], family("llama3_2")).train.fingerprint == fingerprint
    assert prepare(ROWS[2::-1]).train.fingerprint != fingerprint
    assert prepare(ROWS[:3], system="Be brief.").train.fingerprint != fingerprint


def test_each_epoch_uses_every_row_once_in_its_own_order():
    batches = Batches(rows=10, batch_size=4, seed=0, shuffle=True)
    steps = [batches.rows(step).tolist() for step in range(1, 7)]
    assert batches.steps_per_epoch == 3 and [len(rows) for rows in steps] == [4, 4, 2] * 2
    assert [batches.epoch(step) for step in (1, 3, 4)] == [1, 1, 2]
    first, second = np.concatenate(steps[:3]).tolist(), np.concatenate(steps[3:]).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert first == [7, 1, 8, 6, 4, 9, 5, 0, 3, 2]  # A resumed run relies on this in every release.


def test_a_batch_depends_only_on_the_seed_and_the_step():
    walked = Batches(100, 8, seed=1, shuffle=True)
    expected = [walked.rows(step).tolist() for step in range(1, 30)]
    assert [walked.rows(step).tolist() for step in range(29, 0, -1)] == expected[::-1]
    assert Batches(100, 8, seed=2, shuffle=True).rows(1).tolist() != expected[0]
    assert Batches(10, 4, seed=1, shuffle=False).rows(6).tolist() == [8, 9]
