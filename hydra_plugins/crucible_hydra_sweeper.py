"""Hydra loads sweepers only from this namespace, and imports all of it whenever any Hydra app starts."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class CrucibleSweeper(Sweeper):
    def __init__(self, params: Any = None) -> None:
        pass  # They are read from the whole config, as `plan` reads them.

    def setup(self, **parts: Any) -> None:
        self._parts = parts

    def sweep(self, arguments: list[str]) -> Any:
        from crucible_hydra.sweep.sweeper import sweep

        return sweep(arguments, **self._parts)
