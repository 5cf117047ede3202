"""`load_config`: composing a config together with the checks that read no data."""

from crucible_hydra.config.compose import Composer
from crucible_hydra.config.schema import Config
from crucible_hydra.run.settings import config_problems


def checking_composer(config_dir: str | None = None) -> Composer:
    return Composer(config_dir, config_problems)


def load_config(*overrides: str, config_dir: str | None = None) -> Config:
    """Compose and check a config, as the command line would: `load_config("+experiment=quickstart", "lora.rank=4")`."""
    return checking_composer(config_dir).load(overrides, outside_hydra=True)
