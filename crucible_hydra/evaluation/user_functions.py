"""How a user's scoring function is called, read from its signature."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BY_NAME = ("prompt", "row")


@dataclass(frozen=True)
class ScoringFunction:
    """`prompt` and `row` go by name. Of its other parameters, the first gets the answer and the next the reference."""

    function: Callable[..., Any]
    positional: tuple[str, ...]
    """Which of `answer`, `reference`, `prompt` and `row` it gets by position, in order."""
    keywords: tuple[str, ...] = ()

    @classmethod
    def of(cls, function: Any) -> "ScoringFunction | None":
        """None if it cannot be called in that way."""
        if not callable(function) or isinstance(function, type):
            return None
        try:
            signature = inspect.signature(function)
        except ValueError:  # A compiled function may have no signature to read.
            return cls(function, ("answer", "reference"))
        positional, keywords = _roles(signature)
        try:
            signature.bind(*positional, **dict.fromkeys(keywords))
        except TypeError:
            return None
        return cls(function, tuple(positional), tuple(keywords)) if "answer" in (*positional, *keywords) else None

    def takes(self, role: str) -> bool:
        return role in self.positional or role in self.keywords

    def __call__(self, **given: Any) -> Any:
        return self.function(
            *(given[role] for role in self.positional), **{role: given[role] for role in self.keywords}
        )


def _roles(signature: inspect.Signature) -> tuple[list[str], list[str]]:
    positional: list[str] = []
    keywords: list[str] = []
    texts, by_position = ["answer", "reference"], True
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        by_position = by_position and parameter.kind < parameter.KEYWORD_ONLY
        is_an_option = place > 1 and parameter.default is not parameter.empty and name not in texts
        if name in BY_NAME or (name in texts and not by_position):
            (positional if by_position else keywords).append(name)
        elif by_position and parameter.kind is parameter.VAR_POSITIONAL:
            positional += texts
            texts = []
        elif by_position and texts and not is_an_option:
            positional.append(texts.pop(0))
        else:
            by_position = False
    return positional, keywords
