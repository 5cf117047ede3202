"""What the flags that many commands share stand for: a store, its services, a scope."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from crucible_hydra.checkpoints.weights import Resolver, open_resolver
from crucible_hydra.tracking.store import Selection, Store


def store_of(arguments: Namespace) -> Store:
    return Store(arguments.output_dir, arguments.tracking_uri)


def selection_of(arguments: Namespace) -> Selection:
    return Selection(*map(vars(arguments).get, ("run", "sweep", "experiment")))


def overrides_of(arguments: Namespace) -> list[str]:
    """With those that --scorers and --max-tokens stand for."""
    overrides, max_tokens = list(vars(arguments).get("overrides", ())), vars(arguments).get("max_tokens")
    if arguments.scorers is not None:
        names = [name.strip() for name in arguments.scorers.strip("[]").split(",") if name.strip()]
        overrides.append(f"eval.scorers={json.dumps(names, ensure_ascii=False)}")
    return overrides + ([] if max_tokens is None else [f"eval.max_tokens={max_tokens}"])


def judging_of(arguments: Namespace) -> dict[str, Any]:
    """What was given of how to compare."""
    given = {
        "overrides": overrides_of(arguments),
        **{name: vars(arguments)[name] for name in ("data", "metric", "mode")},
    }
    return {name: value for name, value in given.items() if value}


@contextmanager
def resolver_of(arguments: Namespace) -> Iterator[Resolver]:
    """Meanwhile, what users' scorers print goes to stderr, so that it cannot end up inside the JSON."""
    place, client = (
        (arguments.output_dir, arguments.tracking_uri, arguments.base_url),
        vars(arguments).get("client", "http"),
    )
    with open_resolver(*place, selection_of(arguments), client) as resolver, redirect_stdout(sys.stderr):
        yield resolver
