"""Renders an unedited chat template as transformers does, in Jinja's sandbox, on a fixed date."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from crucible_hydra.chat.messages import Message
from crucible_hydra.errors import BrokenRowError, ConfigError

PICTURE = "\ufffc"
THINKING_SWITCHES = ("enable_thinking", "thinking")
_SET_BY_US = ("messages", "tools", "add_generation_prompt")
_TOOL_LIST = r"""{%- if tools %}
    {%- set own_system_prompt = messages and messages[0]['role'] == 'system' %}
    {%- set system_with_tools %}
        {%- if own_system_prompt %}
            {%- set own = messages[0]['content'] %}
            {{- own if own is string else own | map(attribute='text') | join }}{{ '\n\n' }}
        {%- endif %}
        {{- '## Tools\nYou have access to the following tools:\n\n' }}
        {%- for wrapped in tools %}
            {%- set tool = wrapped['function'] %}
            {{- '### ' ~ tool['name'] ~ '\nDescription: ' ~ tool['description'] | default('') ~ '\n\nParameters: ' }}
            {{- tool['parameters'] | default({}) | tojson }}{{ '\n\n' }}
        {%- endfor %}
        {{- "Write a call exactly in this form, with arguments that follow the tool's parameters:\n" ~ EXAMPLE }}
    {%- endset %}
    {%- set messages = [{'role': 'system', 'content': CONTENT}] + (messages[1:] if own_system_prompt else messages) %}
{%- endif %}
"""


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


def with_tool_list(source: str, example_call: str, *, as_parts: bool) -> str:
    """A template that has no place for tools, made to list them in its system prompt under DeepSeek's headings."""
    content = "[{'type': 'text', 'text': system_with_tools}]" if as_parts else "system_with_tools"
    return _TOOL_LIST.replace("CONTENT", content).replace("EXAMPLE", _tojson(example_call)) + source


def _as_parts(message: Message) -> Message:
    texts = message["content"].split(PICTURE) if "images" in message else [message["content"] or ""]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return message | {"content": [part for part in parts if part.get("text") != ""] or parts}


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
        self.needs_parts = False
        """Whether it reads a message's content only as a list of parts."""
        self._template.globals = {
            **sandbox.globals,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.combine(today, time()).strftime,
            "documents": None,
            **variables,
        }

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, *, prompt: bool) -> str:
        messages = [_as_parts(m) if self.needs_parts or "images" in m else m for m in messages]
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRowError(f"the chat template refuses this chat: {str(error).strip()[:300]}") from None


def read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"model.chat_template must be a Jinja file in UTF-8, but reading it failed: {error}"
        ) from None
    if not text.strip():
        raise ConfigError(f"model.chat_template: {path} is empty. Set it to null to use the model's own template.")
    return text


def refuse_unused(arguments: dict[str, Any], names: set[str]) -> None:
    for name, value in arguments.items():
        # A template that has no thinking switch at all already does what "off" asks for.
        already_off = name in THINKING_SWITCHES and value is False and names.isdisjoint(THINKING_SWITCHES)
        if name in _SET_BY_US or (name not in names and not already_off):
            raise ConfigError(
                f"model.template_args.{name} can have no effect on this model's chat template. "
                f"Check the spelling, or set model.template_args.{name}=null."
            )
