"""A fast path is taken only after it has given the plain path's results on this model and this device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Measured on SmolLM2-135M: rounding moves centred logits by up to 7%, and a lost key or another adapter by 18% or more.
_LOGITS_ROUNDING = 0.12


class MismatchError(Exception):
    """A fast path computed something else."""


def say(message: str) -> None:
    print(message, flush=True)  # The launcher shows stdout, and keeps stderr for a report of a crash.


def passes(trial: Callable[[], object], otherwise: str) -> bool:
    """Whether `trial` raises nothing. If it does, the user is told `otherwise` and the reason."""
    try:
        with torch.no_grad():
            trial()
    except Exception as error:  # A kernel or an architecture that does not fit may fail in any way.
        reason = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
        say(f"{otherwise} ({reason.strip().partition(chr(10))[0][:200]})")
        return False
    return True


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, rounding: float = 0.05) -> None:
    """They may differ by the rounding of a model that computes in `dtype`. In bfloat16 that is the given share."""
    difference, expected = actual.float() - expected.float(), expected.float()
    # With 8 bits of precision, single values stray far. Their mean does not.
    order, allowed = (torch.inf, 1e-4) if dtype == torch.float32 else (2, rounding)
    error = float(torch.linalg.vector_norm(difference, order) / torch.linalg.vector_norm(expected, order))
    if not error <= allowed:
        raise MismatchError(f"in a trial its results were off by {error:.2%}")


def require_close_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """In bfloat16, without each token's mean logit, which changes no prediction but strays far and hides faults."""
    if dtype != torch.float32:
        actual, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (actual, expected))
    require_close(actual, expected, dtype, _LOGITS_ROUNDING)


def require_same_function(fast: Callable[..., Tensor], plain: Callable[..., Tensor], *like: Tensor) -> None:
    """Compares outputs and gradients on random inputs of these shapes."""

    def results(function: Callable[..., Tensor]) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(each.shape, generator=generator).to(each).requires_grad_() for each in like]
        output = function(*inputs)
        yield output.detach().clone()  # A kernel's backward pass may reuse its memory.
        yield from torch.autograd.grad(output, inputs, torch.randn(output.shape, generator=generator).to(output))

    with torch.enable_grad():
        for actual, expected in zip(results(fast), results(plain), strict=True):
            require_close(actual, expected, like[0].dtype)
