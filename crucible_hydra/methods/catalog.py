"""Finds the method that a config names."""

from typing import cast

from crucible_hydra.config.method import find_method
from crucible_hydra.config.schema import Config
from crucible_hydra.methods.method import Method


def method_of(config: Config) -> type[Method]:
    return cast(type[Method], find_method(config.method.name))
