"""The calls of scorers and rewards as the worker makes them, which turn what comes back into plain values."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any


@dataclass
class GroupScores:
    values: list[float | None] | str = ""
    """What the function returned as text, if that is not a list of finite numbers or None."""
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts a function's result, which may have to be awaited first."""

    async def awaited() -> Any:
        return convert(await result)

    return awaited() if inspect.isawaitable(result) else convert(result)


def number_or_none(value: Any) -> float | None:
    if value is not None and (isinstance(value, str | bytes) or not math.isfinite(value)):
        raise ValueError(f"a reward must be a finite number or None, not {reprlib.repr(value)}")
    return None if value is None else float(value)


def call_scorer(function: Callable[..., Any], positional: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """A number or None, also from verl's `{"score": ...}`. Any other result comes back as text."""

    def convert(value: Any) -> float | str | None:
        try:
            return number_or_none(value["score"] if isinstance(value, Mapping) else value)
        except (TypeError, ValueError, KeyError):
            return reprlib.repr(value)

    return then(function(*deepcopy(positional), **deepcopy(keywords)), convert)


def call_reward(function: Callable[..., Any], arguments: Mapping[str, Any], uncopied: Mapping[str, Any]) -> Any:
    """As TRL calls it, but only with the keywords that it takes. It gets copies, since it may change them."""
    scores = GroupScores()

    def convert(returned: Any) -> GroupScores:
        try:
            scores.values = [number_or_none(value) for value in returned]
        except (TypeError, ValueError):
            scores.values = f"{returned!r:.120}"
        return scores

    given = {
        **deepcopy(arguments),
        **uncopied,
        "log_metric": lambda name, value: scores.metrics.append((str(name), float(value))),
        "log_extra": lambda name, values: scores.columns.update({str(name): list(map(str, values))}),
    }
    return then(function(**accepted(function, given)), convert)


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}
