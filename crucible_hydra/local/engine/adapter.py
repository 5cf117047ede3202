"""One adapter's weights, and their files in PEFT's format."""

import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.lora import LoraFactors
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.stored_model import TEXT_TWINS
from crucible_hydra.local.values import LoraShape
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

ALPHA = 32
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_UNSUPPORTED = ("use_dora", "use_rslora", "target_parameters", "lora_bias", "modules_to_save")


class Adapter:
    """All factors are views of `values`, so that the optimizer works on one tensor."""

    def __init__(self, model: BaseModel, paths: list[str], config: Mapping[str, Any]) -> None:
        self.model, self._config = model, config
        self.has_text_names = model.network.config.model_type in TEXT_TWINS
        """Until it is trained on a picture, its files load into the class for text alone."""
        self._ranks = {path: rank_and_scale(config, path)[0] for path in paths}
        self.sizes = {
            path: rank * (model.layers[path].inputs + model.layers[path].outputs) for path, rank in self._ranks.items()
        }
        self.values = torch.zeros(sum(self.sizes.values()), device=model.device)
        self.factors = {
            path: LoraFactors(a, b, rank_and_scale(config, path)[1]) for path, a, b in self.split(self.values)
        }

    @classmethod
    def create(cls, model: BaseModel, shape: LoraShape, seed: int | None) -> "Adapter":
        """Starts as PEFT's do: A uniform within 1 / sqrt(inputs), and B zero."""
        trained = {"attn": shape.train_attn, "mlp": shape.train_mlp, "unembed": shape.train_unembed}
        paths = [path for path, layer in model.layers.items() if trained[layer.group]]
        if not paths:
            raise RefusedError(f"{model.name} has no linear layers of the kinds asked for. Train other kinds.")
        adapter = cls(model, paths, _peft_config(model, paths, shape.rank))
        generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        for factors in adapter.factors.values():
            bound = 1 / math.sqrt(factors.a.shape[1])
            factors.a.copy_(torch.empty(factors.a.shape).uniform_(-bound, bound, generator=generator))
        return adapter

    @classmethod
    def load(cls, model: BaseModel, folder: Path) -> "Adapter":
        tensors = read_tensors(folder / ADAPTER_WEIGHTS)
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if unsupported := [option for option in _UNSUPPORTED if config.get(option)]:
            raise RefusedError(f"The adapter uses {', '.join(unsupported)}. The local service runs plain LoRA only.")
        named = {match[1] for name in tensors if (match := _TENSOR_NAME.fullmatch(name))}
        adapter = cls(model, [path for path in model.layers if {path, _for_text(path)} & named], config)
        adapter.has_text_names &= all(path == _for_text(path) for path in named)
        adapter.fill(adapter.values, tensors)
        return adapter

    def save(self, folder: Path) -> None:
        save_file(self.named(self.values), folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config, indent=2))

    def for_sampling(self) -> dict[str, LoraFactors]:
        """In the model's precision and with the scale applied, which spares each layer three operations a token."""
        dtype = self.model.dtype
        return {path: LoraFactors(x.a.to(dtype), (x.b * x.scale).to(dtype), 1.0) for path, x in self.factors.items()}

    def split(self, flat: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each layer's path, A and B in a tensor that is laid out like `values`."""
        for (path, rank), both in zip(self._ranks.items(), flat.split(list(self.sizes.values())), strict=True):
            layer = self.model.layers[path]
            a, b = both.split([rank * layer.inputs, rank * layer.outputs])
            yield path, a.view(rank, layer.inputs), b.view(layer.outputs, rank)

    def named(self, flat: Tensor, prefix: str = "") -> dict[str, Tensor]:
        return {
            f"{prefix}base_model.model.{_for_text(path) if self.has_text_names else path}.lora_{letter}.weight": factor
            for path, a, b in self.split(flat)
            for letter, factor in (("A", a), ("B", b))
        }

    def fill(self, flat: Tensor, saved: Mapping[str, Tensor], prefix: str = "") -> None:
        """The reverse of `named`."""
        targets = self.named(flat, prefix)
        for name in sorted(targets.keys() | {name for name in saved if name.startswith(prefix)}):
            if name not in targets or name not in saved or saved[name].shape != targets[name].shape:
                raise RefusedError(f"The checkpoint does not fit {self.model.name} at {name}. Check its base model.")
            targets[name].copy_(saved[name])


def _for_text(path: str) -> str:
    return path.replace("model.language_model.", "model.")


def _peft_config(model: BaseModel, paths: list[str], rank: int) -> dict[str, Any]:
    # PEFT matches the end of a path, so a short name serves only if no other module ends in it.
    ambiguous = {path.rpartition(".")[2] for path, _ in model.network.named_modules() if path not in paths}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "r": rank,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(model.layers[path].transposed for path in paths),
        "target_modules": sorted({path if (name := path.rpartition(".")[2]) in ambiguous else name for path in paths}),
    }


def rank_and_scale(config: Mapping[str, Any], path: str) -> tuple[int, float]:
    """An adapter that was downloaded from another service may give some layers their own rank or alpha."""

    def setting(name: str, exceptions: str) -> Any:
        patterns = (config.get(exceptions) or {}).items()
        return next((value for end, value in patterns if re.fullmatch(rf"(.*\.)?({end})", path)), config[name])

    rank = setting("r", "rank_pattern")
    return rank, setting("lora_alpha", "alpha_pattern") / rank


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise RefusedError(f"The checkpoint was deleted or is damaged ({error}). Use another one.") from error
