import itertools
import json

import pytest

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.data import DataConfig
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.data.kinds import ANSWERS
from crucible_hydra.data.prepare import prepare_data
from tests.data.families import save_family


@pytest.fixture(scope="session")
def chat():
    return load_chat_format(ModelConfig())


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = str(save_family(name, tmp_path_factory.mktemp(name)))
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def family(family_folder):
    formats = {}

    def load(name, **arguments):
        key = (name, *arguments.items())
        if key not in formats:
            model = ModelConfig(name=family_folder(name), template_args=arguments, template_date="2030-01-02")
            formats[key] = load_chat_format(model)
        return formats[key]

    return load


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes or (as JSONL) a list of rows, and returns the path."""
    numbers = itertools.count()

    def save(content, name=None):
        path = tmp_path / (name or f"rows{next(numbers)}.jsonl")
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def prepare(chat, write, tmp_path):
    """Prepares a path or a list of rows, holding nothing out unless asked to."""

    def run(train, chat=chat, max_length=2048, kind=ANSWERS, **settings):
        train = write(train) if isinstance(train, list) and isinstance(train[0], dict) else train
        data = DataConfig(train=train, **{"eval_fraction": 0, **settings})
        return prepare_data(data, chat, max_length, tmp_path / "cache", kind=kind)

    return run
