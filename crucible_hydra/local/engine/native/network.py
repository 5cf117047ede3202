"""Describes a loaded model and an adapter to the kernel, and calls it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from crucible_hydra.local.engine.lora import LoraFactors
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.native.library import CBlock, CLinear, CNetwork, CStep, load_library
from crucible_hydra.local.engine.packing import Indices, Pack, TokenIds, pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, passes, require_close
from crucible_hydra.local.engine.vision import EncodedImage, pack_inputs

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_WIDEST_VECTOR = 16
_ROTATION_CHUNK = 256
_SMALL_MODEL_WIDTH = 128
"""Below this, threads would spend longer waiting for each other than they save."""


def runs_natively(model: BaseModel) -> bool:
    if not (model.packs and model.is_plain_cpu):
        return False
    slower = f"{model.name} is sampled by torch, which is slower than the kernel for the CPU."
    return passes(lambda: _require_fit(model), slower) and bool(load_library()) and passes(lambda: _try(model), slower)


def _require_fit(model: BaseModel) -> None:
    if model.body.config.model_type not in _MODEL_TYPES or model.dtype != torch.float32:
        raise MismatchError(f"the kernel runs {', '.join(_MODEL_TYPES)} in float32")
    if model.config.hidden_act != "silu" or any(layer.inputs % _WIDEST_VECTOR for layer in model.layers.values()):
        raise MismatchError(f"the kernel takes SiLU, and widths that are multiples of {_WIDEST_VECTOR}")


def _try(model: BaseModel) -> None:
    """The kernel knows one way to compute these models, and another version of transformers may have another."""
    tokens = np.array([5, 6, 7, 8], np.int32)
    (pack,) = pack_sequences([tokens], len(tokens))
    expected = model.logits(model.read_alone(tokens)[0])
    network = NativeNetwork(model, {})
    network.reset_cache(len(tokens))
    require_close(network.logits(network.hidden_states(tokens, pack.paths, pack.own_lengths)), expected, model.dtype)


def _padding(size: int) -> int:
    return -size % _WIDEST_VECTOR


class NativeNetwork:
    """For a model that `runs_natively`. Keys and values are cached in numbered slots, one for each token."""

    def __init__(self, model: BaseModel, factors: Mapping[str, LoraFactors]) -> None:
        self._model, self._factors = model, factors
        self._library: Any = load_library()
        self._held: list[Tensor] = []
        self._body = body = model.body
        self._path = next(path for path, module in model.network.named_modules() if module is body)
        attention = body.layers[0].self_attn
        self._network = CNetwork(
            (CBlock * len(body.layers))(*(self._block(depth, block) for depth, block in enumerate(body.layers))),
            self._address(body.norm.weight),
            self._linear("lm_head"),
            depth=len(body.layers),
            head_size=attention.head_dim,
            padded_head=attention.head_dim + _padding(attention.head_dim),
            largest_rank=max((len(each.a) + _padding(len(each.a)) for each in factors.values()), default=0),
            threads=torch.get_num_threads() if model.config.hidden_size >= _SMALL_MODEL_WIDTH else 1,
            epsilon=model.config.rms_norm_eps,
            attention_scale=attention.scaling,
        )
        self.slot_bytes: int = 4 * len(body.layers) * model.config.num_key_value_heads * 2 * self._network.padded_head
        self._rotations = torch.empty(0, 2, attention.head_dim)
        self.reset_cache(0)

    def reset_cache(self, slots: int) -> None:
        """A slot takes memory only once it is written."""
        self.slots, self._cache = slots, torch.empty(slots * self.slot_bytes // 4)

    def hidden_states(
        self, tokens: TokenIds, paths: Sequence[Indices], new_counts: Sequence[int], embeddings: Tensor | None = None
    ) -> Tensor:
        """A path is the slots of a whole sequence. `tokens` holds the new tokens at the end of each path, in turn."""
        lengths = np.array([len(path) for path in paths])
        starts = np.repeat(lengths.cumsum() - lengths, new_counts)
        positions = np.arange(len(tokens)) + np.repeat(lengths - np.cumsum(new_counts), new_counts)
        indices = (positions, starts, np.concatenate(paths))
        self._extend_rotations(int(lengths.max()))
        states: Tensor = self._body.embed_tokens(torch.tensor(tokens)) if embeddings is None else embeddings
        tensors = (states, self._cache, self._rotations)
        step = CStep(
            *(each.data_ptr() for each in tensors), *(each.ctypes.data for each in indices), len(tokens), self.slots
        )
        if not self._library.hidden_states(self._network, step):
            raise MemoryError
        return states

    def read(self, pack: Pack, paths: Sequence[Indices], images: Sequence[Sequence[EncodedImage]]) -> Tensor:
        embeddings = pack_inputs(pack, images, self._body.embed_tokens)["inputs_embeds"].squeeze(0)
        return self.hidden_states(pack.tokens, paths, pack.own_lengths, embeddings)

    def logits(self, states: Tensor) -> Tensor:
        states, logits = states.contiguous(), torch.empty(len(states), self._network.unembed.outputs)
        if not self._library.logits(self._network, len(states), states.data_ptr(), logits.data_ptr()):
            raise MemoryError
        return logits

    def _extend_rotations(self, length: int) -> None:
        """In chunks of one size, since torch may round an element by its place in a tensor."""
        starts = range(len(self._rotations), length, _ROTATION_CHUNK)
        positions = (torch.arange(start, start + _ROTATION_CHUNK)[None] for start in starts)
        if chunks := [torch.stack(self._body.rotary_emb(self._rotations, each), 2)[0] for each in positions]:
            self._rotations = torch.cat([self._rotations, *chunks])

    def _block(self, depth: int, block: Any) -> CBlock:
        head_norms = [getattr(block.self_attn, name, None) for name in ("q_norm", "k_norm")]
        norms = [block.input_layernorm, block.post_attention_layernorm, *head_norms]
        return CBlock(
            *(self._linear(f"{self._path}.layers.{depth}.{name}") for name in _PROJECTIONS),
            *(norm and self._address(norm.weight) for norm in norms),
        )

    def _linear(self, path: str) -> CLinear:
        layer = self._model.layers[path]
        linear = CLinear(self._address(layer.weight), inputs=layer.inputs, outputs=layer.outputs)
        if layer.bias is not None:
            linear.bias = self._address(layer.bias)
        if factors := self._factors.get(path):
            extra = _padding(len(factors.a))
            linear.rank = len(factors.a) + extra
            linear.a = self._address(pad(factors.a, (0, 0, 0, extra)))
            linear.b = self._address(pad(factors.b, (0, extra)).mul_(factors.scale))
        return linear

    def _address(self, tensor: Tensor) -> int:
        self._held.append(tensor.contiguous())
        return self._held[-1].data_ptr()
