"""What the flags that many commands share stand for: a store, its services, a scope."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from crucible_hydra.checkpoints.weights import Resolver, open_resolver
from crucible_hydra.tracking.store import Selection, Store


def store_of(arguments: Namespace) -> Store:
    return Store(arguments.output_dir, arguments.tracking_uri)


def selection_of(arguments: Namespace) -> Selection:
    return Selection(*map(vars(arguments).get, ("run", "sweep", "experiment")))


@contextmanager
def resolver_of(arguments: Namespace) -> Iterator[Resolver]:
    """Meanwhile, what users' scorers print goes to stderr, so that it cannot end up inside the JSON."""
    place, client = (
        (arguments.output_dir, arguments.tracking_uri, arguments.base_url),
        vars(arguments).get("client", "http"),
    )
    with open_resolver(*place, selection_of(arguments), client) as resolver, redirect_stdout(sys.stderr):
        yield resolver
