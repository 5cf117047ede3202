"""Rows with pictures, from each shape to the tokens that are sent."""

import base64
import json
import pickle
import shutil

import pytest
from PIL import Image

from crucible_hydra import load_config
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.data import DataConfig
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.data.files.sources import open_sources
from crucible_hydra.data.kinds import PAIRS, PROMPTS
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.shapes.messages import read_chat
from crucible_hydra.data.tokens import workers
from crucible_hydra.errors import ConfigError, DataError
from crucible_hydra.inference.questions import questions_in
from crucible_hydra.tinker.images import images_in
from tests.commands.conftest import advised
from tests.data.chats import all_tokens, assistant, pair, pairs, system, trained_text, user
from tests.data.test_picture_files import RED, saved
from tests.lab import command, write_rows

BLUE = saved(Image.new("RGB", (40, 20), "blue"))
TEXT = base64.b64encode(RED).decode()
URL = f"data:image/png;base64,{TEXT}"
ASK = {"type": "text", "text": "Colour?"}
ROW = {"image": "red.png", **pair("Colour?", "red")}


@pytest.fixture(scope="module")
def vlm():
    return load_chat_format(ModelConfig(name="HuggingFaceTB/SmolVLM-256M-Instruct"))


@pytest.fixture(autouse=True)
def files(write):
    write(RED, "red.png"), write(BLUE, "blue.png")


def chat_with(part):
    return {"messages": [user([part, ASK]), assistant("red")]}


def sent(split, row=0):
    """The files that go with a row's first sequence."""
    return [image.read() for image in split.examples(row)[0].images]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (chat_with({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}), {}),
        (chat_with({"type": "input_image", "image_url": URL}), {}),
        (chat_with({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": TEXT}}), {}),
        (chat_with({"image": {"format": "png", "source": {"bytes": TEXT}}}), {}),
        (chat_with({"inlineData": {"mimeType": "image/png", "data": TEXT}}), {}),
        (chat_with({"type": "image", "image": "red.png"}), {}),
        (chat_with({"type": "image"}) | {"images": ["red.png"]}, {}),
        ({"messages": [user("<image>Colour?"), assistant("red")], "images": ["red.png"]}, {}),
        (ROW | {"image": "{'bytes': None, 'path': 'red.png'}"}, {}),
        ({"Photo": URL, "question": "Colour?", "answer": "red"}, {}),
        ({"scan": "red.png", **pair("Colour?", "red")}, {"image_field": "scan"}),
        ({"image": "red.png", "label": "red"}, {"prompt_template": "Colour?"}),
    ],
)
def test_every_shape_gives_the_same_picture_and_tokens(prepare, vlm, row, settings):
    data, usual = prepare([row], vlm, **settings), prepare([ROW], vlm).train
    assert all_tokens(data.train) == all_tokens(usual) and data.train.fingerprint == usual.fingerprint
    assert sent(data.train) == [RED] and pairs(data.train) == [("Colour?", "red")] and not data.report.warnings
    [example] = data.train.examples(0)
    assert (data.report.images, data.report.image_tokens) == (1, (example.tokens < 0).sum())
    assert not example.weights[example.tokens < 0].any()


def test_training_evaluation_and_use_give_one_prompt(prepare, write, vlm):
    path = write([ROW])
    expected = vlm.prompt_tokens(*read_chat([user([{"type": "image_url", "image_url": URL}, ASK])]))
    cases = [prepare(path, vlm, **kind).train.case(0) for kind in ({}, {"kind": PROMPTS})]
    [question] = questions_in(open_sources("FILE", path)[0], DataConfig(), vlm)
    for prompt in (*(case.prompt_tokens for case in cases), question.prompt):
        assert prompt == expected and [image.read() for image in images_in(prompt)] == [RED]
    assert vlm.prompt_tokens(cases[1].messages) == expected


def test_a_question_keeps_a_picture_that_the_first_rows_lack(write, vlm):
    path = write([pair("Colour?")] * 30 + [ROW])
    *_, last = questions_in(open_sources("FILE", path)[0], DataConfig(), vlm)
    assert [image.read() for image in images_in(last.prompt)] == [RED]


def test_both_answers_of_a_pair_see_its_pictures(prepare, vlm):
    row = {"images": ["red.png", "blue.png"], "prompt": "<image> or <image>?", "chosen": "red", "rejected": "no"}
    split = prepare([row], vlm, kind=PAIRS).train
    assert [[image.read() for image in example.images] for example in split.examples(0)] == [[RED, BLUE]] * 2
    assert [text[0].split("<")[0].strip() for text in trained_text(split, vlm)] == ["red", "no"]


def test_pictures_inside_the_data_are_not_copied_to_the_cache(prepare, vlm, tmp_path):
    import pyarrow.parquet

    rows = [{"image": {"bytes": content, "path": None}, "label": name} for content, name in ((RED, "a"), (BLUE, "b"))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for _ in ("built", "cached"):
        split = prepare(str(tmp_path / "rows.parquet"), vlm).train
        assert [sent(split, row) for row in (1, 0)] == [[BLUE], [RED]]
    assert pickle.loads(pickle.dumps(split.case(1))).pictures[0].read() == BLUE
    assert not any(b"PNG" in file.read_bytes() for file in (tmp_path / "cache").iterdir())


def test_a_datasets_pictures_keep_their_bytes_and_classes(vlm, tmp_path):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["blue", "red"])})
    rows = datasets.Dataset.from_dict({"image": [{"bytes": RED, "path": None}], "label": [1]}, features)
    split = prepare_data(DataConfig(eval_fraction=0), vlm, 2048, tmp_path, rows=rows).train
    assert sent(split) == [RED] and pairs(split) == [("", "red")]


def test_a_picture_counts_by_its_content(prepare, write, vlm, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "ITEMS_BEFORE_WORKERS", 0)
    path = write([ROW, ROW | {"image": "blue.png"}], "rows.jsonl")
    before = prepare(path, vlm).train
    assert len(set(before.prompt_hashes)) == 2 and sent(before, 1) == [BLUE]
    monkeypatch.undo()
    assert sent(prepare(path, vlm, eval=write([ROW | {"image": URL}])).train) == [BLUE]

    moved = shutil.copytree(tmp_path, tmp_path / "moved", ignore=shutil.ignore_patterns("cache"))
    write(BLUE, "red.png")
    after = prepare(str(moved / "rows.jsonl"), vlm).train
    assert after.fingerprint == before.fingerprint and sent(after) == [RED]
    (moved / "red.png").write_bytes(BLUE)
    assert prepare(str(moved / "rows.jsonl"), vlm).train.fingerprint != before.fingerprint
    assert prepare(path, vlm, max_image_side=10).train.case(0).pictures[0].size == (10, 5)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (ROW | {"image": "none.png"}, r"line 1: the picture .*none\.png is missing"),
        (ROW | {"image": "http://127.0.0.1:1/a.png"}, r"data\.fetch_images=true"),
        (ROW | {"prompt": "<image><image>"}, "places for 2 pictures, but .* has 1"),
        (chat_with({"type": "image"}), "places for 1 pictures, but .* has 0"),
        ({"messages": [system([{"type": "image", "image": URL}]), user("a"), assistant("b")]}, "only a user or a tool"),
    ],
)
def test_a_row_whose_picture_cannot_be_given_is_broken(prepare, vlm, row, expected):
    with pytest.raises(DataError, match=expected):
        prepare([row], vlm)


@pytest.mark.parametrize("rows_before_workers", [3000, 0])
def test_a_model_that_reads_no_images_is_refused(prepare, monkeypatch, rows_before_workers):
    monkeypatch.setattr(workers, "ITEMS_BEFORE_WORKERS", rows_before_workers)
    with pytest.raises(ConfigError, match=r"(?i)smolvlm"):
        prepare([ROW])
    assert pairs(prepare([ROW], ignore_fields=["image"]).train) == [("Colour?", "red")]


@pytest.mark.parametrize("message", [user([{"type": "image", "path": "red.png"}]), user("a") | {"images": [URL]}])
def test_a_request_names_no_file_and_loses_no_picture(tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="Cannot write the prompt"):
        read_chat([message])


@pytest.mark.parametrize("source", ["parts", "parts/metadata.csv"])
def test_init_and_plan_take_a_folder_for_each_class_or_a_column_of_paths(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    names = [f"{name}/{number}.PNG" for name in ("dark", "light") for number in range(10)]
    for shade, name in enumerate(names):
        (path := tmp_path / "parts" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade * 12).save(path, "PNG")
    (tmp_path / "parts/dark/._0.PNG").write_text("macOS leaves these")
    (tmp_path / "parts/metadata.csv").write_text(
        "file_name,label\n" + "".join(f"{n},{n.split('/')[0]}\n" for n in names)
    )
    starter = advised(command("init", source).out, "+experiment")
    assert "exact_match" in load_config(*starter).eval.scorers
    plan = json.loads(command("plan", *starter, "--json").out)
    assert (plan["images"]["count"], set(plan["classes"])) == (20, {"dark", "light"})


def folder_of(tmp_path, *names):
    for name in names:
        (path := tmp_path / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"ftypheic" if name.endswith(".HEIC") else RED)
    return str(tmp_path / "pictures")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("cat/1.png", "dog/1.png", "dog/2.HEIC"), r"2\.HEIC is none of PNG"),
        (("cat/1.png", "dog/1.png", "dog/more/2.png"), "more than one folder down, such as dog/more/2.png"),
        (("train/1.png", "test/2.png"), "Pictures need answers"),
        (("1.png", "2.png"), "Pictures need answers"),
    ],
)
def test_a_folder_loses_no_picture_and_invents_no_class(prepare, vlm, tmp_path, names, expected):
    with pytest.raises(DataError, match=expected):
        prepare(folder_of(tmp_path, *names), vlm)


def test_pictures_may_be_named_one_by_one_or_by_a_pattern(prepare, vlm, tmp_path):
    folder = folder_of(tmp_path, "a/cat/1.png", "b/c/train/1.png")
    assert pairs(prepare(f"{folder}/**/*.png", vlm).train) == [("", "cat"), ("", "train")]
    [question] = questions_in(open_sources("FILE", f"{folder}/a/cat/1.png")[0], DataConfig(), vlm)
    assert list(question.row) == ["image"] and [image.read() for image in images_in(question.prompt)] == [RED]


def test_a_run_on_a_folder_answers_for_new_pictures(lab, tiny_vlm):
    import pyarrow.parquet

    for shade in range(8):
        (folder := lab.folder / "parts" / ("dark", "light")[shade // 4]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade * 30).save(folder / f"{shade}.png")
    own = (f"model.name={tiny_vlm}", "data.train=parts", "data.eval=parts/light.jsonl", "trainer.max_steps=1")
    write_rows(lab.folder / "parts/light.jsonl", [{"image": URL, "label": "light"}])
    result = lab.train(*own, "data.prompt_template=Shade?")
    assert result.steps == 1 and result.baseline["eval/loss"] > 0

    rows = [{"image": {"bytes": path.read_bytes()}} for path in sorted((lab.folder / "parts/dark").iterdir())]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), lab.folder / "new.parquet")
    answers = []
    for number, source in enumerate(("parts/dark", "new.parquet")):
        printed = command(
            "predict", "best", source, "--output", f"{number}.jsonl", "--confidence", "--choices=dark,light"
        )
        assert printed.status == 0, printed.err
        lines = map(json.loads, (lab.folder / f"{number}.jsonl").read_text().splitlines())
        answers.append([line["prediction_confidence"] for line in lines])
    assert answers[0] == pytest.approx(answers[1]) and len(set(answers[0])) == 4


def test_the_packaged_experiment_draws_its_own_pictures(vlm, tmp_path):
    report = prepare_data(load_config("+experiment=pictures").data, vlm, 2048, tmp_path).report
    assert (report.train, report.eval, report.images, len(report.classes), report.warnings) == (48, 16, 64, 4, [])
