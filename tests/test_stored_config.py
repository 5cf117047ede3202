import pytest
import yaml

from crucible_hydra import Config, CrucibleError
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.stored import FORMAT, dump_config, from_stored_form, read_config, with_kept_defaults


def test_a_stored_config_reads_back_the_same():
    config = Composer().load(["method=dpo", "name=007", "data.system='no'", "+vars.day=2026-01-01"])
    assert read_config(dump_config(config), "Run 1") == config
    with pytest.raises(CrucibleError, match="Run 1 was written by a newer"):
        from_stored_form(yaml.safe_load(dump_config(config)) | {"format": FORMAT + 1}, "Run 1")


def test_a_key_that_an_earlier_release_lacked_means_what_it_did_then():
    assert (from_stored_form({"data": {}}, "Run 1").data.max_dropped, Config().data.max_dropped) == (1, 0.05)


def test_repeated_work_keeps_an_old_default_unless_the_user_states_the_key(tmp_path, monkeypatch):
    def expiry(*overrides, stored):
        return with_kept_defaults(Composer().load(overrides), stored).checkpoint.ttl_seconds

    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/checkpoint").mkdir(parents=True)
    (tmp_path / "conf/checkpoint/never.yaml").write_text("ttl_seconds: null\n")
    (tmp_path / "conf/checkpoint/hour.yaml").write_text("ttl_seconds: 3600\n")
    old = from_stored_form({"checkpoint": {"ttl_seconds": 604800}}, "Run 1")
    assert expiry(stored=old) == 604800
    assert expiry("checkpoint.ttl_seconds=null", stored=old) is expiry("checkpoint=never", stored=old) is None
    assert expiry(stored=read_config(dump_config(Composer().load(["checkpoint=hour"])), "Run 2")) is None
