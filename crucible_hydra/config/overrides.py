"""Single `key=value` overrides: parsing them, keeping text as text, and explaining the ones that Hydra cannot read."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from crucible_hydra.config.keys import Trait, is_under
from crucible_hydra.config.schema import Config, has_trait, keys_with
from crucible_hydra.errors import ConfigError, raise_problems

GROUPS = ("service", "model", "method", "lora", "optimizer", "checkpoint", "data", "sweep")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(key: str, text: str) -> str:
    """An override that sets `key` to exactly `text`."""
    literal = text.replace("${", "\\${")
    return f"{key}={QuotedString(literal, Quote.double).with_quotes()}"


def as_override(key: str, text: str) -> str:
    """As `quoted`, but with quotes only where Hydra needs them."""
    return f"{key}={text}" if re.fullmatch(r"[A-Za-z/][\w/:.*@-]*", text, re.ASCII) else quoted(key, text)


def quoting_hint(override: str) -> str:
    key, _, text = override.partition("=")
    return f"To pass it as text, quote it like this: {shlex.quote(quoted(key, text))}"


def parse(override: str, loader: ConfigLoader | None = None) -> Override:
    if "=" not in override and not override.startswith("~"):
        raise ConfigError(f"{override!r} is neither a command nor a key=value override. See --help.")
    try:
        return OverridesParser.create(loader).parse_overrides([override])[0]
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"Hydra cannot read {override} ({cause}).\n{quoting_hint(override)}") from None


def normalize(overrides: Sequence[str], *, sweeping: bool) -> list[str]:
    normalized, problems = screen(overrides, sweeping=sweeping)
    raise_problems(problems)
    return normalized


def screen(overrides: Sequence[str], *, sweeping: bool) -> tuple[list[str], list[str]]:
    """The good overrides as Hydra must see them, and a problem for each that cannot be read or names no key."""
    normalized, problems = [], []
    for override in overrides:
        try:
            normalized.append(_normalize(override, sweeping))
        except ConfigError as error:
            problems.append(str(error))
    return normalized, problems


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def unknown_key(key: str) -> str:
    if is_under(key, "lora") and any(word in key for word in ("alpha", "dropout", "modules")):
        return f"{key} is not a config key: Tinker offers no LoRA alpha, dropout or module list. Remove it."
    if key == "experiment":
        return "The experiment's file must start with the line `# @package _global_`. Add it."
    hint = suggestion(key, [*Config().flatten(), *GROUPS, "experiment"])
    return f"{key} is not a config key.{hint or ' --cfg job lists the keys.'}"


def _normalize(override: str, sweeping: bool) -> str:
    parsed = parse(override)
    key, text = key_of(override), override.partition("=")[2]
    if parsed.is_delete():
        return override
    if parsed.is_sweep_override():
        if not sweeping:
            raise ConfigError(f"{override} gives several values. Add -m to sweep over them.\n{quoting_hint(override)}")
    elif has_trait(key, Trait.TEXT) and key not in keys_with(Trait.OPEN) and _retyped(parsed):
        text = quoted(key, text).partition("=")[2]
    if key == "experiment":
        return f"+experiment={text}"
    if has_trait(key, Trait.OPEN):
        return f"++{key}={text}"
    if override.startswith("+") or key.startswith("hydra"):
        return f"{override.partition('=')[0]}={text}"
    if not any(is_under(known, key) for known in Config().flatten()):
        raise ConfigError(unknown_key(key))
    return f"{key}={text}"


def _retyped(parsed: Override) -> bool:
    """Whether Hydra made a number, a list or a mapping of text such as `007`, `[a]` or `{question}`."""
    return parsed.value_type is ValueType.ELEMENT and not isinstance(parsed.value(), str | None)
