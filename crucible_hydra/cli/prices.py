"""`prices`."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from crucible_hydra.cli.output import report, say, table
from crucible_hydra.errors import ConfigError
from crucible_hydra.spending.price_list import PUBLISHED_URL, listed_prices, refresh_prices

COLUMNS = ("train", "prefill", "cached", "sample", "date")

log = logging.getLogger(__name__)


def prices(arguments: Namespace) -> None:
    if arguments.url and not arguments.refresh:
        raise ConfigError("--url has no effect without --refresh. Add it.")
    if arguments.refresh and (unpriced := refresh_prices(arguments.output_dir, arguments.url or PUBLISHED_URL)):
        log.warning("The published list has no complete prices for: %s.", ", ".join(unpriced))
    listed = sorted(listed_prices(arguments.output_dir).items())
    report(arguments.json, {model: {**dict(found.price), "date": str(found.date)} for model, found in listed}, _show)


def _show(models: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [
        [model, *("" if own[name] is None else str(own[name]) for name in COLUMNS)] for model, own in models.items()
    ]
    table(["model", *COLUMNS], rows)
    say("USD per million tokens on hosted Tinker.")
