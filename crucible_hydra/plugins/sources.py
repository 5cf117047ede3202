"""A fingerprint of the user's code that a config names."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from itertools import takewhile
from pathlib import Path
from typing import Any

from crucible_hydra.plugins import search_working_directory

_LIBRARIES = [str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]


def code_fingerprint(settings: Mapping[str, Any]) -> str:
    """Of the modules that a flattened config names, and the user's own that they import. Comments do not count."""
    search_working_directory()
    named = [value for key, value in settings.items() if key.startswith(("method.", "eval.scorers", "trainer.call"))]
    waiting = [spec for name in _texts(named) for spec in _modules(name.rpartition(".")[0])[-1:]]
    code: dict[str, str] = {}
    while waiting:
        spec = waiting.pop()
        if spec.name not in code and spec.origin and spec.origin.endswith(".py"):
            tree = ast.Module([], [])
            with suppress(SyntaxError, ValueError):  # Importing it gives the better message.
                tree = ast.parse(Path(spec.origin).read_bytes())
            code[spec.name] = ast.unparse(tree)
            waiting += [found for name in _imports(tree, spec) for found in _modules(name) if _is_the_users(found)]
    return hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:16]


def is_on_disk(module: str) -> bool:
    """Whether another process could import it by this name."""
    search_working_directory()
    return module != "__main__" and module in [spec.name for spec in _modules(module)]


def _texts(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for item in items for text in _texts(item)]


def _modules(name: str) -> list[ModuleSpec]:
    """The modules along a dotted name, as far as it leads, without importing any."""
    found: list[ModuleSpec] = []
    path = None
    for part in takewhile(str.isidentifier, name.split(".")):
        finders = [PathFinder] if found else sys.meta_path
        if (spec := next(filter(None, (finder.find_spec(part, path) for finder in finders)), None)) is None:
            break
        path = list(spec.submodule_search_locations or ())
        spec.name = f"{found[-1].name}.{part}" if found else part
        found.append(spec)
    return found


def _imports(tree: ast.AST, spec: ModuleSpec) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _is_the_users(spec: ModuleSpec) -> bool:
    return not any(Path(spec.origin or "").is_relative_to(folder) for folder in _LIBRARIES)
