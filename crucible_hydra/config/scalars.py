"""Which unquoted values stay text. YAML makes 7 of `007`, 750 of `12:30`, 1.1 of `1.10` and False of `no`."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args, get_origin

import yaml
from pydantic import BaseModel

from crucible_hydra.config.keys import is_under
from crucible_hydra.config.method import classes_with
from crucible_hydra.config.schema import Config

_MAY_BE_RETYPED = re.compile(r"(?![1-9]\d*$)[-+.\d][-+.:\w]*|true|false|yes|no|on|off", re.IGNORECASE)
_NO_NUMBER = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:\d+)+(\.\d*)?)")
_YES_OR_NO = ("yes", "no", "on", "off")


def stays_text(key: str, text: str) -> bool:
    """`key` is where the value stands, without the places in lists."""
    if _NO_NUMBER.fullmatch(text) or is_under(key, "hydra.sweeper.params"):
        return True
    types = types_at(key)
    return str in types and not types & {Any, int, float}


def with_text_quoted(group: str, package: str | None, text: str) -> str:
    """A config file of that group and `@package`, with quotes around the text that YAML would retype.

    Raises ValueError for a word that could be meant as either.
    """
    ends, package = {}, (package or "_group_").replace("_group_", group).replace("_global_", "").replace("/", ".")
    for key, node, is_name in _scalars(yaml.compose(text, yaml.SafeLoader), (), set()):
        if node.style or not _MAY_BE_RETYPED.fullmatch(node.value):
            continue
        whole, is_word = ".".join([package, *key]).lstrip("."), node.value.lower() in _YES_OR_NO
        if key[:1] == ("defaults",) or stays_text(whole, node.value) or (is_name and is_word):
            ends[node.end_mark.index] = node.value
        elif is_word and _has_no_type(whole):
            raise ValueError(f"{whole}: {node.value} may be text or a truth value. Quote it, or write true or false")
    for end, value in sorted(ends.items(), reverse=True):
        text = f"{text[: end - len(value)]}'{value}'{text[end:]}"
    return text


def _scalars(node: Any, key: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Each with its key, and whether it is a mapping's name for a value."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            inner = key if name.value == "<<" else (*key, str(name.value).replace(".", "_"))
            if isinstance(name, yaml.ScalarNode):
                yield inner, name, True
            yield from _scalars(value, inner, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, key, seen)
    elif node is not None:
        yield key, node, False


def _has_no_type(key: str) -> bool:
    """As a plugin's arguments and `vars` have none. A template's arguments are mostly switches."""
    return not is_under(key, "hydra", "model.template_args") and types_at(key) <= {Any}


def types_at(key: str) -> set[Any]:
    """The types that the schema allows for a single value there, and the choices of a `Literal`."""
    section, *parts = key.split(".")
    if section == "method" and parts:  # The method is not known yet.
        return {found for config_class in classes_with(parts[0]) for found in _types(config_class, parts)}
    return set(_types(Config, [section, *parts]))


def _types(annotation: Any, parts: Sequence[str]) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is dict:
        yield from _types(arguments[1], parts[1:]) if parts else ()
    elif origin:
        for inner in arguments[:1] if origin is Annotated else arguments:
            yield from _types(inner, parts)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if parts and parts[0] in annotation.model_fields:
            yield from _types(annotation.model_fields[parts[0]].annotation, parts[1:])
    elif annotation is Any or not parts:
        yield annotation
