"""Each method declares its own config keys."""

import subprocess
import sys

import pytest

from crucible_hydra import Config, ConfigError, load_config
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import Trait, differences
from crucible_hydra.config.method import MethodConfig, built_in_methods, find_method
from crucible_hydra.config.schema import has_trait

OWN = "method.name=tests.methods.test_toy_method.Opening"
STORED = {
    **{"loss": None, "beta": 0.1, "gamma": 0.5, "sft_weight": 0.0, "rewards": [], "group_size": 8, "max_tokens": 256},
    **{"kl_coef": 0.0, "lag": 0, "environment": None, "max_turns": 4, "teacher": None, "teacher_price": None},
}


def test_a_config_has_the_keys_of_its_method_only():
    assert load_config().method.model_dump() == {"name": "sft"}
    found = load_config("method=dpo", "method.beta=0.3", "vars.copy=${method.gamma}")
    assert found.method.model_dump() == {"name": "dpo", "loss": "dpo", "beta": 0.3, "gamma": 0.5, "sft_weight": 0.0}
    assert found.vars == {"copy": 0.5} and Config.model_validate(found.model_dump()).method == found.method
    assert load_config(OWN, "method.skip_every=5", "checkpoint.mode=max").method.skip_every == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.beta=0.3"], "method.beta has no effect with method=sft"),
        ([OWN, "method.beta=0.3"], "method.beta has no effect with method=tests"),
        (["method=dpo", "method.group_size=2"], "method.group_size has no effect with method=dpo"),
        (["method=dpo", "method.betta=0.3"], "method.betta is not a config key. Did you mean method.beta?"),
        (["method=dpo", "method.beta=-1"], "method.beta=-1: it must be greater than 0"),
        ([OWN, "method.skip_every=0"], "method.skip_every=0: it must be greater than or equal to 1"),
        (["method.name=datums"], "method.name=datums is not a training method"),
    ],
)
def test_a_wrong_key_is_refused(overrides, message):
    with pytest.raises(ConfigError) as raised:
        load_config(*overrides)
    assert message in str(raised.value)


def test_a_methods_keys_have_traits():
    assert load_config("method=distill", "method.teacher=1234e5").method.teacher == "1234e5"
    assert has_trait("method.teacher_price", Trait.RUN_MAY_CHANGE)
    assert not any(has_trait(key, Trait.RUN_MAY_CHANGE) for key in ("method.beta", "method.name", "method.none"))


def test_a_key_without_a_default_is_refused():
    with pytest.raises(TypeError, match="size needs a default"):

        class Bare(MethodConfig):
            size: int


@pytest.mark.parametrize("name", ["sft", "dpo", "rl", "distill"])
def test_a_config_stored_with_the_keys_of_every_method_is_the_same_config(name):
    now = Config.model_validate({"method": {"name": name, "max_tokens": 256}})  # Its default has changed since.
    assert Config.model_validate({"method": {"name": name, **STORED}}) == now
    stored = {"method.name": name} | {f"method.{key}": value for key, value in STORED.items()}
    assert differences(now.in_todays_keys(stored, now.flatten()), now.flatten()) == {}
    assert "method.lag" in differences(now.in_todays_keys(stored | {"method.lag": 1}, now.flatten()), now.flatten())


def test_the_config_of_a_method_that_is_not_installed_still_opens():
    stored = {"name": "elsewhere.Method", "size": 3}
    assert Config.model_validate({"method": stored}).method.model_dump() == stored


def test_choosing_another_method_for_a_stored_config_drops_the_old_keys():
    stored = load_config("method=dpo", "method.beta=0.3")
    assert Composer().amend(stored, ["method=sft"]).method == MethodConfig()
    assert Composer().amend(stored, ["method.gamma=1"]).method.beta == 0.3


def test_every_packaged_method_is_found():
    assert len({find_method(name) for name in built_in_methods()}) == len(built_in_methods()) >= 4


def test_a_supervised_config_imports_no_method():
    code = "import sys, crucible_hydra; crucible_hydra.load_config(); print('crucible_hydra.methods' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
