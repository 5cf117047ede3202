"""What a PEFT adapter adds to each tensor of its base model's files."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from crucible_hydra.errors import CheckpointError
from crucible_hydra.local.engine.adapter import rank_and_scale
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Files and model classes differ in these outer levels: GPT-2's files lack one, and Qwen3.5's have one more.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone)\.)+")
# PEFT wraps the experts module once per parameter, with gate_up_proj's wrapper innermost.
_EXPERTS = {".experts.base_layer": ".experts.gate_up_proj", ".experts": ".experts.down_proj"}
_BLOCK_ELEMENTS = 2**22


@dataclass(frozen=True)
class WeightUpdate:
    """`scale * b @ a`, for a weight of (outputs, inputs). Stacked experts add a first axis to all three."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool = False
    """The file holds (inputs, outputs)."""

    def add_to(self, name: str, stored: Tensor) -> None:
        """Sums in float32 and rounds once, a few rows at a time: a whole output layer would take gigabytes."""
        weight = stored.mT if self.transposed else stored
        if weight.shape != (*self.b.shape[:-1], self.a.shape[-1]):
            raise CheckpointError(f"The adapter does not fit the shape of {name}. Check its base model.")
        rows = max(1, _BLOCK_ELEMENTS // weight[..., 0, :].numel())
        a = self.a.float()
        for block, b in zip(weight.split(rows, -2), self.b.split(rows, -2), strict=True):
            block.copy_(torch.add(block.float(), b.float() @ a, alpha=self.scale))


class StoredNames:
    """Finds a parameter of the model class among the tensors of its files."""

    def __init__(self, network: Any, stored: Collection[str]) -> None:
        self._network = network
        self._stored = {_bare(name): name for name in stored}
        self.parameters = {_bare(name): name for name, _ in network.named_parameters(remove_duplicate=False)}

    def find(self, parameter: str) -> str | None:
        if found := self._stored.get(_bare(parameter)):
            return found
        if (own := self.parameters.get(_bare(parameter))) is None:
            return None
        # transformers renames some architectures' tensors on loading.
        renamed = revert_weight_conversion(self._network, {own: self._network.get_parameter(own)})
        return self._stored.get(_bare(next(iter(renamed)))) if len(renamed) == 1 else None


def read_updates(folder: Path, network: Any, names: StoredNames) -> dict[str, WeightUpdate]:
    """By the tensor's name in the base model's files. No part of the adapter is left out."""
    updates = {}
    for path, a, b, scale in _factors(folder):
        if path.endswith(tuple(_EXPERTS.values())):
            found = dict(_expert_updates(path, a, b, scale, network, names))
        else:
            own = names.parameters.get(_bare(f"{path}.weight"))
            module = own and network.get_submodule(own.removesuffix(".weight"))
            found = {f"{path}.weight": WeightUpdate(a, b, scale, isinstance(module, Conv1D | torch.nn.Embedding))}
        for parameter, update in found.items():
            if (name := names.find(parameter)) is None:
                raise _lacking(parameter)
            updates[name] = update
    return updates


def _factors(folder: Path) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if config.get("use_rslora"):
        raise CheckpointError("The adapter uses use_rslora, and only plain LoRA is merged. Download without --merge.")
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items():
        if (match := _FACTOR.fullmatch(name)) is None:
            raise CheckpointError(f"The adapter holds {name}, and only plain LoRA is merged. Download without --merge.")
        pairs.setdefault(match[1], {})[match[2] or match[3]] = tensor
    for module, pair in pairs.items():
        if len(pair) != 2:
            raise CheckpointError(f"{module} lacks its A or its B. Download the checkpoint again.")
        path = next((module.removesuffix(end) + own for end, own in _EXPERTS.items() if module.endswith(end)), module)
        yield path, pair["A"], pair["B"], rank_and_scale(config, path)[1]


def _expert_updates(
    path: str, a: Tensor, b: Tensor, scale: float, network: Any, names: StoredNames
) -> Iterator[tuple[str, WeightUpdate]]:
    """PEFT keeps A as (experts * rank, inputs) and B as (outputs, rank * experts). Files stack the experts, or not."""
    if (own := names.parameters.get(_bare(path))) is None:
        raise _lacking(path)
    experts = len(network.get_parameter(own))
    a, b = a.reshape(experts, -1, a.shape[-1]), b.reshape(len(b), -1, experts).permute(2, 0, 1)
    stacked = WeightUpdate(a, b, scale, transposed=network.config.model_type == "gpt_oss")
    parent, _, leaf = path.rpartition(".")
    if names.find(f"{parent}.0.down_proj.weight") is None:
        yield path, stacked
        return
    parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    for expert in range(experts):
        for part, rows in zip(parts, b[expert].chunk(len(parts)), strict=True):
            yield f"{parent}.{expert}.{part}.weight", replace(stacked, a=a[expert], b=rows)


def _lacking(parameter: str) -> CheckpointError:
    return CheckpointError(f"The adapter changes {parameter}, which the model's files lack. Check its base model.")


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)
