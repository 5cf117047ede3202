"""Renders an unedited chat template as transformers does, in Jinja's sandbox, on a fixed date."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from crucible_hydra.data.chat.messages import Message
from crucible_hydra.data.files.rows import BrokenRowError
from crucible_hydra.errors import ConfigError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0"})
_TEXT_METHODS = frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split"})
_SCALARS = frozenset({str, int, bool})
_JINJA_ARGUMENTS = ("_loop_vars", "_block_vars")


class _GenerationTag(Extension):
    """`{% generation %}` marks trained text for other trainers. We find that text ourselves, so it only renders."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the commonest accesses at once, as Jinja would after checks that take most of a template's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is LoopContext and attribute in _LOOP_VALUES) or (kind is str and attribute in _TEXT_METHODS):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_" and type(value := getattr(obj, attribute, None)) in _SCALARS:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and type(obj.__self__) is str and obj.__name__ in _TEXT_METHODS:
            return obj(*args, **{name: value for name, value in kwargs.items() if name not in _JINJA_ARGUMENTS})
        return super().call(context, obj, *args, **kwargs)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        sandbox.filters["tojson"] = _tojson
        try:
            tree = sandbox.parse(source)
            self.names = {name.name for name in tree.find_all(nodes.Name)}
            self._template = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message} "
                "Give a working one with model.chat_template=FILE."
            ) from None
        self._template.globals = {
            **sandbox.globals,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.combine(today, time()).strftime,
            "documents": None,
            **variables,
        }

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, *, prompt: bool) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRowError(f"the chat template refuses this chat: {str(error).strip()[:300]}") from None
