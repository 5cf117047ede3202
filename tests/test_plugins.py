import sys
from collections import Counter

import pytest

from crucible_hydra.errors import ConfigError
from crucible_hydra.plugins import build_plugin, load_plugin, plugin_name
from crucible_hydra.plugins.sources import code_fingerprint

SOURCE = """
class Stopper:
    def __init__(self, after=1):
        self.after = after

def scale(value, by=1):
    return value * by
"""


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    """A working directory that is not on the import path, as under the installed script."""
    (tmp_path / "own_code.py").write_text(SOURCE)
    (tmp_path / "own_broken.py").write_text("import a_library_that_is_absent")
    (tmp_path / "own_unfinished.py").write_text("def (")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    sys.modules.pop("own_code", None)


def test_loads_from_the_working_directory_and_from_installed_packages():
    assert load_plugin("own_code.scale", "key")(2, by=3) == 6
    assert load_plugin("collections.Counter", "key") is Counter


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scale", "not an import path"),
        ("code/own.py:scale", "not an import path"),
        (".scale", "not an import path"),
        ("own_absent.deep.scale", "Put own_absent/deep.py in"),
        ("own_code.scael", "own_code.py has no 'scael'"),
        ("own_broken.scale", "importing own_broken raised .*a_library_that_is_absent"),
        ("own_unfinished.scale", "SyntaxError"),
    ],
)
def test_a_bad_name_gives_the_key_and_the_cause(name, message):
    with pytest.raises(ConfigError, match=f"eval.scorers: .*{message}"):
        load_plugin(name, "eval.scorers")


def test_builds_classes_functions_and_built_ins():
    assert build_plugin("own_code.Stopper", "key", {}).after == 1
    spec = {"name": "own_code.Stopper", "after": 5}
    assert build_plugin(spec, "key", {}).after == 5
    assert "name" in spec
    assert build_plugin("own_code.scale", "key", {})(2) == 2
    tripled = build_plugin({"name": "own_code.scale", "by": 3}, "key", {})
    assert (tripled(2), plugin_name(tripled)) == (6, "scale")
    assert build_plugin({"name": "twice", "n": 4}, "key", {"twice": lambda n: 2 * n}) == 8


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"after": 5}, "has no name"),
        ("twise", "one of twice"),
        ({"name": "own_code.Stopper", "afterr": 5}, "afterr.*It takes after"),
        ({"name": "own_code.scale", "times": 5}, "times.*It takes value, by"),
        ("twice", "It takes n"),
    ],
)
def test_a_bad_spec_is_a_config_error(spec, message):
    with pytest.raises(ConfigError, match=f"trainer.callbacks: .*{message}"):
        build_plugin(spec, "trainer.callbacks", {"twice": lambda n: 2 * n})


@pytest.mark.parametrize("key", ["method.rewards", "method.environment.name", "eval.scorers", "trainer.callbacks"])
def test_the_fingerprint_follows_the_users_imports_but_not_comments(tmp_path, key):
    (tmp_path / "own/deep").mkdir(parents=True)
    files = {
        "own/deep/reward.py": "import json\ndef score():\n    from .limits import MOST",
        "own/deep/limits.py": "from own_code import scale\nMOST = 1",
        "own_code.py": SOURCE,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    settings = {key: ["numeric", {"name": "own.deep.reward.score"}], "method.teacher": "Qwen/Qwen3.5-4B"}
    seen = [code_fingerprint(settings)]
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n\n# A remark.")
        (tmp_path / "own_broken.py").write_text(f"unrelated = {name!r}")
        assert code_fingerprint(settings) == seen[-1]
        (tmp_path / name).write_text(text + "\nmore = 1")
        seen.append(code_fingerprint(settings))
    assert len(set(seen)) == 4
