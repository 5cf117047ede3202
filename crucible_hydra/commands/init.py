"""`init`: a starter experiment for the user's data file."""

import json
import re
from pathlib import Path

from crucible_hydra.config.compose import PACKAGED_CONF
from crucible_hydra.config.schema import DataConfig
from crucible_hydra.data.files.sources import missing_sources
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.run.advice import PROGRAM

STARTER = """\
# @package _global_
# Fine-tune on {file}: {program} +experiment={name}
defaults:
  - override /service: local  # or tinker
  - override /model: smollm2-135m  # or qwen3-8b, on tinker

data:
  train: {train}
  eval_fraction: 0.1
  # system: Answer briefly.
  # prompt_field: question  # Only if `plan` cannot tell which columns to use.
  # completion_field: answer
lora:
  rank: 16
optimizer:
  learning_rate: 5.0e-4
trainer:
  epochs: 1
  batch_size: 8
eval:
  every: 20
  scorers: []  # such as [exact_match], for short answers
"""


def write_starter(data_file: str, name: str | None) -> Path:
    name = name or re.sub(r"[^A-Za-z0-9_-]+", "_", Path(data_file).name.partition(".")[0]).strip("_-") or "mine"
    name = name if name[0].isalpha() else f"data_{name}"
    path = Path("conf", "experiment", f"{name}.yaml")
    problems = missing_sources(
        DataConfig(train=data_file if data_file.startswith("hf:") else str(Path(data_file).absolute()))
    )
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        problems.append(f"{name!r} cannot name an experiment. Use letters, digits, _ and -.")
    elif path.exists() or (PACKAGED_CONF / "experiment" / path.name).exists():
        problems.append(f"There is already an experiment named {name}. Choose another with --name.")
    raise_problems(problems)
    train = json.dumps(data_file.replace("${", "\\${"), ensure_ascii=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = STARTER.format(file=" ".join(Path(data_file).name.split()), program=PROGRAM, name=name, train=train)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}). Run `init` in a folder of your own.") from None
    return path
