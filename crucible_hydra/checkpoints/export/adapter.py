"""Turns the files that a service wrote into an adapter that PEFT and vLLM load."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crucible_hydra.checkpoints.export.tensor_file import DamagedAdapterError, Tensor, read_tensors, write_tensors
from crucible_hydra.checkpoints.export.tensor_names import (
    INPUT_EMBEDDING,
    KNOWN_FAMILIES,
    QWEN3_5,
    AdaptedMatrix,
    is_hosted_only,
    is_known,
    locate,
    split_name,
)
from crucible_hydra.errors import CheckpointError
from crucible_hydra.files import replacing, write_atomically
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

UNEMBEDDING_NOTE = (
    "This adapter changes the unembedding (lm_head). vLLM ignores that part without --enable-lora-embedding-modules."
)


@dataclass(frozen=True)
class FactorPair:
    """A is (rank, inputs) and B is (outputs, rank). Experts add a first axis, of length 1 if they share the factor."""

    a: Tensor
    b: Tensor

    @property
    def rank(self) -> int:
        return int(self.a.bits.shape[-2])


AdapterLayout = Mapping[AdaptedMatrix, Sequence[FactorPair]]


class Finished(NamedTuple):
    notes: list[str]
    """On where it will not load."""
    loads_in_peft: bool = True
    loads_in_vllm: bool = True


def finish_adapter(folder: Path, *, base_model: str) -> Finished:
    """Rewrites the folder in place, unless it is plain PEFT already or of a family that we do not know."""
    config = _read_config(folder / ADAPTER_CONFIG)
    tensors = read_tensors(folder / ADAPTER_WEIGHTS)
    modules = {parts[0] for name in tensors if (parts := split_name(name))}
    if not modules:
        raise CheckpointError(f"{ADAPTER_WEIGHTS} holds no LoRA weights. Check that the checkpoint is a LoRA adapter.")
    names_its_targets = config.get("target_modules") not in (None, "all-linear")
    if names_its_targets and config.get("base_model_name_or_path") and not any(map(is_hosted_only, modules)):
        return Finished([UNEMBEDDING_NOTE] * ("lm_head" in modules))

    model_type = _model_type(base_model)
    if model_type not in KNOWN_FAMILIES:
        note = (
            f"We do not know how the service names the tensors of {model_type} models, so the adapter is left as it "
            "came. PEFT and vLLM may refuse it or skip parts of it. Convert it with tinker-cookbook's weights package."
        )
        return Finished([note], loads_in_peft=False, loads_in_vllm=False)
    layout = _layout(tensors, model_type)
    peft_config = _peft_config(config, layout, base_model)
    with replacing(folder / ADAPTER_WEIGHTS, durable=False) as partial:
        write_tensors(partial, _peft_tensors(layout, interleave=model_type == "gpt_oss"), at_most=len(tensors))
    write_atomically(folder / ADAPTER_CONFIG, json.dumps(peft_config, indent=2) + "\n")
    return _converted(layout, model_type, peft_config["r"])


def adapts_embeddings(folder: Path) -> bool:
    return any(".lm_head." in name or f"{INPUT_EMBEDDING}." in name for name in read_tensors(folder / ADAPTER_WEIGHTS))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes()))
        if not (config["r"] > 0 and config["lora_alpha"] > 0):
            raise ValueError("r and lora_alpha must be positive")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedAdapterError(
            f"{path.name} is not a LoRA config ({error!r}). Download the checkpoint again."
        ) from error
    return config


def _model_type(base_model: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(base_model)
        path = folder / "config.json" if folder.is_dir() else Path(hf_hub_download(base_model, "config.json"))
        return str(json.loads(path.read_bytes())["model_type"])
    except Exception as error:  # The hub's failures share no base class.
        raise CheckpointError(
            f"Naming the adapter's tensors needs the config.json of {base_model}, which could not be read ({error}). "
            "Check the connection to the Hugging Face Hub, and HF_TOKEN for a gated model."
        ) from error


def _layout(tensors: Mapping[str, Tensor], model_type: str) -> AdapterLayout:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if (parts := split_name(name)) is None:
            raise _unconvertible(f"{name} is not a LoRA factor")
        modules.setdefault(parts[0], {})[parts[1]] = tensor
    found: dict[AdaptedMatrix, dict[int, FactorPair]] = {}
    for module, pair in sorted(modules.items()):
        if not is_known(module):
            raise _unconvertible(f"we do not know the module {module}")
        target, position = locate(module, model_type)
        if position in found.setdefault(target, {}):
            raise _unconvertible(f"two modules adapt {target.path}")
        found[target][position] = _checked_factors(module, pair, 3 if target.stacks_experts else 2)
    for target, by_position in found.items():
        if len(by_position) != target.parts:
            raise _unconvertible(f"{target.path} has {len(by_position)} of its {target.parts} parts")
    return {target: [found[target][position] for position in range(target.parts)] for target in found}


def _checked_factors(module: str, pair: Mapping[str, Tensor], axes: int) -> FactorPair:
    if len(pair) != 2:
        raise _unconvertible(f"{module} lacks its A or its B")
    a, b = pair["A"].bits, pair["B"].bits
    if module.endswith(INPUT_EMBEDDING):  # SkyRL adapts it along with the unembedding, and stores both factors turned.
        a, b = a.T, b.T
    if not a.ndim == b.ndim == axes or a.shape[-2] != b.shape[-1]:
        raise _unconvertible(f"the A and B of {module} have shapes {a.shape} and {b.shape}")
    return FactorPair(Tensor(pair["A"].dtype, a), Tensor(pair["B"].dtype, b))


def _unconvertible(cause: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter has a layout that we cannot convert: {cause}. `sample` and `evaluate` still work on the service."
    )


def _peft_tensors(layout: AdapterLayout, interleave: bool) -> Iterator[tuple[str, Tensor]]:
    for target, parts in layout.items():
        fused = _fuse(parts, interleave)
        a, b = fused.a.bits, fused.b.bits
        if target.stacks_experts:  # PEFT keeps A as (experts * rank, inputs) and B as (outputs, rank * experts).
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        yield target.tensor_name("A"), Tensor(fused.a.dtype, a)
        yield target.tensor_name("B"), Tensor(fused.b.dtype, b)


def _fuse(parts: Sequence[FactorPair], interleave: bool) -> FactorPair:
    """One exact pair of the summed rank: the As are stacked, and each B acts on its own A and its own rows only.

    gpt-oss alternates the rows of gate and up, where other models keep each part's rows together.
    """
    first = parts[0]
    experts = np.broadcast_shapes(*(factor.bits.shape[:-2] for part in parts for factor in (part.a, part.b)))
    a = np.concatenate([np.broadcast_to(part.a.bits, experts + part.a.bits.shape[-2:]) for part in parts], axis=-2)
    b = np.zeros((*experts, sum(part.b.bits.shape[-2] for part in parts), a.shape[-2]), first.b.bits.dtype)
    row = column = 0
    for position, part in enumerate(parts):
        height = part.b.bits.shape[-2]
        rows = slice(position, None, len(parts)) if interleave else slice(row, row + height)
        b[..., rows, column : column + part.rank] = part.b.bits
        row, column = row + height, column + part.rank
    return FactorPair(Tensor(first.a.dtype, a), Tensor(first.b.dtype, b))


def _peft_config(config: Mapping[str, Any], layout: AdapterLayout, base_model: str) -> dict[str, Any]:
    """`r` is the largest rank, and alpha / rank is the same everywhere, for engines that read no patterns."""
    ranks = {target.pattern: sum(part.rank for part in parts) for target, parts in layout.items()}
    largest = max(ranks.values())
    smaller = {pattern: rank for pattern, rank in sorted(ranks.items()) if rank < largest}

    def alpha(rank: int) -> float:
        value: float = config["lora_alpha"] * rank / config["r"]
        return int(value) if value.is_integer() else value

    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": largest,
        "lora_alpha": alpha(largest),
        "rank_pattern": smaller,
        "alpha_pattern": {pattern: alpha(rank) for pattern, rank in smaller.items()},
        "target_modules": sorted({target.pattern for target in layout if not target.stacks_experts}),
        "target_parameters": sorted({target.pattern for target in layout if target.stacks_experts}) or None,
    }


def _converted(layout: AdapterLayout, model_type: str, rank: int) -> Finished:
    notes, refused = [], []
    if any(target.path == "lm_head" for target in layout):
        if model_type in ("gpt_oss", "deepseek_v3"):
            refused.append("an adapter on this model's unembedding")
        else:
            notes.append(UNEMBEDDING_NOTE)
    if any(target.stacks_experts for target in layout) and model_type not in (*QWEN3_5, "gpt_oss"):
        refused.append("this model's experts in PEFT's stacked form")
    if refused:
        notes = [f"vLLM cannot load {' or '.join(refused)}. For vLLM, download it with --merge."]
    elif any(target.parts > 1 for target in layout):
        notes.append(
            f"Projections that the service trains apart were fused, exactly, to rank {rank}: "
            f"vLLM needs a --max-lora-rank of at least {rank}."
        )
    if model_type in QWEN3_5:
        notes.append(
            "The tensors are named for the whole Qwen3.5 model, as vLLM needs. For PEFT, load the base with "
            "AutoModelForImageTextToText. On AutoModelForCausalLM's text-only model the adapter has no effect unless "
            'PeftModel.from_pretrained gets key_mapping={"^model.language_model": "model"}.'
        )
    return Finished(notes, loads_in_vllm=not refused)
