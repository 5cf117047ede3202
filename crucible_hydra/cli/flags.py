"""What the flags that many commands share stand for: a store, its services, a scope."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from crucible_hydra.tracking.store import Selection, Store

if TYPE_CHECKING:
    from crucible_hydra.checkpoints.weights import Resolver


def store_of(arguments: Namespace) -> Store:
    return Store(arguments.output_dir, arguments.tracking_uri)


def selection_of(arguments: Namespace) -> Selection:
    return Selection(arguments.run, arguments.sweep, arguments.experiment)


def overrides_of(arguments: Namespace) -> list[str]:
    """With those that --scorers and --max-tokens stand for."""
    overrides = list(arguments.overrides)
    if arguments.scorers is not None:
        names = [name.strip() for name in arguments.scorers.strip("[]").split(",") if name.strip()]
        overrides.append(f"eval.scorers={json.dumps(names, ensure_ascii=False)}")
    return overrides + ([] if arguments.max_tokens is None else [f"eval.max_tokens={arguments.max_tokens}"])


def judging_of(arguments: Namespace) -> dict[str, Any]:
    """The options of a comparison that were given."""
    given = vars(arguments) | {"overrides": overrides_of(arguments)}
    names = ("data", "overrides", "a_overrides", "b_overrides", "require", "metric", "mode")
    return {name: given[name] for name in names if given.get(name)}


@contextmanager
def resolver_of(arguments: Namespace) -> Iterator["Resolver"]:
    """Meanwhile, what users' scorers print goes to stderr, so that it cannot end up inside the JSON."""
    from crucible_hydra.checkpoints.weights import open_resolver  # `runs` and `best` need no service's client.

    place = arguments.output_dir, arguments.tracking_uri, arguments.base_url
    with open_resolver(*place, selection_of(arguments), arguments.client) as resolver, redirect_stdout(sys.stderr):
        yield resolver
