"""Hooks that watch each step's gradients. They only read figures, so none can change an update."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from crucible_hydra.errors import ConfigError
from crucible_hydra.plugins import build_plugin, plugin_name
from crucible_hydra.tinker.values import OptimOutput
from crucible_hydra.training.gradient_flow import Flow
from crucible_hydra.training.gradients import Gradients, Grouping

GradientHook = Callable[[Gradients], Mapping[str, float] | None]

log = logging.getLogger(__name__)

_KEY = "trainer.gradient_hooks"


class Norm:
    def __init__(self, by: Grouping = "block") -> None:
        self._by = _checked(by)

    def __call__(self, gradients: Gradients) -> dict[str, float]:
        norms = {name: group.norm for name, group in gradients.grouped(self._by).items()}
        return norms if gradients.norm is None else {"global": gradients.norm, **norms}


class Distribution:
    def __init__(self, by: Grouping = "model") -> None:
        self._by = _checked(by)

    def __call__(self, gradients: Gradients) -> dict[str, float]:
        return {
            statistic if self._by == "model" else f"{name}/{statistic}": getattr(group, statistic)
            for name, group in gradients.grouped(self._by).items()
            for statistic in ("mean", "std", "min", "max", "sparsity")
        }


class Health:
    """Counts the layers whose norm is out of bounds, or judges the global norm where there is no other."""

    def __init__(self, vanishing: float = 1e-7, exploding: float = 1e3) -> None:
        self._vanishing, self._exploding = float(vanishing), float(exploding)
        if not 0 <= self._vanishing < self._exploding:
            raise ValueError("vanishing must be 0 or more, and less than exploding")
        self._warned: set[str] = set()

    def __call__(self, gradients: Gradients) -> dict[str, float]:
        norms = {path: layer.norm for path, layer in gradients.layers.items()}
        if not norms and gradients.norm is not None:
            norms = {"the whole adapter": gradients.norm}
        found = {
            "vanishing": [path for path, norm in norms.items() if norm < self._vanishing],
            "exploding": [path for path, norm in norms.items() if not norm <= self._exploding],  # NaN too.
        }
        for condition, paths in found.items():
            if paths and condition not in self._warned:
                self._warned.add(condition)
                others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                log.warning(
                    f"Gradients are {condition} at step {gradients.step} in {paths[0]} (norm {norms[paths[0]]:.3g})"
                    f"{others}. grad/health/{condition} tracks this from here on."
                )
        return {condition: len(paths) for condition, paths in found.items()} if norms else {}


_BUILT_IN: dict[str, type] = {"norm": Norm, "distribution": Distribution, "flow": Flow, "health": Health}


class GradientHooks:
    def __init__(self, specs: Sequence[str | dict[str, Any] | GradientHook], *, per_layer_available: bool) -> None:
        self._hooks: dict[str, GradientHook] = {}
        self._failed: set[str] = set()
        for spec in specs:
            hook = build_plugin(spec, _KEY, _BUILT_IN) if isinstance(spec, str | dict) else spec
            if not callable(hook) or isinstance(hook, type):
                raise ConfigError(f"{_KEY}: {spec!r} is not a hook. Give a function or an object that takes Gradients.")
            name = next((name for name, kind in _BUILT_IN.items() if type(hook) is kind), plugin_name(hook))
            if name in self._hooks:
                raise ConfigError(f"{_KEY}: two hooks are named {name}. Remove or rename one.")
            self._hooks[name] = hook
        if not per_layer_available:
            self._refuse_per_layer_hooks("this service gives only the global norm")

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def run(self, step: int, output: OptimOutput) -> dict[str, dict[str, float]]:
        """Each hook's figures, in order. A hook that has none, or fails, is left out."""
        if not self._hooks:
            return {}
        gradients = Gradients.from_output(step, output)
        if not gradients.layers:
            self._refuse_per_layer_hooks(f"the service returned none at step {step}")
        results = {name: self._run_hook(name, gradients) for name in self._hooks}
        return {name: figures for name, figures in results.items() if figures}

    def artifacts(self) -> dict[str, bytes]:
        flow = self._hooks.get("flow")
        return {"gradient_flow.png": flow.plot()} if isinstance(flow, Flow) and flow.history else {}

    def _run_hook(self, name: str, gradients: Gradients) -> dict[str, float]:
        try:
            return {str(key): float(value) for key, value in (self._hooks[name](gradients) or {}).items()}
        except Exception:  # An observer must not end a paid run.
            if name not in self._failed:
                self._failed.add(name)
                log.exception(
                    "The gradient hook %s failed at step %d; the run goes on. It must return None or {name: number}.",
                    name,
                    gradients.step,
                )
            return {}

    def _refuse_per_layer_hooks(self, cause: str) -> None:
        if names := [name for name, hook in self._hooks.items() if isinstance(hook, Distribution | Flow)]:
            raise ConfigError(
                f"{_KEY}: per-layer figures are needed for {' and '.join(names)}, but {cause}. "
                "Use service=local, or keep to norm and health."
            )


def _checked(by: Grouping) -> Grouping:
    if by not in get_args(Grouping):
        raise ValueError(f"`by` must be one of {', '.join(get_args(Grouping))}")
    return by
