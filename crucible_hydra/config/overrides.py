"""Single `key=value` overrides: parsing them, keeping text as text, and explaining the ones that Hydra cannot read."""

import difflib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from antlr4 import CommonTokenStream, InputStream  # type: ignore[import-untyped]
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from crucible_hydra.config.keys import FREE_FORM, Trait, is_under
from crucible_hydra.config.scalars import stays_text
from crucible_hydra.config.schema import Config, has_trait, keys_with
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.redaction import redacted_source


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def literal(text: str) -> str:
    """Text in which OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(key: str, text: str) -> str:
    """An override that sets `key` to exactly `text`."""
    return f"{key}={QuotedString(literal(text), Quote.double).with_quotes()}"


def spelled(key: str, value: Any) -> str:
    """An override that gives `key` a config file's value, interpolations and all."""

    def text(item: Any) -> str:
        if isinstance(item, dict):
            return f"{{{','.join(f'{name}:{text(inner)}' for name, inner in item.items())}}}"
        if isinstance(item, list):
            return f"[{','.join(map(text, item))}]"
        return QuotedString(item, Quote.double).with_quotes() if isinstance(item, str) else json.dumps(item)

    return f"++{key}={text(value)}"


def as_override(key: str, text: str) -> str:
    """As `quoted`, but with quotes only where Hydra needs them."""
    return f"{key}={text}" if re.fullmatch(r"[A-Za-z/][\w/:.*@-]*", text, re.ASCII) else quoted(key, text)


def quoting_hint(override: str) -> str:
    key, _, text = override.partition("=")
    return f"To pass it as text, quote it like this: {shlex.quote(quoted(key, text))}"


def parse(override: str, loader: ConfigLoader | None = None) -> Override:
    if not isinstance(override, str):
        kind = type(override).__name__
        raise ConfigError(f'An override is a string, not a {kind}: load_config("lora.rank=4", "trainer.epochs=2").')
    if "=" not in override and not override.startswith("~"):
        raise ConfigError(f"{override!r} is neither a command nor a key=value override. See --help.")
    try:
        return OverridesParser.create(loader).parse_overrides([override])[0]
    except HydraException as error:
        cause = str(error).splitlines()[0]
        shown = redacted_source(override)
        cause = f" ({cause})" if shown == override else ""  # It may quote a part of the secret.
        raise ConfigError(f"Hydra cannot read {shown}{cause}.\n{quoting_hint(shown)}") from None


def normalize(overrides: Sequence[str], *, sweeping: bool) -> list[str]:
    normalized, problems = screen(overrides, sweeping=sweeping)
    raise_problems(problems)
    return normalized


def screen(overrides: Sequence[str], *, sweeping: bool) -> tuple[list[str], list[str]]:
    """The readable overrides as Hydra must see them, and a problem for each of the others."""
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


def unknown_key(key: str, groups: Iterable[str] = ()) -> str:
    if is_under(key, "lora") and any(word in key for word in ("alpha", "dropout", "modules")):
        return f"{key} is not a config key: Tinker offers no LoRA alpha, dropout or module list. Remove it."
    if key == "experiment":
        return "The experiment's file must start with the line `# @package _global_`. Add it."
    hint = suggestion(key, [*Config().flatten(), *groups])
    advice = f" --cfg job lists the keys; a value of your own goes in vars.{key.rpartition('.')[2]}."
    return f"{key} is not a config key.{hint or advice}"


def _normalize(override: str, sweeping: bool) -> str:
    parsed = parse(override)
    key, text = key_of(override), override.partition("=")[2]
    if parsed.is_delete():
        return override
    if parsed.is_sweep_override():
        shown = redacted_source(override)
        if not sweeping:
            raise ConfigError(f"{shown} gives several values. Add -m to sweep over them.\n{quoting_hint(shown)}")
        if shown != override and is_under(key, *FREE_FORM):
            raise ConfigError(f"{shown} holds a secret, and swept values are stored. Give it as '${{oc.env:NAME}}'.")
    if has_trait(key, Trait.TEXT) and key not in keys_with(Trait.OPEN) and _retyped(parsed):
        text = quoted(key, text).partition("=")[2]
    else:
        text = _with_text_quoted(override).partition("=")[2]
    if key == "experiment":
        return f"+experiment={text}"
    is_mapping = not parsed.is_sweep_override() and isinstance(parsed.value(), dict)
    if has_trait(key, Trait.OPEN) or (has_trait(key, Trait.PATH) and (is_mapping or key not in keys_with(Trait.PATH))):
        return f"++{key}={text}"  # The user chooses the keys in these.
    if key.startswith("method.") and key.count(".") == 1:
        return f"++{key}={text}"  # The method is not known yet.
    return f"{override.partition('=')[0]}={text}"


def _retyped(parsed: Override) -> bool:
    """Whether Hydra made a number, a list or a mapping of text such as `007`, `[a]` or `{question}`."""
    return parsed.value_type is ValueType.ELEMENT and not isinstance(parsed.value(), str | None)


def _with_text_quoted(override: str) -> str:
    """With quotes around the text that Hydra would retype within a list, a mapping or a sweep's values."""
    parser: Any = OverrideParser(CommonTokenStream(OverrideLexer(InputStream(override))))
    key = re.sub(r"\.\d+(?=\.|$)", "", key_of(override))
    for inner, node in reversed(list(_primitives(parser.override(), key))):
        text = node.getText().strip()
        value = OverridesParser.create().parse_rule(text, "primitive") if re.fullmatch(r"[-+.\w]+", text) else None
        if isinstance(value, int | float) and str(value) != text and stays_text(inner, text):
            override = f'{override[: node.start.start]}"{text}"{override[node.stop.stop + 1 :]}'
    return override


def _primitives(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, OverrideParser.PrimitiveContext):
        yield key, node
    elif not isinstance(node, OverrideParser.FunctionContext) or node.getText().startswith("choice("):
        if isinstance(node, OverrideParser.DictKeyValuePairContext):
            key = f"{key}.{node.getChild(0).getText().strip()}"
        for child in getattr(node, "children", None) or ():
            yield from _primitives(child, key)
