"""What tells a person in the MLflow UI which run this is: its name, data, source and git state."""

import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from crucible_hydra.config.data import source_list
from crucible_hydra.config.keys import Trait, is_under, public
from crucible_hydra.config.schema import Config, has_trait
from crucible_hydra.methods.method import Method
from crucible_hydra.run.advice import PROGRAM, command_for
from crucible_hydra.tracking.recorder import Recorder
from crucible_hydra.tracking.runs import Run, Tag

GIT_DIRTY = "mlflow.source.git.dirty"
LONGEST_NAME, LONGEST_VALUE = 200, 40
_UNTELLING = ("name", "service.base_url")
_STATED_BY_FILES = ("eval.every", "eval.max_rows", "data.eval_fraction")
"""These count as overridden also when a file states them."""


def run_name(config: Config, repeats: Run | None = None) -> str:
    """By its overrides, or else by its experiment. A group's choice shows as the first setting that it changes."""
    values, defaults = public(config.flatten()), config.defaults().flatten()
    telling = [key for key in values if key not in _UNTELLING and not has_trait(key, Trait.SWEEP_MAY_CHANGE)]
    shown = {key for key in telling for given in config.overridden if is_under(given, key)}
    shown -= {key for key in _STATED_BY_FILES if values[key] == defaults[key]}
    for given in config.overridden:
        changed = (key for key in telling if is_under(key, given) and values[key] != defaults.get(key))
        shown.update(islice(changed, 1))
    name = short_name({key: _text(key, values[key]) for key in telling if key in shown})
    return f"rerun of {repeats.id[:10]} {name}".strip()[:LONGEST_NAME] if repeats else name or config.name


def short_name(settings: Mapping[str, str]) -> str:
    """A key shrinks to its last part unless another key ends the same way."""
    ends = Counter(key.rpartition(".")[2] for key in {*Config().flatten(), *settings})
    words = []
    for key, text in settings.items():
        section, _, end = key.rpartition(".")
        label = section if end in ("name", "kind") and section else end if ends[end] == 1 else key
        words.append(f"{label}={short_value(text)}")
    return " ".join(words)[:LONGEST_NAME]


def short_value(text: str) -> str:
    try:
        return text if len(text) <= 8 else f"{float(text):.3g}"
    except ValueError:
        return text


def git_tags() -> dict[str, str]:
    """Of the working folder. Untracked files do not make it dirty, since outputs are usually among them."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(status, capture_output=True, text=True, errors="replace").stdout.splitlines()
    except OSError:
        return {}
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "")
    dirty = any(not line.startswith("#") for line in lines)
    return {Tag.GIT_COMMIT: commit, GIT_DIRTY: str(dirty).lower()} if commit.isalnum() else {}


def record_origin(recorder: Recorder, method: Method, run_id: str) -> None:
    config, data = method.config, method.data
    splits = {"train": (data.train, config.data.train), "eval": (data.eval, config.data.eval or config.data.train)}
    splits["test"] = (data.test, config.data.test)
    for use, (split, sources) in splits.items():
        paths = [", ".join(_paths(source.path)) for source in source_list(sources)] if sources else ["rows in memory"]
        for number, path in enumerate(paths):
            if split and (rows := int((split.source_numbers == number).sum())):
                recorder.dataset(path, f"{split.fingerprint}/{number}", rows, use)
    needs_rows = [] if config.data.train else ["data.train=FILE"]
    recorder.origin(program_name(), command_for(config, "rerun", run_id, *needs_rows))


def program_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    return PROGRAM if script.parent.name == "crucible_hydra" else str(script)


def _paths(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _text(key: str, value: Any) -> str:
    if value and has_trait(key, Trait.PATH):
        value = "+".join(source.name or Path(_paths(source.path)[0]).name for source in source_list(value))
    elif isinstance(value, list):
        value = "+".join(str(item.get("name") if isinstance(item, dict) else item) for item in value) or "[]"
    elif key == "model.name":
        value = Path(value).name
    text = " ".join(str(value).split()) if isinstance(value, str) else str(value).lower().replace("none", "null")
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
