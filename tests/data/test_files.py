"""Files as people save them give the same rows as clean ones, or an error that names the line and the cause."""

import csv
import gzip
import io
import json
import re
import sys
import tracemalloc
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files import json_rows, text_files
from crucible_hydra.data.files.json_text import written_json
from crucible_hydra.data.files.rows import MAX_ROW_CHARS
from crucible_hydra.data.files.sources import missing_sources
from crucible_hydra.data.files.table_rows import read_table
from crucible_hydra.data.files.text_files import open_text
from crucible_hydra.errors import ConfigError, DataError
from tests.data.chats import TOOLS, all_tokens, assistant, call, pair, pairs, user

PAIRS = [("Café, s'il vous plaît?", "007"), ('Say "hi"\nfor €5', "NA"), ("${x} {x}; y", "1.10")]
ROWS = [pair(*values) for values in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
GOOD = json.dumps(pair("a")) + "\n"


def table(delimiter=",", header=("prompt", "completion"), before=(), after=()):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *([*before, *values, *after] for values in PAIRS)]
    )
    return text.getvalue()


VARIANTS = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t").encode("utf-16"),
    "hint.csv": "sep=|\n" + table("|"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "bom.csv": table().encode("utf-8-sig"),
    "blank.csv": "\n" + table().replace("007\n", "007\n\n,\n  \n"),
    "title.csv": "Support questions, spring;\n;\n" + table(";"),
    "header-case.csv": table(header=(" Prompt ", "COMPLETION")),
    "index.csv": table(header=("", "prompt", "completion"), before=["0"]),
    "closing-delimiter.csv": table(after=[""]),
    "joined.csv": table().replace("007\n", "007\n\ufeffprompt,completion\n"),
    "padded.csv": table().replace(",007", ", 007").replace(",NA", ', "NA"').replace(",comp", ", comp"),
    "zipped.CSV.GZ": gzip.compress(table().encode()),
    "array.json": ARRAY,
    "one-line.json": json.dumps(ROWS),
    "number.json": ARRAY.replace('"1.10"', "1.10"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({key: {2 * n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}, indent=2),
    "lines.json": JSONL,
    "utf16.json": ARRAY.encode("utf-16"),
    "array.jsonl": ARRAY,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "blank-crlf.jsonl": JSONL.replace("\n", "\r\n\r\n"),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "key-case.jsonl": JSONL.replace('"prompt"', '"Prompt "'),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "no-suffix": JSONL,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_saved_variant_reads_like_the_clean_file(prepare, write, name):
    clean, variant = prepare(ROWS).train, prepare(write(VARIANTS[name], name))
    assert pairs(variant.train) == PAIRS
    assert all_tokens(variant.train) == all_tokens(clean)
    assert variant.train.fingerprint == clean.fingerprint
    assert bool(variant.report.warnings) == name.startswith("title")


CELL = st.text(' ,;"\n\té0a', min_size=1, max_size=8).filter(str.strip)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_cells_survive_a_table(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("q", "a"), *rows])
    text.seek(0)
    records = read_table(text, "file", ",;\t", lambda names: list(names) == ["q", "a"], pytest.fail)
    assert [(row["q"], row["a"]) for _, row in records] == rows


def test_the_rows_of_a_json_array_have_true_line_numbers():
    rows = [pair("x" * (number % 7)) for number in range(100)]
    records = list(json_rows.read_json(io.StringIO(json.dumps(rows, indent=1)), "file"))
    assert records == [(2 + 4 * number, row) for number, row in enumerate(rows)]


@pytest.mark.parametrize("odd", ['"\\ud83d"', "1.10", "[1.10]", "9" * 30, "NaN", '"a\tb"', '"\udce9"', '1}]\n[{"a": 2'])
def test_a_long_array_is_streamed_to_the_same_rows(monkeypatch, odd):
    text = "[" + '{"a": "b"},\n' * 1000 + f'{{"a": {odd}}}, {{"a": 1}}]'
    whole = [written_json(row) for _, row in json_rows.read_json(io.StringIO(text), "file")]
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 100)
    records = json_rows.read_json(file := io.StringIO(text), "file")
    assert file.tell() < 1000
    assert [written_json(row) for _, row in records] == whole


@pytest.mark.parametrize(
    ("end", "expected"),
    [(GOOD, "line 102: .*ends too early"), ('{"prompt": "a", "prompt": "b"}]', "line 101: the key 'prompt' appears")],
)
def test_a_fault_in_a_long_array_is_named(prepare, write, monkeypatch, end, expected):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 100)
    with pytest.raises(DataError, match=expected):
        prepare(write("[" + (GOOD + ",") * 100 + end))


def test_a_long_array_is_read_in_flat_memory(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 20_000)
    file = io.StringIO("[\n" + ",".join([json.dumps(pair("x" * 10_000))] * 200) + "]")
    tracemalloc.start()
    try:
        assert sum(1 for _ in json_rows.read_json(file, "file")) == 200
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("orient", ["split", "index", "columns", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_large_object_gives_the_same_rows_as_a_small_one(monkeypatch, orient, indent):
    frame = pandas.DataFrame({"prompt": [f"é{n}" for n in range(300)], "completion": 0.5, "more": [[{"a": 1}]] * 300})
    text = frame.to_json(orient=orient, indent=indent)
    whole = list(json_rows.read_json(io.StringIO(text), "file"))
    for module in (json_rows, text_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 1000)
    assert list(json_rows.read_json(io.StringIO(text), "file")) == whole and len(whole) == 300


def test_wrapped_rows_have_no_limit_and_no_other_list_is_lost(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 200)
    monkeypatch.setattr(json_rows, "MAX_OBJECT_CHARS", 500)
    wrapped = {"version": 1, "train": ROWS * 20, "notes": []}
    assert [row for _, row in json_rows.read_json(io.StringIO(json.dumps(wrapped, indent=1)), "file")] == ROWS * 20
    for text in (json.dumps(wrapped | {"test": ROWS[:1]}, indent=1), json.dumps(wrapped, indent=1) * 2):
        with pytest.raises(DataError, match="save them as JSONL"):
            list(json_rows.read_json(io.StringIO(text), "file"))


def test_an_object_of_columns_may_be_larger_than_a_row():
    text = json.dumps({"a": ["b" * 1_000_000] * 5})
    assert len(list(json_rows.read_json(io.StringIO(text), "file"))) == 5


@pytest.mark.parametrize(
    ("text", "encoding", "ascii_lines"),
    [
        ("Café", "utf-8", 262_143),
        ("Café", "utf-16-le", 300),
        ('<meta charset="windows-1251"> Café', "utf-8", 0),
        ("1 +AOk- 2 ~{<:~}", "ascii", 0),
    ],
)
def test_unicode_needs_no_setting(write, text, encoding, ascii_lines):
    text = "a,b\n" * ascii_lines + text + "\n"
    with open_text(Path(write(text.encode(encoding)))) as file:
        assert file.read() == text


TEXTS = {
    "cp1250": "Gdzie jest moja przesyłka? Chcę zwrócić zamówienie, ponieważ było uszkodzone",
    "cp1254": "Siparişim nerede? Ürünü iade etmek istiyorum çünkü geç geldi",
    "cp1255": "איפה המשלוח שלי? אני רוצה להחזיר את המוצר",
    "cp1252": "Où est mon colis ? Je voudrais être remboursé",
    "cp932": "荷物はどこですか。商品を返品したいです",
}


@pytest.mark.parametrize("english_rows", [0, 300])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_code_page_is_refused_until_it_is_named(prepare, write, encoding, english_rows):
    text = "prompt,completion\n" + "Where is the order that was due?,ok\n" * english_rows
    path = write(f'{text}"{TEXTS[encoding]}",ok\n'.encode(encoding), "a.csv")
    with pytest.raises(DataError, match=r"a\.csv is not UTF-8.*data\.encoding=cp1252 reads"):
        prepare(path)
    assert pairs(prepare(path, encoding=encoding).train)[-1] == (TEXTS[encoding], "ok")


@pytest.mark.parametrize("text", [*TEXTS.values(), "Café"])
@pytest.mark.parametrize("line", [2, 3])
def test_a_stray_byte_in_utf8_breaks_only_its_row(prepare, write, text, line):
    lines = [b"prompt,completion\n", f'"{text}",ok\n'.encode()]
    lines.insert(line - 1, b"It\x92s late,ok\n")
    path = write(b"".join(lines), "a.csv")
    with pytest.raises(DataError, match=r"data\.encoding=utf-8 names their rows"):
        prepare(path)
    with pytest.raises(DataError, match=f"line {line}: the text holds invalid UTF-8"):
        prepare(path, encoding="utf-8")
    assert pairs(prepare(path, encoding="utf-8", skip_broken_rows=True).train) == [(text, "ok")]


@pytest.mark.parametrize(
    ("text", "encoding", "read_as"),
    [
        ("przesyłka", "cp1250", "cp1252"),
        ("Очень длинный вопрос, который клиент задал службе поддержки вчера вечером", "cp1251", "cp1251"),
        (TEXTS["cp932"], "cp932", "cp932"),
        ("Café", "utf-8", "utf-8"),
        ("Café", "utf-16-be", "utf-16-be"),
    ],
)
def test_a_stored_run_gets_the_encoding_that_was_guessed_for_it(prepare, write, text, encoding, read_as):
    content = f'prompt,completion\n"{text}",ok\n'.encode(encoding)
    data = prepare(write(content, "a.csv"), rules=1)
    assert pairs(data.train)[-1] == (text.encode(encoding).decode(read_as), "ok")
    assert ["data.encoding" in warning for warning in data.report.warnings] == [True] * encoding.startswith("cp")


@pytest.mark.parametrize(
    ("start", "filling", "expected"),
    [
        ("", "[", "nested deeper"),
        ('[{"a": 1},\n{"a": "', "x", "line 2: the row is larger"),
        ('[{"a": [', "false, ", "line 1: the row is larger"),
        ('{"a": "', "x", "a JSON object that is larger than the limit"),
    ],
)
def test_json_past_the_limits_is_refused_before_it_is_held(monkeypatch, start, filling, expected):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 5_000)
    monkeypatch.setattr(json_rows, "MAX_OBJECT_CHARS", 50_000)
    file = io.StringIO(start + filling * 200_000)
    with pytest.raises(DataError, match=expected):
        list(json_rows._document(file, "file"))
    assert file.tell() < 100_000


@pytest.mark.parametrize(
    ("start", "filling", "end"),
    [
        ('{"prompt": "a", "completion": [', "[],", "1]}"),
        ('{"messages": [', '{"role": "user"},', "{}]}"),
        ('{"data": [{"a": 1}, {"a": [', "1.5,", "1]}]}"),
        ('{"prompt": ["a", [', "{},", "1]]}"),
        ('{"input_ids": [', "1.5,", "1]}"),
        ("{", '"key": 1,', '"a": 1}'),
    ],
)
def test_a_row_past_the_limit_is_not_parsed_whole_for_being_in_a_lone_object(monkeypatch, start, filling, end):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 5_000)
    monkeypatch.setattr(json_rows, "MAX_COLUMN_CELLS", 2_000)
    file = io.StringIO(start + filling * 100_000 + end)
    with pytest.raises(DataError, match="larger than the limit"):
        list(json_rows._document(file, "file"))
    assert file.tell() < 20_000


LARGE, DEEP = "a" * (MAX_ROW_CHARS + 1), "[" * 100_000 + "]" * 100_000
REFUSED = {
    "cut.jsonl": (GOOD + '{"prompt": "a"', "line 2: the line is not valid JSON (it ends too early"),
    "first.jsonl": ("{'prompt': 'a'}\n" + GOOD, "line 1: the line is not valid JSON (JSON needs straight double"),
    "fence.jsonl": ("```json\n" + GOOD + "```\n", "line 1 (also 3): the line is not valid JSON (``` is a Markdown"),
    "missing.jsonl": ('{"prompt": "a"}\n' + GOOD, "line 1: 'completion' is missing or null"),
    "nan.jsonl": (GOOD + '{"prompt": "a", "completion": NaN}', "line 2: 'completion' is missing or null"),
    "scalar.jsonl": (GOOD + "3\n", "line 2: the row must be an object"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b", "completion": "c"}', "line 1: the key 'prompt' appears twice"),
    "surrogate.jsonl": (GOOD + '{"prompt": "\\ud83d", "completion": "c"}', "line 2: the text holds invalid UTF-8"),
    "bad-byte.jsonl": (JSONL.encode() + b'{"prompt": "\xe9", "completion": "c"}', "is not UTF-8"),
    "cut-utf16.jsonl": (JSONL.encode("utf-16")[:-1], "cannot be decoded"),
    "frame.feather": (b"ARROW1" + bytes(20), "an Arrow or Feather file"),
    "other-shape.jsonl": (
        '{"input": "a", "output": "b"}\n' * 30 + '{"instruction": "c", "input": "a", "output": "b"}',
        "line 31: the row has instruction, input, output, but the first rows have input, output",
    ),
    "comma.json": (
        '[\n{"prompt": "a",\n"completion": "b",}\n]',
        "line 3: this is not valid JSON (JSON allows no comma",
    ),
    "uneven.json": ('{"prompt": ["a", "b"], "completion": ["c"]}', "row 2: 'completion' is missing or null"),
    "history.csv": ("question,history,answer\na,smoker,b\n", "line 2: 'history' must be a list of"),
    "cut.json": (ARRAY[:-2], "line 13: this is not valid JSON (it ends too early"),
    "long.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells but the header names 2"),
    "shifted.csv": ("prompt,completion,id\na,b,1\nc,d,2\nHi, you,e,\n", "line 4: the row has 4 cells"),
    "one-column.csv": ("text\nHello\nHi, you\nBye\n", "name another with data.delimiter"),
    "short.csv": ("prompt,completion\na,b\nc\n", "line 3: the row has 1 of the header's 2 cells"),
    "quote.csv": ('prompt,completion\n"a,b\nc,d\n', "line 2: a quote is not closed"),
    "columns.csv": ("prompt,Prompt,completion\na,b,c\n", "two columns are called 'prompt'"),
    "headless.csv": ("Hello there,Hi\nBye now,Bye\n", "A table needs a header line"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "book.xlsx": (b"PK\x03\x04" + bytes(20), "an Excel workbook"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged or cut off"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "paths.csv": ("file_name,label\na.png,cat\n", "data.image_field=file_name"),
    "fake.parquet": (b"PAR1 and no more", "as Parquet"),
    "large.jsonl": (GOOD + json.dumps(pair(LARGE)), "line 2: the row is larger than the limit"),
    "large.json": (json.dumps([pair(LARGE * 3)]), "line 1: the row is larger than the limit"),
    "large.csv": (f"prompt,completion\n{LARGE},b\n", "line 2: the row is larger than the limit"),
    "deep.jsonl": (f'{{"prompt": "a", "completion": {DEEP}}}', "line 1: the row is nested deeper"),
    "deep.json": (f'[{{"prompt": "a", "completion": {DEEP}}}]', "line 1: the row is nested deeper"),
    "just-deep.jsonl": (f'{{"prompt": "a", "completion": {"[" * 70}{"]" * 70}}}', "line 1: the row is nested deeper"),
    "deep-arguments.jsonl": ([{"messages": [user("a"), call(DEEP)]}], "line 1: the row is nested deeper"),
    "turns.jsonl": ([{"messages": [user("a"), assistant("b")] * 1001}], "over the limit of 2,000"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(prepare, write, name):
    content, expected = REFUSED[name]
    with pytest.raises(DataError, match=f"(?s){re.escape(name)}.*{re.escape(expected)}"):
        prepare(write(content, name))


def test_broken_rows_of_all_files_are_reported_together_up_to_a_limit(prepare, write):
    train, held_out = write(GOOD + "{}\n" * 50, "train.jsonl"), write(GOOD + "oops\n", "eval.jsonl")
    with pytest.raises(DataError) as error:
        prepare(train, eval=held_out)
    for part in ("train.jsonl, line 2 (also 3, 4, 5, 6, 7, 8, 9, 10, 11)", "There are more", "eval.jsonl, line 2"):
        assert part in str(error.value)
    assert "data.skip_broken_rows=true" in str(error.value)


def test_skipped_rows_are_counted_and_named(prepare, write):
    report = prepare(write(JSONL + "oops\n" + json.dumps(pair(LARGE)) + "\n" + GOOD), skip_broken_rows=True).report
    assert (report.read, report.train, report.drops) == (6, 4, {"broken": 2})
    assert "line 4 (the line is not valid JSON" in report.warnings[0]
    assert "; line 5 (the row is larger" in report.warnings[0]


def test_unseen_characters_are_kept_and_reported(prepare):
    data = prepare([pair("a\xa0b\0"), pair("c")])
    assert pairs(data.train)[0] == ("a\xa0b\0", "ok")
    assert "line 1 (NUL, U+00A0)" in data.report.warnings[0]


def test_lists_and_globs_keep_their_order_and_a_real_name_wins_over_a_pattern(prepare, write, tmp_path):
    for name in ("part2", "part1", "part[1]"):
        write([pair(name)], f"{name}.jsonl")
    sources = [str(tmp_path / "part[1].jsonl"), write("question;answer\ncsv;ok\n", "a.csv"), str(tmp_path / "part?.*")]
    assert [prompt for prompt, _ in pairs(prepare(sources).train)] == ["part[1]", "csv", "part1", "part2"]


def test_missing_sources(write, tmp_path):
    data = DataConfig(
        train=[write(GOOD), str(tmp_path / "*.csv"), "hf:a/b@train", "hf:a/b"], eval={"a": str(tmp_path)}, test=[]
    )
    expected = ["no file matches", "hf:ID@SPLIT", "data.eval: .* is a folder", "data.test is an empty list"]
    for pattern, line in zip(expected, missing_sources(data), strict=True):
        assert re.search(pattern, line)


def test_parquet_reads_like_json_although_it_pads_objects_with_nulls(prepare, family, tmp_path):
    other = {"type": "function", "function": {"name": "clock", "parameters": {"properties": {"zone": {"type": "x"}}}}}
    rows = [
        {"messages": [user("Weather?"), call({"city": "Bern"})], "tools": TOOLS},
        {"messages": [user("Time?"), call({"zone": "CET"})], "tools": [other]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    chat = family("qwen3")
    assert all_tokens(prepare(str(tmp_path / "rows.parquet"), chat).train) == all_tokens(prepare(rows, chat).train)


CHAT = [user("a"), assistant("b")]
MAPS = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"prompt": ["a"], "completion": pyarrow.array([3.8], "float32")}, "3.8"),
        ({"prompt": ["a"], "completion": pyarrow.array([{"k": "v"}], MAPS.value_type)}, '{"k": "v"}'),
        ({"messages": pyarrow.array([CHAT], MAPS)}, "b"),
        ({"messages": [{"role": ["user", "assistant"], "content": ["a", "b"]}]}, "b"),
        ({"messages": [[*map(json.dumps, CHAT)]]}, "b"),
    ],
)
def test_parquets_own_types_read_as_json_would_have_them(prepare, tmp_path, columns, answer):
    pyarrow.parquet.write_table(pyarrow.table(columns), path := str(tmp_path / "rows.parquet"))
    assert pairs(prepare(path).train) == [("a", answer)]


def test_parquet_that_repeats_a_column_is_refused(prepare, tmp_path):
    table = pyarrow.table([["a"], ["b"], ["c"]], ["prompt", "completion", "prompt"])
    pyarrow.parquet.write_table(table, path := str(tmp_path / "rows.parquet"))
    with pytest.raises(DataError, match="two columns are called 'prompt'"):
        prepare(path)


def test_a_dataset_is_loaded_by_id_subset_and_split(prepare, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "dataset"
    folder.mkdir()
    (folder / "held.jsonl").write_text(JSONL, encoding="utf-8")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: test\n    path: held.jsonl\n---\n"
    (folder / "README.md").write_text(card)
    assert pairs(prepare(f"hf:{folder}:main@test").train) == PAIRS
    with pytest.raises(DataError, match="Check the id, subset and split"):
        prepare(f"hf:{folder}:main@train")


def test_a_dataset_needs_the_hub_extra(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match=re.escape("crucible-hydra[hub]")):
        prepare("hf:org/name@train")
