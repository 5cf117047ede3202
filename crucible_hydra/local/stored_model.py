"""A base model as its files hold it, read one tensor at a time."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from crucible_hydra.errors import CheckpointError

TensorReader = Callable[[], Tensor]

TEXT_TWINS = ("qwen3_5", "qwen3_5_moe")
"""These read images, and transformers also has a class for their text alone, whose modules have shorter names."""
_ONLY_WITH_IMAGES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
VISION_FAMILIES = (*TEXT_TWINS, *_ONLY_WITH_IMAGES)
SIDE_FILES = ("config.json", "generation_config.json", "*processor_config.json", "LICENSE*")
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors*", "pytorch_model.bin": "pytorch_model*.bin*"}


def skeleton(model: str) -> Any:
    """The model's modules and shapes, from its config alone. It takes no memory for weights."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        kind: Any = AutoModelForImageTextToText if config.model_type in _ONLY_WITH_IMAGES else AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a wrong name or a damaged file.
        raise _unreadable(model, error) from error


class StoredModel:
    """`tensors` are by their names in the files. Quantised ones come as bfloat16, since an update would not survive."""

    def __init__(self, model: str) -> None:
        try:
            self.folder, files = _find_weights(model)
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
            stored = {name: reader for file in files for name, reader in _readers(file).items()}
        except Exception as error:  # The hub's failures share no base class.
            raise _unreadable(model, error) from error
        quantization = self.config.pop("quantization_config", None)
        self.tensors = _dequantized(stored, quantization) if quantization else stored


def _unreadable(model: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"The base model {model} could not be read ({type(error).__name__}: {error}). "
        "Check its folder, or the connection to the Hugging Face Hub and HF_TOKEN for a gated model."
    )


def _find_weights(model: str) -> tuple[Path, list[Path]]:
    for single, pattern in _WEIGHT_FILES.items():
        wanted = [*SIDE_FILES, pattern]
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
        if (folder / single).is_file():
            return folder, [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return folder, [folder / name for name in sorted(shards)]
    raise FileNotFoundError("it has no weights")


def _readers(file: Path) -> dict[str, TensorReader]:
    if file.suffix == ".bin":
        return {name: tensor.clone for name, tensor in torch.load(file, "cpu", weights_only=True, mmap=True).items()}
    with safe_open(file, "pt") as opened:
        return {name: partial(_read, file, name) for name in opened.keys()}  # noqa: SIM118


def _read(file: Path, name: str) -> Tensor:
    """A copy, so that the file's pages leave our memory at once."""
    try:
        with safe_open(file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
            return tensor.clone()
    except (OSError, SafetensorError) as error:
        raise _unreadable(str(file), error) from error


def _dequantized(stored: Mapping[str, TensorReader], settings: Mapping[str, Any]) -> dict[str, TensorReader]:
    tensors, method = dict(stored), settings.get("quant_method")
    if method == "mxfp4":
        for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
            tensors[name] = partial(_from_mxfp4, tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    elif method == "fp8" and (block := settings.get("weight_block_size")):
        for name in [name.removesuffix("_scale_inv") for name in stored if name.endswith("_scale_inv")]:
            tensors[name] = partial(_from_fp8, stored[name], tensors.pop(f"{name}_scale_inv"), block)
    else:
        raise CheckpointError(
            f"The base model is quantised with {method}, which cannot be merged into. Download without --merge."
        )
    return tensors


def _from_mxfp4(blocks: TensorReader, scales: TensorReader) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks(), scales(), rows_per_chunk=2**20)


def _from_fp8(values: TensorReader, scales: TensorReader, block: list[int]) -> Tensor:
    weight = values().float()
    spread = scales().float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weight.mul_(spread[: weight.shape[0], : weight.shape[1]]).bfloat16()
