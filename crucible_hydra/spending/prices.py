"""What the hosted service charges. Every cost derived from these figures is an estimate."""

from collections.abc import Iterable
from dataclasses import dataclass

from crucible_hydra.config.schema import Config, PriceConfig
from crucible_hydra.spending.price_list import HOSTED_PRICES as HOSTED_PRICES
from crucible_hydra.spending.price_list import PRICE_DATE as PRICE_DATE
from crucible_hydra.spending.price_list import listed_prices
from crucible_hydra.tinker.values import SampledSequence

STORAGE_USD_PER_GB_MONTH = 0.10
FREE = PriceConfig(prefill=0, sample=0, train=0)


class Price(PriceConfig):
    """A model's rates, and those of the other models that its run pays for."""

    teacher: float | None = None
    judge_prefill: float | None = None
    judge_sample: float | None = None
    judge_cached: float | None = None


@dataclass(frozen=True)
class Usage:
    """Tokens by what they are billed as."""

    train: int = 0
    forward: int = 0
    """Forward passes that training needs."""
    prefill: int = 0
    sample: int = 0
    eval: int = 0
    """Forward passes on held-out and test rows."""
    teacher: int = 0
    judge_prefill: int = 0
    judge_sample: int = 0
    cached: int = 0
    """Prompt tokens that the service found in its cache. They are not in `prefill`."""
    judge_cached: int = 0

    @classmethod
    def of_sample(cls, prompt_tokens: int, sequence: SampledSequence) -> "Usage":
        """What one finished sample used."""
        cached = min(sequence.cached_tokens, prompt_tokens)
        return cls(prefill=prompt_tokens - cached, cached=cached, sample=len(sequence.tokens))

    def as_judge(self) -> "Usage":
        """The same sampling, at the judge's prices."""
        return Usage(judge_prefill=self.prefill, judge_cached=self.cached, judge_sample=self.sample)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Usage") -> "Usage":
        return self + other * -1

    def __mul__(self, times: int) -> "Usage":
        return Usage(*(tokens * times for tokens in vars(self).values()))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def counts(self) -> dict[str, int]:
        """By kind, for the kinds that were used."""
        return {kind: count for kind, count in vars(self).items() if count}

    def cost(self, price: PriceConfig) -> float | None:
        """None when a price that is needed is unknown. A forward pass counts at the training price, to be cautious."""
        rates = {**vars(price), "forward": price.train, "eval": price.train}
        for cached, uncached in (("cached", "prefill"), ("judge_cached", "judge_prefill")):
            if rates.get(cached) is None:
                rates[cached] = rates.get(uncached)
        items = [(tokens, rates.get(kind)) for kind, tokens in vars(self).items() if tokens]
        if any(rate is None for _, rate in items):
            return None
        return sum(tokens * (rate or 0.0) for tokens, rate in items) / 1e6


def price_of(config: Config, model: str | None = None) -> Price:
    """The rates of the config's model, or of another on the same service, and those of the config's judge."""
    rates, judge = _rates(config, model or config.model.name), config.eval.judge
    if judge.model:
        own = _amended(_rates(config, judge.model), judge.price)
        rates |= {f"judge_{kind}": own[kind] for kind in ("prefill", "cached", "sample")}
    return Price(**rates)


def _rates(config: Config, model: str) -> dict[str, float | None]:
    if config.service.kind == "local":
        listed = FREE
    else:
        listed = found.price if (found := listed_prices(config.output_dir).get(model)) else PriceConfig()
    return _amended(listed.model_dump(), config.model.price if model == config.model.name else PriceConfig())


def _amended(rates: dict[str, float | None], own: PriceConfig) -> dict[str, float | None]:
    """The listed discount for cached tokens says nothing about a prefill price of the user's."""
    return rates | ({} if own.prefill is None else {"cached": None}) | own.model_dump(exclude_none=True)


def price_source(config: Config) -> str:
    if config.model.price != PriceConfig():
        return "estimated from model.price"
    if config.service.kind == "local" and config.eval.judge.price != PriceConfig():
        return "estimated from eval.judge.price"
    if config.service.kind == "local":
        return "the local service is free"
    if listed := listed_prices(config.output_dir).get(config.model.name):
        return f"estimated from the prices of {listed.date}"
    return "no price is known for this model; run `prices --refresh`, or set model.price.train, .prefill and .sample"


def total_cost(costs: Iterable[float | None]) -> float | None:
    """None if any is unknown."""
    known = list(costs)
    return None if None in known else sum(cost or 0.0 for cost in known)


def storage_cost(size_bytes: int) -> float:
    """USD a month on the hosted service."""
    return size_bytes / 1e9 * STORAGE_USD_PER_GB_MONTH
