"""Renders an unedited chat template as transformers does, in Jinja's sandbox, on a fixed date."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from crucible_hydra.chat.messages import Message, to_json
from crucible_hydra.errors import BrokenRowError, ConfigError


class _GenerationTag(Extension):
    """`{% generation %}` marks trained text for other trainers. We find that text ourselves, so it only renders."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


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


def _with_tool_list(messages: Sequence[Message], tools: Sequence[Any], example_call: str) -> list[Message]:
    """Under the headings that DeepSeek's models were trained with."""
    entries = [
        f"### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
        f"Parameters: {to_json(tool.get('parameters', {}))}"
        for tool in (wrapped["function"] for wrapped in tools)
    ]
    own = [first["content"] for first in messages[:1] if first["role"] == "system"]
    usage = f"Write a call exactly in this form, with arguments that follow the tool's parameters:\n{example_call}"
    parts = [*own, "## Tools\nYou have access to the following tools:", *entries, usage]
    return [{"role": "system", "content": "\n\n".join(parts)}, *messages[len(own) :]]


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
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
        self.example_call: str | None = None
        """If set, the system prompt lists the tools with this example, for a template that has no place for them."""
        self._template.globals = {
            **sandbox.globals,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.combine(today, time()).strftime,
            "documents": None,
            **variables,
        }

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, *, prompt: bool) -> str:
        if tools and self.example_call:
            messages = _with_tool_list(messages, tools, self.example_call)
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRowError(f"the chat template refuses this chat: {str(error).strip()[:300]}") from None
