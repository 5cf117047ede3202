"""Every private name of Hydra that we use. Its public API keeps global state, which a caller's own app needs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from crucible_hydra.config.conf_files import PACKAGED_CONF, Layer, read_config_file
from crucible_hydra.config.keys import FREE_FORM, by_key
from crucible_hydra.config.method import method_defaults
from crucible_hydra.config.scalars import with_text_quoted
from crucible_hydra.config.schema import Config
from crucible_hydra.redaction import MASK, note_variables, redacted_source, without_secrets

BASE = "schema"
"""The name of the config that all files are merged into. Users' files may list it among their defaults."""


class FileLoader(ConfigLoaderImpl):
    """Hydra's loader on the packaged files and the user's. `layers` lists the files that it has merged."""

    def __init__(self, user_conf: Path | None, base: dict[str, Any] | None = None) -> None:
        _register()
        search_path = create_config_search_path(f"file://{PACKAGED_CONF}")
        if user_conf:
            search_path.prepend("user", f"file://{user_conf}", anchor=SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = _Repository(search_path, base or Config().model_dump(mode="json"))
        self.layers: list[Layer] = []

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        """With the chosen method's other keys at their defaults, for interpolations and `--cfg job`."""
        tree = super().load_configuration(*args, **kwargs)
        if isinstance(method := tree.get("method"), DictConfig):
            for key, value in method_defaults(method.get("name")).items():
                if key not in method.keys():  # noqa: SIM118 (`in` alone denies a key that is set to ???)
                    OmegaConf.update(method, key, value, force_add=True)
        return tree

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        result = super()._load_single_config(default, repo)
        if result.provider != "hydra" and default.config_path != BASE and OmegaConf.is_dict(result.config):
            values = by_key(Config, cast(dict[str, Any], OmegaConf.to_container(result.config)))
            self.layers.append(Layer(str(default.config_path), result.provider == "main", values))
        return result

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return conceal(super().load_sweep_config(master_config, sweep_overrides))

    def __getstate__(self) -> dict[str, Any]:
        """A launcher may pickle the loader to disk, and files can hold secrets."""
        return vars(self) | {"layers": []}


def conceal(tree: DictConfig) -> DictConfig:
    """Masks the secrets in a config that Hydra will write to its job's files, print or pickle. No run reads it."""
    written = cast(dict[str, Any], OmegaConf.to_container(tree))
    own = {key: value for key, value in written.items() if key in FREE_FORM or key not in Config.model_fields}
    hydra = own.pop("hydra")
    note_variables(str(own))
    with flag_override(tree, ["struct", "readonly"], False):
        for key, value in without_secrets(own, mask=MASK).items():
            tree[key] = value
        tree.hydra.overrides.task = [redacted_source(word) for word in hydra["overrides"]["task"]]
        tree.hydra.job.override_dirname = redacted_source(hydra["job"].get("override_dirname", ""))
    return tree


def chosen_groups(loader: FileLoader, overrides: Sequence[str]) -> dict[str, str]:
    """The file of each group that the overrides or their experiment chose, even if that is the usual one."""
    found = loader.compute_defaults_list("config", list(overrides), RunMode.MULTIRUN).overrides
    return {
        group: choice
        for group, choice in found.known_choices.items()
        if choice and not group.startswith("hydra/")
        if group == "experiment" or group in found.override_metadata or not (PACKAGED_CONF / group).is_dir()
    }


def hydra_app(loader: FileLoader) -> Hydra:
    return _App("crucible_hydra", loader)


class _App(Hydra):
    def compose_config(self, *arguments: Any, **options: Any) -> DictConfig:
        """A sweeper reads its overrides from the config, and conceals it afterwards."""
        tree = super().compose_config(*arguments, **options)
        return tree if options.get("run_mode") is RunMode.MULTIRUN else conceal(tree)


class _Repository(ConfigRepository):
    def __init__(self, search_path: ConfigSearchPath, base: dict[str, Any]) -> None:
        super().__init__(search_path)
        self._base = base

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            _Folder(source.provider, source.path) if source.scheme() == "file" else source for source in self.sources
        ]

    def config_exists(self, config_path: str) -> bool:
        return _is_base(config_path) or super().config_exists(config_path)

    def load_config(self, config_path: str) -> ConfigResult | None:
        if _is_base(config_path):
            return ConfigResult("schema", "structured://", OmegaConf.create(self._base), {"package": None}, [], True)
        result = super().load_config(config_path)
        if result and result.provider == "main":
            result.is_schema_source = True  # Or Hydra checks it against a caller's ConfigStore entry of that name.
        return result


class _Folder(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        quote = None if self.provider == "main" else partial(with_text_quoted, config_path.rpartition("/")[0])
        content, package = read_config_file(Path(self.path, self._normalize_file_name(config_path)), quote)
        return ConfigResult(self.provider, self.full_path(), content, {"package": package})


def _is_base(config_path: str) -> bool:
    return config_path.removesuffix(".yaml") == BASE


def _register() -> None:
    version.setbase("1.3")
    setup_globals()
    OmegaConf.register_new_resolver("packaged", lambda name: str(PACKAGED_CONF / name), replace=True)
    sweeper = {"_target_": "hydra_plugins.crucible_hydra_sweeper.CrucibleSweeper", "params": None}
    ConfigStore.instance().store("crucible", sweeper, group="hydra/sweeper", provider="hydra")
