import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from crucible_hydra import CheckpointError, Datum, NotDownloadedError, ServiceError, Session, train
from crucible_hydra.checkpoints.export import download
from crucible_hydra.checkpoints.export.adapter import Finished
from crucible_hydra.checkpoints.export.model_card import model_card
from crucible_hydra.checkpoints.export.tensor_file import DamagedAdapterError
from crucible_hydra.config.schema import Config
from tests.lab import command, reported, write_rows

TOKENS = np.arange(100, 120, dtype=np.int32)


def logprobs_of(model):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor(TOKENS[None, :-1]).long()).logits[0]
    return logits.log_softmax(-1).numpy()[np.arange(19), TOKENS[1:]]


@pytest.mark.parametrize("unembed", [pytest.param("false", marks=pytest.mark.peers), "true"])
def test_the_adapter_and_the_merged_model_match_the_service(lab, unembed):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    best = lab.train(f"lora.train_unembed={unembed}").best
    datum = Datum(TOKENS[:-1], {"target_tokens": TOKENS[1:].astype(np.int64), "weights": np.ones(19, np.float32)})
    with Session(lab.client, lab.model, state_path=best.state_path) as session:
        served = session.forward([datum]).result().outputs[0]["logprobs"]
    printed = command("checkpoints", "download", "best", "adapter")
    assert ("vLLM" in printed.err) == (unembed == "true")
    assert ("--enable-lora-embedding-modules" in printed.out) == (unembed == "true")
    reported("checkpoints", "download", "best", "merged", "--merge")

    base = AutoModelForCausalLM.from_pretrained(lab.model)
    assert np.abs(logprobs_of(base) - served).max() > 0.1
    np.testing.assert_allclose(logprobs_of(PeftModel.from_pretrained(base, "adapter")), served, atol=1e-4)
    np.testing.assert_allclose(logprobs_of(AutoModelForCausalLM.from_pretrained("merged")), served, atol=1e-4)
    lab.assert_agreement(best.run_id)


def test_an_adapter_trained_on_pictures_gives_its_held_out_loss_in_peft(lab, tiny_vlm):
    import torch
    from peft import PeftModel
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    for colour in ("red", "blue", "green"):
        Image.new("RGB", (30, 20), colour).save(f"{colour}.png")
    for name, colours in {"train": ("blue", "green"), "eval": ("red",)}.items():
        found = [{"image": f"{colour}.png", "prompt": "Colour?", "completion": colour} for colour in colours]
        write_rows(lab.folder / f"{name}.jsonl", found)
    result = lab.train(f"model.name={tiny_vlm}", "trainer.epochs=2")
    reported("checkpoints", "download", "best", "adapter")
    manifest = json.loads(Path("adapter/crucible.json").read_text())
    arguments = next(one["arguments"] for one in manifest["pictures"]["processor"] if one["longer_side_up_to"] >= 30)

    processor = AutoProcessor.from_pretrained(tiny_vlm)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Colour?"}]}
    chats = ([question], [question, {"role": "assistant", "content": [{"type": "text", "text": "red"}]}])
    texts = [processor.apply_chat_template(chat, add_generation_prompt=len(chat) == 1).rstrip("\n") for chat in chats]
    prompt, whole = (processor(text=t, images=[Image.open("red.png")], return_tensors="pt", **arguments) for t in texts)
    labels = whole["input_ids"].clone()
    labels[:, : prompt["input_ids"].shape[1]] = -100
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny_vlm), "adapter")
    with torch.no_grad():
        loss = model(**whole, labels=labels).loss.item()
    assert loss == pytest.approx(result.best.metrics["eval/loss"], abs=1e-3)
    assert loss != pytest.approx(result.baseline["eval/loss"], abs=0.01)


SYSTEM = "Be brief.\n---\n```\n# <script>alert(1)</script> ![x](y) 'it' $(id)\n````"


def test_the_folder_describes_itself_and_overwrites_nothing_unasked(lab):
    template = lab.folder / "mine.jinja"
    template.write_text("{{ tone }}" + (Path(lab.model) / "chat_template.jinja").read_text())
    arguments = {"tone": "it's `dry`"}
    values = {"data.system": SYSTEM, "model.chat_template": str(template), "model.template_args": arguments}
    best = train(lab.config().with_values(values)).best
    target = lab.folder / "it's here"
    assert reported("checkpoints", "download", best.name, target, "--to-mlflow")["local_path"] == str(target)
    manifest = json.loads((target / "crucible.json").read_text())
    assert (manifest["run_id"], manifest["system"]) == (best.run_id, SYSTEM)
    words = shlex.split(manifest["vllm"])
    assert f"{best.name}={target}" in words
    assert json.loads(words[words.index("--default-chat-template-kwargs") + 1]) == arguments
    assert (target / "chat_template.jinja").read_text() == template.read_text()
    assert len(lab.store.runs.artifacts(best.run_id, f"downloads/{best.name}")) == len(list(target.iterdir()))

    card = ModelCard.load(target / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    tokens = MarkdownIt().parse(card.text)
    blocks = {(token.info, token.content) for token in tokens if token.type == "fence"}
    assert ("text", SYSTEM + "\n") in blocks
    assert "script" not in "".join(token.content for token in tokens if token.type != "fence")
    facts = {key: value for kind, text in blocks if kind == "yaml" for key, value in yaml.safe_load(text).items()}
    assert (facts["train"], facts["eval"], facts["template_args"]) == ("train.jsonl", "eval.jsonl", arguments)
    assert facts["eval/loss"] == best.metrics["eval/loss"]
    assert not any(private in card.content for private in (str(lab.folder), lab.model, lab.service.api_key))

    with lab.checkpoints() as manager:
        with pytest.raises(CheckpointError, match="--overwrite"):
            manager.download(best.name, target)
        manager.download(best.name, target, overwrite=True)
        assert not (target / "MODEL_CARD.md").exists()
        (project := lab.folder / "project").mkdir()
        (project / "README.md").write_text("mine")
        manager.download(best.name, project, overwrite=True)
        assert (project / "MODEL_CARD.md").read_text() == (target / "README.md").read_text()
        manager.delete(best.name, local=True)
        assert {file.name: file.read_text() for file in project.iterdir()} == {"README.md": "mine"}


@pytest.mark.parametrize(
    "sources",
    [
        ["hf:openai/gsm8k:main@train", "/home/me/more.csv"],
        {"math": {"path": "hf:openai/gsm8k:main@train", "system": "/no_think"}, "mine": ["/home/me/more.csv"]},
    ],
)
def test_the_card_names_hub_models_and_data_sets_for_the_hub(sources):
    method = {"name": "rl", "rewards": [{"name": "mine.grade", "api_key": "as an earlier release stored it"}]}
    config = Config().with_values({"data.train": sources, "method": method})
    empty = dict.fromkeys(["checkpoint", "run_id", "step", "template_args", "stop_tokens", "system", "prompt_template"])
    manifest = empty | {"base_model": "Qwen/Qwen3-8B:peft:262144", "merged": True, "metrics": {}, "notes": []}
    manifest |= {"shots": [{"prompt": "Which?", "answer": "owl"}], "pictures": None}
    card = ModelCard(model_card(manifest, config, "vllm serve ."))
    assert (card.data.base_model, card.data.datasets) == ("Qwen/Qwen3-8B", ["openai/gsm8k"])
    assert "answer: owl" in card.text and "Pictures" not in card.text
    assert "- more.csv" in card.text and "earlier release" not in card.text
    assert ("system: /no_think" in card.text) == ("math" in sources)


def test_an_adapter_of_an_unknown_family_is_neither_merged_nor_offered_to_vllm(lab, monkeypatch):
    lab.train("trainer.max_steps=1")
    monkeypatch.setattr(download, "finish_adapter", lambda *_, **__: Finished(["It is unknown."], False, False))
    refused = command("checkpoints", "download", "best", "copy", "--merge")
    assert refused.status == 1 and "It is unknown. Download it without --merge" in refused.err
    printed = command("checkpoints", "download", "best", "copy")
    assert "It is unknown." in printed.err and "vllm serve" not in printed.out + Path("copy/README.md").read_text()


def test_a_failed_download_leaves_only_what_the_next_can_use(lab, monkeypatch):
    best = lab.train("trainer.max_steps=1").best
    before = set(lab.folder.iterdir())

    def failing(error):
        def fail(*arguments, **options):
            raise error

        return fail

    with lab.checkpoints() as manager:

        def second_download(done, total):
            manager.download(best.name, "copy")

        for name, error in (("fetch_adapter", ServiceError()), ("finish_adapter", DamagedAdapterError())):
            with monkeypatch.context() as patch, pytest.raises(type(error)):
                patch.setattr(download, name, failing(error))
                manager.download(best.name, "copy")
            assert set(lab.folder.iterdir()) == before
        with pytest.raises(CheckpointError, match="Another download"):
            manager.download(best.name, "copy", on_progress=second_download)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("crucible_hydra.local.merge.merge_adapter", failing(KeyboardInterrupt()))
            manager.download(best.name, "copy", merge=True)
        assert not (lab.folder / "copy").exists()

        monkeypatch.setattr(download, "fetch_adapter", failing(AssertionError("fetched twice")))
        manager.download(best.name, "copy")
    assert set(lab.folder.iterdir()) == before | {lab.folder / "copy"}
    lab.assert_agreement(best.run_id)


@pytest.mark.peers
def test_sampling_falls_back_to_the_downloaded_copy_if_it_fits(lab, monkeypatch, caplog):
    kept, lost = lab.train("trainer.epochs=2").checkpoints[:2]
    with lab.checkpoints() as manager:
        with manager.load_for_sampling(kept.name) as model:
            served = model.sample("Hello", temperature=0, max_tokens=6)
        manager.download(kept.name, "copy")
        for checkpoint in (kept, lost):
            lab.client.delete_checkpoint(checkpoint.sampler_path)
        with manager.load_for_sampling(kept.name) as model:
            assert model.sample("Hello", temperature=0, max_tokens=6) == served
        assert "GB of memory on this machine" in caplog.text
        with pytest.raises(NotDownloadedError), manager.load_for_sampling(lost.name):
            pass

        (limit := lab.folder / "memory.max").write_text("1000000\n")
        monkeypatch.setattr("crucible_hydra.local.memory._CONTAINER_LIMITS", [limit])
        with pytest.raises(CheckpointError, match=r"would need.*\n  vllm serve"), manager.load_for_sampling(kept.name):
            pass


def test_the_memory_of_an_8b_model_is_known_from_its_config(tmp_path):
    from transformers import LlamaConfig

    from crucible_hydra.local.memory import bytes_to_load

    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(tmp_path)
    assert bytes_to_load(str(tmp_path)) == pytest.approx(8.03e9 * 4 * 1.2, rel=1e-3)
