from collections import Counter

import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.sources import rows_source
from crucible_hydra.data.kinds import ANSWERS, PROMPTS
from crucible_hydra.data.shapes.prompts import messages_for_prompt
from crucible_hydra.data.shots import with_chosen_shots
from crucible_hydra.errors import ConfigError
from crucible_hydra.inference.questions import questions_for, questions_in
from tests.data.chats import pair, trained_text
from tests.lab import reported

ROWS = [pair(f"Ticket {number}", "abc"[min(number // 6, 2)]) for number in range(60)]


def chosen(path, **settings):
    return with_chosen_shots(DataConfig(train=path, **settings)).shots


def test_shots_are_balanced_and_ignore_the_order_of_the_rows(write):
    shots = chosen(write(ROWS), shots=6)
    assert Counter(shot.answer for shot in shots) == {"a": 2, "b": 2, "c": 2}
    assert chosen(write(ROWS[::-1]), shots=6) == shots


def test_no_held_out_test_or_bad_row_is_shown(prepare, write):
    path = write([row | {"label": int(number > 9)} for number, row in enumerate(ROWS)])
    settings = {"eval_fraction": 0.5, "test": write(ROWS[50:])}
    held_out = {case.prompt for case in prepare(ROWS, **settings).eval.cases()}
    allowed = {row["prompt"] for row in ROWS[10:50]} - held_out
    assert {shot.prompt for shot in chosen(path, shots=len(allowed), **settings)} == allowed
    with pytest.raises(ConfigError, match=f"there are {len(allowed)}"):
        chosen(path, shots=len(allowed) + 1, **settings)


def test_held_out_rows_need_no_label(write):
    rows = [{"body": row["prompt"], "team": row["completion"]} for row in ROWS]
    settings = {"prompt_field": "body", "completion_field": "team", "label_field": "fine", "eval": write(rows[1:])}
    assert [shot.prompt for shot in chosen(write([row | {"fine": 1} for row in rows]), shots=1, **settings)] == [
        "Ticket 0"
    ]


@pytest.mark.parametrize("kind", [ANSWERS, PROMPTS])
def test_training_and_use_show_the_same_shots_and_train_none(prepare, write, chat, kind):
    settings = {"shots": 3, "system": "Route.", "prompt_template": "Q: {prompt}", "eval_fraction": 0.2}
    data, prepared = DataConfig(train=write(ROWS), **settings), prepare(ROWS, kind=kind, **settings)
    case = prepared.eval.case(0)
    text = case.prompt.removeprefix("Q: ")
    [in_file], [typed] = (
        questions_in(rows_source("rows", [{"prompt": text}]), data, chat),
        questions_for([text], data, chat),
    )
    assert case.prompt_tokens == in_file.prompt == typed.prompt == chat.prompt_tokens(messages_for_prompt(text, data))
    assert chat.decode(case.prompt_tokens).count("Q: Ticket") == 4
    assert sum(map(len, trained_text(prepared.train, chat))) == kind.answers
    without = prepare(ROWS, kind=kind, **settings | {"shots": 0})
    assert prepared.eval.prompt_hashes.tolist() == without.eval.prompt_hashes.tolist()


def test_a_run_keeps_its_shots_when_the_training_file_is_gone(lab):
    result = lab.train("data.shots=2", "trainer.max_steps=1", "model.max_length=256")
    assert lab.train("data.shots=2", "trainer.max_steps=2", "model.max_length=256", resume=result.run_id).steps == 2
    (lab.folder / "train.jsonl").unlink()
    assert len(lab.store.runs.config(lab.run(result.run_id)).data.shots) == 2
    assert reported("evaluate", "base")["metrics"]["eval/loss"] == result.baseline["eval/loss"]
