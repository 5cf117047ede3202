"""Refreshing the price list, from a server that plays Tinker's published file."""

import json
from argparse import Namespace
from datetime import date

import pytest

from crucible_hydra import ConfigError, ServiceError, load_config
from crucible_hydra.cli.prices import prices
from crucible_hydra.spending import price_list
from crucible_hydra.spending.price_list import listed_prices, refresh_prices
from crucible_hydra.spending.prices import price_of, price_source
from tests.tinker.fault_proxy import Proxy, Reply, answer

PUBLISHED = [
    {"tinker_id": "Qwen/Qwen3-8B", "prefill": "$0.30", "cached_prefill": "$0.06", "sample": "$0.90", "train": "$0.70"},
    {"tinker_id": "new/model:peft:262144", "prefill": "$2", "cached_prefill": None, "sample": 5, "train": " $4.50 "},
    {"tinker_id": "new/unpriced", "prefill": "$1", "sample": "soon", "train": "$-1"},
    {"name": "a row with no id"},
]


@pytest.fixture
def site():
    with Proxy("http://127.0.0.1:9") as running:
        running.on("models.json", answer(PUBLISHED), times=1)
        running.url = f"{running.base_url}/models.json"
        yield running


def test_refreshed_prices_are_used_with_their_date(site, tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-not-for-this-site")
    prices(Namespace(output_dir=tmp_path, refresh=True, url=site.url, json=True))
    shown = json.loads(capsys.readouterr().out)
    assert shown["Qwen/Qwen3-8B"] == {
        "train": 0.7,
        "prefill": 0.3,
        "sample": 0.9,
        "cached": 0.06,
        "date": str(date.today()),
    }
    assert shown["openai/gpt-oss-20b"]["date"] == "2026-07-17" and "new/unpriced" not in shown
    assert "new/unpriced" in caplog.text and "tml-" not in str(site.calls[0].headers)
    config = load_config("service=tinker", "model.name=new/model:peft:262144", f"output_dir={tmp_path}")
    assert price_of(config).train == 4.5 and str(date.today()) in price_source(config)
    prices(Namespace(output_dir=tmp_path, refresh=False, url=None, json=False))
    assert "new/model:peft:262144" in capsys.readouterr().out and len(site.calls) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(503), "HTTP 503"),
        (Reply(200, b"<html>Sign in</html>"), "not a JSON list"),
        (answer([{"id": "renamed", "train": "$1"}]), "no model with a tinker_id"),
        (Reply(200, b" " * 5_000_001), "over 5,000,000 bytes"),
    ],
    ids=["down", "html", "renamed", "huge"],
)
def test_a_failed_refresh_keeps_the_old_prices(site, tmp_path, reply, message):
    refresh_prices(tmp_path, site.url)
    site.on("models.json", reply)
    with pytest.raises(ServiceError, match=message):
        refresh_prices(tmp_path, site.url)
    assert listed_prices(tmp_path)["Qwen/Qwen3-8B"].price.train == 0.7


def test_later_shipped_prices_win_and_a_damaged_list_is_named(site, tmp_path, monkeypatch):
    refresh_prices(tmp_path, site.url)
    monkeypatch.setattr(price_list, "PRICE_DATE", date.max)
    listed = listed_prices(tmp_path)
    assert (listed["Qwen/Qwen3-8B"].price.train, listed["new/model:peft:262144"].price.train) == (0.44, 4.5)
    (tmp_path / "prices.json").write_text("{")
    with pytest.raises(ConfigError, match="prices --refresh"):
        listed_prices(tmp_path)
