"""The side of an environment that runs in the worker, where its instances live. It imports little, to start fast."""

import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from crucible_hydra.errors import ConfigError
from crucible_hydra.plugins import build_plugin, load_plugin, plugin_name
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
    if isinstance(environment, str) and probe is load_plugin(environment, KEY):
        raise ConfigError(
            f"{KEY}: {environment} is one object, whose state all episodes would share. Name its class, or a function "
            "that returns a new instance."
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
    """The result of `tool`, or else of the instance's method, as a list of texts and image files. So is an error."""
    function = built(tool, TOOLS_KEY) if tool else getattr(instance(key), name)

    def parts(result: Any) -> list[str | bytes]:
        return [
            part if isinstance(part, bytes) else _cut(_without_key(part), most_characters) for part in _parts(result)
        ]

    async def awaited(result: Any) -> list[str | bytes]:
        try:
            return parts(await result)
        except Exception as error:
            return parts(error_text(error))

    try:
        result = function(**arguments)
    except Exception as error:
        result = error_text(error)
    return awaited(result) if inspect.isawaitable(result) else parts(result)


def call_with_instances(reward: Callable[..., Any], arguments: dict[str, Any], keys: Sequence[str]) -> Any:
    return call_reward(reward, arguments, {"environments": list(map(instance, keys))} if keys else {})


def instance(key: str) -> Any:
    if key not in _instances:
        raise LookupError("its instance was lost when a call that hung or crashed ended the process")
    return _instances[key]


def error_text(cause: object) -> str:
    return str({"error": str(cause)})


def _without_key(text: str) -> str:
    """A model can make a shell tool print the environment, and what a tool returns is trained on and stored."""
    key = os.environ.get("TINKER_API_KEY", "").strip()
    return text.replace(key, "***") if len(key) >= 8 else text


def _create(environment: Spec) -> Any:
    made = build_plugin(environment, KEY, {})
    return made() if callable(made) and not hasattr(made, "reset") else made


def _text_or_none(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"it must return text or None, not {value!r:.80}")
    return value


def _parts(result: Any) -> list[str | bytes]:
    """An image may stand alone, or in a list of parts as TRL takes them. All else is one text."""
    items = result if isinstance(result, list) else [result]
    values = [item.get("image", item.get("text", item)) if isinstance(item, dict) else item for item in items]
    files = list(map(_image_file, values))
    return [file or str(value) for file, value in zip(files, values, strict=True)] if any(files) else [str(result)]


def _image_file(value: Any) -> bytes | None:
    """Of a Pillow image, or bytes that are a PNG or JPEG file."""
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        (value.convert("RGB") if value.mode == "CMYK" else value).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    return value if isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8\xff")) else None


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
