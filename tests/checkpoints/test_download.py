import json
import shlex

import numpy as np
import pytest

from crucible_hydra import CheckpointError, Datum, NotDownloadedError, ServiceError, Session
from crucible_hydra.checkpoints.export import download
from tests.lab import command, reported

TOKENS = np.arange(100, 120, dtype=np.int32)


def logprobs_of(model):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor(TOKENS[None, :-1]).long()).logits[0]
    return logits.log_softmax(-1).numpy()[np.arange(19), TOKENS[1:]]


@pytest.mark.parametrize("unembed", ["false", "true"])
def test_the_adapter_and_the_merged_model_match_the_service(lab, unembed):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    best = lab.train(f"lora.train_unembed={unembed}").best
    datum = Datum(TOKENS[:-1], {"target_tokens": TOKENS[1:].astype(np.int64), "weights": np.ones(19, np.float32)})
    with Session(lab.client, lab.model, state_path=best.state_path) as session:
        served = session.forward([datum]).result().outputs[0]["logprobs"]
    printed = command("checkpoints", "download", "best", "adapter")
    assert ("vLLM" in printed.err) == (unembed == "true")
    reported("checkpoints", "download", "best", "merged", "--merge")

    base = AutoModelForCausalLM.from_pretrained(lab.model)
    assert np.abs(logprobs_of(base) - served).max() > 0.1
    np.testing.assert_allclose(logprobs_of(PeftModel.from_pretrained(base, "adapter")), served, atol=1e-4)
    np.testing.assert_allclose(logprobs_of(AutoModelForCausalLM.from_pretrained("merged")), served, atol=1e-4)
    lab.assert_agreement(best.run_id)


def test_the_folder_describes_itself_and_overwrites_nothing_unasked(lab, monkeypatch):
    best = lab.train("data.system=Be brief.").best
    target = lab.folder / "it's here"
    assert reported("checkpoints", "download", best.name, target, "--to-mlflow")["local_path"] == str(target)
    manifest = json.loads((target / "crucible.json").read_text())
    assert (manifest["run_id"], manifest["system"]) == (best.run_id, "Be brief.")
    assert f"{best.name}={target}" in shlex.split(manifest["vllm"])
    assert "<|im_start|>" in (target / "chat_template.jinja").read_text()
    assert len(lab.store.runs.artifacts(best.run_id, f"downloads/{best.name}")) == len(list(target.iterdir()))

    (target / "mine.txt").write_text("mine")
    with lab.checkpoints() as manager:
        with pytest.raises(CheckpointError, match="--overwrite"):
            manager.download(best.name, target)
        manager.download(best.name, target, overwrite=True)
        assert (target / "mine.txt").exists()

        def cut_off(client, model, paths, folder, on_progress):
            (folder / "adapter_config.json").write_text("{")
            raise ServiceError("cut off")

        before = set(lab.folder.iterdir())
        monkeypatch.setattr(download, "fetch_adapter", cut_off)
        with pytest.raises(ServiceError):
            manager.download(best.name, "partial")
        assert set(lab.folder.iterdir()) == before


def test_sampling_falls_back_to_the_downloaded_copy(lab):
    kept, lost = lab.train("trainer.epochs=2").checkpoints[:2]
    with lab.checkpoints() as manager:
        with manager.load_for_sampling(kept.name) as model:
            served = model.sample("Hello", temperature=0, max_tokens=6)
        manager.download(kept.name, "copy")
        for checkpoint in (kept, lost):
            lab.client.delete_checkpoint(checkpoint.sampler_path)
        with manager.load_for_sampling(kept.name) as model:
            assert model.sample("Hello", temperature=0, max_tokens=6) == served
        with pytest.raises(NotDownloadedError), manager.load_for_sampling(lost.name):
            pass
