"""The user's functions, imported and called in a worker and known here only by their description."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.plugins import build_plugin, load_plugin, plugin_name
from crucible_hydra.plugins.host import Host
from crucible_hydra.plugins.sources import code_fingerprint, is_on_disk
from crucible_hydra.redaction import with_secrets

Spec = str | dict[str, Any] | Callable[..., Any]
"""As a config names a function, or the function itself."""

_built: dict[tuple[str, int], tuple[object, Any]] = {}


def host_for(specs: Iterable[Spec]) -> Host:
    """A worker process for this code, or a thread if any of it exists only in this process, as in a notebook."""
    names = [spec.get("name") if isinstance(spec, dict) else spec for spec in specs]
    modules = {name.rpartition(".")[0] for name in names if isinstance(name, str)}
    if any(map(callable, names)) or any(name in sys.modules and not is_on_disk(name) for name in modules):
        return _host(True, os.getpid())
    code = code_fingerprint({"method.": names})
    return _host(False, os.getpid(), code, Path.cwd(), *sys.path, *os.environ.items())


@lru_cache(maxsize=4)
def _host(in_process: bool, *_circumstances: object) -> Host:
    """A worker is used again for as long as a new one would start with the same code and surroundings."""
    return Host(in_process=in_process)


def filled(spec: Any, key: str) -> Any:
    """With its secrets, which only this process may know."""
    try:
        return with_secrets(spec)
    except LookupError as error:
        raise ConfigError(f"{key}: {error}.") from None


def load_in(host: Host, describe: Callable[..., Any], *arguments: Any, key: str, timeout_s: float) -> Any:
    """Loads the code that a config key names, and returns what `describe` makes of it."""
    try:
        return host.submit(describe, *arguments, what=key, where="while loading", timeout_s=timeout_s).result()
    except PluginError as error:
        raise ConfigError(str(error)) from error


@dataclass(frozen=True)
class UserFunction:
    host: Host
    spec: Spec = field(repr=False)
    key: str
    name: str
    signature: inspect.Signature | None
    """With annotations as text and None for each default. None if it has none that can be read."""
    is_async: bool
    mentions_think_tags: bool
    """In its module or its arguments."""

    @classmethod
    def load(cls, spec: Spec, key: str, timeout_s: float, host: Host | None = None) -> "UserFunction":
        host, spec = host or host_for([spec]), filled(spec, key)
        return cls(host, spec, key, *load_in(host, _describe, spec, key, key=key, timeout_s=timeout_s))

    def submit(self, call: Callable[..., Any], *arguments: Any, what: str, where: str, timeout_s: float) -> Future[Any]:
        """`call(function, *arguments)` in the worker, where it turns the result into plain values."""
        bound = partial(_with_function, self.spec, self.key, call)
        return self.host.submit(bound, *arguments, what=what, where=where, timeout_s=timeout_s)


def built(spec: Spec, key: str) -> Any:
    """In the worker: the function, built once."""
    name = spec.get("name") if isinstance(spec, dict) else spec
    if not isinstance(name, str) or callable(spec):
        return spec if callable(spec) else build_plugin(spec, key, {})
    target = load_plugin(name, key)
    identity = json.dumps(spec, default=repr), id(target)  # A notebook may define the name anew.
    if identity not in _built:
        function = build_plugin(spec, key, {})
        _built[identity] = target, _made_by(function, f"{key}: {name}") if _is_factory(target) else function
    return _built[identity][1]


def _with_function(spec: Spec, key: str, call: Callable[..., Any], *arguments: Any) -> Any:
    return call(built(spec, key), *arguments)


def _is_factory(target: Any) -> bool:
    """Such as TRL's `get_*` functions: it says that it returns a function, or it defines one and returns it."""
    if not inspect.isfunction(target):
        return False
    last_line = ""
    with suppress(OSError):
        last_line = inspect.getsource(target).strip().splitlines()[-1].strip()
    inner = [constant.co_name.strip("<>") for constant in target.__code__.co_consts if inspect.iscode(constant)]
    returns_inner = any(last_line.replace(":", " ").split()[:2] == ["return", name] for name in inner)
    return returns_inner or "Callable" in str(target.__annotations__.get("return"))


def _made_by(factory: Callable[[], Any], what: str) -> Any:
    try:
        return factory()
    except Exception as error:
        advice = "Give its arguments as {name: module.function, argument: value}."
        raise ConfigError(f"{what} makes a function, but raised {error!r}. {advice}") from error


def _describe(spec: Spec, key: str) -> tuple[str, inspect.Signature | None, bool, bool]:
    function = inner = built(spec, key)
    if not callable(function) or inspect.isclass(function):
        raise ConfigError(f"{key}: {function!r:.80} is not a function.")
    while isinstance(inner, partial):
        inner = inner.func
    signature, source = None, repr(spec)
    with suppress(ValueError):  # A compiled function may have no signature to read.
        signature = inspect.Signature(list(map(_plain, inspect.signature(function).parameters.values())))
    with suppress(OSError, TypeError):
        source += inspect.getsource(inner)
    with suppress(OSError, TypeError):
        source += inspect.getsource(inspect.getmodule(inner))  # type: ignore[arg-type]
    is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
    return plugin_name(function), signature, is_async, "think>" in source


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    return parameter.replace(
        annotation=annotation, default=parameter.empty if parameter.default is parameter.empty else None
    )
