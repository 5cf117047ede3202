"""Command lines for the user to copy."""

import shlex
from pathlib import Path

from crucible_hydra.config.overrides import as_override
from crucible_hydra.config.schema import Config
from crucible_hydra.redaction import redacted
from crucible_hydra.tinker.credentials import HOSTED_URL, default_base_url

PROGRAM = "python -m crucible_hydra"


def command_for(config: Config, *words: str) -> str:
    """A command line that reaches this config's store and service, for the user to copy."""
    where = {}
    if Path(config.output_dir).absolute() != Path("outputs").absolute():
        where["output_dir", "--output-dir"] = config.output_dir
    if config.tracking.uri:
        where["tracking.uri", "--tracking-uri"] = redacted(config.tracking.uri)
    if config.service.base_url not in (None, HOSTED_URL, default_base_url()) and words[0] != "ui":
        where["service.base_url", "--base-url"] = str(config.service.base_url)
    if words[0] in ("resume", "rerun"):
        extra = [as_override(key, value) for (key, _), value in where.items()]
    else:
        extra = [word for (_, flag), value in where.items() for word in (flag, value)]
    return f"{PROGRAM} {shlex.join([*words, *extra])}"
