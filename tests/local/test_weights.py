"""Checkpoints on disk, and adapters that leave the service."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from crucible_hydra.errors import CheckpointError, RefusedError
from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.merge import merge_adapter
from crucible_hydra.local.values import LoraShape
from crucible_hydra.local.weights import RECORD_FILE, Address, StoredWeights, WeightStore, import_adapter
from crucible_hydra.tinker.codec import LossRequest
from tests.local.models import load_with_peft, random_adapter, random_batch, reference_logprobs


@pytest.fixture
def store(tmp_path):
    opened = WeightStore(tmp_path)
    yield opened
    opened.close()


def save(store, name, ttl_seconds=None, write=lambda folder: (folder / "data").write_bytes(b"12345")):
    checkpoint = StoredWeights(Address("s:train:0", "weights", name), "base", LoraShape(4))
    return store.save(checkpoint.expiring_in(ttl_seconds), write)


def test_another_store_on_the_folder_sees_saves_and_deletions(store, tmp_path):
    first, second = save(store, "a"), save(store, "b")
    other = WeightStore(tmp_path)
    assert other.checkpoints() == other.checkpoints("s:train:0") == [second, first]
    assert (first.size_bytes, other.checkpoints("s:train:1")) == (5, [])
    other.delete(first.address)
    assert store.checkpoints() == [second]
    with pytest.raises(RefusedError, match="not found"):
        store.get(first.address)


def test_a_checkpoint_expires_unless_its_ttl_is_cleared(store, monkeypatch):
    expiring, cleared, late = save(store, "a", 3600), save(store, "b", 3600), save(store, "c")
    store.set_ttl(cleared.address, None)
    store.set_ttl(late.address, 7200)
    now = time.time()
    for seconds, live in [(3500, "cba"), (3700, "cb"), (7300, "b")]:
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        assert [checkpoint.address.name for checkpoint in store.checkpoints()] == list(live)
    with pytest.raises(RefusedError, match="has expired"):
        store.set_ttl(expiring.address, None)
    store.sweep()
    assert [folder.name for folder in store.folder(expiring.address).parent.iterdir()] == ["b"]


def test_a_failed_save_leaves_nothing(store, tmp_path):
    def fill_the_disk(folder):
        (folder / "data").write_bytes(b"1")
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        save(store, "a", write=fill_the_disk)
    assert (store.checkpoints(), list(tmp_path.rglob("data"))) == ([], [])


def test_sweeping_removes_a_dead_process_s_scratch_files_and_spares_a_live_one_s(store, tmp_path):
    live, dead = store.scratch_path(), tmp_path / ".scratch" / "dead" / "partial"
    live.mkdir()
    dead.mkdir(parents=True)
    WeightStore(tmp_path).sweep()
    assert (live.exists(), dead.parent.exists()) == (True, False)


def test_stores_that_share_a_folder_do_not_disturb_each_other(store, tmp_path):
    def churn(number):
        own = WeightStore(tmp_path)
        for turn in range(10):
            own.delete(save(own, f"{number}-{turn}").address)
            own.sweep()
        save(own, f"kept-{number}")
        own.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert sorted(checkpoint.address.name for checkpoint in store.checkpoints()) == [f"kept-{n}" for n in range(4)]


@pytest.mark.parametrize(("record", "explanation"), [('{"version": 2}', "newer crucible-hydra"), ("{", "damaged")])
def test_an_unreadable_record_is_explained_and_hides_no_other(store, record, explanation):
    bad, good = save(store, "a"), save(store, "b")
    (store.folder(bad.address) / RECORD_FILE).write_text(record)
    with pytest.raises(RefusedError, match=explanation):
        store.get(bad.address)
    assert store.checkpoints() == [good]


@pytest.mark.parametrize("train_unembed", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_merged_model_matches_its_adapter(small_models, tmp_path, architecture, train_unembed):
    name, example = small_models(architecture), random_batch(0)[0]
    random_adapter(BaseModel(name), train_unembed=train_unembed).save(tmp_path)
    merge_adapter(name, tmp_path, tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = reference_logprobs(load_with_peft(name, tmp_path), example)
    torch.testing.assert_close(reference_logprobs(merged, example), expected, atol=1e-4, rtol=0)
    assert merged.config.tie_word_embeddings != train_unembed
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").decode([5]) == "<5>"


def test_an_adapter_for_another_model_is_refused(small_models, tmp_path):
    random_adapter(BaseModel(small_models("gpt2"))).save(tmp_path)
    with pytest.raises(CheckpointError, match="Check its base model"):
        merge_adapter(small_models("llama"), tmp_path, tmp_path / "merged")
    with pytest.raises(RefusedError, match="Check its base model"):
        Adapter.load(BaseModel(small_models("llama")), tmp_path)


def test_an_imported_adapter_keeps_its_own_ranks_and_scales_and_is_stored_once(small_models, store, tmp_path):
    from peft import LoraConfig, get_peft_model

    name, example, folder = small_models("llama"), random_batch(0)[0], tmp_path / "download"
    patterns = {"rank_pattern": {"self_attn.q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.v_proj": 7}}
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **patterns)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    theirs.save_pretrained(folder)
    path = import_adapter(folder, name, tmp_path)
    assert import_adapter(folder, name, tmp_path) == path
    assert [str(checkpoint.address) for checkpoint in store.checkpoints()] == [path]
    model = BaseModel(name)
    learner = Learner(Adapter.load(model, store.folder(Address.parse(path))), {})
    (output,) = learner.forward_backward(LossRequest("model", 1, [example], "cross_entropy", {}, True)).outputs
    torch.testing.assert_close(torch.tensor(output["logprobs"]), reference_logprobs(theirs, example))

    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"use_rslora": True}))
    with pytest.raises(RefusedError, match="use_rslora"):
        Adapter.load(model, folder)


def test_a_folder_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="does not hold a LoRA adapter"):
        import_adapter(tmp_path, "base", tmp_path)
    with pytest.raises(CheckpointError, match="lacks adapter_config"):
        merge_adapter("base", tmp_path, tmp_path)


def test_a_run_stays_known_once_its_last_checkpoint_is_gone(tmp_path):
    """Nothing calls `remember` here, as in a folder that release 1 wrote."""
    store, address = WeightStore(tmp_path), Address("old:train:0", "weights", "a")
    assert store.origin(address.model_id) is None
    store.save(StoredWeights(address, "base", LoraShape(4)), lambda folder: None)
    store.delete(address)
    store.close()
    origin = WeightStore(tmp_path).origin(address.model_id)
    assert (origin.base_model, origin.lora_rank) == ("base", 4)


def test_a_save_returns_only_when_its_files_and_the_names_that_lead_to_them_are_on_disk(store, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    address = Address("s:train:0", "weights", "a")
    store.save(StoredWeights(address, "base", LoraShape(4)), lambda folder: (folder / "adapter").write_text("x"))
    folder = store.folder(address)
    assert {path.stat().st_ino for path in (*folder.iterdir(), folder, *folder.parents[:3])} <= synced
