"""What each kind of source yields: pandas' layouts, Python objects, and files with a named encoding or delimiter."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.json_text import parse_json, written_json
from crucible_hydra.data.files.sources import idle_settings, open_sources, rows_source, source_problems
from crucible_hydra.errors import DataError
from tests.data.chats import assistant, call, pair, pairs, user

ROWS = [pair("Sky?", "Blue."), pair("Grass?", "Green."), pair("Snow?", "White.")]


def values(source):
    return [row for _, row in source.records(None, pytest.fail)]


def opened(path, **settings):
    [source] = open_sources("data.train", str(path), DataConfig(**settings))
    return source


@pytest.mark.parametrize("index", [[4, 2, 7], ["x", "y", "z"]])
@pytest.mark.parametrize("orient", ["split", "records", "index", "columns", "table"])
def test_each_of_pandas_layouts_gives_its_rows(prepare, write, orient, index):
    path = write(pd.DataFrame(ROWS, index).to_json(orient=orient), "frame.json")
    assert pairs(prepare(path).train) == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("row", [{"prompt": user("a"), "completion": assistant("b")}, pair({"a": 1}, {"b": 2})])
def test_a_lone_row_of_objects_stays_one_row(write, row):
    assert values(opened(write([row]))) == [row]


def test_lines_that_are_lists_of_messages_are_rows(write):
    chats = [[user("a"), assistant("b")], [user("c"), assistant("d")]]
    assert list(opened(write(chats)).records(None, pytest.fail)) == [(1, chats[0]), (2, chats[1])]


def test_json_keeps_the_spelling_of_its_numbers():
    text = '{"v": 1.10, "é": [1e-7, 2, null, true, {"a\\"": "b"}], "none": {}}'
    assert written_json(parse_json(text, "it")) == text
    assert written_json({1: (0.5,), None: "x"}) == json.dumps({1: (0.5,), None: "x"})


def test_numpy_and_pandas_values_become_plain_ones():
    row = {"a": np.array([[1, 2]]), "b": {"c": np.float32(0.1)}, "d": np.bool_(True), "e": pd.NA, "f": np.str_("x")}
    expected = '{"a": [[1, 2]], "b": {"c": 0.1}, "d": true, "e": null, "f": "x"}'
    assert [json.dumps(row) for row in values(rows_source("rows", iter([row])))] == [expected]


def test_a_frame_gives_its_rows_with_a_named_index():
    frame = pd.DataFrame({"prompt": ["a", "b"], "n": pd.array([1, None]), "x": np.float32([0.1, 2])})
    expected = '[{"prompt": "a", "n": 1, "x": 0.1}, {"prompt": "b", "n": null, "x": 2.0}]'
    assert json.dumps(values(rows_source("rows", frame.set_index("prompt")))) == expected


def test_a_frame_read_from_parquet_loses_its_padding(tmp_path):
    rows = [{"messages": [user("a"), call(arguments) | {"content": ""}]} for arguments in ({"x": "1"}, {"y": "2"})]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    assert values(rows_source("rows", pd.read_parquet(tmp_path / "rows.parquet"))) == rows


@pytest.mark.parametrize("rows", ["rows.csv", Path("rows.csv"), {"train": ROWS}])
def test_what_is_not_rows_is_refused(rows):
    with pytest.raises(DataError, match="must be a list of dicts"):
        rows_source("rows", rows)


def test_classes_are_read_by_name_from_a_dataset_and_its_parquet_file(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    label = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features({"label": label, "tags": datasets.Sequence(label)})
    dataset = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], []]}, features)
    dataset.to_parquet(path := tmp_path / "set" / "train.parquet")
    for source in (rows_source("rows", dataset.with_format("numpy")), opened(path), opened(f"hf:{path.parent}@train")):
        assert values(source) == [{"label": "yes", "tags": ["no", "yes"]}, {"label": None, "tags": []}]


@pytest.mark.parametrize(("setting", "character"), [("tab", "\t"), ("\\t", "\t"), ("\t", "\t"), ("^", "^")])
def test_a_named_delimiter_is_the_only_one(write, setting, character):
    path = write(f"a,b,c{character}d\n1,2,3{character}4\n", "rows.csv")
    assert values(opened(path, delimiter=setting)) == [{"a,b,c": "1,2,3", "d": "4"}]
    assert opened(path, delimiter=setting).digest() != opened(path).digest()


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows"])
@pytest.mark.parametrize(("saved", "named"), [("cp1251", "Windows-1251"), ("utf-8-sig", "utf8"), ("utf-16", "utf-16")])
def test_a_named_encoding_is_used_without_a_warning(write, name, saved, named):
    path = write(("a,b\nжизнь,1\n" if "csv" in name else '{"a": "жизнь", "b": "1"}').encode(saved), name)
    assert values(opened(path, encoding=named)) == [{"a": "жизнь", "b": "1"}]
    assert opened(path, encoding=named).digest() != opened(path).digest()


@pytest.mark.parametrize(
    ("key", "value"),
    [("encoding", "klingon"), ("encoding", "hex"), ("delimiter", "t"), ("delimiter", "::"), ("delimiter", '"')],
)
def test_an_impossible_encoding_or_delimiter_is_refused(write, key, value):
    [problem] = source_problems("data.train", write(ROWS), DataConfig(**{key: value}))
    assert problem.startswith(f"data.{key}: {value!r}")


def test_a_setting_that_no_source_can_use_is_named(write):
    data = DataConfig(encoding="utf-8", delimiter="tab")
    sources = [rows_source("rows", ROWS), opened(write(ROWS, "json.csv")), opened(write("a\tb\n", "table.csv"))]
    idle = [[line.split()[0] for line in idle_settings(data, sources[:count])] for count in (1, 2, 3)]
    assert idle == [["data.encoding", "data.delimiter"], ["data.delimiter"], []]


def test_a_table_needs_no_known_columns(write):
    assert values(opened(write("Ticket Text;ID\nHi, you;007\n", "a.csv"))) == [{"Ticket Text": "Hi, you", "ID": "007"}]
    assert values(opened(write('Text\nHello\n"Hi, you"\nA; b\n', "b.csv"))) == [
        {"Text": text} for text in ("Hello", "Hi, you", "A; b")
    ]
