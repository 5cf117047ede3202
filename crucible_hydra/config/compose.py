"""Overrides and config files to a validated config."""

import filecmp
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from crucible_hydra.config.conf_files import PACKAGED_CONF, Layer, first_comment
from crucible_hydra.config.data import absolute_path, map_paths
from crucible_hydra.config.hosted import retirement_warning
from crucible_hydra.config.hydra_internals import BASE, FileLoader, chosen_groups
from crucible_hydra.config.keys import FREE_FORM, IN_A_FILE, Trait, flatten, is_under, nested, public
from crucible_hydra.config.overrides import key_of, normalize, parse, quoted, screen, spelled, suggestion, unknown_key
from crucible_hydra.config.presets import giving_way, restart, value_without_presets
from crucible_hydra.config.references import resolved
from crucible_hydra.config.schema import Config, PipelineConfig, SweepConfig, keys_with
from crucible_hydra.config.stored import earlier_values
from crucible_hydra.config.validation import validated
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.redaction import redacted_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Composition:
    tree: DictConfig
    overrides: list[str]
    """As Hydra must be given them to load the same files."""
    adjusted: list[str]
    """With further overrides, which make Hydra's result the same as `tree`."""
    layers: list[Layer]

    def swept_in_files(self) -> list[str]:
        """`hydra.sweeper.params`, as overrides."""
        with explained_hydra_errors():
            params = OmegaConf.to_container(_sweeper_params(self.tree), resolve=True)
        return [f"{key}={value}" for key, value in flatten(cast(dict[str, Any], params)).items()]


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
        self.loader = FileLoader(self.user_conf)
        self.groups = [group for group in self.loader.list_groups("") if group != "hydra"]
        self._own_groups = [group for group in self.groups if group not in (*Config.model_fields, "experiment")]

    def experiments(self) -> dict[str, str]:
        """Each experiment's name and the first comment of its file."""
        folders = [folder / "experiment" for folder in (self.user_conf, PACKAGED_CONF) if folder]
        files = sorted(file for folder in folders for file in folder.glob("*.yaml"))
        return {file.stem: first_comment(file) for file in files}

    def load(self, overrides: Sequence[str], *, trial: bool = False, outside_hydra: bool = False) -> Config:
        """`outside_hydra` says that Hydra will not run the job, so that its callbacks cannot be called."""
        readable, problems = screen(overrides, sweeping=False)
        unknown = self._unknown_keys(readable)
        problems += unknown.values()
        found = self.composition([override for override in readable if override not in unknown])
        tree = found.tree
        sweep_keys = [override for override in readable if is_under(key_of(override), "sweep")]
        if not trial and (sweep_keys or _describes_sweep(tree)):
            problems.append(f"{sweep_keys[0] if sweep_keys else 'This experiment'} describes a sweep. Add -m.")
        if outside_hydra and tree.hydra.callbacks:
            problems.append("hydra.callbacks are called only on the command line. Here, use trainer.callbacks.")
        return _with_stated_keys(self._validated(tree, readable, problems), found.layers)

    def load_stage(self, overrides: Sequence[str]) -> tuple[Config, set[str]]:
        """One stage of a pipeline, and the keys that its experiment or the overrides state. `check` is left out."""
        found = self.composition(overrides := normalize(overrides, sweeping=False))
        config = _with_stated_keys(self._validated(found.tree, overrides, checked=False), found.layers)
        if _describes_sweep(found.tree) or config.pipeline != PipelineConfig():
            raise ConfigError("A stage is one run. Remove its sweep or pipeline settings.")
        chosen = chosen_groups(self.loader, found.overrides)
        layers = [layer for layer in found.layers if layer.group in chosen or not layer.packaged]
        return config, {key for layer in layers for key in layer.values} | config.overridden

    def amend(self, stored: Config, overrides: Sequence[str], *, checked: bool = True) -> Config:
        """A stored config with overrides on top. Choosing from a group replaces that group's whole section."""
        overrides = normalize(overrides, sweeping=False)
        keys = [key_of(override) for override in overrides]
        if "experiment" in keys:
            raise ConfigError("A stored run already has its experiment's settings. Remove +experiment.")
        idle = [key for key in keys if re.split("[./]", key)[0] == "hydra"]
        raise_problems([f"{key} has no effect on a stored run, which is no job of Hydra's. Remove it." for key in idle])
        raise_problems(list(self._unknown_keys(overrides).values()))
        choices = [override for override in overrides if self._is_choice(override)]
        single = [override for override in overrides if override not in choices]
        chosen = self._chosen_layers(choices)
        self._refuse_idle_vars(single, chosen)
        values, dropped = restart(stored, chosen, keys)
        self._note_dropped(dropped)
        for key, value in values.items():  # A key that was stored as a secret's reference needs the secret now.
            if is_under(key, *FREE_FORM) and str(value).startswith("\\${oc.env:CRUCIBLE_"):
                values[key] = value[1:]
        tree, _ = self._load(_replacing_sources(single), RunMode.RUN, nested(values))
        for key, source in _moved_sources(stored.flatten(), single).items():
            OmegaConf.update(tree, key, source, merge=False)
        return self._validated(tree, overrides, checked=checked)

    def composition(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> Composition:
        """Hydra's config for normalized overrides, before it is validated."""
        raise_problems(list(self._unknown_keys(overrides).values()))
        given = _replacing_sources(self._with_groups_added(overrides))
        tree, layers = self._load(given, mode)
        self._check_clashes(layers)
        keys = [key_of(override) for override in overrides]
        dropped = giving_way(layers, keys)
        self._note_dropped(dropped)
        changes = {key: value_without_presets(key, layers) for key in dropped}
        own = {key: value for layer in layers if not layer.packaged for key, value in layer.values.items()}
        changes |= _moved_sources(own, overrides)
        experiment = tree.hydra.runtime.choices.get("experiment")
        named = "name" in keys or any(layer.values.get("name", Config().name) != Config().name for layer in layers)
        if isinstance(experiment, str) and not named:
            changes["name"] = experiment
        for key, value in changes.items():
            OmegaConf.update(tree, key, value, merge=False)
        return Composition(tree, given, [*given, *(spelled(key, value) for key, value in changes.items())], layers)

    def _load(
        self, overrides: Sequence[str], mode: RunMode, base: dict[str, Any] | None = None
    ) -> tuple[DictConfig, list[Layer]]:
        """With a `base`, that stands in for all files."""
        loader = FileLoader(self.user_conf, base)
        with explained_hydra_errors():
            tree = loader.load_configuration(BASE if base else "config", list(overrides), mode, from_shell=False)
        with open_dict(tree):
            for group in set(self._own_groups).intersection(tree):
                OmegaConf.update(tree, f"vars.{group}", f"${{{group}}}", force_add=True)
        return tree, loader.layers

    def _unknown_keys(self, overrides: Sequence[str]) -> dict[str, str]:
        known = list(Config().flatten())
        return {
            override: unknown_key(key, self.groups)
            for override in overrides
            if not override.startswith(("+", "~", "method.")) and not self._is_choice(override)
            if re.split("[./@]", key := key_of(override))[0] not in ("hydra", *self._own_groups)
            if not any(is_under(name, key) or (is_under(key, name) and key[len(name) + 1].isdigit()) for name in known)
        }

    def _is_choice(self, override: str) -> bool:
        """Whether it names a file of a group. Hydra's own groups are left to Hydra."""
        key, is_mapping = key_of(override), override.partition("=")[2].startswith("{")
        return re.split("[/@]", key)[0] in self.groups and not is_mapping

    def _with_groups_added(self, overrides: Sequence[str]) -> list[str]:
        """Hydra wants `+` on exactly those groups that no defaults list names. The user need not know which."""
        settled = [override for override in overrides if key_of(override) == "experiment"]
        added = {}
        for override in filter(self._is_choice, overrides):
            key, text = key_of(override), override.partition("=")[2]
            if override.startswith("~") or key == "experiment":
                continue
            if any((PACKAGED_CONF / key).glob("*.yaml")):  # The packaged defaults list names all of these.
                added[override] = f"{key}={text}"
                continue
            if isinstance(parse(override).value(), int | float):  # A file such as 2024.yaml.
                text = quoted(key, text).partition("=")[2]
            with explained_hydra_errors():
                try:
                    self.loader.compute_defaults_list("config", [*settled, f"{key}={text}"], RunMode.MULTIRUN)
                    added[override] = f"{key}={text}"
                except ConfigCompositionException:
                    added[override] = f"+{key}={text}"
            settled.append(added[override])
        return [added.get(override, override) for override in overrides]

    def _chosen_layers(self, choices: Sequence[str]) -> list[Layer]:
        if not choices:
            return []
        usual = {layer.path for layer in self.composition([]).layers}
        groups = {key_of(choice) for choice in choices}
        return [layer for layer in self.composition(choices).layers if layer.path not in usual or layer.group in groups]

    def _refuse_idle_vars(self, overrides: Sequence[str], chosen: Sequence[Layer]) -> None:
        own = ("vars", *self._own_groups)
        idle = [key for key in map(key_of, overrides) if is_under(key, *own)]
        idle += [layer.group for layer in chosen if layer.values and all(is_under(key, *own) for key in layer.values)]
        if idle and "${" not in str([overrides, [layer.values for layer in chosen if not layer.packaged]]):
            raise ConfigError(
                f"{idle[0]} has no effect here: a run is stored with its interpolations filled in. "
                "Override the keys that use it, or start a new run from the experiment."
            )

    def _check_clashes(self, layers: Sequence[Layer]) -> None:
        """Hydra would quietly prefer the packaged one of two files with the same name."""
        for file in self.user_conf.rglob("*.yaml") if self.user_conf else ():
            name = file.relative_to(cast(Path, self.user_conf))
            if (PACKAGED_CONF / name).is_file() and not filecmp.cmp(file, PACKAGED_CONF / name, shallow=False):
                clash = f"{file} has the name of a packaged config, which hides it. Rename yours."
                if any(layer.group and f"{layer.path}.yaml" == name.as_posix() for layer in layers):
                    raise ConfigError(clash)
                self._note(clash)

    def _note_dropped(self, dropped: Mapping[str, str]) -> None:
        for leader in dict.fromkeys(dropped.values()):
            keys = ", ".join(key for key in dropped if dropped[key] == leader)
            self._note(f"{leader} is overridden, so this is dropped from the preset: {keys}.")

    def _note(self, message: str | None) -> None:
        if message and message not in self._noted:
            self._noted.add(message)
            log.warning("%s", message)

    def _validated(
        self, tree: DictConfig, overrides: Sequence[str], earlier: Sequence[str] = (), *, checked: bool = True
    ) -> Config:
        with explained_hydra_errors():
            values = {key: value for key, value in resolved(tree).items() if key not in self._own_groups}
        public(values)  # Notes the secrets, before a message can show one.
        config, problems = validated(values | {"overridden": {key_of(override) for override in overrides}})
        config = with_absolute_paths(config, self.cwd)
        if checked and not config.pipeline.stages:  # A pipeline's settings mean something only within its stages.
            problems += self._check(config)
            if config.pipeline.budget_usd:
                problems.append("pipeline.budget_usd has no effect without pipeline.stages. Use trainer.budget_usd.")
        raise_problems([*earlier, *problems])
        self._note(retirement_warning(config))
        return config


def _with_stated_keys(config: Config, layers: Sequence[Layer]) -> Config:
    """Notes what the user's files state, where that matters even if it is the default."""
    in_files = {key for layer in layers if not layer.packaged for key in layer.values}
    sizes = {"eval.every", "eval.max_rows"} | (set() if config.data.eval else {"data.eval_fraction"})
    stated = (sizes & in_files) | {IN_A_FILE + key for key in earlier_values(config) if key in in_files}
    return config.model_copy(update={"overridden": config.overridden | stated})


def _sweeper_params(tree: DictConfig) -> DictConfig:
    return OmegaConf.select(tree, "hydra.sweeper.params") or DictConfig({})


def _describes_sweep(tree: DictConfig) -> bool:
    in_files = _sweeper_params(tree) or tree.get("sweep") != SweepConfig().model_dump()
    return bool(in_files or tree.hydra.mode == RunMode.MULTIRUN)


def _replacing_sources(overrides: Sequence[str]) -> list[str]:
    """Hydra would merge a new mapping of files into the old one, and refuse a list in its place."""
    words = []
    for override in overrides:
        replaces = key_of(override) in keys_with(Trait.PATH) and _is_collection(override)
        words += [f"{key_of(override)}=null", override] if replaces else [override]
    return words


def _moved_sources(before: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A plain path, given for a source that has settings of its own, changes only that source's path."""
    latest = {key_of(override): override for override in overrides}
    return {
        key: {**before[key], "path": parsed.value()}
        for key, override in latest.items()
        if key in keys_with(Trait.PATH) and isinstance(before.get(key), Mapping) and "path" in before[key]
        if not (parsed := parse(override)).is_sweep_override() and isinstance(parsed.value(), str)
    }


def _is_collection(override: str) -> bool:
    parsed = parse(override)
    return not parsed.is_delete() and not parsed.is_sweep_override() and isinstance(parsed.value(), dict | list)


def with_absolute_paths(config: Config, cwd: Path | None = None) -> Config:
    """So that paths mean the same after a change of directory, and in a later command."""
    values, absolute = config.flatten(), partial(absolute_path, cwd=cwd)
    paths = {key: map_paths(values[key], absolute) for key in keys_with(Trait.PATH, config) if values[key]}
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
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is ???, so it needs a value. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        fix = "Set it." if "Environment variable" in cause else "To keep ${...} as text, write \\${...}."
        raise ConfigError(f"{error.full_key}: {cause}. {fix}") from None
    except (HydraException, yaml.YAMLError, ValueError) as error:
        cause = f"\n{str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise ConfigError(redacted_source(f"The config cannot be composed. {error}{cause}")) from None
