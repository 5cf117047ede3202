"""The user's environment class, in TRL's convention: `reset`, an optional `get_reward`, and tools."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import ToolCall
from crucible_hydra.config.fields import Plugin
from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.plugins import build_plugin, call_plugin

KEY = "method.environment"


def describe_row(case: Case) -> str:
    return f"on row {case.row} ({case.prompt[:60]!r})"


class Environment:
    def __init__(self, spec: Plugin, timeout_s: float) -> None:
        self._build = partial(build_plugin, spec, KEY, {})
        self._timeout_s = timeout_s
        probe = self._build()
        self.name = type(probe).__name__
        methods = [name for name, _ in inspect.getmembers(type(probe), inspect.isfunction) if name[0] != "_"]
        if "reset" not in methods:
            raise ConfigError(f"{KEY}: {spec} must be a class with a reset(self, **row) method.")
        self.has_reward = "get_reward" in methods
        self._tools = {name: _schema(getattr(probe, name)) for name in methods if name not in ("reset", "get_reward")}
        self.schemas = list(self._tools.values())

    def begin(self, case: Case) -> tuple[Any, list[Message]]:
        """A new instance, and the prompt with whatever its `reset` added."""
        instance = self._call(self._build, "__init__", case)
        messages = [dict(message) for message in case.messages]
        row = {**case.columns, "prompt": [dict(message) for message in messages]}
        added = self._call(lambda: instance.reset(**row), "reset", case)
        if not isinstance(added, str | None):
            raise PluginError(f"{self.name}.reset returned {added!r:.80} {describe_row(case)}. Return text or None.")
        if added:
            next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])["content"] += added
        return instance, messages

    def use(self, instance: Any, call: ToolCall, case: Case) -> str:
        """A tool's result, or its error, as text for the model. A tool that hangs or exits stops the run."""
        if call.name not in self._tools:
            return error_text(f"There is no tool {call.name}. The tools are: {', '.join(self._tools)}.")
        try:
            return str(self._call(lambda: getattr(instance, call.name)(**call.arguments), call.name, case))
        except PluginError as error:
            if not isinstance(error.__cause__, Exception):
                raise
            return error_text(error.__cause__)

    def _call(self, call: Callable[[], Any], name: str, case: Case) -> Any:
        return call_plugin(call, self._timeout_s, f"{self.name}.{name}", describe_row(case))


def environment_of(config: Config) -> Environment | None:
    spec = RlConfig.of(config).environment
    return Environment(spec, config.trainer.plugin_timeout_s) if spec else None


def error_text(cause: object) -> str:
    return str({"error": str(cause)})


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return dict(get_json_schema(tool))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ConfigError(
            f"{KEY}: the tool {tool.__name__} cannot be described to the model: {error}. Give it type hints and a "
            "docstring with an Args section, or start its name with _ if it is no tool."
        ) from None
