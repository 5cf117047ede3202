"""Finds the method that a config names."""

from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError
from crucible_hydra.methods.distill import Distillation
from crucible_hydra.methods.dpo.method import Preferences
from crucible_hydra.methods.method import Method
from crucible_hydra.methods.rl.method import Reinforcement
from crucible_hydra.methods.sft import Supervised
from crucible_hydra.plugins import load_plugin

BUILT_IN: dict[str, type[Method]] = {
    "sft": Supervised,
    "dpo": Preferences,
    "rl": Reinforcement,
    "distill": Distillation,
}


def method_of(config: Config) -> type[Method]:
    name = config.method.name
    found = load_plugin(name, "method.name") if "." in name else BUILT_IN.get(name)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ConfigError(f"method.name={name} is not a training method. Choose method={' or '.join(BUILT_IN)}.")
    return found
