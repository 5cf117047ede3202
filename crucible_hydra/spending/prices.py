"""What the hosted service charges. Every cost derived from these figures is an estimate."""

from collections.abc import Iterable
from dataclasses import dataclass

from crucible_hydra.config.schema import Config, PriceConfig

PRICE_DATE = "2026-07-17"
STORAGE_USD_PER_GB_MONTH = 0.10
HOSTED_PRICES = {
    "Qwen/Qwen3-8B": PriceConfig(prefill=0.195, sample=0.60, train=0.44),
    "Qwen/Qwen3.5-4B": PriceConfig(prefill=0.33, sample=1.005, train=0.737),
    "Qwen/Qwen3.5-9B": PriceConfig(prefill=0.66, sample=1.995, train=1.463),
    "Qwen/Qwen3.6-35B-A3B": PriceConfig(prefill=0.54, sample=1.335, train=1.177),
    "openai/gpt-oss-20b": PriceConfig(prefill=0.18, sample=0.45, train=0.396),
    "openai/gpt-oss-120b": PriceConfig(prefill=0.33, sample=0.84, train=0.737),
    "deepseek-ai/DeepSeek-V3.1": PriceConfig(prefill=1.695, sample=4.215, train=3.718),
}
FREE = PriceConfig(prefill=0, sample=0, train=0)


class Price(PriceConfig):
    """A model's rates, and those of the other models that its run pays for."""

    teacher: float | None = None
    judge_prefill: float | None = None
    judge_sample: float | None = None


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
        items = [(tokens, rates.get(kind)) for kind, tokens in vars(self).items() if tokens]
        if any(rate is None for _, rate in items):
            return None
        return sum(tokens * (rate or 0.0) for tokens, rate in items) / 1e6


def price_of(config: Config, model: str | None = None) -> Price:
    """The rates of the config's model, or of another on the same service, and those of the config's judge."""
    rates, judge = _rates(config, model or config.model.name), config.eval.judge
    if judge.model:
        own = _rates(config, judge.model) | judge.price.model_dump(exclude_none=True)
        rates |= {"judge_prefill": own["prefill"], "judge_sample": own["sample"]}
    return Price(**rates)


def _rates(config: Config, model: str) -> dict[str, float | None]:
    listed = FREE if config.service.kind == "local" else HOSTED_PRICES.get(model, PriceConfig())
    own = config.model.price.model_dump(exclude_none=True) if model == config.model.name else {}
    return listed.model_dump() | own


def price_source(config: Config) -> str:
    if config.model.price != PriceConfig():
        return "estimated from model.price"
    if config.service.kind == "local" and config.eval.judge.price != PriceConfig():
        return "estimated from eval.judge.price"
    if config.service.kind == "local":
        return "the local service is free"
    if config.model.name in HOSTED_PRICES:
        return f"estimated from the prices of {PRICE_DATE}"
    return "no price is known for this model; set model.price.train, .prefill and .sample"


def total_cost(costs: Iterable[float | None]) -> float | None:
    """None if any is unknown."""
    known = list(costs)
    return None if None in known else sum(cost or 0.0 for cost in known)


def money(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if usd >= 0.1 or not usd:
        return f"${usd:,.2f}"
    return f"${usd:.2g}" if usd >= 1e-4 else "under $0.0001"


def storage_cost(size_bytes: int) -> float:
    """USD a month on the hosted service."""
    return size_bytes / 1e9 * STORAGE_USD_PER_GB_MONTH
