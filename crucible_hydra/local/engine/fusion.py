"""Replaces chains of small operations by single kernels, each of which reads and writes the activations once."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm

from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.trials import passes, require_same_function

_TRIAL_TOKENS = 16


def fuse(model: BaseModel) -> None:
    modules = [each for each in model.network.modules() if len(signature(each.forward).parameters) == 1]
    norms = {each: len(each.weight) for each in modules if _is_rms_norm(each)}
    mlps = {each: each.gate_proj.in_features for each in modules if _is_swiglu(each)}
    _replace(model, norms, _norm, "torch's fused norm")
    _replace(model, mlps, _swiglu, "Liger's SwiGLU, from pip install 'crucible-hydra[gpu]'")


def _replace(model: BaseModel, widths: Mapping[Any, int], forward: Callable[[Any, Tensor], Tensor], what: str) -> None:
    def trial() -> None:
        for module, width in widths.items():
            like = model.tensor(0.0).to(model.dtype).expand(1, _TRIAL_TOKENS, width)
            require_same_function(partial(forward, module), module.forward, like)

    if passes(trial, f"{model.name} runs more slowly without {what}."):
        for module in widths:
            module.forward = partial(forward, module)


def _is_rms_norm(module: Any) -> bool:
    """Llama's kind. Those that add 1 to their weight name their epsilon otherwise."""
    has_weight = isinstance(getattr(module, "weight", None), Tensor)
    return type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon") and has_weight


def _is_swiglu(module: Any) -> bool:
    """Without a limit on the gate, which a trial's small values would never meet."""
    return (
        type(getattr(module, "act_fn", None)).__name__.startswith("SiLU")
        and all(isinstance(getattr(module, f"{name}_proj", None), nn.Linear) for name in ("gate", "up", "down"))
        and not any("limit" in name for name in vars(module))
    )


def _norm(module: Any, states: Tensor) -> Tensor:
    return rms_norm(states, module.weight.shape, module.weight, module.variance_epsilon)


def _swiglu(module: Any, states: Tensor) -> Tensor:
    product = import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply
    output: Tensor = module.down_proj(product(module.gate_proj(states), module.up_proj(states)))
    return output
