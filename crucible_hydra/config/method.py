"""The `method` section. Each method declares its own keys, and is imported by name only when a config chooses it."""

import inspect
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import ConfigDict, model_validator

from crucible_hydra.config.conf_files import PACKAGED_CONF
from crucible_hydra.config.fields import Section
from crucible_hydra.config.rates import Rates, supervised_rate
from crucible_hydra.errors import ConfigError
from crucible_hydra.plugins import load_plugin

if TYPE_CHECKING:
    from crucible_hydra.config.schema import Config

_ONCE_SHARED: dict[str, Any] = {
    **{"loss": None, "beta": 0.1, "gamma": 0.5, "sft_weight": 0.0, "rewards": [], "group_size": 8, "max_tokens": 256},
    **{"kl_coef": 0.0, "lag": 0, "environment": None, "max_turns": 4, "teacher": None, "teacher_price": None},
}
"""Stored configs may hold all of these keys, whatever their method. Those that it did not read have these values."""


class MethodConfig(Section):
    """A method's keys are the fields of a subclass, which it names as its `config_class`.

    Any other key lands in `model_extra`, and is refused later: a pipeline first offers an override to every stage.
    """

    model_config = ConfigDict(extra="allow")

    rates: ClassVar[Rates | None] = None
    """Its default learning rates. None stands for the model's supervised rate."""

    name: str = "sft"
    """Chosen with `method=NAME`, or your own `module.Class`."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if required := [key for key, field in cls.model_fields.items() if field.is_required()]:
            raise TypeError(f"{cls.__name__}.{required[0]} needs a default; it may be None")

    @classmethod
    def of(cls, config: "Config") -> Self:
        assert isinstance(config.method, cls)
        return config.method

    def default_rate(self, model: str, service_kind: str) -> float:
        return self.rates.of(model, service_kind) if self.rates else supervised_rate(model)

    @classmethod
    def is_placeholder(cls, key: str, value: Any) -> bool:
        """Whether a stored key says nothing, because it was there only for another method."""
        return key in _ONCE_SHARED and value == _ONCE_SHARED[key] and (key not in cls.model_fields or key == "loss")

    @model_validator(mode="before")
    @classmethod
    def _without_placeholders(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if not cls.is_placeholder(key, value)}


@cache
def built_in_methods() -> list[str]:
    return sorted(file.stem for file in (PACKAGED_CONF / "method").glob("*.yaml"))


def find_method(name: str) -> Any:
    """A user's `module.Class`, or the method that `methods/NAME.py` or `methods/NAME/method.py` defines."""
    candidates = [load_plugin(name, "method.name")] if "." in name else []
    if name in built_in_methods():
        module = import_module(f"crucible_hydra.methods.{name}")
        module = import_module(f"{module.__name__}.method") if hasattr(module, "__path__") else module
        candidates = [found for found in vars(module).values() if getattr(found, "__module__", "") == module.__name__]
    for found in candidates:
        if inspect.isclass(found) and hasattr(found, "config_class") and not inspect.isabstract(found):
            return found
    raise ConfigError(f"method.name={name} is not a training method. Choose method={' or '.join(built_in_methods())}.")


def config_class_of(name: object) -> type[MethodConfig]:
    """A method that cannot be imported here keeps its keys unchecked, so that its runs still open."""
    if isinstance(name, str) and name != MethodConfig().name:  # That one has no keys, and methods are slow to import.
        with suppress(ConfigError):
            found: type[MethodConfig] = find_method(name).config_class
            return found
    return MethodConfig


def method_defaults(name: object) -> dict[str, Any]:
    return config_class_of(name)().model_dump(mode="json", exclude={"name"})


def classes_with(key: str) -> list[type[MethodConfig]]:
    """The config classes that have the key: the built-in methods', and those of users that are imported."""
    found = [MethodConfig]
    for name in built_in_methods():
        config_class_of(name)
    for config_class in found:
        found += config_class.__subclasses__()
    return [config_class for config_class in found if key in config_class.model_fields]
