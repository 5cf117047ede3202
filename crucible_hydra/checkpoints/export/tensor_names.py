"""Where each module that the hosted service trains lies in the transformers model."""

import re
from dataclasses import dataclass

PEFT_PREFIX = "base_model.model."
INPUT_EMBEDDING = ".embed_tokens"
QWEN3_5 = ("qwen3_5", "qwen3_5_moe")
KNOWN_FAMILIES = ("llama", "qwen3", "qwen3_moe", *QWEN3_5, "gpt_oss", "deepseek_v3")
"""By `model_type`, the architectures whose layout we translate. Each is tested against merged weights."""

_LORA_TENSOR = re.compile(rf"(?:{re.escape(PEFT_PREFIX)})?(.+)\.lora_([AB])\.weight")
_HOSTED_ONLY = re.compile(r"\.(unembed_tokens|in_proj_[qkv]|experts\.w[123]|layers\.\d+\.attn\.[qkvo]_proj)$")
_KNOWN_MODULE = re.compile(
    r"(.*\.)?(lm_head|(un)?embed_tokens)|model\.(language_model\.)?layers\.\d+\."
    r"((self_|linear_)?attn\.\w*proj\w*|mlp\.(experts\.w[123]|gate|(experts\.\d+\.|shared_experts?\.)?(gate|up|down)_proj))"
)
# The service trains as separate modules what transformers holds as one matrix: (matrix, position, parts).
_PARTS = {
    "in_proj_q": ("in_proj_qkv", 0, 3),
    "in_proj_k": ("in_proj_qkv", 1, 3),
    "in_proj_v": ("in_proj_qkv", 2, 3),
    "experts.w1": ("experts.gate_up_proj", 0, 2),
    "experts.w3": ("experts.gate_up_proj", 1, 2),
    "experts.w2": ("experts.down_proj", 0, 1),
}


@dataclass(frozen=True)
class AdaptedMatrix:
    """A matrix of the model, whose rows are those of `parts` trained modules."""

    path: str
    parts: int = 1

    @property
    def stacks_experts(self) -> bool:
        """One 3-D parameter for all of a layer's experts, which PEFT adapts through `target_parameters`."""
        return self.path.endswith((".experts.gate_up_proj", ".experts.down_proj"))

    @property
    def pattern(self) -> str:
        """How a PEFT config names it in every layer, whatever prefix the model class adds."""
        return ".".join(re.split(r"\.\d+\.", self.path)[-1].split(".")[-2:])

    def tensor_name(self, factor: str) -> str:
        if self.path.endswith(INPUT_EMBEDDING):
            return f"{PEFT_PREFIX}{self.path}.lora_embedding_{factor}"
        # PEFT wraps the experts module once per parameter, with gate_up_proj's wrapper innermost.
        path = self.path.replace(".experts.gate_up_proj", ".experts.base_layer").replace(
            ".experts.down_proj", ".experts"
        )
        return f"{PEFT_PREFIX}{path}.lora_{factor}.weight"


def split_name(tensor_name: str) -> tuple[str, str] | None:
    """The module's path and "A" or "B", or None for a tensor that is not a LoRA factor."""
    match = _LORA_TENSOR.fullmatch(tensor_name)
    return (match[1], match[2]) if match else None


def is_hosted_only(module: str) -> bool:
    return _HOSTED_ONLY.search(module) is not None


def is_known(module: str) -> bool:
    return _KNOWN_MODULE.fullmatch(module) is not None


def locate(module: str, model_type: str) -> tuple[AdaptedMatrix, int]:
    """The matrix that a trained module adapts, and which of its parts the module is."""
    # Even with tied embeddings: the service adapts the output side alone, so the input embedding must stay as it is.
    if module.endswith(("unembed_tokens", "lm_head")):
        return AdaptedMatrix("lm_head"), 0
    if model_type == "gpt_oss":
        module = module.replace(".attn.", ".self_attn.")
    if model_type in QWEN3_5 and module.startswith("model.layers."):
        module = "model.language_model." + module.removeprefix("model.")
    for part, (matrix, position, parts) in _PARTS.items():
        if module.endswith(f".{part}"):
            return AdaptedMatrix(module.removesuffix(part) + matrix, parts), position
    return AdaptedMatrix(module), 0
