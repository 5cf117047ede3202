"""Folds an adapter into its base model, with one shard in memory at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from crucible_hydra.errors import CheckpointError
from crucible_hydra.local.engine.model import load_tokenizer
from crucible_hydra.local.stored_model import SIDE_FILES, StoredModel, TensorReader, skeleton
from crucible_hydra.local.weight_updates import StoredNames, WeightUpdate, read_updates
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES

SHARD_BYTES = 2 * 10**9
"""A shard ends with the tensor that takes it past this size."""


def merge_adapter(
    base_model: str,
    adapter_dir: Path,
    target_dir: Path,
    *,
    tokenizer: str | None = None,
    template: str | None = None,
    stop_tokens: Sequence[int] = (),
) -> None:
    """Writes a plain model in the base's precision, with its tokenizer. `stop_tokens` start with the end of a turn."""
    if missing := [name for name in ADAPTER_FILES if not (adapter_dir / name).is_file()]:
        raise CheckpointError(f"{adapter_dir} lacks {' and '.join(missing)}. Download the checkpoint again.")
    network, base = skeleton(base_model), StoredModel(base_model)
    updates = _updates_untied(adapter_dir, network, base)
    target_dir.mkdir(parents=True, exist_ok=True)
    _save_tokenizer(tokenizer or base_model, target_dir, template, stop_tokens)
    for file in (file for pattern in SIDE_FILES for file in base.folder.glob(pattern) if file.is_file()):
        shutil.copyfile(file, target_dir / file.name)
    _save_settings(base.config, target_dir, stop_tokens)
    _save_shards(_merged(base.tensors, updates), target_dir)


def _updates_untied(adapter_dir: Path, network: Any, base: StoredModel) -> dict[str, WeightUpdate]:
    """Gives `base` an output layer of its own if the adapter changes either of two tied embeddings."""
    paths = {module: f"{path}.weight" for path, module in network.named_modules()}
    head, embedding = paths[network.get_output_embeddings()], paths[network.get_input_embeddings()]
    if not getattr(network.config, "tie_word_embeddings", False):
        return read_updates(adapter_dir, network, StoredNames(network, base.tensors))
    stored = StoredNames(network, base.tensors)
    pair = [stored.find(embedding) or embedding, stored.find(head) or head]
    shared = next(base.tensors[name] for name in pair if name in base.tensors)
    updates = read_updates(adapter_dir, network, StoredNames(network, [*base.tensors, *pair]))
    if not updates.keys().isdisjoint(pair):
        base.tensors |= dict.fromkeys(pair, shared)
        _set_for_text_model(base.config, "tie_word_embeddings", False)
    return updates


def _merged(tensors: Mapping[str, TensorReader], updates: Mapping[str, WeightUpdate]) -> Iterator[tuple[str, Tensor]]:
    for name, read in tensors.items():
        tensor = read().contiguous()
        if name in updates:
            updates[name].add_to(name, tensor)
        yield name, tensor
        del tensor  # Or the last of a saved shard would stay while the next is read.


def _save_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[dict[str, int]] = []
    while sizes := _save_next_shard(tensors, folder / f"{len(shards)}.shard"):
        shards.append(sizes)
    if len(shards) == 1:
        (folder / "0.shard").replace(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, sizes in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.shard").replace(folder / name)
        files |= dict.fromkeys(sizes, name)
    total = sum(size for sizes in shards for size in sizes.values())
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _save_next_shard(tensors: Iterator[tuple[str, Tensor]], file: Path) -> dict[str, int]:
    """Returns the bytes of each tensor that it took, which is none at the end."""
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = tensor
        if (size := size + tensor.nbytes) >= SHARD_BYTES:
            break
    if shard:
        save_file(shard, file, metadata={"format": "pt"})
        shutil.copymode(file.with_name("config.json"), file)  # safetensors makes it private, whatever the umask.
    return {name: tensor.nbytes for name, tensor in shard.items()}


def _save_tokenizer(source: str, folder: Path, template: str | None, stop_tokens: Sequence[int]) -> None:
    tokenizer = load_tokenizer(source)
    tokenizer.chat_template = template or tokenizer.chat_template
    # Some engines stop only at the tokenizer's EOS. But a template that writes it must keep writing the same text.
    if stop_tokens and "eos_token" not in (template or ""):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_tokens[0])
    tokenizer.save_pretrained(folder)


def _save_settings(config: dict[str, Any], folder: Path, stop_tokens: Sequence[int]) -> None:
    if stop_tokens:
        _set_for_text_model(config, "eos_token_id", stop_tokens[0])
        file = folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        generation.pop("_from_model_config", None)  # With it, transformers may prefer the model's config.
        _write_json(file, generation | {"eos_token_id": list(stop_tokens)})
    _write_json(folder / "config.json", config)


def _set_for_text_model(config: dict[str, Any], key: str, value: Any) -> None:
    for level in (config, config.get("text_config", {})):
        level[key] = value


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
