"""A search space, from Hydra's sweep syntax."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import IntervalSweep, Override
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from crucible_hydra.config.overrides import key_of, parse
from crucible_hydra.errors import ConfigError

MOST_CHOICES = 10_000
EDGE_SHARE = 0.05

Point = Mapping[str, Any]
"""Optuna's value for each dimension."""


@dataclass(frozen=True)
class Dimension:
    key: str
    """The key as the override spells it, with any `+`."""
    distribution: BaseDistribution
    choices: Sequence[str] = ()
    """Listed values. Numbers are sorted and searched by their place, so that TPE can use their order."""

    @property
    def name(self) -> str:
        return key_of(self.key)

    @property
    def is_numeric(self) -> bool:
        return not isinstance(self.distribution, CategoricalDistribution)

    @property
    def is_listable(self) -> bool:
        return 0 < len(self.values() or ()) <= MOST_CHOICES

    def values(self) -> Sequence[Any] | None:
        """Every value, or None for an interval of real numbers."""
        if isinstance(self.distribution, IntDistribution):
            return range(self.distribution.low, self.distribution.high + 1)
        return None if self.is_numeric else self.choices

    def ends(self) -> Sequence[Any]:
        if isinstance(self.distribution, IntDistribution | FloatDistribution):
            return [self.distribution.low, self.distribution.high]
        return self.choices

    def probes(self) -> Sequence[Any]:
        """The values to check when the space is too large to check whole."""
        return (self.values() or ()) if 0 < len(self.choices) <= 20 else self.ends()

    def text(self, value: Any) -> str:
        return self.choices[value] if self.choices and self.is_numeric else str(value)

    def is_at_edge(self, value: Any) -> bool:
        if not self.is_numeric or self.name == "seed" or 0 < len(self.choices) < 2:
            return False
        scale = math.log if getattr(self.distribution, "log", False) else float
        low, high = map(scale, self.ends())
        margin = 0 if self.choices else EDGE_SHARE * (high - low)
        return not low + margin < scale(value) < high - margin


@dataclass(frozen=True)
class Space:
    fixed: Sequence[str]
    dimensions: Sequence[Dimension]

    @classmethod
    def parse(cls, overrides: Sequence[str], loader: ConfigLoader) -> "Space":
        """Of two overrides of one key, the later counts."""
        latest = {key_of(override): place for place, override in enumerate(overrides)}
        parsed = {overrides[place]: parse(overrides[place], loader) for place in sorted(latest.values())}
        return cls(
            [override for override, found in parsed.items() if not found.is_sweep_override()],
            [_dimension(found) for found in parsed.values() if found.is_sweep_override()],
        )

    @property
    def size(self) -> float:
        sizes = (dimension.values() for dimension in self.dimensions)
        return math.prod(math.inf if values is None else len(values) for values in sizes)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {dimension.name: dimension.distribution for dimension in self.dimensions}

    def grid(self) -> Iterator[Point]:
        for values in itertools.product(*(dimension.values() or () for dimension in self.dimensions)):
            yield dict(zip(self.distributions, values, strict=True))

    def extremes(self) -> list[Point]:
        """Points that between them hold every listed value, and both ends of every range."""
        options = [dimension.probes() for dimension in self.dimensions]
        first = {name: values[0] for name, values in zip(self.distributions, options, strict=True)}
        others = [first | {name: value} for name, values in zip(first, options, strict=True) for value in values[1:]]
        return [first, *others]

    def settings(self, point: Point) -> dict[str, str]:
        return {dimension.name: dimension.text(point[dimension.name]) for dimension in self.dimensions}

    def overrides(self, point: Point) -> list[str]:
        return [*self.fixed, *(f"{found.key}={found.text(point[found.name])}" for found in self.dimensions)]

    def identity(self) -> dict[str, str]:
        return {found.name: ",".join(found.choices) or _interval_text(found.distribution) for found in self.dimensions}


def _dimension(override: Override) -> Dimension:
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        low, high, log = cast(float, sweep.start), cast(float, sweep.end), "log" in sweep.tags
        if not low < high or (log and low <= 0):
            raise ConfigError(f"{override.input_line}: an interval must rise, and a log one must start above 0.")
        if isinstance(low, int) and isinstance(high, int):
            return Dimension(key, IntDistribution(low, high, log=log))
        return Dimension(key, FloatDistribution(low, high, log=log))
    listed = list(itertools.islice(override.sweep_string_iterator(), MOST_CHOICES + 1))
    if not 0 < len(listed) <= MOST_CHOICES:
        raise ConfigError(f"{override.input_line} must give from 1 to {MOST_CHOICES:,} values. Try interval(low,high).")
    try:
        numbers = sorted({float(text): text for text in listed}.items())
    except ValueError:
        choices = list(dict.fromkeys(listed))
        return Dimension(key, CategoricalDistribution(choices), choices)
    return Dimension(key, IntDistribution(0, len(numbers) - 1), [text for _, text in numbers])


def _interval_text(distribution: Any) -> str:
    return f"{'log ' if distribution.log else ''}interval({distribution.low!r}, {distribution.high!r})"
