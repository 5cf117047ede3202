"""The user's own scorers, callbacks and hooks, named in a config as `module.attribute`."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from crucible_hydra.errors import ConfigError
from crucible_hydra.redaction import with_secrets


def load_plugin(name: str, key: str) -> Any:
    """Imports `module.attribute`. `key` is the config key that named it, for errors."""
    module_name, _, attribute = name.rpartition(".")
    if not module_name or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{key}: {name!r} is not an import path. For `check` in my_code.py, write my_code.check.")
    search_working_directory()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            file = module_name.replace(".", "/") + ".py"
            raise ConfigError(
                f"{key}: there is no module {module_name!r}. Put {file} in {Path.cwd()}, or install its package."
            ) from error
        raise ConfigError(
            f"{key}: importing {module_name} raised {type(error).__name__}: {error}. "
            f"`python -c 'import {module_name}'` shows where."
        ) from error
    if not hasattr(module, attribute):
        source = getattr(module, "__file__", None) or module_name
        raise ConfigError(f"{key}: {source} has no {attribute!r}. Check the spelling, or define it there.")
    return getattr(module, attribute)


def build_plugin(spec: str | dict[str, Any], key: str, builtins: Mapping[str, Callable[..., Any]]) -> Any:
    """Calls a built-in factory or the user's class with the spec's arguments; a function gets them bound."""
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = arguments.pop("name", None)
    if not isinstance(name, str):
        raise ConfigError(f"{key}: {spec} has no name. Write {{name: my_code.MyClass, argument: value}}.")
    if name not in builtins and "." not in name:
        choices = f"one of {', '.join(builtins)}, or " if builtins else ""
        raise ConfigError(f"{key}: {name!r} is unknown. Use {choices}your own as module.attribute.")
    target = builtins[name] if name in builtins else load_plugin(name, key)
    try:
        if name in builtins or inspect.isclass(target):
            return target(**with_secrets(arguments))
        if not arguments:
            return target
        inspect.signature(target).bind_partial(**arguments)
        return functools.partial(target, **with_secrets(arguments))
    except Exception as error:
        raise ConfigError(
            f"{key}: cannot build {name} from {list(arguments)}: {error}.{_parameters(target)}"
        ) from error


def plugin_name(plugin: Any) -> str:
    """What its metrics are called: a function's name, or else its class's."""
    while isinstance(plugin, functools.partial) and not hasattr(plugin, "__name__"):
        plugin = plugin.func
    return str(getattr(plugin, "__name__", type(plugin).__name__)).strip("<>")


def search_working_directory() -> None:
    # `python -m` searches it, but an installed script does not. It goes last, so that it hides no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()


def _parameters(target: Any) -> str:
    try:
        return f" It takes {', '.join(inspect.signature(target).parameters) or 'no arguments'}."
    except (TypeError, ValueError):
        return ""
