import csv
import io
import json
import sys
from datetime import date

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from crucible_hydra import BudgetError, Session, open_checkpoints, predict
from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.reply import Reply
from crucible_hydra.inference.batch import AT_ONCE
from crucible_hydra.inference.journal import open_journal
from tests.commands.conftest import write_table
from tests.commands.killed_run import killed
from tests.lab import command, reported

SHORT = ("--max-tokens", 2)


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def asked(lab):
    return [call.json for call in lab.proxy.seen("asample")]


def test_a_csv_goes_through_training_predict_and_the_registry_with_equal_answers(router):
    evaluated = reported("evaluate", "best")["examples"]
    prompts = [example["prompt"] for example in evaluated]
    write_table(
        router.folder / "new.csv",
        ["id", "body", "note"],
        [[f"00{n}", text, 'a,"b"\nc'] for n, text in enumerate(prompts)],
    )
    printed = command("predict", "best", "new.csv", "--output", "labelled.jsonl")
    assert printed.status == 0 and printed.err.index("Cost at most $") < printed.err.index("Used ")
    written = [json.loads(line) for line in (router.folder / "labelled.jsonl").read_text().splitlines()]
    answers = [row.pop("prediction") for row in written]
    marked = ["cut off" in (row.pop("prediction_error", None) or "") for row in written]
    assert marked == [example["cut_off"] for example in evaluated] and any(marked)
    assert written == read_table(router.folder / "new.csv") and answers == [example["answer"] for example in evaluated]

    address = reported("checkpoints", "register", "best", "router", "--alias", "live")["address"]
    assert address == "models:/router/1" and predict("models:/router@live", prompts) == answers
    script = "import json, sys, mlflow; mlflow.set_tracking_uri('sqlite:///outputs/mlflow.db');"
    script += "print(json.dumps(list(mlflow.pyfunc.load_model(sys.argv[1]).predict(sys.argv[2:]))))"
    out, errors = router.start(address, *prompts, program=("-c", script)).communicate()
    assert json.loads(out or "null") == answers, errors


def test_texts_can_show_which_answers_were_cut_off(router, monkeypatch):
    import mlflow

    [text], [details] = (predict("best", ["A"], max_tokens=1, details=wanted) for wanted in (False, True))
    assert details["prediction"] == text and "cut off" in details["prediction_error"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{router.outputs / 'mlflow.db'}")
    model = mlflow.pyfunc.load_model(reported("checkpoints", "register", "best", "detailed")["address"])
    assert model.predict(["A"], params={"max_tokens": 1, "details": True}) == [details]


def test_a_killed_predict_ends_with_the_same_file_and_does_not_pay_again(router):
    count, kept = AT_ONCE + 30, 40
    write_table(router.folder / "many.csv", ["body"], [[f"Ticket {number}"] for number in range(count)])
    words = ("predict", "best", "many.csv", *SHORT, "--temperature", 1, "--output")
    assert command(*words, "unbroken.csv").status == 0
    assert killed("inference.journal:Journal.put", kept, "after", *words, "killed.csv")
    assert not (router.folder / "killed.csv").exists()
    router.proxy.calls.clear()
    assert command(*words, "killed.csv").status == 0
    # What the killed process had sent may still arrive, some of it without its body.
    senders = [call.json["sampling_session_id"] for call in router.proxy.seen("asample") if call.body]
    assert senders.count(senders[-1]) == count - kept
    assert (router.folder / "killed.csv").read_bytes() == (router.folder / "unbroken.csv").read_bytes()
    assert len({row["prediction"] for row in read_table(router.folder / "killed.csv")}) > 1
    assert not list(router.folder.glob(".*.csv*"))
    assert "--overwrite" in command(*words, "killed.csv").err


def test_a_row_that_cannot_be_answered_stays_in_place_with_the_reason(router):
    lines = [
        '{"body": "Hi", "price": 1.10}',
        "{broken",
        '{"body": " "}',
        '{"id": 4}',
        json.dumps({"body": "a " * 5000}),
    ]
    (router.folder / "odd.jsonl").write_text("\n".join([*lines, '{"body": "Hi"}']))
    found = reported("predict", "best", "odd.jsonl", "--output", "odd.json", *SHORT)
    assert (found["answered"], found["unreadable"], found["refused"]) == (2, 3, 1) and len(asked(router)) == 2
    text = (router.folder / "odd.json").read_text()
    reasons = ["line 2", "empty prompt", "'body' is missing", "the service refused"]
    first, *others, last = json.loads(text)
    assert all(reason in row["prediction_error"] for reason, row in zip(reasons, others, strict=True))
    assert first["prediction"] == last["prediction"] is not None and '"price": 1.10' in text and others[2]["id"] == 4
    (router.folder / "blank.jsonl").write_text(lines[2])
    assert command("predict", "best", "blank.jsonl", "--output", "blank.json").status == 2


def test_a_budget_holds_across_repeats_and_the_spending_is_recorded(router):
    write_table(router.folder / "some.csv", ["body"], [[f"Case {number}"] for number in range(8)])
    words = ("predict", "best", "some.csv", "--output", "some.tsv", *SHORT, "--budget-usd")
    before = reported("runs", "--all")["cost_usd"]
    for _ in range(2):
        printed = command(*words, 0.1)
        assert printed.status == 3 and "--budget-usd" in printed.err
    paid = len(asked(router))
    assert 0 < paid < 8 and 0.05 < reported("runs", "--all")["cost_usd"] - before <= 0.1
    assert (router.folder / "some.tsv").read_text().count("the budget ran out") == 8 - paid
    assert reported(*words, 10)["answered"] == len(asked(router)) == 8

    prompts = [f"Case {number}" for number in range(8)]
    with pytest.raises(BudgetError):
        predict("best", prompts, max_tokens=2, budget_usd=0.1)
    assert None not in predict("best", prompts, max_tokens=2, budget_usd=10) and len(asked(router)) == 16


def test_another_jobs_answers_neither_free_the_output_nor_count_against_the_budget(router):
    for name in ("first", "second"):
        write_table(router.folder / f"{name}.csv", ["body"], [[f"{name} {number}"] for number in range(8)])
    options, output = ("--output", "shared.csv", *SHORT, "--budget-usd", 0.1), router.folder / "shared.csv"
    assert command("predict", "best", "first.csv", *options).status == 3
    paid, before = len(asked(router)), output.read_bytes()
    assert "--overwrite" in command("predict", "best", "second.csv", *options).err and output.read_bytes() == before
    output.write_text("my corrections")
    output.chmod(0o600)
    assert "--overwrite" in command("predict", "best", "first.csv", *options).err
    assert command("predict", "best", "second.csv", *options, "--overwrite").status == 3
    assert len(asked(router)) == 2 * paid > 0 and "second 0" in output.read_text()
    assert {file.stat().st_mode & 0o777 for file in router.folder.glob("*shared.csv*")} == {0o600}


def test_sampling_from_python_is_recorded(router):
    before = reported("runs", "--all")["cost_usd"]
    with open_checkpoints() as manager, manager.load_for_sampling("best") as model:
        reply = model.sample("Hello", max_tokens=2)
    tokens = len(asked(router)[0]["prompt"]["chunks"][0]["tokens"]) + reply.tokens
    assert reported("runs", "--all")["cost_usd"] - before == pytest.approx(tokens / 1000)


def test_no_generated_cell_becomes_a_formula(router, monkeypatch):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\t=1", "-5", "a=b"]
    answers = iter(texts)
    monkeypatch.setattr(ChatFormat, "reply", lambda *_, **__: Reply(next(answers)))
    write_table(router.folder / "cells.csv", ["body"], [[f"={number}"] for number in range(len(texts))])
    assert command("predict", "best", "cells.csv", "-o", "cells_out.csv", *SHORT).status == 0
    written = read_table(router.folder / "cells_out.csv")
    assert {row["prediction"] for row in written} == {*(f"'{text}" for text in texts[:5]), "-5", "a=b"}
    assert written[1]["body"] == "=1"


def test_parquet_and_data_frames_keep_their_types(router):
    table = pyarrow.table({"body": ["A", None], "n": pyarrow.array([1, None], "int8"), "day": [date(2026, 1, 2)] * 2})
    pyarrow.parquet.write_table(table, "typed.parquet")
    for source, name in (("typed.parquet", "typed_out.parquet"), ("typed.parquet", "typed.jsonl")):
        assert command("predict", "best", source, "-o", name, *SHORT).status == 0
    written = pyarrow.parquet.read_table("typed_out.parquet")
    assert written.select(table.column_names).equals(table)
    assert command("predict", "best", "typed.jsonl", "-o", "again.parquet", "--column", "second", *SHORT).status == 0
    assert pyarrow.parquet.read_table("again.parquet")["second"].equals(written["prediction"])

    frame = pandas.DataFrame({"body": ["A", None], "n": [1.5, 2]}, index=[7, 3])
    answered = predict("best", frame, max_tokens=2)
    assert answered[["body", "n"]].equals(frame) and answered["prediction"][7] == written["prediction"][0].as_py()
    assert predict("best", [{"body": "A"}], max_tokens=2) == [answered.drop(columns="n").loc[7].to_dict()]
    assert "cut off" in answered["prediction_error"][7]
    assert predict("best", [{"body": "A", "open": sys.stdin}], max_tokens=2)[0]["open"] is sys.stdin
    assert predict("best", ["A", "", None], max_tokens=2) == [answered["prediction"][7], None, None]


def test_predict_refuses_before_it_pays_and_its_advice_works(router):
    write_table(router.folder / "other.csv", ["message", "prediction"], [["Hello", "old"]])
    words = ["predict", "best", "other.csv", *SHORT, "-o"]
    named = [*words, "other.jsonl", "data.prompt_field=message"]
    for given, fix in (
        ([*words, "other.xlsx"], ".csv"),
        ([*words, "other.csv", "--overwrite"], "another file"),
        ([*words, "other.jsonl"], "data.prompt_field=COLUMN"),
        ([*words, "other.jsonl", "lora.rank=2"], "no effect"),
        (named, "--column NAME"),
    ):
        printed = command(*given)
        assert printed.status == 2 and fix in printed.err
    with open_journal(router.folder / ".other.jsonl.answers"):
        assert "Another process" in command(*named, "--column", "new").err
    assert not asked(router) and reported(*named, "--column", "new")["answered"] == 1


def test_chat_sends_the_conversation_so_far(router, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\n/new\nOne\n/exit\nNever\n"))
    printed = command("chat", "best", "--temperature", 0, *SHORT, "--json")
    first, _, again = (json.loads(line)["text"] for line in printed.out.splitlines())
    one, two, _ = (request["prompt"]["chunks"][0]["tokens"] for request in asked(router))
    assert first == again == predict("best", ["One"], max_tokens=2)[0] and "greedy" not in printed.err
    assert two[: len(one)] == one and len(two) > len(one) + 4
    assert "Evaluation is greedy" in command("sample", "best", "One", *SHORT).err


def test_weights_that_another_tool_saved_answer_and_download_with_no_store(router, tmp_path):
    with Session(router.client, router.model) as session:
        paths = session.save_checkpoint("theirs").result()
    nowhere = ("--output-dir", tmp_path / "none")
    reply = reported("sample", paths.sampler_path, "Hi", "--temperature", 0, *SHORT, *nowhere)
    assert predict(paths.sampler_path, ["Hi"], max_tokens=2) == [reply["text"]] and reply["cost_usd"] is None
    assert paths.sampler_path in command("sample", paths.state_path, "Hi").err
    assert command("checkpoints", "download", paths.sampler_path, tmp_path / "theirs", *nowhere).status == 0
    assert (tmp_path / "theirs" / "adapter_model.safetensors").exists() and not (tmp_path / "none").exists()
    own = router.result["best"]
    assert reported("sample", own["sampler_path"], "Hi", *SHORT)["checkpoint"] == own["name"]
