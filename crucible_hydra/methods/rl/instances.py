"""The side of an environment that runs in the worker, where its instances live. It imports little, to start fast."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from crucible_hydra.errors import ConfigError
from crucible_hydra.plugins import build_plugin, plugin_name
from crucible_hydra.plugins.calls import call_reward, number_or_none, then
from crucible_hydra.plugins.functions import built

KEY, TOOLS_KEY = "method.environment", "method.tools"
HOOKS = ("reset", "get_reward", "user_turn")

Spec = str | dict[str, Any]

_instances: dict[str, Any] = {}


def describe(environment: Spec | None, tools: Sequence[Spec]) -> tuple[str, list[str], list[dict[str, Any]]]:
    """The environment's name, the hooks that it has, and the schemas of `tools` and then of its own."""
    schemas = [_schema(built(spec, TOOLS_KEY), TOOLS_KEY) for spec in tools]
    if environment is None:
        return "", [], schemas
    probe = _create(environment)
    methods = [name for name, _ in inspect.getmembers(type(probe), inspect.isfunction) if name[0] != "_"]
    if "reset" not in methods:
        raise ConfigError(
            f"{KEY} must be a class with a reset(self, **row) method, or return an instance of one. "
            f"{type(probe).__name__} has no such method."
        )
    schemas += [_schema(getattr(probe, name), KEY) for name in methods if name not in HOOKS]
    return type(probe).__name__, [name for name in methods if name in HOOKS], schemas


def reset(environment: Spec, key: str, row: dict[str, Any], finished: Sequence[str]) -> Any:
    """Also lets go of the instances that are `finished`."""
    for old in finished:
        _instances.pop(old, None)
    _instances[key] = _create(environment)
    return then(instance(key).reset(**row), _text_or_none)


def user_turn(key: str, message: str, most_characters: int) -> Any:
    return then(instance(key).user_turn(message), lambda text: _text_or_none(text) and _cut(text, most_characters))


def get_reward(key: str) -> Any:
    return then(instance(key).get_reward(), number_or_none)


def use_tool(tool: Spec | None, key: str, name: str, arguments: dict[str, Any], most_characters: int) -> Any:
    """The result of `tool`, or else of the instance's method, as text for the model. An error is a result too."""
    function = built(tool, TOOLS_KEY) if tool else getattr(instance(key), name)

    async def awaited(result: Any) -> str:
        try:
            return _cut(str(await result), most_characters)
        except Exception as error:
            return _cut(error_text(error), most_characters)

    try:
        result = function(**arguments)
    except Exception as error:
        result = error_text(error)
    return awaited(result) if inspect.isawaitable(result) else _cut(str(result), most_characters)


def call_with_instances(reward: Callable[..., Any], arguments: dict[str, Any], keys: Sequence[str]) -> Any:
    return call_reward(reward, arguments, {"environments": list(map(instance, keys))} if keys else {})


def instance(key: str) -> Any:
    if key not in _instances:
        raise LookupError("its instance was lost when a call that hung or crashed ended the process")
    return _instances[key]


def error_text(cause: object) -> str:
    return str({"error": str(cause)})


def _create(environment: Spec) -> Any:
    made = build_plugin(environment, KEY, {})
    return made() if callable(made) and not hasattr(made, "reset") else made


def _text_or_none(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"it must return text or None, not {value!r:.80}")
    return value


def _cut(text: str, most_characters: int) -> str:
    """Also replaces what is not valid Unicode, as in the output of a program."""
    return text[:most_characters].encode(errors="replace").decode()


def _schema(tool: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as utils

    function, given = (tool.func, tool.keywords) if isinstance(tool, partial) else (tool, {})
    try:
        schema = dict(utils.get_json_schema(function))
    except (utils.DocstringParsingException, utils.TypeHintParsingException, AttributeError, TypeError) as error:
        hide = ", or start its name with _ if it is no tool" * (key == KEY)
        raise ConfigError(
            f"{key}: the tool {plugin_name(tool)} cannot be described to the model: {error}. Give it type hints and a "
            f"docstring with an Args section{hide}."
        ) from None
    parameters = schema["function"]["parameters"]
    for name in given:  # What the config sets is not the model's to see or choose.
        parameters["properties"].pop(name, None)
        parameters["required"] = [other for other in parameters.get("required", ()) if other != name]
    return schema
