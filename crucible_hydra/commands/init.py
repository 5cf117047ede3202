"""`init`: an experiment file for the user's data, or for a run that they want to keep."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from crucible_hydra.config.compose import Composer, with_absolute_paths
from crucible_hydra.config.conf_files import PACKAGED_CONF
from crucible_hydra.config.data import map_paths
from crucible_hydra.config.keys import Trait, by_key, is_under, nested, public
from crucible_hydra.config.overrides import as_override, key_of, literal, normalize
from crucible_hydra.config.schema import Config, keys_with
from crucible_hydra.data.files.sources import missing_sources
from crucible_hydra.data.guess import LABELLED, guess_rows
from crucible_hydra.data.kinds import ANSWERS, PAIRS, PROMPTS
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.run.advice import PROGRAM
from crucible_hydra.tinker.credentials import HOSTED_URL
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store

HEADING = "# @package _global_\n# {purpose}: {program} +experiment={name}\n"
STARTER = """\
defaults:
  - override /service: local  # or tinker
  - override /model: {model}, on tinker
{method}
{data}\
  # system: Answer briefly.
lora:
  rank: 16
trainer:
  epochs: 1
  batch_size: 8
"""
METHODS = {
    PAIRS: "  - override /method: dpo  # The rows are preference pairs.\n",
    LABELLED: "  - override /method: kto  # The answers are labelled good or bad.\n",
}
FOR_CLASSES = "eval:  # The answers are {count} labels.\n  scorers: [exact_match, macro_f1]\n  max_tokens: {tokens}\n"
FOR_ANSWERS = "eval:\n  scorers: []  # such as [exact_match], for short answers\n"
OF_ONE_PLACE = (
    *("name", "output_dir", "tracking.uri", "tracking.artifact_location", "service.base_url", "service.device"),
    *("service.dtype", "sweep", "vars"),
)

log = logging.getLogger(__name__)


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, since OmegaConf takes more texts for numbers than PyYAML does."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", literal(text), None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def write_starter(data_file: str, name: str | None, overrides: Sequence[str] = ()) -> Path:
    """`overrides` say how to read the file and which method suits it, where that cannot be guessed."""
    path = _free_path(name, Path(data_file).name.partition(".")[0])
    chosen = [word for word in overrides if word in ("method=sft", "method=dpo", "method=kto")]
    overrides = [word for word in overrides if word not in chosen]
    keys = map(key_of, normalize(overrides, sweeping=False))
    raise_problems(
        [
            f"`init` takes only data.* settings. Set {key} in the file that it writes."
            for key in keys
            if not is_under(key, "data")
        ]
    )
    config = with_absolute_paths(Config().with_values({"data.train": data_file}))
    config = Composer().amend(config, overrides) if overrides else config
    raise_problems(missing_sources(config.data))
    guess = guess_rows(str(config.data.train), config.data)
    if guess.kind == PROMPTS:
        train = f"{PROGRAM} {shlex.quote(as_override('data.train', data_file))}"
        raise ConfigError(
            f"{data_file} has prompts but no answers. If a column holds them, add data.completion_field=COLUMN. "
            f"Otherwise, learn from rewards or from a teacher:\n  {train} method=rl 'method.rewards=[MODULE.FUNCTION]'"
            f"\n  {train} method=distill method.teacher=MODEL"
        )
    if guess.completion_field:
        log.info("Taking %r as the prompt and %r as the answer.", guess.prompt_field, guess.completion_field)
        config = config.with_values(
            {"data.prompt_field": guess.prompt_field, "data.completion_field": guess.completion_field}
        )
    if guess.image_field:
        config = config.with_values({"data.image_field": guess.image_field})
    model = "smolvlm-256m  # or qwen3.5-4b" if guess.has_pictures else "smollm2-135m  # or qwen3-8b"
    method = f"  - override /{chosen[-1].replace('=', ': ')}\n" if chosen else METHODS.get(guess.kind, "")
    body = STARTER.format(model=model, method=method, data=_yaml(_portable(config)))
    if guess.labels:
        body += FOR_CLASSES.format(count=len(guess.labels), tokens=_room_for(guess.labels))
    elif guess.kind == ANSWERS:
        body += FOR_ANSWERS
    shown = "".join(filter(str.isprintable, Path(data_file).name))
    return _write(path, f"Fine-tune on {shown}", body)


def write_from_run(store: Store, run_id: str, name: str | None) -> Path:
    """Every setting that was given or is not a default, apart from those that belong to one machine or one store."""
    run = store.runs.get(run_id)
    if {Tag.SWEEP_NAME, Tag.PIPELINE} & run.tags.keys():
        raise ConfigError(
            f"Run {run.id} is a sweep or a pipeline. Give one of its runs; `runs --run {run.id}` lists them."
        )
    path = _free_path(name, f"{store.runs.experiment_name(run)}_{run.id[:6]}")
    store.deliver_waiting(run)
    config = store.runs.config(run)
    if config.data.train is None:
        log.warning("The run's rows were given in Python. Add data.train to %s.", path)
    if config.service.base_url not in (None, HOSTED_URL):  # An address from the store must not get the key unasked.
        log.warning("The run used the server %s. Give it with --base-url or TINKER_BASE_URL.", config.service.base_url)
    if parent := run.tags.get(Tag.PARENT_CHECKPOINT):
        log.warning("The run started from %s, so the experiment needs the store or service that has it.", parent)
    return _write(path, f"The settings of run {run.id}", _yaml(_portable(config)))


def _portable(config: Config) -> dict[str, Any]:
    """Paths inside the current folder become relative to it."""

    def relative(text: str) -> str:
        if Path(text).is_relative_to(Path.cwd()):
            return str(Path(text).relative_to(Path.cwd()))
        if Path(text).is_absolute():
            log.warning("%s is outside this folder, so the experiment names it by its whole path.", text)
        return text

    own, defaults = (by_key(Config, each.model_dump(mode="json")) for each in (config, config.defaults()))
    paths = (*keys_with(Trait.PATH), "model.name", "model.tokenizer")
    return {
        key: map_paths(value, relative) if key in paths and value else value
        for key, value in public(own).items()
        if (value != defaults.get(key) or key in config.overridden) and not is_under(key, *OF_ONE_PLACE)
    }


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(nested(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))


def _room_for(labels: Sequence[str]) -> int:
    """Tokens for the longest label, judged without a tokenizer: three letters or any other byte to a token."""
    return max(len(re.findall(rb"[a-z]{1,3}|.", label.encode())) for label in labels) + 4


def _free_path(name: str | None, fallback: str) -> Path:
    name = name or re.sub(r"[^A-Za-z0-9_-]+", "_", fallback).strip("_-") or "mine"
    name = name if name[0].isalpha() else f"data_{name}"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise ConfigError(f"{name!r} cannot name an experiment. Use letters, digits, _ and -.")
    path = Path("conf", "experiment", f"{name}.yaml")
    if path.exists() or (PACKAGED_CONF / "experiment" / path.name).exists():
        raise ConfigError(f"There is already an experiment named {name}. Choose another with --name.")
    return path


def _write(path: Path, purpose: str, body: str) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADING.format(purpose=purpose, program=PROGRAM, name=path.stem) + body, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}). Run `init` in a folder of your own.") from None
    return path
