"""Hosted Tinker's prices by model: those that we ship, and those that `prices --refresh` keeps in the output folder."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from crucible_hydra.config.schema import PriceConfig
from crucible_hydra.errors import ConfigError, ServiceError
from crucible_hydra.files import check_format, write_atomically

FORMAT = 1
PUBLISHED_URL = "https://tinker-docs.thinkingmachines.ai/tinker/models.json"
MOST_BYTES = 5_000_000
_PUBLISHED_NAMES = {"train": "train", "prefill": "prefill", "sample": "sample", "cached": "cached_prefill"}

PRICE_DATE = date(2026, 7, 17)
HOSTED_PRICES = {
    "Qwen/Qwen3-8B": PriceConfig(prefill=0.195, cached=0.039, sample=0.60, train=0.44),
    "Qwen/Qwen3.5-4B": PriceConfig(prefill=0.33, cached=0.066, sample=1.005, train=0.737),
    "Qwen/Qwen3.5-9B": PriceConfig(prefill=0.66, cached=0.132, sample=1.995, train=1.463),
    "Qwen/Qwen3.6-35B-A3B": PriceConfig(prefill=0.54, cached=0.108, sample=1.335, train=1.177),
    "openai/gpt-oss-20b": PriceConfig(prefill=0.18, cached=0.036, sample=0.45, train=0.396),
    "openai/gpt-oss-120b": PriceConfig(prefill=0.33, cached=0.066, sample=0.84, train=0.737),
    "deepseek-ai/DeepSeek-V3.1": PriceConfig(prefill=1.695, cached=0.339, sample=4.215, train=3.718),
}


class Listed(NamedTuple):
    price: PriceConfig
    date: date


class _Fetched(BaseModel):
    format: int
    date: date
    models: dict[str, PriceConfig]


def listed_prices(output_dir: str | Path) -> Mapping[str, Listed]:
    """For each model, the later of its shipped and its fetched prices."""
    shipped, file = {model: Listed(price, PRICE_DATE) for model, price in HOSTED_PRICES.items()}, _file(output_dir)
    try:
        stored = _parsed(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return shipped
    except (OSError, ValidationError):
        raise ConfigError(f"{file} is not a readable price list. Run `prices --refresh`, or delete it.") from None
    check_format(stored.format, FORMAT, file)
    fetched = {model: Listed(price, stored.date) for model, price in stored.models.items()}
    return shipped | fetched if stored.date >= PRICE_DATE else fetched | shipped


def refresh_prices(output_dir: str | Path, url: str) -> list[str]:
    """Stores the published prices, and returns the models that lack one. After a failure the old ones stay."""
    try:
        entries = TypeAdapter(list[dict[str, Any]]).validate_json(_download(url))
    except ValidationError:
        raise ServiceError(f"{url} is not a JSON list of models. Check --url, or set model.price.") from None
    found = {str(entry["tinker_id"]): _price(entry) for entry in entries if entry.get("tinker_id")}
    if not (priced := {model: price for model, price in found.items() if price}):
        raise ServiceError(f"{url} has no model with a tinker_id and its prices. Check --url, or set model.price.")
    fetched = _Fetched(format=FORMAT, date=date.today(), models=priced)
    write_atomically(_file(output_dir), fetched.model_dump_json(indent=2))
    return [model for model in found if model not in priced]


def _file(output_dir: str | Path) -> Path:
    return Path(output_dir, "prices.json")


@lru_cache(1)
def _parsed(content: bytes) -> _Fetched:
    return _Fetched.model_validate_json(content)


def _download(url: str) -> bytes:
    content = bytearray()
    try:
        # The site refuses a library's default user agent.
        with httpx.stream("GET", url, headers={"User-Agent": "crucible-hydra"}, follow_redirects=True) as response:
            if not response.is_success:
                raise ServiceError(f"{url} answered HTTP {response.status_code}. Try again later, or set model.price.")
            for block in response.iter_bytes():
                if len(content := content + block) > MOST_BYTES:
                    raise ServiceError(f"{url} is over {MOST_BYTES:,} bytes, so it is no price list. Check --url.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ServiceError(f"{url} cannot be fetched ({error}). Check the address and your connection.") from None
    return bytes(content)


def _price(entry: Mapping[str, Any]) -> PriceConfig | None:
    """Prices are text such as `$1.87`. Only the one for cached tokens may be missing."""
    rates: dict[str, float | None] = {}
    for kind, name in _PUBLISHED_NAMES.items():
        with suppress(ValueError):  # Pydantic's errors are among these.
            rates |= PriceConfig.model_validate({kind: str(entry.get(name)).strip(" $")}).model_dump(exclude_none=True)
    return PriceConfig(**rates) if {"train", "prefill", "sample"} <= rates.keys() else None
