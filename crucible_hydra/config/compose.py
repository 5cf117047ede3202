"""Overrides to a validated config."""

import filecmp
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from crucible_hydra.config.keys import Trait, flatten, is_under
from crucible_hydra.config.overrides import (
    GROUPS,
    key_of,
    normalize,
    quoted,
    screen,
    suggestion,
    unknown_key,
)
from crucible_hydra.config.schema import Config, SweepConfig, has_trait, keys_with
from crucible_hydra.errors import ConfigError, raise_problems

_PACKAGE = Path(__file__).resolve().parents[1]
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# A preset's companion settings give way when the key that leads their section is overridden.
FOLLOWERS = {
    leader: [key for key in Config().flatten() if has_trait(key, Trait.COMPANION) and is_under(key, section)]
    for section, leader in (("data", "data.train"), ("model", "model.name"))
}

log = logging.getLogger(__name__)


class Composer:
    """Composes from the packaged files and the user's `./conf`, leaving any Hydra app of the caller's alone."""

    def __init__(self, config_dir: str | None = None, check: Callable[[Config], list[str]] = lambda _: []) -> None:
        """`check` gives a config's further problems, which are reported together with the schema's."""
        self._check = check
        self.cwd = Path.cwd()
        folder = (self.cwd / (config_dir or "conf")).resolve()
        if config_dir and not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist. Correct --config-dir.")
        self.user_conf = folder if folder.is_dir() and folder != PACKAGED_CONF else None
        self._noted: set[str] = set()
        _register_with_hydra()
        search_path = create_config_search_path(f"file://{PACKAGED_CONF}")
        if self.user_conf:
            search_path.prepend("user", f"file://{self.user_conf}", anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)

    def experiments(self) -> dict[str, str]:
        """Each experiment's name and the first comment of its file."""
        folders = [folder / "experiment" for folder in (self.user_conf, PACKAGED_CONF) if folder]
        files = sorted(file for folder in folders for file in folder.glob("*.yaml"))
        return {file.stem: _first_comment(file) for file in files}

    def load(self, overrides: Sequence[str], *, trial: bool = False) -> Config:
        readable, problems = screen(overrides, sweeping=False)
        tree, _ = self.compose(readable)
        sweep_keys = [override for override in overrides if is_under(key_of(override), "sweep")]
        in_files = tree.hydra.sweeper.get("params") or tree.sweep != SweepConfig().model_dump()
        if not trial and (sweep_keys or in_files or tree.hydra.mode == RunMode.MULTIRUN):
            problems.append(f"{sweep_keys[0] if sweep_keys else 'This experiment'} describes a sweep. Add -m.")
        return self._validated(self._resolved(tree), overrides, problems)

    def amend(self, stored: Config, overrides: Sequence[str]) -> Config:
        """A stored config with overrides on top. A group override replaces that group's whole section."""
        overrides = normalize(overrides, sweeping=False)
        keys = {key_of(override) for override in overrides}
        if "experiment" in keys:
            raise ConfigError("A stored run already has its experiment's settings. Remove +experiment.")
        fresh, _ = self.compose(overrides)
        values = flatten(self._resolved(fresh))
        dropped = self._drop_followers(stored.flatten(), keys)
        tree = stored.with_values(dict.fromkeys(dropped)).model_dump(mode="json")
        tree |= {group: {} for group in keys.intersection(GROUPS)}
        for key, value in values.items():
            if is_under(key, *keys):
                _assign(tree, key, value)
        return self._validated(tree, overrides)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> tuple[DictConfig, list[str]]:
        """The Hydra config for normalized overrides, and the overrides that give it with nothing else applied."""
        tree = self._load(overrides, mode)
        self._check_clashes(tree.hydra.runtime.choices)
        keys = {key_of(override) for override in overrides}
        values = flatten(cast(dict[str, Any], OmegaConf.to_container(tree)))
        dropped = self._drop_followers(values, keys)
        if "data.train" not in keys and self.user_conf and tree.hydra.runtime.choices.data != "custom":
            dropped += self._left_by_data_preset(values, overrides, mode)
        extra = [f"{key}=null" for key in dropped]
        experiment = tree.hydra.runtime.choices.get("experiment")
        if values["name"] == Config().name and "name" not in keys and isinstance(experiment, str):
            extra.append(quoted("name", experiment))
            tree.name = experiment
        for key in dropped:
            OmegaConf.update(tree, key, None, merge=False)
        return tree, [*overrides, *extra]

    def _load(self, overrides: Sequence[str], mode: RunMode) -> DictConfig:
        with explained_hydra_errors():
            return self.loader.load_configuration("config", list(overrides), mode, from_shell=False)

    def _drop_followers(self, values: Mapping[str, Any], keys: set[str]) -> list[str]:
        dropped = []
        for leader, followers in FOLLOWERS.items():
            stale = [key for key in followers if values.get(key) is not None and key not in keys]
            if leader in keys and stale:
                self._note(f"{leader} is overridden, so this is dropped from the preset: {', '.join(stale)}.")
                dropped += stale
        return dropped

    def _left_by_data_preset(self, values: Mapping[str, Any], overrides: Sequence[str], mode: RunMode) -> list[str]:
        """The preset's settings that would outlive it when an experiment file names its own `data.train`."""
        without_preset = self._load([*overrides, "data=custom"], mode).data
        own = flatten({"data": OmegaConf.to_container(without_preset)})
        if own["data.train"] is None:
            return []
        return self._drop_followers(values, {key for key, value in own.items() if value is not None})

    def _check_clashes(self, choices: Mapping[str, Any]) -> None:
        """Hydra would quietly prefer the packaged one of two files with the same name."""
        for file in self.user_conf.rglob("*.yaml") if self.user_conf else ():
            name = file.relative_to(cast(Path, self.user_conf))
            if (PACKAGED_CONF / name).is_file() and not filecmp.cmp(file, PACKAGED_CONF / name, shallow=False):
                clash = f"{file} has the name of a packaged config, which hides it. Rename yours."
                if choices.get(name.parent.as_posix()) == name.stem:
                    raise ConfigError(clash)
                self._note(clash)

    def _note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            log.warning("%s", message)

    def _resolved(self, tree: DictConfig) -> dict[str, Any]:
        hydra_config = HydraConfig.instance()
        callers_config = hydra_config.cfg
        try:
            with explained_hydra_errors():
                hydra_config.set_config(tree)  # For `${hydra:...}` in users' files.
                job = OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"])
                return cast(dict[str, Any], OmegaConf.to_container(job, resolve=True, throw_on_missing=True))
        finally:
            hydra_config.cfg = callers_config

    def _validated(self, tree: dict[str, Any], overrides: Sequence[str], earlier: Sequence[str] = ()) -> Config:
        tree["overridden"] = {key_of(override) for override in overrides}
        problems: dict[str, str] = {}
        try:
            config = Config.model_validate(tree)
        except ValidationError as error:
            for detail in error.errors():
                key = _remove(tree, detail["loc"])
                if key and not is_under(key, *problems):
                    problems[key] = _invalid_value(key, detail)
            config = Config.model_validate(tree)  # Defaults stand in, so that the other checks can still run.
        config = with_absolute_paths(config, self.cwd)
        raise_problems([*earlier, *problems.values(), *self._check(config)])
        return config


def with_absolute_paths(config: Config, cwd: Path) -> Config:
    """So that paths mean the same after a change of directory, and in a later command."""

    def absolute(path: str) -> str:
        return path if path.startswith("hf:") else os.path.normpath(cwd / Path(path).expanduser())

    values = config.flatten()
    paths: dict[str, Any] = {}
    for key in keys_with(Trait.PATH):
        if value := values[key]:
            paths[key] = absolute(value) if isinstance(value, str) else [absolute(path) for path in value]
    for key in ("model.name", "model.tokenizer"):
        if values[key] and Path(absolute(values[key])).is_dir():
            paths[key] = absolute(values[key])
    uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).is_absolute():
        paths["tracking.uri"] = f"sqlite:///{absolute(uri.removeprefix('sqlite:///'))}"
    return config.with_values(paths)


@contextmanager
def explained_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        wanted, options = error.missing_cfg_file or "", error.options or []
        listed = f" Choose from: {', '.join(options)}." if options else ""
        hint = suggestion(wanted.rpartition("/")[2], options)
        raise ConfigError(f"There is no config named {wanted}.{hint}{listed}") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{error.full_key}: {cause}. To keep ${{...}} as text, write \\${{...}}.") from None
    except (HydraException, yaml.YAMLError, UnicodeDecodeError) as error:
        cause = f"\n{str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise ConfigError(f"The config cannot be composed. {error}{cause}") from None


def _register_with_hydra() -> None:
    version.setbase("1.3")
    setup_globals()
    OmegaConf.register_new_resolver("packaged", lambda name: str(PACKAGED_CONF / name), replace=True)
    store = ConfigStore.instance()
    store.store("schema", Config().model_dump(mode="json"))
    sweeper = {"_target_": "hydra_plugins.crucible_hydra_sweeper.CrucibleSweeper", "params": None}
    store.store("crucible", sweeper, group="hydra/sweeper")


def _first_comment(file: Path) -> str:
    comments = (line[1:].strip() for line in file.read_text(errors="replace").splitlines() if line.startswith("#"))
    return next((comment for comment in comments if not comment.startswith("@package")), "").partition(": python")[0]


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    section, _, rest = key.partition(".")
    if rest:
        _assign(tree.setdefault(section, {}), rest, value)
    else:
        tree[key] = value


def _remove(tree: dict[str, Any], location: Sequence[str | int]) -> str | None:
    """Remove the value that a validation error points at, and return its dotted key."""
    name, *rest = location
    if name not in tree:
        return None
    child = tree[str(name)]
    if rest and isinstance(child, dict):
        key = _remove(child, rest)
        return key and f"{name}.{key}"
    del tree[str(name)]
    return str(name)


def _invalid_value(key: str, detail: Mapping[str, Any]) -> str:
    if detail["type"] == "extra_forbidden":
        return unknown_key(key)
    default = Config().flatten().get(key)
    example = "" if default is None else f" For example: {key}={default}"
    rule = detail["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    return f"{key}={detail['input']}: {rule}.{example}"
