"""Hydra's own behaviour on our command line: its job, its multirun, `--cfg`, `--info` and `--hydra-help`."""

import io
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from hydra.errors import InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig

from crucible_hydra.config.compose import Composer, explained_hydra_errors
from crucible_hydra.config.hydra_internals import hydra_app
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.overrides import key_of, normalize, parse
from crucible_hydra.errors import ConfigError
from crucible_hydra.redaction import redacted

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")

log = logging.getLogger(__name__)


def run_task(composer: Composer, overrides: Sequence[str], task: Callable[[], object]) -> None:
    """As a job of Hydra's if the user set anything under `hydra`. Otherwise that would only compose it again."""
    overrides = normalize(overrides, sweeping=False)
    found = composer.composition(overrides) if composer.user_conf or "hydra" in str(overrides) else None
    keys = [key_of(override) for override in overrides]
    keys += [key for layer in (found.layers if found else ()) if not layer.packaged for key in layer.values]
    if not (found and any(is_under(key.partition("/")[0], "hydra") for key in keys)):
        task()
        return
    try:
        hydra_app(composer.loader).run("config", lambda _: task(), found.adjusted)
    except InstantiationException as error:
        raise ConfigError(f"One of hydra.callbacks cannot be made. {error}") from None


def run_sweep(composer: Composer, overrides: Sequence[str], launched_trial: Callable[[DictConfig], object]) -> Any:
    """What our sweeper returns. A launcher calls `launched_trial` in another process."""
    found = composer.composition(normalize(overrides, sweeping=True), RunMode.MULTIRUN)
    hydra = found.tree.hydra
    if hydra.runtime.choices["hydra/sweeper"] != "crucible":
        raise ConfigError("Sweeps use our own sweeper. Remove hydra/sweeper, and choose sweep=grid, tpe or asha.")
    if hydra.callbacks and hydra.runtime.choices["hydra/launcher"] == "basic":
        log.warning(
            "hydra.callbacks hear the start and end of this sweep. Its trials are not Hydra jobs: "
            "for those, use trainer.callbacks or a hydra/launcher."
        )
    with explained_hydra_errors():
        return hydra_app(composer.loader).multirun("config", launched_trial, found.overrides)


def show_config(
    composer: Composer, overrides: Sequence[str], kind: str, package: str | None, resolve: bool, sweeping: bool
) -> None:
    """Prints the config, unchecked. A sweep's is printed without the keys that vary."""
    fixed = [word for word in normalize(overrides, sweeping=sweeping) if not parse(word).is_sweep_override()]
    given = composer.composition(fixed).adjusted
    with explained_hydra_errors(), redirect_stdout(io.StringIO()) as shown:
        try:
            hydra_app(composer.loader).show_cfg("config", given, kind, package, resolve)
        except SystemExit:
            raise ConfigError(f"--package {package} names no section. --cfg {kind} alone shows them all.") from None
    print(redacted(shown.getvalue()), end="", flush=True)  # `--resolve` fills in variables.


def show_info(composer: Composer, overrides: Sequence[str], topic: str) -> None:
    if topic not in INFO_TOPICS:
        raise ConfigError(f"--info takes one of: {', '.join(INFO_TOPICS)}.")
    given = composer.composition(normalize(overrides, sweeping=False)).adjusted
    with explained_hydra_errors():
        hydra_app(composer.loader).show_info(topic, "config", given)


def show_hydra_help(composer: Composer, parser: ArgumentParser) -> None:
    """With our parser's flags, because Hydra's own list has some that we do not take."""
    parser.add_argument("overrides", nargs="*", help="key=value, or group=file")
    hydra_app(composer.loader).hydra_help("config", parser, Namespace(overrides=[]))
